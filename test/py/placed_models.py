"""Small models made from functions, and comparisons of their plans with eager PyTorch."""

import copy
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import placedc as pc
from placedc import dtypes
from placedc.layout import Layout, Split, broadcast, partial_sum


class Model(nn.Module):
    """Calls `fn(self, *inputs)`. Keywords become parameters or submodules if they are such, and else buffers."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            (self.__setattr__ if isinstance(member, nn.Parameter | nn.Module) else self.register_buffer)(name, member)

    def forward(self, *x):
        return self.fn(self, *x)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def distinct(*shape):
    """Different whole numbers of both signs, so that sums are exact and a misplaced element shows."""
    size = int(np.prod(shape))
    return (torch.randperm(size) - size // 2).reshape(shape).float()


def assert_matches(got, expected, tolerance=1e-5, label=""):
    """Within `tolerance` of the largest finite value. Whatever is not a float must be equal."""
    (got, structure), (expected, expected_structure) = pytree.tree_flatten(got), pytree.tree_flatten(expected)
    assert structure == expected_structure, label
    for number, (a, b) in enumerate(zip(got, expected, strict=True)):
        is_close_enough = b.is_floating_point() and b.numel() and tolerance
        atol = tolerance * max(1, b.detach().nan_to_num(0, 0, 0).abs().max().item()) if is_close_enough else 0
        where = f"{label} result {number}"
        torch.testing.assert_close(
            torch.as_tensor(a), b, rtol=0, atol=atol, equal_nan=True, msg=lambda text, where=where: f"{where}: {text}"
        )


def check(model, *inputs, calls=1, tolerance=1e-5, threads=None, **options):
    """Compiles the model, and compares the results, the inputs and the state after each call. Gives the plan."""
    plan, eager = pc.compile(model, inputs, **options), copy.deepcopy(model)
    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    with pc.load(plan, threads=threads) as run, torch.no_grad():
        for call in range(calls):
            assert_matches(run(*ours), eager(*theirs), tolerance, f"call {call}")
            assert_matches(ours, theirs, tolerance, f"inputs after call {call}")
            state, expected = run.state_dict(), dict(eager.state_dict())
            assert_matches({key: state[key] for key in expected}, expected, tolerance, f"state after call {call}")
    return plan


class Case(NamedTuple):
    fn: Any
    inputs: list[tuple[torch.Tensor, Any]]  # each with its SBP, or None


class Batch:
    """Many cases in one plan, which takes far less time to compile than a plan for each."""

    def __init__(self, cases, placement):
        class Together(nn.ModuleDict):
            def forward(self, given):
                return {name: self[name](*given[name]) for name in self}

        self.cases = cases
        given = {name: [x for x, _ in case.inputs] for name, case in cases.items()}
        sbp = {
            f"given.{name}.{number}": layout
            for name, case in cases.items()
            for number, (_, layout) in enumerate(case.inputs)
            if layout is not None
        }
        model = Together({name: Model(lambda _, *x, fn=case.fn: fn(*x)) for name, case in cases.items()})
        self.plan = pc.compile(model, (given,), placement=placement, sbp=sbp)
        with pc.load(self.plan) as run:
            self.results = run(copy.deepcopy(given))

    def check(self, name, tolerance=1e-5):
        fn, inputs = self.cases[name]
        assert_matches(self.results[name], fn(*(x.clone() for x, _ in inputs)), tolerance, name)

    def boxings(self, name):
        return [boxing for boxing in self.plan.boxings if boxing.module == name]


def plain_sbps(rank, partials=(partial_sum,)):
    return [broadcast, *partials, *map(Split, range(rank))]


def layouts_on(placement, shape, sbps):
    """Every valid layout that has one of `sbps` on each mesh axis."""
    placement = pc.placement(placement)
    layouts = (Layout(placement, axes) for axes in itertools.product(sbps, repeat=len(placement.mesh)))
    return [x for x in layouts if x.fits(shape) and len({sbp for sbp in x.sbp if isinstance(sbp, pc.Partial)}) < 2]


def lopsided_terms(whole, combiner, count, rng):
    """Arrays that combine to `whole`, exactly if it holds whole numbers. No one of them has all of it."""
    if combiner == "sum" and whole.dtype != dtypes.BOOL:
        terms = [rng.integers(-9, 10, whole.shape).astype(whole.dtype) * (number + 1) for number in range(count - 1)]
        return [*terms, whole - sum(terms)]
    holder = rng.integers(count, size=whole.shape)
    if whole.dtype == dtypes.BOOL:
        return [np.where(holder == number, whole, combiner == "min") for number in range(count)]
    gaps = (rng.integers(1, 50, whole.shape).astype(whole.dtype) for _ in range(count))
    return [
        np.where(holder == number, whole, whole - gap if combiner == "max" else whole + gap)
        for number, gap in enumerate(gaps)
    ]


def held_positions(layout, shape, rank):
    """A rank's positions along each dimension, from the definition of a split and none of the compiler's geometry."""
    held = [np.arange(size) for size in shape]
    for sbp, ranks, position in zip(layout.sbp, layout.placement.mesh, layout.placement.coordinates[rank], strict=True):
        if isinstance(sbp, Split):
            blocks = held[sbp.dim].reshape(sbp.outer, len(held[sbp.dim]) // (sbp.outer * sbp.unit), sbp.unit)
            held[sbp.dim] = np.array_split(blocks, ranks, axis=1)[position].ravel()
    return np.ix_(*held)


def lopsided_shards(whole, layout, rng):
    names = sorted({layout.term(rank) for rank in layout.placement.ranks})
    terms = lopsided_terms(whole, layout.combiner, len(names), rng) if layout.combiner else [whole]
    return {
        rank: np.asarray(np.asarray(terms[names.index(layout.term(rank))])[held_positions(layout, whole.shape, rank)])
        for rank in layout.placement.ranks
    }


def joined(shards, layout, shape):
    """The whole value. Every shard must have its shape, and replicas must agree."""
    terms, seen = {}, {}
    for rank, shard in shards.items():
        index, name = held_positions(layout, shape, rank), layout.term(rank)
        term, is_set = (
            terms.setdefault(name, np.zeros(shape, shard.dtype)),
            seen.setdefault(name, np.zeros(shape, bool)),
        )
        assert shard.shape == term[index].shape, f"the shard of rank {rank} under {layout}"
        differs = (term[index] != shard) & ((term[index] == term[index]) | (shard == shard))
        assert not (is_set[index] & differs).any(), f"replicas differ under {layout}"
        term[index], is_set[index] = shard, True
    combine = {"max": np.maximum, "min": np.minimum}.get(layout.combiner, np.add)
    stacked = np.stack(list(terms.values()))
    return combine.reduce(stacked, dtype=stacked.dtype)


def whole_of(tensor):
    """The value of a GlobalTensor, checked shard by shard."""
    return joined({rank: tensor.to_local(rank) for rank in tensor.placement.ranks}, tensor.layout, tensor.shape)
