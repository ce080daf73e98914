"""Global tensors outside a plan, and shards inside one."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from placed_models import Batch, Case, Model, assert_matches, check, distinct, whole_of

WHOLE = np.arange(15, dtype=np.float32).reshape(5, 3) - 7
LAYOUTS = [("cpu:0", "B"), ("cpu:1,2", "S0"), ("cuda:0,1,2,3", "S1"), ("cuda:0,1", "P"), ("cpu:0,1/2,3", "P(max),S0")]


@pytest.mark.parametrize(("source", "target"), list(itertools.product([*LAYOUTS, None], LAYOUTS)))
def test_a_copy_takes_the_values_and_keeps_the_layout(source, target):
    tensor, other = pc.global_tensor(WHOLE * 0, *target), pc.global_tensor(WHOLE, *source) if source else WHOLE
    assert tensor.copy_(other).layout == pc.Layout.of(*target, WHOLE.shape)
    assert (whole_of(tensor) == WHOLE).all() and (tensor.numpy() == WHOLE).all()
    assert source is None or (whole_of(other.to_global(*target)) == WHOLE).all()


@pytest.mark.parametrize(("other", "message"), [(WHOLE.T, "shape"), (WHOLE.astype(float) / 3, "without loss")])
def test_a_copy_that_does_not_fit_is_refused(other, message):
    with pytest.raises(pc.InputError, match=message):
        pc.global_tensor(WHOLE, "cpu:0,1", "S0").copy_(other)


@pytest.mark.parametrize(
    ("values", "sbp", "shown"),
    [
        (np.arange(3), "S(0)", "[0, 1, 2]"),
        (np.arange(3), "B", "[0, 1, 2]"),
        (np.arange(3), "P(sum)", "[0, 1, 2]"),
        (np.arange(100_000), "S(0)", "..., 99997, 99998, 99999]"),
        (np.zeros((0, 2)), "S(1)", "[], shape=(0, 2)"),
    ],
)
def test_a_tensor_prints_its_values_and_its_layout(values, sbp, shown):
    text = repr(pc.global_tensor(values, "cpu:0,1", sbp))
    assert shown in text and "cpu:0,1" in text and sbp in text and len(text) < 200


@pytest.mark.parametrize("expects", ["S0", "S1", "B"])
def test_each_ranks_rows_become_an_input(device, expects):
    mesh = pc.placement(device, [1, 0, 2])
    rows = pc.from_local({1: WHOLE[:2], 0: WHOLE[2:4], 2: WHOLE[4:]}, mesh, "S0")
    with pc.load(pc.compile(Model(lambda _, x: x.cumsum(0)), WHOLE, placement=mesh, sbp={"x_0": expects})) as run:
        assert (run(rows) == WHOLE.cumsum(0)).all()
        assert (run(run.sharded(rows)) == WHOLE.cumsum(0).cumsum(0)).all()


@pytest.mark.parametrize(
    ("shards", "sbp", "message"),
    [
        ({0: WHOLE[:2], 1: WHOLE[2:]}, "S0", "the first ranks hold one more"),
        ({0: WHOLE, 2: WHOLE}, "S0", "ranks"),
        ({0: WHOLE, 1: -WHOLE}, "B", "must hold the same values"),
    ],
)
def test_shards_that_are_no_tensor_are_refused(shards, sbp, message):
    with pytest.raises(pc.InputError, match=message):
        pc.from_local(shards, "cpu:0,1", sbp)


def test_a_plan_tells_where_its_inputs_and_outputs_are(device):
    here, there = f"{device}:0,1", f"{device}:2,3/4,5"

    def forward(_, x, y):
        return {"near": x + y, "far": pc.to_global(x, there, "S1,P")}

    plan = pc.compile(Model(forward), (WHOLE, WHOLE), placement=here, sbp={"x_0": "S0"})
    rows, far = pc.Layout.of(here, "S0", WHOLE.shape), pc.Layout.of(there, "S1,P", WHOLE.shape)
    assert plan.input_layouts == {"x_0": rows, "x_1": rows}
    assert plan.output_layouts == {"near": rows, "far": far}
    with pc.load(plan) as run:
        assert {name: tensor.layout for name, tensor in run.sharded(WHOLE, WHOLE).items()} == plan.output_layouts


@pytest.mark.parametrize("ranks", [[0, 1], [2, 0, 1]])
def test_local_map_sees_each_ranks_shard(device, ranks):
    mesh, x = pc.placement(device, ranks), distinct(7, 2)
    shards = x.tensor_split(len(ranks))

    def mapped(fn, out_sbp, in_sbp="S0"):
        return pc.local_map(fn, mesh, in_sbp, out_sbp)

    expected = {
        "reduced twice": (
            lambda x: mapped(lambda s: s.amax(0, True), "S0")(x).sum(),
            sum(s.amax(0) for s in shards).sum(),
        ),
        "concatenated": (mapped(lambda s: s.cumsum(0), "S0"), torch.cat([s.cumsum(0) for s in shards])),
        "added": (mapped(lambda s: s.amin(0), "P"), sum(s.amin(0) for s in shards)),
        "largest": (mapped(lambda s: s.sum(0), "P(max)"), torch.stack([s.sum(0) for s in shards]).amax(0)),
        "whole on each": (mapped(lambda s: s[:1] + 1, "S0", "B"), (x[:1] + 1).expand(len(ranks), 2)),
        "terms of a sum": (lambda x: mapped(torch.abs, "P", "P")(x.sum(0)), x.sum(0).abs()),
    }
    given = ["S0", "S1", "B", "S0", "S0", "S0"]
    batch = Batch(
        {name: Case(fn, [(x, sbp)]) for (name, (fn, _)), sbp in zip(expected.items(), given, strict=True)}, mesh
    )
    for name, (_, value) in expected.items():
        batch.check(name)
        assert_matches(batch.results[name], value, 0, name)


def test_local_map_on_a_square_with_a_weight_inside(device):
    def forward(self, x):
        return pc.local_map(lambda s: s.flip(0) * self.scale, f"{device}:0,1/2,3", "S0,S1", "S0,S1")(x) + x

    check(Model(forward, scale=torch.tensor(3.0)), distinct(5, 3), placement=f"{device}:0,1")


def test_values_on_different_placements_cannot_meet():
    model = Model(lambda _, x: pc.to_global(x, "cpu:0,1") + pc.to_global(x, "cpu:2"))
    with pytest.raises(pc.CompileError, match=r"test_global_values.py:\d+: .* cpu:0,1 and cpu:2"):
        pc.compile(model, WHOLE)


def test_a_shard_and_a_global_value_cannot_meet():
    model = Model(lambda _, x, y: pc.local_map(lambda shard: shard + y, "cpu:0,1", "S0", "S0")(x))
    with pytest.raises(pc.CompileError, match=r"global value on cpu:0,1 with a shard on cpu:0"):
        pc.compile(model, (WHOLE, WHOLE[0]), placement="cpu:0,1")


def test_a_tied_weight_cannot_have_two_layouts():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    with pytest.raises(pc.CompileError, match=r"`0.weight` and `1.weight`, which are tied.*S\(0\).*S\(1\)"):
        pc.compile(model, WHOLE, placement="cpu:0,1", sbp={"0.weight": "S0", "1.weight": "S1"})
