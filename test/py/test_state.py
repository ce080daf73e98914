"""Buffers and inputs that a model changes in place."""

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from compare import Function
from placed_models import Model, assert_matches, check, distinct


def swap(s, x, i):
    old = s.a.clone()
    s.a.copy_(s.b)
    s.b.copy_(old)
    return s.a - s.b * 2


def transpose_in_place(s, x, i):
    s.a.copy_(s.a.T.clone())
    s.b.copy_(s.b.roll(1, 0) + s.b.flip(1))
    return s.b.sum()


def old_and_new(s, x, i):
    old = s.a.clone()
    s.a[i] = x[:3]
    return old, s.a.clone(), old + s.a


def updates_from_itself(s, x, i):
    s.a.index_add_(0, i, s.a[2:].clone())
    s.b[i] = s.b[:3].clone()
    return s.a * 1


def scatter_that_is_not_kept(s, x, i):
    trial = s.a.index_put([i], x[:3])
    s.a.add_(1)
    s.b.copy_(trial.index_add(0, i, x[2:]))
    return trial


def scatter_into_the_other(s, x, i):
    new = s.a.index_put([i], x[:3])
    s.a.copy_(s.b)
    s.b.copy_(new)
    return x.index_fill(0, i, 2), x + 1


def one_value_everywhere(s, x, i):
    new = s.a + x
    s.a.copy_(new)
    s.b.copy_(new)
    return new, new


def trade_with_the_input(s, x, i):
    old = s.a.clone()
    s.a.copy_(x)
    x.copy_(old + 1)
    return old


def through_views(s, x, i):
    s.a.add_(1)
    s.a.view(-1)[7:13].mul_(2)
    s.b.diagonal().add_(s.a[1])
    s.b[:, 2] = s.b.sum(1)
    return s.a[1:3].clone()


HAZARDS = [
    swap,
    transpose_in_place,
    old_and_new,
    updates_from_itself,
    scatter_that_is_not_kept,
    scatter_into_the_other,
    one_value_everywhere,
    trade_with_the_input,
    through_views,
]


@pytest.mark.parametrize(("ranks", "a", "b"), [("0", "B", "B"), ("0,1", "S0", "S0"), ("1,2,0", "S1", "P")])
def test_old_values_are_read_before_they_are_overwritten(device, ranks, a, b):
    parts = nn.ModuleDict({fn.__name__: Model(fn, a=distinct(5, 5), b=distinct(5, 5)) for fn in HAZARDS})
    model = Model(lambda s, i, *xs: [part(x, i) for part, x in zip(s.parts.values(), xs, strict=True)], parts=parts)
    inputs = torch.tensor([4, 0, 2]), *(distinct(5, 5) for _ in HAZARDS)
    check(model, *inputs, placement=f"{device}:{ranks}", sbp={"*.a": a, "*.b": b}, calls=3, tolerance=0)


@pytest.mark.parametrize(("ranks", "rows"), [("0,1", 3), ("0,1,2", 4000)])
def test_inputs_are_changed_in_place(device, ranks, rows):
    def change(_, matrix, vector, short, long):
        matrix += vector
        long[:3] = short
        return long[1:3] * 2

    inputs = distinct(rows, 5), distinct(5), distinct(3), distinct(4)
    sbp = {"x_0": "S1", "x_1": "B", "x_2": "B", "x_3": "S0"}
    check(Model(change), *inputs, placement=f"{device}:{ranks}", sbp=sbp, calls=2, tolerance=0)


def test_a_state_that_two_placements_use(device):
    def forward(self, x):
        there = pc.to_global(x, f"{device}:2,3", "S0") + self.total
        self.total.add_(x)
        return there

    check(Model(forward, total=distinct(5)), distinct(5), placement=f"{device}:0,1", calls=3)


@pytest.mark.parametrize("size", [3, 20_000])
def test_results_belong_to_the_caller(device, size):
    def forward(self, x):
        self.count.add_(1)
        return self.count, x, x

    x = np.zeros(size, np.float32)
    with pc.load(pc.compile(Model(forward, count=torch.zeros(size)), x, placement=f"{device}:0,1")) as run:
        first, second = run(x), run(x + 5)
    assert (first[0] == 1).all() and (second[0] == 2).all() and (first[1] == 0).all()
    assert not np.shares_memory(first[1], x)


@pytest.mark.parametrize(("ranks", "sbp"), [("0", "B"), ("0,1,2", "S0"), ("0,1", "S1")])
def test_a_bad_index_writes_nothing_and_leaves_the_runner_usable(device, ranks, sbp):
    def write(self, place, row, divisor):
        self.cache[place] = row
        return self.cache.sum(0), self.cache[place // divisor]

    start, row, one = distinct(5, 2), torch.tensor([[70.0, 80.0]]), torch.tensor([1])
    model = Model(write, cache=start.clone())
    with pc.load(pc.compile(model, (one, row, one), placement=f"{device}:{ranks}", sbp={"cache": sbp})) as run:
        for bad in (5, -6, 2**32, -(2**63), 2**63 - 1):
            with pytest.raises(pc.InputError, match="out of range"):
                run(torch.tensor([bad]), row, one)
            assert_matches(run.state_dict()["cache"], start, 0)
        assert_matches(run(-one, row, one), model(-one, row, one), 0)
        with pytest.raises(pc.InputError, match="zero"):
            run(-one, row, one * 0)
        assert_matches(run(one, row, one), model(one, row, one), 0)


def test_a_failed_call_leaves_its_inputs_alone(device):
    x, place = distinct(4), torch.tensor([1, 9])
    plan = pc.compile(Model(lambda _, x, i: x.add_(1)[i]), (x, place % 4), placement=f"{device}:0,1", sbp={"x_0": "S0"})
    with pc.load(plan) as run, pytest.raises(pc.InputError):
        run(given := x.clone(), place)
    assert given.equal(x)


def test_state_moves_to_new_modules_under_another_layout(device):
    def make():
        def forward(self, x):
            self.seen.add_(x.sum(0))
            return self.second(self.first(x + self.seen).relu())

        return Model(forward, first=nn.Linear(5, 7), second=nn.Linear(7, 3), seen=torch.randn(5))

    x, model = torch.randn(4, 5), make()
    line = {"first.weight": "S0", "second.weight": "S1", "seen": "S0"}
    square = {"first.weight": "S1,S0", "second.weight": "S0,S0", "second.bias": "P,B", "seen": "B,S0"}
    with (
        pc.load(pc.compile(model, x, placement=f"{device}:0,1,2", sbp=line)) as old,
        pc.load(pc.compile(make(), x, placement=f"{device}:0,1/2,3", sbp=square)) as new,
    ):
        assert_matches(old(x), model(x))
        new.load_state_dict(old.state_dict())
        assert_matches(new(x), model(x))
        assert_matches(dict(sorted(new.state_dict().items())), dict(sorted(model.state_dict().items())))


@pytest.mark.parametrize("order", [1, -1])
def test_entries_that_want_different_layouts_share_one_state(device, order):
    def forward(self, x):
        x = pc.to_global(x, f"{device}:2,3", "S1") if len(x) == 3 else pc.to_global(x, sbp="S0")
        self.total.add_(x.sum(0))
        return x * self.scale + self.total

    model, inputs = Model(forward, scale=distinct(5), total=distinct(5)), [distinct(3, 5), distinct(4, 5)][::order]
    entries = {f"rows{len(x)}": ((x,), {}) for x in inputs}
    with pc.load(pc.compile(model, entries=entries, placement=f"{device}:0,1")) as run:
        for x in inputs * 2:
            assert_matches(run(x), model(x), 0)


def test_an_input_that_is_mutated_must_have_room_for_each_element():
    with pc.load(pc.compile(Function(lambda x: x.add_(1) * 2), (torch.ones(3),))) as run:
        for given, reason in ((torch.ones(1).expand(3), "expanded"), (np.broadcast_to(np.float32(1), 3), "read-only")):
            with pytest.raises(pc.InputError, match=reason):
                run(given)
