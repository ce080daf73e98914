"""The matmul, attention and row generators, at sizes on both sides of every tile and block."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from mlir import ir

import placedc as pc
from compare import Function, check
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context, placed
from placedc.ir.functions import body_ops, functions
from placedc.passes.options import Options
from placedc.passes.phases import PHASES, steps_of
from placedc.plan.cpu_features import host_architecture
from placedc.targets.cpu.backend import generate_module
from placedc.targets.cpu.lower import compile_llvm_ir, to_llvm_ir
from placedc.targets.cpu.target import CpuTarget


class ArmShaped(CpuTarget):
    """NEON's registers, on this machine's instructions."""

    vector_bytes, registers = 16, 32


@pytest.fixture(params=["native", "16 registers", "narrow vectors", "small cache"])
def geometry(request, monkeypatch):
    native = CpuTarget.named("native")
    target = {
        "native": native,
        "16 registers": dataclasses.replace(native, features=tuple(x for x in native.features if "512" not in x)),
        "narrow vectors": ArmShaped(native.architecture, native.features),
        "small cache": dataclasses.replace(native, l2_bytes=32 * 1024),
    }[request.param]
    monkeypatch.setattr(CpuTarget, "named", lambda name: target)


class Linears(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(k, n) for _, k, n in shapes)

    def forward(self, inputs, residuals):
        return [F.gelu(layer(x)) + y for layer, x, y in zip(self.layers, inputs, residuals, strict=True)]


def test_matmuls_with_epilogues(geometry):
    shapes = [(1, 1, 1), (1, 301, 130), (3, 2, 17), (13, 67, 48), (129, 1543, 200), (263, 5, 601), (520, 778, 33)]
    inputs = [torch.randn(m, k) for m, k, _ in shapes], [torch.randn(m, n) for m, _, n in shapes]
    check(Linears(shapes), inputs, 1e-5, threads=(1, 2, 5))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (torch.float64, 1e-12),
        (torch.float32, 1e-5),
        (torch.float16, 2e-3),
        (torch.bfloat16, 1e-2),
        (torch.int64, 0),
        (torch.int32, 0),
    ],
)
def test_matmuls_of_run_time_operands(dtype, tolerance):
    a, b, c = ((torch.randn(shape) * 4).to(dtype) for shape in ((3, 37, 29), (3, 29, 70), (70, 29)))
    check(lambda a, b, c: (a @ b, a @ c.T, b.mT @ a.mT, c[0] @ c[1]), (a, b, c), tolerance, threads=(1, 3))


def test_a_weight_that_is_multiplied_both_ways_and_looked_up_is_stored_once():
    class Tied(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) @ self.weight.T @ self.weight

    plan = check(Tied(101, 37), (torch.randint(101, (4, 5)),), 1e-5)
    assert len(plan.manifest.shards) == 1


def test_attention(geometry):
    # batch, heads, key heads, queries, keys, depth, width of a value
    shapes = [
        (1, 1, 1, 1, 1, 1, 1),
        (2, 6, 2, 1, 300, 24, 24),
        (2, 3, 3, 37, 19, 10, 70),
        (1, 2, 1, 261, 261, 64, 32),
        (1, 2, 2, 3, 75, 80, 70),
    ]
    inputs = [
        (torch.randn(b, h, t, d), torch.randn(b, g, s, d), torch.randn(b, g, s, e), torch.rand(b, 1, t, s) < 0.7)
        for b, h, g, t, s, d, e in shapes
    ]
    inputs[1][3][..., :256] = False  # whole blocks are shut
    inputs[2][3][0, 0, 5] = False  # a query that may look nowhere

    def attend(*cases):
        results = []
        for *operands, mask in cases:
            options = [{"attn_mask": mask}, {"is_causal": True, "scale": 0.3}]
            results += [F.scaled_dot_product_attention(*operands, enable_gqa=True, **option) for option in options]
        return results

    check(attend, inputs, 1e-5, threads=(1, 3))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.bfloat16, 2e-2)]
)
def test_attention_with_large_scores_and_an_added_mask(dtype, tolerance):
    q, k, v = (torch.randn(2, 2, 150, 16).to(dtype) for _ in range(3))
    bias = (torch.arange(150) * 2.0 + torch.randn(2, 2, 150, 150)).to(dtype)
    bias[..., 140:] = -torch.inf
    check(lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias), (q, k, v, bias), tolerance)


def test_row_kernels(geometry):
    def rows(*inputs):
        return [(F.layer_norm(x + 1, x.shape[-1:]), x.softmax(-1), x.softmax(0), x.tanh().T * 2) for x in inputs]

    check(rows, [torch.randn(shape) for shape in ((1, 4099), (7, 3), (130, 256), (5, 77))], 1e-5, threads=(1, 3))


def test_transposes_of_every_size_and_type(geometry):
    inputs = [
        torch.randn(2, 37, 5, 7),
        torch.randn(1, 4, 3, 9).double(),
        torch.randn(3, 16, 8, 8).bfloat16(),
        torch.rand(2, 9, 6, 5) < 0.5,
    ]
    check(
        lambda *xs: [(x.permute(0, 2, 3, 1).clone(), x.permute(0, 3, 1, 2) * x[0, 0, 0, 0]) for x in xs],
        inputs,
        0,
        threads=(1, 3),
    )


def test_convolutions_read_their_patches_in_place(geometry):
    layers = [
        torch.nn.Conv2d(3, 21, 7, 2, 3),
        torch.nn.Conv2d(21, 35, 3, 1, 2, 2),
        torch.nn.Conv2d(35, 18, 3),
        torch.nn.Conv2d(18, 5, 1, 2),
    ]
    plan = check(torch.nn.Sequential(*layers), [torch.randn(2, 3, 45, 39)], 1e-5, threads=(1, 3))
    assert plan.manifest.entries[0].programs[0].arena < 2 * 23 * 20 * 3 * 7 * 7 * 4  # the first layer's patches


def _products(plan):
    return sum(kernel.cost.flops for kernel in plan.manifest.cpu.kernels) // 2


@pytest.mark.parametrize(("shape", "padding"), [((1, 48, 12, 14), 1), ((2, 51, 13, 11), 0)])
def test_wide_3x3_convolutions_take_fewer_products_and_keep_a_nan_to_its_windows(shape, padding):
    layer, image = torch.nn.Conv2d(shape[1], 64, 3, padding=padding), torch.randn(shape)
    image[0, 0, 5, 6] = torch.nan
    plan = check(layer, [image], 2e-6, threads=(1, 3))
    assert _products(plan) < 0.6 * layer(image).numel() * 9 * shape[1]


@pytest.mark.parametrize(
    ("taps", "stride", "options"),
    [
        (4, 2, {"padding": 1}),
        ((3, 2), (2, 3), {"padding": (1, 0), "output_padding": (1, 2)}),
        ((5, 1), (3, 2), {"padding": (3, 0), "groups": 2}),
        (3, 2, {"groups": 4}),
    ],
)
def test_transposed_convolutions_multiply_no_zeros_between_inputs(taps, stride, options):
    layer, image = torch.nn.ConvTranspose2d(4, 8, taps, stride, **options), torch.randn(2, 4, 15, 16)
    image[0, 0, 5, 6] = torch.nan
    assert _products(check(layer, [image], 1e-6)) < 1.3 * image.numel() / 4 * layer.weight.numel()


@pytest.mark.parametrize("mode", ["linear", "bilinear", "trilinear"])
def test_resizing_copies_an_axis_that_keeps_its_size(mode):
    axes = {"linear": 1, "bilinear": 2, "trilinear": 3}[mode]
    layer = torch.nn.Upsample(scale_factor=(1.1, 1.7, 0.7)[:axes], mode=mode)
    check(layer, [torch.randn((1, 2, 5, 4, 6)[: 2 + axes])], 1e-6)


def test_bf16_convolutions_read_their_patches_in_place():
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 22, 7, 2, 3), torch.nn.Conv2d(22, 18, 3, 1, 1))
    plan = check(layers, [torch.randn(2, 3, 45, 39)], 2e-2, precision="bf16")
    assert plan.manifest.entries[0].programs[0].arena < 2 * 23 * 20 * 22 * 9 * 2  # the second layer's patches


@pytest.mark.parametrize("picked", [0, -1, slice(1, None, 4)])
def test_rows_that_are_never_read_are_not_computed(picked):
    layer, x = torch.nn.TransformerEncoderLayer(32, 4, 256, 0.0, batch_first=True).eval(), torch.randn(2, 12, 32)
    model = torch.nn.Sequential(layer, Function(lambda y: y[:, picked]))
    assert _products(check(model, [x])) < 2 * 12 * 2 * 32 * 256  # what the feed-forward part alone would take


def test_threads_share_a_scatter_without_changing_its_order():
    inputs = [torch.randn(37, 333), torch.randint(37, (900,)), torch.randn(900, 333)]
    plan = check(lambda x, rows, y: x.index_add(0, rows, y), inputs, 0, threads=(1, 3))
    assert any("scatter" in kernel.symbol and kernel.threads > 2 for kernel in plan.manifest.cpu.kernels)


def test_sorts_are_stable_and_top_k_finds_the_best(geometry):
    floats = torch.randn(3, 1003).mul(4).round()
    floats[0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, -torch.nan])
    rising = torch.arange(700.0).expand(2, -1) * torch.tensor([[1], [-1]])
    inputs = [
        floats,
        floats[:, :3],
        floats[:, :1],
        floats.double(),
        floats[1:].to(torch.int8),
        floats[1:, :64] > 0,
        rising,
    ]

    def sorts(*rows):
        orders = [x.sort(stable=True, descending=down).indices for x in rows for down in (False, True)]
        return orders, [x.topk(k, largest=k > 1).values for x in (rows[0], rows[-1]) for k in (1, 5, 70)]

    check(sorts, inputs, 0, threads=(1, 3))


def test_a_long_sum_stays_accurate():
    x = torch.rand(20_000_003) + 1
    with pc.load(pc.compile(Function(torch.sum), (x,))) as run:
        assert abs(run(x).item() / x.double().sum().item() - 1) < 1e-6


@pytest.mark.parametrize(
    ("cpu", "multiply_add", "absent"),
    [
        ("x86-64-v4", r"vfmadd\d+ps.*zmm", None),
        ("x86-64-v3", r"vfmadd\d+ps.*ymm", "zmm"),
        ("neoverse-n1", r"fmla\s+v\d+\.4s", None),
    ],
)
def test_one_generator_serves_each_instruction_set(cpu, multiply_add, absent):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, 0.0, "gelu", batch_first=True).eval()
    options = Options(pc.placement("cpu:0"), CpuTarget.named(cpu))
    with new_context(), ir.Location.unknown():
        module = import_model(layer, {"main": ((torch.randn(2, 24, 64),), {})}, {}).module
        for step in steps_of(PHASES):
            step(module, options)
        kernels = [op for f in functions(module) for op in body_ops(f) if isinstance(op, placed.KernelOp)]
        assert {kernel.kind.value for kernel in kernels} == {"rows", "matmul", "attention"}
        assembly = compile_llvm_ir(to_llvm_ir(generate_module(kernels, options.cpu)[0]), options.cpu, "asm").decode()
    assert len(re.findall(multiply_add, assembly)) > 100
    assert not re.search(r"\b(expf|erff|tanhf)\b", assembly)
    assert absent is None or absent not in assembly


def test_the_oldest_cpu_runs_every_float_type():
    cpu = {"x86_64": "x86-64", "aarch64": "cortex-a53"}[host_architecture()]
    x = torch.randn(9, 21)
    check(
        lambda x: ((x @ x.T).floor(), (x.half() * 3).float(), x.bfloat16().float(), x.exp()),
        (x.round(),),
        1e-6,
        cpu=cpu,
    )


def test_an_unknown_cpu_is_refused():
    with pytest.raises(pc.CompileError, match="unknown cpu 'pentium9'"):
        pc.compile(Function(torch.exp), (torch.ones(2),), cpu="pentium9")
