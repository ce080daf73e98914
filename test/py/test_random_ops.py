"""Random and constant tensors are the same under every layout."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import placedc as pc
from placed_models import Model, layouts_on, plain_sbps, whole_of

SHAPE = (7, 5)
NUMBERS = "float64 float32 bfloat16 float16 int64 int32 int16 int8 uint8"
MATRICES = {
    "rand": lambda: torch.rand(SHAPE),
    "randint": lambda: torch.randint(-1000, 1000, SHAPE),
    "ones": lambda: torch.ones(SHAPE),
    "zeros": lambda: torch.zeros(SHAPE),
}
VECTORS = {
    "randn": lambda: torch.randn(37),
    "randperm": lambda: torch.randperm(37),
    "bernoulli": lambda: torch.bernoulli(torch.full([37], 0.5)),
    "dropout": lambda: F.dropout(torch.ones(37), 0.5),
}
TYPED = {
    **{
        f"{fn.__name__} {name}": lambda fn=fn, args=args, name=name: fn(*args, dtype=getattr(torch, name))
        for name in NUMBERS.split()
        for fn, args in ((torch.randperm, [37]), (torch.randint, [3, 100, [37]]))
    },
    **{f"rand {name}": lambda name=name: torch.rand(37, dtype=getattr(torch, name)) for name in NUMBERS.split()[:4]},
}


def created(makers, layouts, placement):
    """What two calls give, when each maker's tensor is created straight into its layout."""

    def create(_):
        return [pc.to_global(make(), x.placement, x.sbp) for make, x in zip(makers, layouts, strict=True)]

    plan = pc.compile(Model(create), placement=placement)
    with pc.load(plan, seed=7) as run:
        calls = [run.sharded(), run.sharded()]
    assert [tensor.layout for tensor in calls[0]] == layouts
    # Only the generator's key may travel.
    assert all(boxing.bytes <= 8 * 4 for boxing in plan.boxings)
    return [[whole_of(tensor) for tensor in call] for call in calls]


def compare_with_one_rank(placement, family):
    """By name, the results of the first and the second call under each layout."""
    makers, shape = {"matrices": (MATRICES, SHAPE), "vectors": (VECTORS, (37,)), "typed": (TYPED, (37,))}[family]
    layouts = layouts_on(placement, shape, plain_sbps(len(shape), ()))
    if family == "typed":
        layouts = layouts[-1:]
    names, alone = [name for name in makers for _ in layouts], f"{pc.placement(placement).device}:0"
    functions = [makers[name] for name in names]
    placed = created(functions, layouts * len(makers), placement)
    expected = created(functions, [pc.Layout.of(alone, "B", shape)] * len(names), alone)
    for got, wanted in zip(placed, expected, strict=True):
        for name, a, b in zip(names, got, wanted, strict=True):
            assert a.dtype == b.dtype and a.tobytes() == b.tobytes(), name
    return list(zip(names, *placed, strict=True))


@pytest.mark.parametrize("family", ["matrices", "vectors"])
@pytest.mark.parametrize("ranks", ["2,0,1", "0,1/2,3"])
def test_the_same_bits_under_every_layout(device, ranks, family):
    for name, first, second in compare_with_one_rank(f"{device}:{ranks}", family):
        if name in ("ones", "zeros"):
            assert (first == (name == "ones")).all()
        else:
            assert (first != second).any() and len(np.unique(first)) > 1, name
        assert name != "randperm" or sorted(first) == list(range(37))


def test_every_dtype(device):
    for name, first, _ in compare_with_one_rank(f"{device}:0,1", "typed"):
        kind, dtype = name.split()
        values, (low, high) = first.astype(float), {"rand": (0, 1), "randint": (3, 100), "randperm": (0, 37)}[kind]
        assert first.dtype.name == dtype and low <= values.min() and values.max() < high, name
        assert len(set(values)) >= (37 if kind == "randperm" else 20), name


def test_noise_is_fresh_for_each_op_call_and_load_unless_seeded(device):
    x = torch.full([4000], 5.0)
    model = Model(lambda _, x: (x + torch.randn_like(x), x + torch.randn_like(x)))
    plan = pc.compile(model, x, placement=f"{device}:0,1", sbp={"x_0": "S0"})

    def draws(seed):
        with pc.load(plan, seed=seed) as run:
            return torch.stack([*run(x), *run(x)])

    seeded = draws(1)
    assert seeded.equal(draws(1)) and not seeded.equal(draws(2)) and not draws(None).equal(draws(None))
    halves = seeded.reshape(8, -1)  # the shards
    assert (halves.mean(1) - 5).abs().max() < 0.1 and (halves.cov() - torch.eye(8)).abs().max() < 0.1


def test_a_draw_that_two_placements_use_is_one_draw(device):
    def forward(_):
        noise = torch.rand(9)
        return pc.to_global(noise, f"{device}:0,1", "S0"), pc.to_global(noise, f"{device}:2")

    with pc.load(pc.compile(Model(forward), placement=f"{device}:0")) as run:
        for _ in range(2):
            np.testing.assert_array_equal(*run())
