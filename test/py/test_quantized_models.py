"""Models that PyTorch's own tools have quantized, or prepared for quantization-aware training."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.ao import quantization

import placedc as pc
from compare import Function, check
from placedc.frontend.interpreted import Interpreted
from training_models import Loss, check_training

ops = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


def assert_same_bits(function, *args):
    torch.testing.assert_close(Interpreted(Function(function), args)(*args), function(*args), rtol=0, atol=0)


def halfway_points(scale):
    """Where one rounding more or less gives another integer, and beyond both ends of the grid."""
    return ((torch.arange(-144, 144) + 0.5) * scale).reshape(4, 72)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64], ids=str)
def test_quantizing_and_back(scale_dtype):
    def function(x, scales, zeros):
        rows, groups = (scales[:, None], zeros[:, None]), (scales.repeat(4, 1), zeros.repeat(4, 1))
        calls = [
            (ops.quantize_per_tensor, ops.dequantize_per_tensor, (0.03, 3, *INT8), ()),
            (ops.quantize_per_tensor, ops.dequantize_per_tensor, (1e-9, 0, -(2**31), 2**30, torch.int32), ()),
            (ops.quantize_per_tensor.tensor, ops.dequantize_per_tensor.tensor, (scales[:1], zeros[1:2], *INT8), ()),
            (ops.quantize_per_channel, ops.dequantize_per_channel, (scales, zeros, 0, 0, 255, torch.uint8), ()),
            (ops.quantize_per_token, ops.dequantize_per_token, (*rows, *INT8), (torch.float32,)),
            (ops.quantize_per_channel_group, ops.dequantize_per_channel_group, (*groups, *INT8, 18), (torch.float32,)),
        ]
        return [(steps := there(x, *grid), back(steps, *grid, *dtype)) for there, back, grid, dtype in calls]

    scales = torch.tensor([0.03, 0.06, 0.01, 0.03], dtype=scale_dtype)
    assert_same_bits(function, halfway_points(0.03), scales, torch.tensor([0, 3, 1, 100]))


def test_grids_chosen_from_the_data():
    def function(x):
        return [
            *ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8),
            *ops.choose_qparams.tensor(x[1], 0, 255, 1e-7, torch.uint8),
            *ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8),
            *ops.choose_qparams_per_token_asymmetric(x, torch.int8),
            *(each.double() for each in ops.choose_qparams_per_token(x, torch.int8)),
        ]

    assert_same_bits(function, torch.stack([torch.randn(9), torch.zeros(9), torch.rand(9), -torch.rand(9)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_fake_quantization(dtype):
    def function(x, scales, zeros):
        return [
            torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[1], 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -128, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.25, 0, -128, 127),
        ]

    x = halfway_points(0.03).to(dtype)
    x[0, :3] = torch.tensor([math.nan, 1e9, -math.inf])
    assert_same_bits(function, x, torch.tensor([0.03, 0.06, 0.01, 0.03]), torch.tensor([0, 3, 1, 100]).int())


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_observer_follows_the_range(symmetric):
    observer = quantization.FusedMovingAvgObsFakeQuantize(
        quantization.MovingAveragePerChannelMinMaxObserver,
        -128,
        127,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric if symmetric else torch.per_channel_affine,
        averaging_constant=0.5,
    )
    sizes = torch.tensor([1, 0, 1e-4, 100, 1, 1])[:, None]
    batches = (torch.randn(4, 6, 9) + torch.tensor([0, 0, 0, 1, 9, -9])[:, None]) * sizes
    with pytest.raises(pc.CompileError, match="call the model once"):
        Interpreted(copy.deepcopy(observer), (batches[0],))
    observer(batches[0])
    run = Interpreted(copy.deepcopy(observer), (batches[0],))
    for x in batches:
        torch.testing.assert_close(run(x), observer(x), rtol=1e-6, atol=0)


def test_a_converted_linear_layer_under_a_split():
    weight, scales = torch.randint(-127, 128, (8, 16), dtype=torch.int8), torch.rand(8) / 100

    def function(x):
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, 0.03, 2, *INT8), 0.03, 2, *INT8)
        return nn.functional.linear(x, ops.dequantize_per_channel(weight, scales, None, 0, *INT8))

    check(function, [torch.randn(5, 16) * 3], placement="cpu:0,1", sbp={"inputs*": "S(1)"})


def test_quantization_aware_training():
    layers = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
    layers.qconfig = quantization.get_default_qat_qconfig("x86")
    model = Loss(lambda m, x: m.layers(x).square().mean(), layers=quantization.prepare_qat(layers))
    batches = [(torch.randn(7, 6) * size,) for size in (1, 2, 3)]  # the later ones are clamped
    model(*batches[0])
    check_training(model, batches, placement="cpu:0,1", sbp={"x": "S(0)"})
