"""Attention on tensor cores, for 16-bit types.

A block takes 64 queries of one head, 16 to a warp, against 64 keys at a time, which it copies to shared memory. Scores
never leave the registers: the fragments of the first product are laid out as the second needs its left operand. A block
visits only its range of keys, and a warp skips the tiles that are masked for all its queries.
"""

import functools
import math
from collections.abc import Callable

from mlir import ir
from mlir.dialects import gpu

from placedc import dtypes
from placedc.arrays import ceil_div, round_up
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import is_open, key_range
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, long
from placedc.codegen.scalars import any_lane, combine_lanes, lane_of
from placedc.ir.index import Index, unflatten
from placedc.ir.masks import BAND
from placedc.ir.types import dtype_of, shape_of
from placedc.targets.cuda.buffer import from_lanes, memory_type
from placedc.targets.cuda.softmax import Attention, weight
from placedc.targets.cuda.target import WARP
from placedc.targets.cuda.team import butterfly
from placedc.targets.cuda.tensor_cores import load_fragments, multiply

TILE = BAND  # queries, and keys
SIDE, STEP = 8, 16  # of a fragment, and of a warp's product
THREADS = TILE // STEP * WARP
ROW_THREADS = 4  # that hold one row of a fragment
PADDING = 8  # puts the rows of a fragment into different banks of shared memory
MAX_DEPTH = 128  # beyond it, the sums no longer fit the registers
MIN_QUERIES = 4


class TiledAttention(Attention):
    @property
    def applies(self) -> bool:
        is_narrow = dtype_of(self.op.result).itemsize == 2
        return is_narrow and self.queries >= MIN_QUERIES and max(self.depth, self.width) <= MAX_DEPTH

    def generate(self) -> None:
        frame, grid = self.frame, (self.batches, self.heads, ceil_div(self.queries, TILE))
        block, self.thread = frame.launch(math.prod(grid), THREADS)
        self.batch, self.head, band = unflatten(block, grid)
        warp, self.lane = divmod(self.thread, WARP)
        line, self.pair = divmod(self.lane, ROW_THREADS)
        # Each thread has a part in two queries: one in the top fragments, and one in the bottom ones.
        self.rows = [frame.clamped(band * TILE + warp * STEP + line + top, self.queries) for top in (0, SIDE)]
        self.key_tile, self.value_tile = (
            frame.shared(TILE * _stride(size), dtype_of(self.op.result)) for size in (self.depth, self.width)
        )

        self._copy(self.key_tile, self.op.query, band * TILE, self.head)
        gpu.barrier()
        corner = (warp * STEP + self.lane % STEP) * _stride(self.depth) + self.lane // STEP * SIDE
        self.held = [load_fragments(self.key_tile, corner + k) for k in range(0, self.depth, STEP)]

        # For each of the two queries: the largest score, the sum of the weights, and the weighted values.
        outputs = [self.number(0, 2)] * (round_up(self.width, STEP) // SIDE)
        initial = [self.number(-math.inf), self.number(0, 2), *outputs] * 2
        start, stop = key_range(self.emitter, self.op, self.batch, self.head, band * TILE)
        state = self.nest.fold(ceil_div(self.keys, TILE), initial, self._tile, start / TILE, (stop + (TILE - 1)) / TILE)
        for (query, is_real), (_, totals, *outputs) in zip(self.rows, _halves(state), strict=True):
            total = butterfly(combine_lanes(totals, Register.__add__), Register.__add__, ROW_THREADS)
            for first, output in zip(range(0, self.width, SIDE), outputs, strict=False):
                for lane, (column, exists) in enumerate(self._columns(Index(first), self.width)):
                    part = output if column.lanes else lane_of(output, lane)
                    self.store((self.batch, query, self.head, column), part, total, is_real & exists)

    def _columns(self, first: Index, size: int) -> list[tuple[Index, Register]]:
        """This thread's two columns of the fragment that starts at `first`, as one vector if `size` allows."""
        if size % 2:
            return [self.frame.clamped(first + self.pair * 2 + lane, size) for lane in range(2)]
        pair, exists = self.frame.clamped(first // 2 + self.pair, size // 2)
        return [(pair * 2 + self.nest.lanes(2), exists)]

    def _copy(self, tile: Buffer, operand: ir.Value, first: Index, head: Index) -> None:
        """Rows from `first` on, padded with zeros in both directions."""
        _, length, _, size = shape_of(operand)
        lanes = math.gcd(size, SIDE)
        vectors = round_up(size, STEP) // lanes
        with self.nest.loop(TILE * vectors // THREADS) as step:
            (line, vector), lane = divmod(step * THREADS + self.thread, vectors), self.nest.lanes(lanes)
            row, has_row = self.frame.clamped(first + line, length)
            column, has_column = self.frame.clamped(vector, size // lanes)
            value = self.at(operand, (self.batch, row, head, column * lanes + lane))
            tile[line * _stride(size) + vector * lanes + lane] = (has_row & has_column).select(value, 0)

    def _tile(self, number: Index, state: Registers) -> Registers:
        first, group = number * TILE, self.group_of(self.head)
        gpu.barrier()  # every warp is done with what the tiles held
        self._copy(self.key_tile, self.op.key, first, group)
        self._copy(self.value_tile, self.op.value, first, group)
        biases = [[self._biases(query, first + key) for key in range(0, TILE, SIDE)] for query, _ in self.rows]
        gpu.barrier()
        any_open = _any_in_warp([is_open(x) for row in biases for x in row])
        return self._update_if(any_open, state, lambda carried: self._attend(first, biases, carried))

    def _update_if(self, condition: Register, state: Registers, update: Callable[[Registers], Registers]) -> Registers:
        return self.nest.fold(1, state, lambda _, carried: update(carried), stop=condition.select(long(1), 0))

    def _biases(self, query: Index, first: Index) -> Register:
        parts = [self.bias(self.batch, self.head, query, *column) for column in self._columns(first, self.keys)]
        return parts[0].splat(2) if len(parts) == 1 else from_lanes(parts)

    def _attend(self, first: Index, biases: list[list[Register]], state: Registers) -> Registers:
        heads, weights, outputs = [], [], []
        for dots, row, (old_peak, total, *old_outputs) in zip(self._dots(), biases, _halves(state), strict=True):
            scores = [
                is_open(bias).select(dot.multiply_add(self.op.scale.value, bias), bias)
                for dot, bias in zip(dots, row, strict=True)
            ]
            peaks = functools.reduce(Register.at_least, scores, old_peak.splat(2))  # a NaN spreads through the weights
            peak = butterfly(combine_lanes(peaks, Register.at_least), Register.at_least, ROW_THREADS)
            scale, shares = weight(old_peak, peak), [weight(score, peak) for score in scores]
            heads.append([peak, sum(shares, total * scale)])
            weights.append([share.resize(memory_type(dtype_of(self.op.result))) for share in shares])
            outputs.append([output * scale for output in old_outputs])

        sums: Registers = [*outputs[0], *outputs[1]]
        if len(self.op.terms):
            # A masked key's weight is zero, but zero times NaN is not. Such values go round the tensor cores.
            any_masked = _any_in_warp([~is_open(x) for row in biases for x in row])
            no = elements.number(0, dtypes.BOOL)
            (has_strays,) = self._update_if(any_masked, [no], lambda _: [self._has_strays()])
            sums = self._update_if(~has_strays, sums, lambda sums: self._add_values(weights, sums))
            sums = self._update_if(
                has_strays,
                sums,
                lambda sums: self._add_strays(first, self._add_values(weights, sums, only_finite=True)),
            )
        else:
            sums = self._add_values(weights, sums)
        top, bottom = _halves(sums)
        return [*heads[0], *top, *heads[1], *bottom]

    def _add_values(self, weights: list[list[Register]], sums: Registers, only_finite: bool = False) -> Registers:
        (top, bottom), stride = map(list, _halves(sums)), _stride(self.width)
        corner = self.lane % STEP * stride + self.lane // STEP * SIDE
        for key in range(0, TILE // SIDE, 2):
            left = [half[key + side] for side in range(2) for half in weights]
            for column in range(0, len(top), 2):
                right = load_fragments(self.value_tile, corner + (key * stride + column) * SIDE, transpose=True)
                if only_finite:
                    right = [_is_stray(x.resize(sums[0].element)).select(x.like(0), x) for x in right]
                _accumulate(top, bottom, column, left, right)
        return [*top, *bottom]

    def _has_strays(self) -> Register:
        """Whether the tile of values holds an infinity or a NaN. A warp looks through all of it."""
        vectors = round_up(self.width, STEP) // SIDE

        def look(step: Index, found: Registers) -> Registers:
            key, vector = divmod(step * WARP + self.lane, vectors)
            values = self.value_tile[key * _stride(self.width) + vector * SIDE + self.nest.lanes(SIDE)]
            return [values.multiply_add(0, found[0])]

        (found,) = self.nest.fold(TILE * vectors // WARP, [self.number(0, SIDE)], look)
        return _any_in_warp([_is_stray(found)])

    def _add_strays(self, first: Index, sums: Registers) -> Registers:
        """Adds the infinities and NaNs among the values, which no weight changes, to the queries that may see them."""

        def add(line: Index, sums: Registers) -> Registers:
            start = line * _stride(self.width) + self.pair * 2 + self.nest.lanes(2)
            values = [self.value_tile[start + column * SIDE] for column in range(len(sums) // 2)]
            results = []
            for (query, _), half in zip(self.rows, _halves(sums), strict=True):
                sees = is_open(self.bias(self.batch, self.head, query, *self.frame.clamped(first + line, self.keys)))
                results += [
                    (sees & _is_stray(x)).select(total + x, total) for x, total in zip(values, half, strict=True)
                ]
            return results

        return self.nest.fold(TILE, sums, add)

    def _dots(self) -> list[list[Register]]:
        """For each of the thread's queries, its products with the keys, by fragment."""
        top, bottom = ([self.number(0, 2)] * (TILE // SIDE) for _ in self.rows)
        stride = _stride(self.depth)
        corner = (self.lane // STEP * SIDE + self.lane % SIDE) * stride + self.lane // SIDE % 2 * SIDE
        for step, left in enumerate(self.held):
            for key in range(0, len(top), 2):
                right = load_fragments(self.key_tile, corner + key * SIDE * stride + step * STEP)
                _accumulate(top, bottom, key, left, right)
        return [top, bottom]


def _accumulate(top: list[Register], bottom: list[Register], first: int, left: Registers, right: Registers) -> None:
    """Adds a product of 16 x 16 by 16 x 16 to two columns of fragments."""
    for column, half in enumerate(_halves(right), first):
        top[column], bottom[column] = multiply(left, half, [top[column], bottom[column]])


def _any_in_warp(conditions: Registers) -> Register:
    return butterfly(any_lane(functools.reduce(Register.__or__, conditions)), Register.__or__, WARP)


def _is_stray(x: Register) -> Register:
    """Infinite or NaN."""
    return (x - x).compare("ne", 0)


def _stride(size: int) -> int:
    return round_up(size, STEP) + PADDING


def _halves(registers: Registers) -> tuple[Registers, Registers]:
    return registers[: len(registers) // 2], registers[len(registers) // 2 :]
