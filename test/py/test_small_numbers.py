"""w8a8, int4 and the other formats of blocks, against PyTorch with the same rounded weights and activations."""

import copy
import re

import numpy as np
import pytest
import torch
from gpu_models import RandomBlocks, random_numbers
from mlir import ir
from torch import nn
from torch.export import Dim

import placedc as pc
from compare import assert_matches
from placedc.errors import PlanError
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context, placed
from placedc.ir.functions import body_ops, functions
from placedc.passes.options import Options
from placedc.passes.phases import PHASES, steps_of
from placedc.plan.block_format import BlockFormat
from placedc.plan.cpu_features import host_architecture, host_features
from placedc.plan.encoding import Encoding
from placedc.targets.cpu.backend import generate_module
from placedc.targets.cpu.lower import compile_llvm_ir, to_llvm_ir
from placedc.targets.cpu.target import CpuTarget

INT4 = BlockFormat(4, 64, group=16, fits_byte=True)
FORMATS = [
    BlockFormat(8, 64, 32),
    BlockFormat(4, 32, 32),
    BlockFormat(5, 64, 32, 0, True),
    BlockFormat(4, 256, 256, 32, True),
    BlockFormat(6, 256, 256, 16),
    BlockFormat(4, 64, 64, 16, fits_byte=True),
]


def rounded_activations(x, group, dim=-1):
    groups = x.movedim(dim, -1).unflatten(-1, (-1, group))
    peak = groups.abs().amax(-1, keepdim=True).clamp(min=2**-120)
    codes = (groups.double() * (torch.tensor(127.0) / peak)).round().float()  # the product is not rounded first
    return (codes * (peak / 127)).flatten(-2).movedim(-1, dim)


def as_rounded(model, run):
    """The model that a plan stands for."""
    model = copy.deepcopy(model).requires_grad_(False)
    model.load_state_dict({name: torch.as_tensor(x) for name, x in run.state_dict().items()})
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and (depth := layer.weight.shape[1]) % 32 == 0:
            group, dim = 32 if depth % 64 else 64, 1 if isinstance(layer, nn.Conv2d) else -1
            layer.register_forward_pre_hook(lambda _, x, group=group, dim=dim: rounded_activations(x[0], group, dim))
    return model


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.mark.parametrize("format_", FORMATS, ids=str)
def test_blocks_hold_their_numbers(format_):
    numbers = random_numbers(format_, 3, 512, np.random.default_rng(0))
    words = format_.pack(numbers)
    np.testing.assert_equal(format_.unpack(words), numbers)
    each = {field.name: numbers[field.name].astype(float).repeat(field.span, 1) for field in format_.fields}
    expected = each["scales"] * each.get("subscales", 1) * (each["codes"] - format_.zero)
    expected -= each.get("minimum_scales", 0) * each.get("minimums", 1)
    np.testing.assert_allclose(format_.dequantize(words), expected, rtol=1e-6, atol=1e-5)


def test_int4_is_nearer_than_scaling_by_the_largest_weight():
    weight = np.random.default_rng(0).standard_t(6, (64, 1024)).astype(np.float32)
    weight[0] = 0
    encoding = Encoding("int4", 0, "float32", 1, INT4)
    stored = encoding.encode("w", weight, PlanError)
    assert sum(x.nbytes for x in stored.values()) < 1.01 * weight.size * 4.5 / 8
    groups = weight[1:].reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    plain = np.square(np.rint(groups / scales).clip(-8, 7) * scales - groups).sum()
    assert np.square(encoding.decode("w", stored.__getitem__) - weight).sum() < 0.8 * plain
    again = encoding.encode("w", decoded := encoding.decode("w", stored.__getitem__), PlanError)
    np.testing.assert_equal(encoding.decode("w", again.__getitem__), decoded)
    # A piece of the channels is rounded as it is in the whole.
    np.testing.assert_equal(encoding.encode("w", weight[5:9], PlanError), {key: x[5:9] for key, x in stored.items()})


# With the features that are taken away.
RARER_DOTS = {"avx-vnni": "avx512", "avx-512": "vnni", "portable": "avx|fma"}
DOTS = {"native": "", "avx2": "avx512|vnni", **RARER_DOTS}


@pytest.mark.parametrize("dot", ["native", "avx2", *(pytest.param(x, marks=pytest.mark.long) for x in RARER_DOTS)])
def test_every_format_on_every_dot_product(dot, monkeypatch):
    features = tuple(x for x in host_features() if not (DOTS[dot] and re.search(DOTS[dot], x)))
    monkeypatch.setattr(CpuTarget, "named", lambda _: CpuTarget(host_architecture(), features, 2**17))
    formats = FORMATS[-2:] if dot == "avx2" else FORMATS
    model, rng = Each(nn.Linear(768, 37, bias=False) for _ in formats), np.random.default_rng(0)
    given = {f"{n}.weight": RandomBlocks(x, (37, 768), rng) for n, x in enumerate(formats)}
    inputs = {"one": torch.randn(1, 768).sign(), "many": torch.randn(9 if dot == "native" else 3, 768) ** 3}
    plan = pc.compile(model.to("meta"), entries={name: ((x,), {}) for name, x in inputs.items()}, weights=given)
    with pc.load(plan) as run:
        for x in inputs.values():
            weights = ((weight.narrow_form, torch.as_tensor(weight[:, :])) for weight in given.values())
            assert_matches(run(x), [rounded_activations(x, min(f.block, 64)) @ w.T for f, w in weights], 1e-5)


class Network(nn.Module):
    """A tied table, blocks of both lengths, and a depth that is no whole blocks."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(101, 96), nn.Linear(96, 101, bias=False)
        self.up, self.down, self.odd = nn.Linear(96, 320), nn.Linear(320, 50), nn.Linear(50, 96)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.odd(self.down(self.up(self.table(ids)).relu())))


@pytest.mark.parametrize("precision", [pytest.param("w8a8", marks=pytest.mark.long), "int4"])
def test_every_layout_rounds_alike(precision, tmp_path):
    model, ids = Network(), torch.randint(101, (2, 7))
    splits = {"table.weight": "S(0)", "up.weight": "S(0)", "down.weight": "S(1)"}
    pc.compile(model, (ids,), precision=precision, placement="cpu:0,1,2", sbp=splits).save(tmp_path / "split.plan")
    plan = pc.compile(model, (ids,), precision=precision, dynamic_shapes=({1: Dim("length", max=80)},))
    with pc.load(plan) as whole, pc.load(tmp_path / "split.plan") as split:
        np.testing.assert_equal(split.state_dict(), whole.state_dict())
        assert {boxing.kind for boxing in split.manifest.boxings} == {"all-reduce"}
        expected = as_rounded(model, whole)
        # Another order of a sum may round an activation the other way.
        assert_matches(split(ids), expected(ids), 3e-3)
        for ids in (torch.randint(101, (2, length)) for length in (1, 4, 77)):
            assert_matches(whole(ids), expected(ids), 3e-3)
        assert_matches(whole(ids), model(ids).detach(), 0.03 if precision == "w8a8" else 0.2)
        split.save_state(tmp_path / "state")
        whole.load_state(tmp_path / "state")
        assert_matches(whole(ids), expected(ids), 3e-3)


def test_convolutions_round_each_pixel():
    first = nn.Conv2d(64, 64, 1)
    layers = nn.Conv2d(64, 20, 3, padding=1), nn.Conv2d(64, 64, 1, stride=2), nn.Conv2d(64, 8, (3, 2), 2, dilation=2)
    model, image = nn.Sequential(first, nn.ReLU(), Each(layers)), torch.randn(2, 64, 9, 11)
    with pc.load(pc.compile(model, (image,), precision="w8a8")) as run:
        assert_matches(run(image), as_rounded(model, run)(image), 3e-3)


def test_slices_of_a_weight_and_matmuls_in_a_row():
    class Fused(nn.Linear):
        def forward(self, x):
            return x @ self.weight[:64].T @ self.weight[64:, 64:].T

    model, x = Fused(128, 80, bias=False), torch.randn(4, 128)
    with pc.load(pc.compile(model, (x,), precision="int4")) as run:
        weight = torch.as_tensor(run.state_dict()["weight"])
        hidden = rounded_activations(x, 64) @ weight[:64].T
        assert_matches(run(x), rounded_activations(hidden, 64) @ weight[64:, 64:].T, 3e-3)


def test_training_is_refused():
    model = nn.Linear(64, 1)
    with pytest.raises(pc.CompileError, match="for training must be 'bf16'"):
        pc.compile_training(model, (torch.ones(64),), optimizer=torch.optim.SGD(model.parameters()), precision="w8a8")


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other():
    model, x = nn.Linear(128, 16, bias=False), torch.randn(5, 128)
    x[0, 3], x[1, 70], x[2], x[3] = torch.nan, -torch.inf, 0, 1e-42
    with pc.load(pc.compile(model, (x,), precision="w8a8")) as run:
        result = torch.as_tensor(run(x))
        assert not result[:2].isfinite().any() and not result[2:4].any()
        assert_matches(result[4], as_rounded(model, run)(x[4]), 1e-5)


def test_arm_has_its_dot_product():
    options = Options(pc.placement("cpu:0"), CpuTarget.named("neoverse-n1"), precision="w8a8")
    with new_context(), ir.Location.unknown():
        module = import_model(nn.Linear(64, 16), {"main": ((torch.randn(6, 64),), {})}, {}).module
        for step in steps_of(PHASES):
            step(module, options)
        kernels = [op for f in functions(module) for op in body_ops(f) if isinstance(op, placed.KernelOp)]
        assembly = compile_llvm_ir(to_llvm_ir(generate_module(kernels, options.cpu)[0]), options.cpu, "asm").decode()
    assert len(re.findall(r"sdot\s+v\d+\.4s", assembly)) >= 12


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.long)])
def test_a_16_bit_model_gets_its_own_weights_back(dtype):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 300)).to(dtype), torch.randn(3, 64, dtype=dtype)
    with pc.load(pc.compile(model, (x,), precision="int4")) as run:
        before = run.state_dict()
        run.load_state_dict(before)
        np.testing.assert_equal(run.state_dict(), before)


@pytest.mark.parametrize(("precision", "error"), [("w8a8", 0.02), pytest.param("int4", 0.2, marks=pytest.mark.long)])
def test_each_matrix_of_a_stack_has_its_own_scales(precision, error):
    model, x = nn.Module(), torch.randn(2, 5, 64)
    model.weight, model.forward = nn.Parameter(torch.randn(2, 64, 16)), lambda x: x @ model.weight
    model.requires_grad_(False).weight[1] *= 100
    with pc.load(pc.compile(model, (x,), precision=precision)) as run:
        assert_matches(run(x)[0], model(x)[0], error)


def test_a_split_of_runs_that_are_not_whole_blocks():
    model, x = nn.Linear(192, 8), torch.randn(3, 192)
    with pc.load(
        pc.compile(model, (x,), precision="w8a8", placement="cpu:0,1", sbp={"weight": "S(1, outer=2)"})
    ) as run:
        assert_matches(run(x), as_rounded(model, run)(x), 1e-5)


def test_a_table_that_would_round_to_zeros_is_refused():
    table = nn.Embedding(4, 64).requires_grad_(False)
    table.weight *= 1e-8
    with pytest.raises(pc.PlacedError, match="too small for w8a8"):
        pc.load(pc.compile(table, (torch.tensor([1]),), precision="w8a8"))


def test_a_weight_that_would_overflow_its_scale_is_refused():
    with pytest.raises(PlanError, match=r"holds 1e\+08, which is too large"):
        Encoding("w8a8", 0, "float32", 1, BlockFormat(8, 64, 32)).encode("w", np.full((1, 64), 1e8), PlanError)
