"""Choose the outer and the unit of the splits that the user gave to weights.

Before:  parameter "qkv" {sbp = [S(1)]} : tensor<768x2304>, later sliced in three and reshaped to 12 heads of 64
After:   parameter "qkv" {sbp = [S(1, outer=3, unit=64)]}

The split is followed through every op that it reaches. Where it fits none of an op's factors, it is made coarser
until it does, and followed again.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from mlir import ir

from placedc.ir.build import asked_sbp, producer
from placedc.ir.dialect import placed
from placedc.ir.factors import Dims, Factors, choices_near, exact_choice, split_of
from placedc.ir.functions import arguments_of, body_ops, functions, set_argument_ports
from placedc.ir.rewrite import users
from placedc.ir.rules import factors_of, rule
from placedc.ir.training import settings_of
from placedc.ir.types import sbp_from, shape_of, to_attribute
from placedc.layout import Sbp, Shape, Split
from placedc.passes.options import Options
from placedc.sizes import upper


class Reach(NamedTuple):
    """How far a split gets."""

    splits: dict[ir.Value, Split]
    blocked: int  # the number of ops that would have to gather it


def refine_splits(module: ir.Module, options: Options) -> None:
    follower = _Follower()
    # A training step has the splits that were chosen for its forward pass alone.
    for function in (function for function in functions(module) if not settings_of(function)):
        for op in body_ops(function):
            if isinstance(op, placed.ParameterOp) and op.sbp is not None:
                op.sbp = to_attribute(follower.refine(op.result, sbp_from(op.sbp)))
        ports = [
            replace(port, sbp=follower.refine(argument, port.sbp)) if port.role == "state" and port.sbp else port
            for argument, port in arguments_of(function)
        ]
        set_argument_ports(function, ports)


def splits_reached(value: ir.Value, split: Split) -> dict[ir.Value, Split]:
    """What becomes of a split of `value` in every value that it carries over to."""
    return _Follower().follow(value, split).splits


def plausible_splits(module: ir.Module) -> dict[ir.Value, list[Split]]:
    """For each value, what becomes there of a split of any dimension of any value: the splits that a search tries."""
    follower = _Follower()
    for function in functions(module):
        given = [(x, port.sbp or ()) for x, port in arguments_of(function)]
        for op in body_ops(function):
            given += [(x, asked_sbp(op) or ()) for x in op.results]
        for value, axes in given:
            for sbp in axes:
                if isinstance(sbp, Split) and sbp not in follower.known[value]:
                    follower.spread(value, sbp)
            for dim, size in enumerate(shape_of(value)):
                if upper(size) > 1 and all(split.dim != dim for split in follower.known[value]):
                    follower.spread(value, Split(dim))
    return follower.known


class _Follower:
    def __init__(self) -> None:
        self._factors = cache(factors_of)
        self._settled: dict[tuple[ir.Value, int], Split] = {}
        self.known: dict[ir.Value, list[Split]] = defaultdict(list)  # splits that need not be followed again

    def spread(self, value: ir.Value, split: Split) -> None:
        for other, found in self.follow(value, split).splits.items():
            if found not in self.known[other]:
                self.known[other].append(found)

    def refine(self, value: ir.Value, axes: tuple[Sbp, ...]) -> tuple[Sbp, ...]:
        dims = [sbp.dim for sbp in axes if isinstance(sbp, Split)]
        # Only a plain S(d) is open. Two axes on one dimension stay as given: the second cuts what the first leaves.
        return tuple(
            self._settle(value, sbp)
            if isinstance(sbp, Split) and sbp == Split(sbp.dim) and dims.count(sbp.dim) == 1
            else sbp
            for sbp in axes
        )

    def _settle(self, value: ir.Value, split: Split) -> Split:
        if (value, split.dim) not in self._settled:
            for other, found in self.follow(value, split).splits.items():
                self._settled.setdefault((other, found.dim), found)
        return self._settled[value, split.dim]

    def follow(self, start: ir.Value, seed: Split) -> Reach:
        splits, pending, blocked = {start: seed}, [start], 0
        while pending:
            value = pending.pop()
            split = splits[value]
            for op, factors, dims in self._neighbours(value):
                if choice := exact_choice(dims, split):
                    for other, other_dims in zip(
                        [*op.operands, *op.results], [*factors.operands, factors.result], strict=False
                    ):
                        if other not in splits and (found := split_of(other_dims, choice)):
                            splits[other] = found
                            if found not in self.known.get(other, ()):
                                pending.append(other)
                elif coarser := list(_coarser(seed, split, dims, shape_of(value))):
                    return self._best(start, coarser)
                else:
                    blocked += 1
        return Reach(splits, blocked)

    def _best(self, start: ir.Value, seeds: list[Split]) -> Reach:
        reaches = []
        for seed in seeds:
            reaches.append(self.follow(start, seed))
            if not reaches[-1].blocked:
                break
        return min(reaches, key=lambda reach: reach.blocked)

    def _neighbours(self, value: ir.Value) -> Iterator[tuple[ir.OpView, Factors, Dims]]:
        if (source := producer(value)) is not None and source in rule:
            yield source, self._factors(source), self._factors(source).result
        for op, position in users(value):
            if op in rule:
                yield op, self._factors(op), self._factors(op).operands[position]


def _coarser(seed: Split, split: Split, dims: Dims, shape: Shape) -> Iterator[Split]:
    """The seeds that would make `split` fit one of the factors of its dimension, and still leave something to share."""
    for choice in choices_near(dims, split):
        fitting = split_of(dims, choice)
        assert fitting
        if shape[split.dim] != fitting.outer * fitting.unit:
            yield Split(seed.dim, seed.outer * fitting.outer // split.outer, seed.unit * fitting.unit // split.unit)
