"""Attention without tensor cores: for decoding a token at a time, and for fp32 and fp64.

A few neighbouring threads hold one query and its output between them, and go through the keys with an online softmax.
If that leaves the GPU idle, as it does when decoding, several such sets share out the keys and merge at the end.
"""

import functools
import math

from mlir import ir

from placedc.arrays import ceil_div
from placedc.codegen.masks import is_open, key_range
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.codegen.scalars import combine_lanes
from placedc.ir.index import Index, Position, unflatten
from placedc.targets.cuda.softmax import Attention, weight
from placedc.targets.cuda.target import BUSY_THREADS, WARP
from placedc.targets.cuda.team import Team, butterfly, power_of_two

HELD_ELEMENTS = 16  # of a query, by one thread
MAX_THREADS = 256  # for one query, so that their outputs can merge in shared memory


class ScalarAttention(Attention):
    def generate(self) -> None:
        grid, longest = (self.batches, self.heads, self.queries), max(self.depth, self.width)
        self.parts = min(power_of_two(ceil_div(longest, HELD_ELEMENTS)), WARP)
        tasks = math.prod(grid) * self.parts
        self.team = team = Team(self.frame, tasks, self._splits(tasks), self.parts)
        self.batch, self.head, self.query, self.part = unflatten(team.task, (*grid, self.parts))
        self.depths, self.columns = self._vectors(self.depth), self._vectors(self.width)
        self.held = self._read(self.op.query, (self.batch, self.query, self.head), self.depths)

        start = [self.number(-math.inf), self.number(0), *(self.number(0, x.lanes) for x, _ in self.columns)]
        peak, *sums = self.nest.fold(ceil_div(self.keys, team.size), start, self._add_key, *self._steps())
        scale = weight(peak, team.combine(peak, Register.at_least, self.dtype))
        total, *outputs = (team.combine(x * scale, Register.__add__, self.dtype) for x in sums)
        for (column, exists), output in zip(self.columns, outputs, strict=True):
            self.store((self.batch, self.query, self.head, column), output, total, team.leads & exists)

    def _splits(self, tasks: int) -> int:
        """How many sets of threads share a query's keys."""
        most = MAX_THREADS // self.parts
        return min(power_of_two(ceil_div(self.keys, 2)), power_of_two(ceil_div(BUSY_THREADS, tasks)), most)

    def _steps(self) -> tuple[Register, Register]:
        """The rounds of keys that the mask can leave open. A warp's threads shuffle, so they all take the same."""
        start, stop = key_range(self.emitter, self.op, self.batch, self.head, self.query)
        if self.op.key_ranges is not None:
            start, stop = butterfly(start, Register.at_most, WARP), butterfly(stop, Register.at_least, WARP)
        return start / self.team.size, (stop + (self.team.size - 1)) / self.team.size

    def _vectors(self, size: int) -> list[tuple[Index, Register]]:
        """This thread's vectors of a row, each with whether it exists."""
        lanes = math.gcd(size, self.frame.width)
        numbers = [
            self.frame.clamped(self.part + first, size // lanes) for first in range(0, size // lanes, self.parts)
        ]
        return [(number * lanes + self.team.lanes(lanes), exists) for number, exists in numbers]

    def _read(self, operand: ir.Value, row: Position, vectors: list[tuple[Index, Register]]) -> list[Register]:
        return [exists.select(self.at(operand, (*row, x)).splat(x.lanes), 0) for x, exists in vectors]

    def _add_key(self, step: Index, carried: Registers) -> Registers:
        (old_peak, total, *outputs), (key, exists) = carried, self.team.item(step, self.keys)
        row = self.batch, key, self.group_of(self.head)
        pairs = zip(self.held, self._read(self.op.key, row, self.depths), strict=True)
        own = functools.reduce(lambda dot, pair: pair[0].multiply_add(pair[1], dot), pairs, self.number(0))
        dot = butterfly(combine_lanes(own, Register.__add__), Register.__add__, self.parts)
        bias = self.bias(self.batch, self.head, self.query, key, exists)
        score = is_open(bias).select(dot.multiply_add(self.op.scale.value, bias), bias)
        peak = old_peak.at_least(score)  # a NaN is ignored here, and spreads through the weights
        scale, share = weight(old_peak, peak), weight(score, peak)
        values = self._read(self.op.value, row, [(x, is_open(bias)) for x, _ in self.columns])
        sums = [value.multiply_add(share, output * scale) for value, output in zip(values, outputs, strict=True)]
        return [peak, total.multiply_add(scale, share), *sums]
