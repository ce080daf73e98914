"""Changes of layout, through compiled code."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import placedc as pc
from placed_models import Batch, Case, Model, check, distinct, layouts_on, lopsided_shards, plain_sbps, whole_of
from placedc.layout import Split
from placedc.layout.routes import moved_elements
from test_routes import PARTIALS, check_routes, expected_elements


def check_boxings(shape, pairs, and_back=False):
    """One plan takes a tensor in each source layout, with lopsided partials, to its target."""

    def move(_, *inputs):
        there = [pc.to_global(x, target.placement, target.sbp) for x, (_, target) in zip(inputs, pairs, strict=True)]
        # Negated on the way, or else the compiler would see that it has the answer already.
        back = (pc.to_global(-y, source.placement, source.sbp) for y, (source, _) in zip(there, pairs, strict=True))
        return there, list(back) if and_back else []

    rng, wholes = np.random.default_rng(0), [distinct(*shape) for _ in pairs]
    sbp = {f"x_{number}": source.sbp for number, (source, _) in enumerate(pairs)}
    plan = pc.compile(Model(move), wholes, placement=pairs[0][0].placement, sbp=sbp)
    inputs = [
        pc.from_local(lopsided_shards(whole.numpy(), source, rng), source.placement, source.sbp, shape)
        for whole, (source, _) in zip(wholes, pairs, strict=True)
    ]
    with pc.load(plan) as run:
        there, back = run.sharded(*inputs)
    for number, (source, target) in enumerate(pairs):
        expected = wholes[number].numpy()
        assert there[number].layout == target and (whole_of(there[number]) == expected).all(), (source, target)
        if and_back:
            assert back[number].layout == source and (whole_of(back[number]) == -expected).all(), (target, source)
    return sum(boxing.bytes for boxing in plan.boxings)


def covering_pairs(sources, targets):
    """Each layout of either list at least once."""
    count, rng = max(len(sources), len(targets)), random.Random(0)
    sides = (itertools.cycle(rng.sample(layouts, len(layouts))) for layouts in (sources, targets))
    return list(itertools.islice(zip(*sides, strict=True), count))


@pytest.mark.parametrize(("source", "target"), [("0,1,2", "0,1,2"), ("0,1", "2,3,4"), ("2,0,1", "1,3"), ("1", "0,1")])
@pytest.mark.sampled("device", "source")
def test_every_pair_of_layouts_on_lines_of_ranks(device, source, target):
    shape = (7, 5)
    pairs = list(itertools.product(*(layouts_on(f"{device}:{x}", shape, plain_sbps(2)) for x in (source, target))))
    assert check_boxings(shape, pairs) == 4 * sum(moved_elements(shape, *pair) for pair in pairs)


@pytest.mark.parametrize("target", ["0,1,2", "3,4"])
@pytest.mark.sampled("device", "target")
def test_a_plan_reports_the_bytes_of_the_table(device, target):
    shape = (6, 3)
    sources = layouts_on(f"{device}:0,1,2", shape, plain_sbps(2))
    pairs = list(itertools.product(sources, layouts_on(f"{device}:{target}", shape, plain_sbps(2, ()))))
    assert check_boxings(shape, pairs) == 4 * sum(expected_elements(shape, *pair) for pair in pairs)


@pytest.mark.parametrize(
    ("source", "target", "shape", "sbps"),
    [
        ("0,1/2,3", "0,1/2,3", (7, 5), plain_sbps(2)),
        ("0,1/2,3/4,5", "7,6/9,8", (7, 5), plain_sbps(2)),
        ("3,1/0,2", "2,0,1", (24,), [Split(0), Split(0, 2), Split(0, 3, 2), Split(0, 1, 4)]),
        ("0,1/2,3", "1,2,4", (5,), [Split(0), *PARTIALS]),
        ("0,1/2,3", "0,1,2", (1, 2), [pc.partial_sum, Split(0), Split(1)]),
        ("0,1,2", "1,0", (), [pc.broadcast, *PARTIALS]),
    ],
    ids=["one mesh", "disjoint meshes", "outer and unit", "max and min", "empty shards", "scalar"],
)
@pytest.mark.sampled("device", "target")
def test_every_layout_as_a_source_and_as_a_target(device, source, target, shape, sbps):
    check_boxings(shape, covering_pairs(*(layouts_on(f"{device}:{x}", shape, sbps) for x in (source, target))))


@pytest.mark.parametrize("ranks", ["0,1,2", "0,1/2,3/4,5", "0,1,2,3"])
@pytest.mark.sampled("device", "ranks")
def test_four_dimensions_go_to_a_square_mesh_and_back(device, ranks):
    shape = (4, 4, 4, 4)
    ours, square = (layouts_on(f"{device}:{x}", shape, plain_sbps(4)) for x in (ranks, "0,1/2,3"))
    check_routes(shape, ours, square)
    check_routes(shape, square, ours)
    check_boxings(shape, covering_pairs(ours, square)[::4], and_back=True)


def test_a_second_axis_joins_the_split_of_a_dimension(device):
    shape, mesh = (7, 3), f"{device}:0,1/2,3"
    twice = pc.Layout.of(mesh, "S0,S0", shape)
    pairs = [(pc.Layout.of(mesh, sbp, shape), twice) for sbp in ("S0,P", "B,S0", "S0,B", "P,S0")]
    check_boxings(shape, pairs, and_back=True)


def test_rows_become_columns(device):
    shape = (5, 4, 3)
    pair = tuple(pc.Layout.of(f"{device}:0,1", sbp, shape) for sbp in ("S0", "S1"))
    assert check_boxings(shape, [pair]) == 4 * math.prod(shape) // 2


def test_a_value_on_one_rank_moves_to_two_and_back(device):
    def travel(_, x):
        return pc.to_global(pc.to_global(x + 1, f"{device}:0,1", "S0") * 2, f"{device}:0") - x

    plan = check(Model(travel), distinct(5, 3), placement=f"{device}:0")
    assert [(boxing.kind, boxing.bytes) for boxing in plan.boxings] == [("transfer", 2 * 3 * 4)] * 2


def test_equal_boxings_are_shared_and_chains_collapse(device):
    def through(*layouts):
        def chain(x):
            for ranks, sbp in layouts:
                x = pc.to_global(x, f"{device}:{ranks}", sbp)
            return x

        return chain

    def by_three_users(x):
        return x.relu(), x.abs(), pc.to_global(x, sbp="B") + 1

    expected = {
        "three users": (by_three_users, "P", ["all-reduce"]),
        "gather and slice": (through(("0,1", "B"), ("0,1", "S1")), "S0", ["all-to-all"]),
        "reduce and slice": (through(("0,1", "B"), ("0,1", "S0")), "P", ["reduce-scatter"]),
        "round trip": (through(("0,1", "S1"), ("2", "B"), ("0,1", "S0")), "S0", []),
        "detour": (through(("2", "B"), ("3,4", "S0")), "S1", ["transfer"]),
    }
    batch = Batch({name: Case(fn, [(distinct(6, 4), sbp)]) for name, (fn, sbp, _) in expected.items()}, f"{device}:0,1")
    for name, (_, _, kinds) in expected.items():
        batch.check(name)
        assert [boxing.kind for boxing in batch.boxings(name)] == kinds, name


def test_replicas_of_a_sum_agree_bit_for_bit_and_follow_the_order_of_the_mesh(device):
    mesh = pc.placement(device, [2, 0, 3, 1])
    terms = {rank: (torch.randn(1001) * 10.0**rank).numpy() for rank in mesh.ranks}
    model = Model(lambda _, x: pc.to_global(x, sbp="B"))
    with pc.load(pc.compile(model, torch.zeros(1001), placement=mesh, sbp={"x_0": "P"})) as run:
        assert (whole_of(run.sharded(pc.from_local(terms, mesh, "P"))) == sum(terms.values())).all()


def test_memory_that_peers_read_is_not_reused_too_soon(device):
    def churn(_, x):
        for step in range(6):
            x = pc.to_global((x.cumsum(step % 2) % 7).flip(0), sbp=f"S{step % 2}")
        return x

    calls = 30 if device == "cpu" else 3  # the stand-in runs each call in the same order
    check(Model(churn), distinct(301, 157) % 7, placement=f"{device}:0,1,2", calls=calls, threads=6, tolerance=0)


def test_small_terms_of_a_16_bit_sum_are_not_lost(device):
    a, b = torch.tensor([[256.0, 1, 1, -256]]).bfloat16(), torch.ones(4, 1).bfloat16()
    check(Model(lambda _, a, b: a @ b), a, b, placement=f"{device}:0,1,2,3", sbp={"x_0": "S1"}, tolerance=0)
