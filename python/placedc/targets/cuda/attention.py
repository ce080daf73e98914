"""Attention without tensor cores: for decoding a token at a time, and for the types that they lack.

A few neighbouring threads hold one query between them, for all the heads that share a key head, so each key is read
once. They go through the open keys with an online softmax. If that leaves the GPU idle, several such sets share out the
keys and merge at the end. If there would still be too few blocks, `split-keys` has given each a run of the keys.
"""

import functools
import itertools
import math

from mlir import ir

from placedc.codegen.masks import is_open, key_range
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.codegen.scalars import scalars_of
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, flatten, unflatten
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import ceil_div, divides, estimate, product, static
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.softmax import Attention, weight
from placedc.targets.cuda.target import BUSY_THREADS, WARP
from placedc.targets.cuda.team import Combine, Team, butterfly, finish_loading, power_of_two

HELD_ELEMENTS = 8  # of a row, by one thread
HELD_BYTES = 256  # of the queries of all its heads, and as much again of their outputs
MAX_THREADS = 256  # for one query, so that their outputs can merge in shared memory
KEYS_IN_FLIGHT = 4


def _longest_row(op: placed.AttentionOp) -> int:
    return static(max(shape_of(op.key)[3], shape_of(op.value)[3]))


def _threads_per_row(op: placed.AttentionOp) -> int:
    return min(power_of_two(ceil_div(_longest_row(op), HELD_ELEMENTS)), WARP)


def _bytes_per_head(op: placed.AttentionOp) -> int:
    return max(HELD_ELEMENTS, ceil_div(_longest_row(op), _threads_per_row(op))) * max(4, dtype_of(op.query).itemsize)


def heads_at_once(op: placed.AttentionOp) -> int:
    sharing, most = shape_of(op.query)[2] // shape_of(op.key)[2], max(1, HELD_BYTES // _bytes_per_head(op))
    return max(count for count in range(1, most + 1) if divides(count, sharing))


class ScalarAttention(Attention):
    def generate(self) -> None:
        op, self.parts, count = self.op, _threads_per_row(self.op), heads_at_once(self.op)
        self.splits = 1 if op.splits is None else op.splits.value
        grid = self.batches, self.heads // count, self.queries, self.splits, self.parts
        self.team = team = Team(self.frame, product(grid), self._sets(max(estimate(product(grid)), 1)), self.parts)
        self.batch, band, self.query, self.split, self.part = unflatten(team.task, grid)
        self.own_heads = [band * count + head for head in range(count)]
        self.depths, self.columns = self._vectors(static(self.depth)), self._vectors(static(self.width))
        self.at_once = max(1, min(KEYS_IN_FLIGHT, 2 * HELD_BYTES // (count * _bytes_per_head(op))))

        self.start, self.stop = self._key_range()
        self.held = [self._read(op.query, (self.batch, self.query, head), self.depths) for head in self.own_heads]
        stride = team.size * self.at_once
        steps = (self.stop - self.start + (stride - 1)) / stride
        if team.size * self.parts < WARP:  # a warp's threads shuffle, so they all take the same steps
            steps = butterfly(steps, Register.at_least, WARP)
        # For each head: the greatest score, the sum of the weights, and the vectors of the output.
        state = [self.number(-math.inf), self.number(0), *(self.number(0, x.lanes) for x, _ in self.columns)]
        carried = self.nest.fold(ceil_div(self.keys, stride), state * count, self._add_keys, stop=steps)
        self._finish([carried[head * len(state) :][: len(state)] for head in range(count)])

    def _sets(self, tasks: int) -> int:
        """How many sets of threads share a run of keys."""
        keys = ceil_div(estimate(self.keys), self.splits)
        most = (MAX_THREADS if _bytes_per_head(self.op) <= HELD_BYTES else WARP) // self.parts
        return min(power_of_two(ceil_div(keys, 2)), power_of_two(ceil_div(BUSY_THREADS, tasks)), most)

    def _key_range(self) -> tuple[Register, Register]:
        """This split's share of the keys that the mask can leave open."""
        ranges = [key_range(self.emitter, self.op, self.batch, head, self.query) for head in self.own_heads]
        start = functools.reduce(Register.at_most, (x.start for x in ranges))
        stop = functools.reduce(Register.at_least, (x.stop for x in ranges))
        share = ((stop - start).at_least(0) + (self.splits - 1)) / self.splits
        start += self.nest.compute(self.split) * share
        return start, stop.at_most(start + share)

    def _vectors(self, size: int) -> list[tuple[Index, Register]]:
        """This thread's vectors of a row, each with whether it exists."""
        lanes = math.gcd(size, self.frame.width)
        numbers = [
            self.frame.clamped(self.part + first, size // lanes) for first in range(0, size // lanes, self.parts)
        ]
        return [(number * lanes + self.team.lanes(lanes), exists) for number, exists in numbers]

    def _read(self, operand: ir.Value, row: Position, vectors: list[tuple[Index, Register]]) -> list[Register]:
        return [exists.select(self.at(operand, (*row, x)).splat(x.lanes), 0) for x, exists in vectors]

    def _add_keys(self, step: Index, carried: Registers) -> Registers:
        places = [(step * self.at_once + turn) * self.team.size + self.team.member for turn in range(self.at_once)]
        numbers = [self.start + self.nest.compute(place) for place in places]
        # A thread with no key left reads the last one again, which costs no memory traffic.
        keys = [self.nest.bind(x.at_most(self.stop - 1).at_least(0), self.keys) for x in numbers]
        rows = [(self.batch, key, self.group_of(self.own_heads[0])) for key in keys]
        key_rows = [self._read(self.op.key, row, self.depths) for row in rows]
        value_rows = [self._read(self.op.value, row, self.columns) for row in rows]
        finish_loading()
        updated, each = list[Register](), len(carried) // len(self.own_heads)
        for number, head in enumerate(self.own_heads):
            biases = [
                self.bias(self.batch, head, self.query, key, x < self.stop)
                for key, x in zip(keys, numbers, strict=True)
            ]
            scores = [self._score(self.held[number], row, bias) for row, bias in zip(key_rows, biases, strict=True)]
            old_peak, *sums = carried[number * each :][:each]
            peak = functools.reduce(Register.at_least, scores, old_peak)  # a NaN is ignored, and spreads by the weights
            scale = weight(old_peak, peak)
            total, *outputs = (x * scale for x in sums)
            for score, bias, values in zip(scores, biases, value_rows, strict=True):
                total += (share := weight(score, peak))
                values = [is_open(bias).select(value, 0) for value in values]
                outputs = [value.multiply_add(share, output) for value, output in zip(values, outputs, strict=True)]
            updated += [peak, total, *outputs]
        return updated

    def _score(self, query: Registers, key: Registers, bias: Register) -> Register:
        own = self.number(0)
        for a, b in zip(scalars_of(query), scalars_of(key), strict=True):
            own = a.multiply_add(b, own)
        dot = butterfly(own, Register.__add__, self.parts)
        return is_open(bias).select(dot.multiply_add(self.op.scale.value, bias), bias)

    def _finish(self, states: list[Registers]) -> None:
        peaks = self._combined([state[0] for state in states], Register.at_least)
        scaled = [x * weight(own, peak) for (own, *sums), peak in zip(states, peaks, strict=True) for x in sums]
        sums = iter(self._combined(scalars_of(scaled), Register.__add__))
        for head, peak in zip(self.own_heads, peaks, strict=True):
            row, total = (self.batch, self.query, head), next(sums)
            for column, exists in self.columns:
                outputs = list(itertools.islice(sums, column.lanes or 1))
                if self.op.splits is not None:
                    self._store_partial(row, column - self.team.lanes(len(outputs)), outputs, exists)
                else:
                    self.store((*row, column), from_lanes(outputs), total, self.team.leads & exists)
            if self.op.splits is not None:
                self._store_partial(row, Index(self.width), [total, peak], self.nest.compute(self.part) < 1)

    def _combined(self, scalars: Registers, combine: Combine) -> Registers:
        """Each over the team, with one barrier for all."""
        return scalars_of(
            [
                self.team.combine(
                    from_lanes(list(scalars)).splat(len(scalars) if len(scalars) > 1 else 0), combine, self.dtype
                )
            ]
        )

    def _store_partial(self, row: Position, first: Index, scalars: Registers, is_wanted: Register) -> None:
        with self.nest.only_if(self.team.leads & is_wanted):
            for number, scalar in enumerate(scalars):
                self.frame.result[flatten((*row, first + number, self.split), shape_of(self.op.result))] = scalar
