"""Weights are stored once, and what depends only on them is computed once."""

import pytest
import torch
from torch import nn

import placedc as pc
from placed_models import Model, assert_matches, check, distinct, weight


def steps_of(plan):
    """How many steps the first rank takes in each call, and how many values it has folded at load."""
    program = plan.manifest.entries[0].programs[0]
    return len(program.steps), len(program.init.results) if program.init else 0


@pytest.mark.parametrize("sbp", ["B", "S0", "S1"])
def test_a_shared_weight_is_stored_once_in_one_layout(device, sbp):
    model = nn.Sequential(nn.Embedding(128, 128), nn.Linear(128, 128, False), nn.ReLU(), nn.Linear(128, 128, False))
    model[1].weight = model[3].weight = model[0].weight
    plan = check(model, torch.tensor([127, 0, 64]), placement=f"{device}:0,1", sbp={"3.weight": sbp})
    assert len({shard.tensor for shard in plan.manifest.shards}) == 1
    assert sum(shard.stored_bytes for shard in plan.manifest.shards) == 128 * 128 * 4
    assert plan.weight_bytes == dict.fromkeys([0, 1], 128 * 128 * (4 if sbp == "B" else 2))


@pytest.mark.parametrize("ranks", ["0", "0,1/2,3"])
def test_a_captured_tensor_and_no_input(device, ranks):
    captured = torch.arange(-3, 4, dtype=torch.int32) * 2**24 + 1
    plan = pc.compile(Model(lambda _: (captured + 1, captured.float())), placement=f"{device}:{ranks}")
    with pc.load(plan) as run:
        assert_matches(run(), (captured + 1, captured.float()), 0)


@pytest.mark.parametrize(("ranks", "sbp"), [("0", "B"), ("0,1,2", "S0")])
@pytest.mark.parametrize(
    ("fn", "folded"),
    [
        (lambda s, x: x + (s.a.cumsum(1) * s.b).sin(), 1),
        (lambda s, x: x * (both := s.a.cumsum(1)).sin() + both.cos() * x - s.b.exp(), 3),
        (lambda s, x: (s.a.cumsum(1), x * s.a + s.b)[1], 0),
        (lambda s, x: x * s.a.cumsum(1) + s.a, 1),
    ],
    ids=["one result", "several", "none", "also as it is"],
)
def test_constant_subgraphs_run_at_load(device, ranks, sbp, fn, folded):
    x, (model, other) = torch.randn(7, 5), (Model(fn, a=weight(7, 5), b=weight(7, 5)) for _ in range(2))
    plan = check(model, x, placement=f"{device}:{ranks}", sbp={"a": sbp})
    assert steps_of(plan) == (1, folded)
    with pc.load(plan, weights=other.state_dict()) as run:
        assert_matches(run(x), other(x))
        run.load_state_dict(model.state_dict())
        assert_matches(run(x), model(x))


def test_folded_values_and_weights_may_be_results_and_be_scattered_into(device):
    def forward(self, i):
        doubled = self.w * 2
        return doubled, doubled[1:], self.w, doubled.index_add(0, i, self.w[:2]), self.w.index_add(0, i, doubled[:2])

    check(Model(forward, w=distinct(4, 3)), torch.tensor([3, 0]), placement=f"{device}:0,1", calls=2, tolerance=0)


def test_what_follows_a_boxing_of_weights_is_right(device):
    model = Model(lambda s, x: x + (s.a @ s.b).tanh(), a=weight(3, 5), b=weight(5, 3))
    check(model, torch.randn(3, 3), placement=f"{device}:0,1", sbp={"a": "S1", "b": "S0"})


@pytest.mark.parametrize(
    "grow", [lambda w, n: w.expand(n, -1), lambda w, n: w.repeat(n, 1).exp(), lambda w, n: w * torch.arange(n)[:, None]]
)
def test_an_expanded_weight_does_not_make_the_plan_larger(device, grow, tmp_path):
    model = Model(lambda s, x: x + grow(s.w, 1000), w=weight(256))
    plan = check(model, torch.randn(1000, 1), placement=f"{device}:0")
    plan.save(tmp_path / "plan")
    expanded = 1000 * 256 * 4
    assert (tmp_path / "plan").stat().st_size < expanded / 10
    # The result itself is one such tensor.
    assert plan.peak_bytes[0] - plan.weight_bytes[0] < expanded * 1.1
