"""The GPU's tiled matmul, the passes that prepare products for it, and the fallback from cuBLASLt."""

import gpu_cases
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import placedc as pc
from compare import Function, assert_matches, check
from launches import kernels_of, kind_of, kinds_of, launches_of
from placedc.plan.footprint import footprints
from placedc.targets.cuda import pad_matmuls, split_matmuls, tiled_matmul, tiling

BF16 = gpu_cases.TOLERANCES[torch.bfloat16]


def assert_fills_the_gpu(plan):
    large = [(x, usage) for x, usage in launches_of(plan) if kind_of(x) == "matmul" and usage.moved > 1 << 20]
    assert large and all(x.blocks >= 128 and not usage.spilled for x, usage in large)


def half(*shape):
    return torch.randn(shape).bfloat16()


@pytest.mark.parametrize("batch", [1, 32])
def test_a_bert_layer_is_seven_launches(batch):
    with torch.device("meta"):
        layer = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1)).encoder.layer[0].eval().bfloat16()
    plan = pc.compile(layer, (half(batch, 128, 768),), placement="cuda:0", gpu="sm_90")
    assert len(kinds_of(plan)) <= 7 and kinds_of(plan).count("attention") == 1
    assert_fills_the_gpu(plan)


def test_a_residual_block_is_a_kernel_for_each_convolution():
    def block(x, first, second, shortcut):
        x = x.permute(0, 3, 1, 2)
        return (second(first(x).relu()) + shortcut(x)).relu().permute(0, 2, 3, 1)

    def convolution(*sizes):
        return nn.Sequential(nn.Conv2d(*sizes, bias=False), nn.BatchNorm2d(sizes[1]))

    layers = {"first": (64, 64, 3, 2, 1), "second": (64, 128, 1), "shortcut": (64, 128, 1, 2)}
    model = gpu_cases.Function(block, **{name: convolution(*sizes) for name, sizes in layers.items()})
    plan = pc.compile(model.eval().bfloat16(), (x := half(16, 56, 56, 64),), placement="cuda:0", gpu="sm_90")
    assert kinds_of(plan) == ["matmul"] * 3
    assert plan.manifest.entries[0].programs[0].arena <= x.nbytes  # the patches would be more than twice that
    assert_fills_the_gpu(plan)


def test_a_generated_kernel_runs_when_the_library_refuses(library):
    model = nn.Linear(40, 24)
    plan = pc.compile(model, (torch.randn(9, 40),), placement="cuda:0")
    assert kinds_of(plan) == ["gemm"]
    for library.blas.refusal in ("no algorithm", "heuristic", "matmul"):
        with pc.load(plan) as run:
            for x in torch.randn(3, 9, 40):
                assert_matches(run(x), model(x).detach())
    assert library.calls["cublasLtMatmul"] == 1


def test_products_that_the_library_cannot_do(library):
    check(nn.Linear(1, 8), [torch.randn(6, 1)], placement="cuda:0")
    assert not library.calls["cublasLtMatmul"]
    many = torch.empty(1 << 16, 5, 5)
    assert kinds_of(pc.compile(Function(torch.bmm), (many, many.clone()), placement="cuda:0")) == ["matmul"]


@pytest.mark.parametrize("rows", [1, 9])
def test_merged_weights_are_held_once_and_can_be_replaced(standin, rows):
    def make():
        layers = {"gate": nn.Linear(32, 24), "up": nn.Linear(32, 24)}
        return gpu_cases.Function(lambda x, gate, up: F.silu(gate(x)) * up(x), **layers)

    model, other, x = make(), make(), torch.randn(rows, 32)
    plan = check(model, [x], placement="cuda:0")
    assert sum(kind in ("matmul", "gemm") for kind in kinds_of(plan)) == 1
    (footprint,) = footprints(plan.manifest).values()
    assert (footprint.weights, footprint.folded) == (sum(x.nbytes for x in model.parameters()), 0)
    with pc.load(plan) as run:
        run.load_state_dict(other.state_dict())
        assert_matches(run(x), other(x).detach())


def test_odd_sizes_are_padded_to_whole_vectors(library, monkeypatch):
    monkeypatch.setattr(pad_matmuls, "WORTH_COPIES", 0)

    def products(x, weight, image, stem):
        logits = (x @ weight.T).tanh()
        return logits @ weight, logits.T @ x, stem(image)

    model = gpu_cases.Function(products, stem=nn.Conv2d(3, 8, 3, padding=1))
    plan = check(model, [torch.randn(12, 8), torch.randn(21, 8), torch.randn(1, 3, 4, 4)], placement="cuda:0")
    sizes = [(x.rows, x.depth, x.columns) for x in kernels_of(plan) if kind_of(x) == "gemm"]
    assert sorted(sizes) == [(12, 8, 24), (12, 24, 8), (24, 12, 8)]


def test_a_grouped_convolution_is_not_padded_into_stored_patches(standin, monkeypatch):
    monkeypatch.setattr(pad_matmuls, "WORTH_COPIES", 0)
    x = torch.randn(1, 6, 12, 12)
    plan = check(nn.Conv2d(6, 4, 3, groups=2), [x], placement="cuda:0")
    assert plan.manifest.entries[0].programs[0].arena < 3 * x.nbytes


def test_narrow_weights_are_widened_in_the_kernel(standin):
    model = nn.Sequential(nn.Linear(128, 48), nn.SiLU()).bfloat16()
    plan = check(model, [half(20, 128)], BF16, placement="cuda:0", precision="int8")
    assert kinds_of(plan) == ["matmul"] and b"mma.sync" in plan.images[-1]


@pytest.mark.parametrize("rows", [1, 20])
def test_f16_weights_are_widened_to_f32_in_the_kernel(standin, rows):
    model = Function(lambda x: F.linear(x, model.weight.float()))
    model.weight = nn.Parameter(torch.randn(48, 104).half())
    plan = check(model, [torch.randn(rows, 104)], 1e-5, placement="cuda:0", gpu="sm_90")
    assert kinds_of(plan) == ["matmul"] and not any(x.folded for x in footprints(plan.manifest).values())


def test_the_largest_tile_with_and_without_wgmma(standin, monkeypatch):
    monkeypatch.setattr(tiling, "USES_WARP_GROUPS", True)
    monkeypatch.setattr(tiled_matmul, "choose_tiling", lambda problem, **_: tiling._tilings(problem)[0])
    monkeypatch.setattr(split_matmuls, "choose_parts", lambda *_: 1)
    x, y = half(104, 264), half(264, 72)
    plan = pc.compile(Function(torch.mm), (x, y), placement="cuda:0")
    assert b"wgmma" in plan.images[-1]
    for standin.driver.architecture in (80, 90):
        with pc.load(plan) as run:
            assert_matches(run(x, y), x @ y, BF16)


def test_rows_and_depths_that_vary(standin, monkeypatch):
    monkeypatch.setattr(tiled_matmul, "ENOUGH_BLOCKS", 2)  # so that small calls reach every tiling

    def products(x, weight):
        return (x @ weight).relu(), x.T @ x

    weight, rows = half(16, 24), torch.export.Dim("rows", min=1, max=20000)
    example = half(9, 16), weight
    plan = pc.compile(Function(products), example, placement="cuda:0", dynamic_shapes=(({0: rows}, None),))
    assert kinds_of(plan) == ["matmul", "matmul", "rows"]  # which adds up the parts of the second
    with pc.load(plan) as run:
        for count in (150, 1, 70):
            x = half(count, 16)
            assert_matches(run(x, weight), products(x, weight), BF16)


@pytest.mark.parametrize("name", ["few-rows-int4", "tiled-matmuls-int4"])
def test_blocks_are_unpacked_in_the_matmul(name):
    case = gpu_cases.KERNELS[name]
    plan, (model, _) = case.compile("sm_90"), case.build()
    (used,) = footprints(plan.manifest).values()
    assert kinds_of(plan).count("matmul") == 2 and used.total - used.weights < model.parts.gate.weight.nbytes
    assert (b"mma.sync" in plan.images[-1]) == name.startswith("tiled")
