"""Tiled attention and its gradient on the stand-in device, in each shape of tile."""

import itertools
import math

import pytest
import torch
from gpu_kinds import TOLERANCES
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import placedc as pc
from compare import Function, assert_matches
from placedc import dtypes
from placedc.frontend.differentiable import attend_backward
from placedc.targets.cuda import attention_tiling
from placedc.targets.cuda.attention_tiling import Problem
from placedc.targets.cuda.target import MAX_SHARED_BYTES


def distances(queries, keys):
    return torch.arange(queries)[:, None] - torch.arange(keys)


MASKS = {
    "none": lambda queries, keys: None,
    "window": lambda *lengths: (distances(*lengths) >= 0) & (distances(*lengths) < 200),
    # The first query's bias would swallow the logarithm of its sum of weights.
    "sunk": lambda queries, keys: torch.where(torch.arange(queries)[:, None] > 0, distances(queries, keys) / 8, -1e30),
}


def with_gradients(mask):
    def run(q, k, v, g):
        bias = MASKS[mask](q.shape[2], k.shape[2])
        return attend(q, k, v, bias, scale=0.2), *attend_backward(g, q, k, v, bias, 0.2)

    return Function(run)


def expected(mask, *inputs):
    q, k, v, g = (x.double().requires_grad_() for x in inputs)
    scores, bias = q @ k.mT * 0.2, MASKS[mask](q.shape[2], k.shape[2])
    if bias is not None:
        scores = scores + bias if bias.is_floating_point() else scores.masked_fill(~bias, -math.inf)
    y = scores.softmax(-1) @ v
    return tuple(x.detach().to(inputs[0].dtype) for x in (y, *torch.autograd.grad(y, (q, k, v), g)))


def operands(queries, keys, depth, width, dtype, batch=1):
    sizes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    return tuple(torch.randn(batch, 1, *size).to(dtype) for size in sizes)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "dtype", "mask", "blocks"),
    [
        (270, 270, 8, 8, torch.bfloat16, "window", 1),  # the largest tiles, of which some are unmasked and some skipped
        (35, 70, 21, 5, torch.float16, "sunk", 128),  # warps share out the keys, and rows are not aligned
        (20, 33, 160, 160, torch.bfloat16, "none", 1),  # blocks share out the columns
        (40, 70, 12, 20, torch.float32, "sunk", 1),
        (9, 20, 260, 3, torch.float64, "window", 128),  # rows are too long for shared memory
    ],
    ids=str,
)
def test_attention_and_its_gradients(standin, monkeypatch, queries, keys, depth, width, dtype, mask, blocks):
    monkeypatch.setattr(attention_tiling, "ENOUGH_BLOCKS", blocks)
    inputs = operands(queries, keys, depth, width, dtype)
    with pc.load(pc.compile(with_gradients(mask), inputs, placement="cuda:0")) as run:
        assert_matches(run(*inputs), expected(mask, *inputs), TOLERANCES[dtype])


@pytest.mark.parametrize(("precision", "dtype"), [(None, torch.float32), ("bf16", torch.bfloat16)])
def test_only_the_open_keys_are_read(interpreter, precision, dtype):
    q, k, v, _ = operands(32, 4096, 16, 16, torch.float32)
    model = Function(lambda q, k, v, length: attend(q, k, v, (torch.arange(4096) < length)[None]))
    plan = pc.compile(model, inputs := (q, k, v, torch.tensor(100)), placement="cuda:0", precision=precision)
    with pc.load(plan) as run:
        assert_matches(run(*inputs), model(*inputs), TOLERANCES[dtype])
    assert sum(launch.read for launch in interpreter.driver.traffic) < (k.nbytes + v.nbytes) / 4
    assert (b"mma.sync" in plan.images[-1]) == (precision == "bf16")


def test_each_call_takes_the_tiling_for_its_sizes(standin, monkeypatch):
    monkeypatch.setattr(attention_tiling, "ENOUGH_BLOCKS", 4)
    batch, queries, keys = Dim("batch", max=3), Dim("queries", max=300), Dim("keys", max=300)
    shapes = [tuple({0: batch, 2: length} for length in (queries, keys, keys, queries))]
    example = operands(5, 6, 8, 8, torch.bfloat16, batch=2)
    with pc.load(pc.compile(with_gradients("window"), example, placement="cuda:0", dynamic_shapes=shapes)) as run:
        for *lengths, count in [(1, 1, 1), (37, 131, 1), (67, 5, 2), (211, 199, 2)]:
            inputs = operands(*lengths, 8, 8, torch.bfloat16, count)
            assert_matches(run(*inputs), expected("window", *inputs), TOLERANCES[torch.bfloat16])


def test_every_depth_has_a_tiling_that_fits():
    floats = dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64
    for depth, width, dtype, is_gradient in itertools.product(*[range(1, 320, 51)] * 2, floats, (False, True)):
        (tiling,) = attention_tiling.choose_tilings(Problem(9, 999, 999, (0, 999), depth, width, dtype, is_gradient))
        assert tiling.shared_bytes < MAX_SHARED_BYTES
