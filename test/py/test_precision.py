"""Weights stored as bf16 or int8, against PyTorch with the same rounded weights."""

import copy

import pytest
import torch
from torch import nn

import placedc as pc
from compare import Function, assert_matches, check


class Model(nn.Module):
    """A tied table, an odd depth, a depth of several blocks, and a convolution."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(101, 34)
        self.up, self.down, self.conv = nn.Linear(34, 1667), nn.Linear(1667, 1802), nn.Conv1d(1802, 34, 3, padding=1)

    def forward(self, ids):
        hidden = self.down(self.up(self.table(ids)).tanh()).relu()
        return self.conv(hidden.mT).mT @ self.table.weight.T


def rounded(model, precision):
    """The model that the plan stands for. With bf16, what goes into a matmul is rounded too."""
    model = copy.deepcopy(model).requires_grad_(False)
    for layer in model.children():
        scale = layer.weight.abs().flatten(1).amax(1).reshape(-1, *[1] * (layer.weight.ndim - 1)) / 127
        layer.weight.copy_(layer.weight.bfloat16() if precision == "bf16" else (layer.weight / scale).round() * scale)
    return model


@pytest.mark.parametrize(("precision", "tolerance", "size"), [("int8", 1e-5, 1), ("bf16", 1e-2, 2)])
@pytest.mark.parametrize("sbp", [{}, {"table.weight": "S(0)", "up.weight": "S(0)", "down.weight": "S(1)"}])
@pytest.mark.sampled("device", "sbp")
def test_narrow_weights(device, precision, tolerance, size, sbp, tmp_path):
    model, other, inputs = Model(), Model(), {"one": torch.tensor([[100]]), "many": torch.randint(101, (2, 7))}
    options = {"placement": pc.placement(device, range(3 if sbp else 1)), "sbp": sbp, "precision": precision}
    plan = pc.compile(model, entries={name: ((ids,), {}) for name, ids in inputs.items()}, **options)
    assert plan.weight_bytes[0] < 1.02 * size * sum(weight.numel() for weight in model.parameters())
    plan.save(tmp_path / "bare.plan", weights=False)
    for source, weights, original in ((plan, None, model), (tmp_path / "bare.plan", other.state_dict(), other)):
        expected = rounded(original, precision)
        with pc.load(source, weights=weights) as run:
            for ids in inputs.values():
                assert_matches(run(ids), expected(ids), tolerance)
            assert_matches(dict(sorted(run.state_dict().items())), dict(sorted(expected.state_dict().items())), 1e-6)


@pytest.mark.parametrize("cpu", ["native", "x86-64-v3"])
def test_bf16_products_are_summed_and_kept_in_f32(cpu):
    model = nn.Linear(3002, 70).requires_grad_(False)
    model.weight.copy_(model.weight.bfloat16())
    check(model, [torch.randn(13, 3002).bfloat16().float()], 1e-5, precision="bf16", cpu=cpu)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-2), ("int8", 4e-2)])
@pytest.mark.sampled("device", "precision")
def test_a_model_stored_in_bf16(device, precision, tolerance):
    check(Model().bfloat16(), [torch.randint(101, (2, 7))], tolerance, placement=f"{device}:0", precision=precision)


def test_what_cannot_be_narrowed_is_refused():
    model = nn.Linear(2, 2).requires_grad_(False)
    with pytest.raises(pc.CompileError, match="`precision` must be"):
        pc.compile(model, (torch.ones(2),), precision="fp4")
    model.weight[0, 0] = torch.inf
    with pytest.raises(pc.CompileError, match="weight holds an infinity"):
        pc.compile(model, (torch.ones(2),), precision="int8")


@pytest.mark.parametrize(
    ("rows", "ranks", "sbp", "microbatches"),
    [(8, "0,1", "S0", 1), (1, "0,1/2,3", "S0,S0", 1), (2, "0", "B", 2), (8, "0,1", "S0", 2)],
)
def test_the_parts_of_an_f16_sum_may_exceed_f16(device, rows, ranks, sbp, microbatches):
    """The first and the last term of each sum cancel, and each alone is 90000."""

    def forward(x, w):
        product = x.T @ w
        return (product + x.T.flip(0) @ w).T, product.relu()

    x, w = torch.randint(-3, 4, (8, rows)).half(), torch.randint(-3, 4, (8, 16)).half()
    x[0], x[-1], w[0], w[-1] = 300, 300, 300, -300
    options = {"placement": f"{device}:{ranks}", "sbp": {"*": sbp}, "microbatches": microbatches}
    with pc.load(pc.compile(Function(forward), (x, w), **options)) as run:
        assert_matches(run(x, w), [y.half() for y in forward(x.float(), w.float())], 0)
