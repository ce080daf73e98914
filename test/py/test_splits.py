"""Ops on split and partial values: the answer is the single-device one, and splits go through without gathering."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compare
import placedc as pc
from placed_models import Batch, Case, Model, check, distinct, weight

INF = float("inf")


def summed(fn):
    """`fn` of a partial sum."""
    return lambda x, *rest: fn(x.sum(0), *rest)


def answers_on_a_line():
    rising, halves = torch.arange(21.0).reshape(3, 7), torch.tensor([[0.6, 1.0], [0.6, -1.0], [0.0, 0.0]])
    product = [(distinct(5, 7), "S1"), (distinct(7, 4), "S0")]
    return {
        "mean of uneven shards": Case(torch.mean, [(distinct(7) ** 2, "S0")]),
        "mean with an empty shard": Case(torch.mean, [(torch.tensor([3.0, 8.0]), "S0")]),
        "variance": Case(lambda x: x.var(1), [(distinct(3, 7), "S1")]),
        "extremes with empty shards": Case(lambda x: (x.max(), (-x).min()), [(torch.tensor([-3.0, -8.0]), "S0")]),
        "product": Case(torch.prod, [(torch.arange(1.0, 6), "S0")]),
        "any and all": Case(lambda x: (x.any(1), x.all(1)), [(rising >= 13, "S1")]),
        "sum plus a number": Case(summed(lambda y: (y + 5, 5 - y, y * 2 + 1)), [(distinct(7, 2), "S0")]),
        "sum times infinity": Case(summed(torch.mul), [(torch.eye(3)[:, :2], "S0"), (torch.tensor([INF, -INF]), "B")]),
        "sum over zero": Case(summed(lambda y: (y / 0, y * INF)), [(torch.eye(3)[:, :2], "S0")]),
        "sum cast": Case(summed(lambda y: (y.int(), y.bool())), [(halves, "S0")]),
        "integer sum divided": Case(summed(lambda y: y.div(2, rounding_mode="trunc")), [(torch.ones(3).long(), "S0")]),
        "sum padded": Case(summed(lambda y: F.pad(y, (1, 2), value=4.0)), [(distinct(3, 2), "S0")]),
        "maximum of sums": Case(summed(torch.amax), [(distinct(5, 4), "S0")]),
        "sum of maxima": Case(lambda x: (x.amax(0).sum(), -x.amax(0)), [(distinct(5, 4), "S0")]),
        "contraction and relu": Case(lambda a, b: (a @ b).relu(), product),
        "contraction and bias": Case(lambda a, b, bias: torch.addmm(bias, a, b), [*product, (distinct(4), None)]),
        "contraction with empty shards": Case(torch.mm, [(distinct(3, 2), "S1"), (distinct(2, 3), "S0")]),
        "maximum in the last shard": Case(lambda x: tuple(x.max(1)), [(rising, "S1")]),
        "first of equal minima": Case(lambda x: tuple(x.min(1)), [(torch.tensor([[4.0, 3, 1, 2, 1, 1, 1]]), "S1")]),
        "nan is the maximum": Case(lambda x: tuple(x.max(0)), [(torch.tensor([1, INF, 0, torch.nan, 2]), "S0")]),
        "flatten rows": Case(torch.flatten, [(distinct(5, 3), "S0")]),
        "flatten columns": Case(torch.flatten, [(distinct(5, 3), "S1")]),
        "reshape across shards": Case(lambda x: x.reshape(5, 7), [(distinct(7, 5), "S0")]),
        "slices across a border": Case(lambda x: (x[1:4], x[::2], x[4], x.flip(0)), [(distinct(7), "S0")]),
        "concatenation": Case(lambda a, b: torch.cat([a, b, a]), [(distinct(5), "S0"), (distinct(2), "S0")]),
        "expand split": Case(lambda x: (x.expand(2, 5, 4), x.expand(-1, 4)), [(distinct(5, 1), "S0")]),
        "expand the split dimension": Case(lambda x: (x.expand(2, 5, 4), x.expand(-1, 4)), [(distinct(5, 1), "S1")]),
        "expand broadcast": Case(lambda x: (x.expand(2, 5, 4), x.expand(-1, 4)), [(distinct(5, 1), "B")]),
        "scan and sort": Case(lambda x: (x.cumsum(0), *x.sort(0)), [(distinct(7, 2), "S0")]),
        "no elements": Case(lambda x: (x.sum(0), x.T @ x, x + 1), [(torch.zeros(0, 3), "S0")]),
    }


def answers_on_a_square():
    return {
        "concatenation": Case(lambda a, b: torch.cat([a, b]), [(distinct(5), "S0,B"), (distinct(3), "S0,B")]),
        "equal concatenation": Case(lambda a, b: torch.cat([a, b]), [(distinct(5), "S0,S0"), (distinct(5), "B,S0")]),
        "two axes on one dimension": Case(lambda x: (x.flatten(), x.mean(0), x.argmax(0)), [(distinct(6, 3), "S0,S0")]),
        "two axes on merged dimensions": Case(torch.flatten, [(distinct(5, 3), "S0,S1")]),
        "crossed operands": Case(torch.sub, [(distinct(5, 3), "S0,S1"), (distinct(5, 3), "S1,S0")]),
        "blocked matmul": Case(lambda a, b: (a @ b).relu(), [(distinct(5, 7), "S0,S1"), (distinct(7, 3), "S1,S0")]),
        "partials of two kinds": Case(lambda x: x.sum(0).amax(), [(distinct(5, 3), "S0,S1")]),
        "rows cut twice": Case(F.embedding, [(torch.arange(7).flip(0), None), (distinct(7, 2), "S0,S0")]),
    }


def going_through():
    """With the most that may move for each, in elements of 4 bytes. A gather of the split operand would be 100s."""
    wide, ids = [(torch.randn(2, 301), "S1")], torch.tensor([0, 150, 300, 150])
    all_reduce = 2 * (3 - 1)
    return {
        "embedding rows": (Case(F.embedding, [(ids, None), (distinct(301, 2), "S0")]), 8 * all_reduce),
        "written rows": (Case(lambda x, i: x.index_fill(0, i, 1), [(distinct(301, 2), "S0"), (ids, None)]), 0),
        "softmax": (Case(lambda x: x.softmax(1), wide), 2 * 2 * all_reduce),
        "log softmax": (Case(lambda x: x.log_softmax(1), wide), 2 * 2 * all_reduce),
        "layer norm": (Case(lambda x: F.layer_norm(x, [301]), wide), 3 * 2 * all_reduce),  # its mean is an f64
        "rms norm": (Case(lambda x: F.rms_norm(x, [301]), wide), 2 * all_reduce),
        "argmax": (Case(lambda x: x.argmax(1), wide), 3 * 2 * all_reduce),
        "cross entropy": (Case(F.cross_entropy, [*wide, (torch.tensor([300, 7]), None)]), 3 * 2 * all_reduce),
        "merged with what follows": (Case(lambda x: x.flatten(0, 1) + 1, [(distinct(7, 5, 4), "S0")]), 0),
        "merged with what precedes": (Case(lambda x: x.flatten(0, 1) + 1, [(distinct(7, 5, 4), "S1")]), 0),
        "merged and divided": (Case(lambda x: x.flatten().relu().reshape(7, 20), [(distinct(7, 5, 4), "S0")]), 0),
        "divided evenly": (Case(lambda x: x.reshape(6, 4, 5).sum(1), [(distinct(24, 5), "S0")]), 0),
        "sums of partials": (Case(lambda x: (x.sum(1) * 2 - x.abs().sum(1)).sum(), wide), all_reduce),
    }


@cache
def batch_of(cases, placement):
    torch.manual_seed(0)
    return Batch({name: case if isinstance(case, Case) else case[0] for name, case in cases().items()}, placement)


@pytest.mark.parametrize("name", answers_on_a_line())
@pytest.mark.parametrize("ranks", ["0,1", "2,0,1", "0,1,2,3"])
@pytest.mark.sampled("device", "ranks")
def test_answers_on_a_line(device, ranks, name):
    batch_of(answers_on_a_line, f"{device}:{ranks}").check(name)


@pytest.mark.parametrize("name", answers_on_a_square())
def test_answers_on_a_square(device, name):
    batch_of(answers_on_a_square, f"{device}:0,1/2,3").check(name)


@pytest.mark.parametrize("name", going_through())
def test_splits_go_through(device, name):
    batch = batch_of(going_through, f"{device}:0,1,2")
    batch.check(name)
    assert sum(boxing.bytes for boxing in batch.boxings(name)) <= 4 * going_through()[name][1], batch.boxings(name)


@pytest.mark.parametrize("ranks", ["0,1", "0,1,2"])
@pytest.mark.parametrize(("heads", "groups"), [(4, 4), (9, 3)])
@pytest.mark.sampled("device", "ranks", "heads")
def test_attention_is_split_by_head(device, ranks, heads, groups):
    """Equal thirds come from one fused weight, and grouped heads from three."""

    def attend(self, x):
        parts = (x @ self.qkv).chunk(3, -1) if heads == groups else (x @ self.q, x @ self.k, x @ self.v)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2) @ self.out

    widths = {"qkv": 3 * heads} if heads == groups else {"q": heads, "k": groups, "v": groups}
    model = Model(attend, out=weight(4 * heads, 6), **{name: weight(6, 4 * n) for name, n in widths.items()})
    plan = check(model, torch.randn(2, 5, 6), placement=f"{device}:{ranks}", sbp=dict.fromkeys(widths, "S1"))
    assert [boxing.kind for boxing in plan.boxings] == ["all-reduce"]


@pytest.mark.parametrize("ids", [None, "S0,B"])
def test_a_split_table_beside_a_whole_one(device, ids):
    model = Model(
        lambda self, x: self.words(x) + self.places(torch.arange(4)),
        words=nn.Embedding(10, 8),
        places=nn.Embedding(4, 8),
    )
    sbp = {"words.weight": "B,S0", "places.weight": "B,B", **({"x_0": ids} if ids else {})}
    plan = check(model, torch.arange(12).reshape(3, 4) % 10, placement=f"{device}:0,1/2,3", sbp=sbp)
    assert plan.weight_bytes == dict.fromkeys(range(4), (5 + 4) * 8 * 4)


@pytest.mark.parametrize("is_state", [False, True])
def test_an_sbp_in_the_options_is_for_the_default_mesh(device, is_state):
    def forward(self):
        if is_state:
            self.w.add_(1)
        return pc.to_global(self.w * 2, f"{device}:4,5", "S0"), pc.to_global(self.w, f"{device}:4")

    check(Model(forward, w=distinct(5, 3)), placement=f"{device}:0,1/2,3", sbp={"w": "S0,S1"}, calls=2)


def test_rows_that_each_look_into_themselves_need_no_boxing(device):
    def own_rows(x, i):
        rows = torch.arange(len(x))
        return x[rows, i], x[rows[:, None], torch.arange(3)]

    def other_rows(x, i):
        return x[torch.arange(7).flip(0), i], x[torch.arange(6), i[:6]], x[torch.arange(7), i[:, None]]

    inputs, options = (
        [torch.randn(7, 5, 2), torch.randint(-5, 5, (7,))],
        {"placement": f"{device}:0,1,2", "sbp": {"*": "S(0)"}},
    )
    assert compare.check(own_rows, inputs, **options).boxings == []
    compare.check(other_rows, inputs, **options)
