"""Attention on tensor cores, for 16-bit types.

A block takes 64 queries of one head, 16 to a warp, against 64 keys at a time, which it copies to shared memory. Scores
never leave the registers: the fragments of the first product are laid out as the second needs its left operand. A block
visits only its range of keys, and a warp skips the tiles that are masked for all its queries.

A masked key's weight is zero, but zero times NaN is not. So a block whose result has a NaN starts again, carefully: the
values that are infinite or NaN then go round the tensor cores, to those queries alone that may see them.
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
from placedc.codegen.masks import bias_at, is_open, key_range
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
# Up to this depth, ptxas would spill a masked kernel to fit one more block. Told of three, it may use 168 registers.
SHALLOW_DEPTH, SHALLOW_BLOCKS = 32, 3


class TiledAttention(Attention):
    @property
    def applies(self) -> bool:
        is_narrow = dtype_of(self.op.result).itemsize == 2
        return is_narrow and self.queries >= MIN_QUERIES and max(self.depth, self.width) <= MAX_DEPTH

    def generate(self) -> None:
        frame, grid = self.frame, (self.batches, self.heads, ceil_div(self.queries, TILE))
        block, self.thread = frame.launch(math.prod(grid), THREADS)
        self.batch, self.head, band = unflatten(block, grid)
        self.key_range = key_range(self.emitter, self.op, self.batch, self.head, band * TILE)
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

        if not len(self.op.terms):
            self._store(self._all_tiles(None))
            return
        if max(self.depth, self.width) <= SHALLOW_DEPTH:
            frame.resident_blocks = SHALLOW_BLOCKS
        has_nan = frame.shared(THREADS // WARP, dtypes.BOOL)  # for each warp

        def attempt(number: Index, is_needed: Registers) -> Registers:
            is_careful = self.nest.compute(number) > 0
            with self.nest.only_if(is_needed[0]):
                state = self._update_if(is_careful, self._all_tiles(is_careful), self._add_strays)
                self._store(state)
                found = _any_in_warp([x.compare("ne", x) for half in _halves(state) for x in half[2:]])
                with self.nest.only_if(self.nest.compute(self.lane) < 1):
                    has_nan[warp] = found
            gpu.barrier()
            return [functools.reduce(Register.__or__, (has_nan[Index(each)] for each in range(THREADS // WARP)))]

        self.nest.fold(2, [elements.number(1, dtypes.BOOL)], attempt)

    def _all_tiles(self, is_careful: Register | None) -> Registers:
        """For each of the thread's two queries: the largest score, the sum of the weights, and the weighted values."""
        outputs = [self.number(0, 2)] * (round_up(self.width, STEP) // SIDE)
        initial = [self.number(-math.inf), self.number(0, 2), *outputs] * 2
        tiles = ceil_div(self.keys, TILE)
        start, stop = self.key_range.start / TILE, (self.key_range.stop + (TILE - 1)) / TILE
        return self.nest.fold(tiles, initial, lambda n, state: self._tile(n * TILE, is_careful, state), start, stop)

    def _store(self, state: Registers) -> None:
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

    def _copy(self, tile: Buffer, operand: ir.Value, first: Index, head: Index, only_finite: bool = False) -> None:
        """Rows from `first` on, padded with zeros in both directions."""
        _, length, _, size = shape_of(operand)
        lanes = math.gcd(size, SIDE)
        vectors = round_up(size, STEP) // lanes
        with self.nest.loop(TILE * vectors // THREADS) as step:
            (line, vector), lane = divmod(step * THREADS + self.thread, vectors), self.nest.lanes(lanes)
            row, has_row = self.frame.clamped(first + line, length)
            column, has_column = self.frame.clamped(vector, size // lanes)
            value = self.at(operand, (self.batch, row, head, column * lanes + lane))
            is_kept = has_row & has_column & ~_is_stray(value) if only_finite else has_row & has_column
            tile[line * _stride(size) + vector * lanes + lane] = is_kept.select(value, 0)

    def _tile(self, first: Index, is_careful: Register | None, state: Registers) -> Registers:
        group = self.group_of(self.head)
        gpu.barrier()  # every warp is done with what the tiles held
        self._copy(self.key_tile, self.op.key, first, group)
        self._copy(self.value_tile, self.op.value, first, group)
        if is_careful is not None:
            with self.nest.only_if(is_careful):
                self._copy(self.value_tile, self.op.value, first, group, only_finite=True)
        gpu.barrier()
        return self._update_if(self._any_open(first), state, lambda carried: self._attend(first, carried))

    def _any_open(self, first: Index) -> Register:
        """Whether the warp's queries may see any of the tile's keys.

        Threads share out the keys in runs, unlike in `_biases`. If LLVM found the same values there, it would hold
        them all in registers through the first product.
        """
        run, lanes = TILE // ROW_THREADS, math.gcd(self.keys, SIDE)
        if lanes == 1:  # each key has its own address, and computing them twice takes more registers than it saves
            firsts = [first + key for key in range(0, TILE, SIDE)]
            return _any_in_warp([is_open(self._biases(query, x)) for query, _ in self.rows for x in firsts])

        def look(step: Index, seen: Registers) -> Registers:
            vector, exists = self.frame.clamped((first + self.pair * run) // lanes + step, self.keys // lanes)
            keys = vector * lanes + self.nest.lanes(lanes)
            top, bottom = (is_open(self.bias(self.batch, self.head, query, keys, exists)) for query, _ in self.rows)
            return [seen[0] | any_lane(top | bottom)]

        return _any_in_warp(self.nest.fold(run // lanes, [elements.number(0, dtypes.BOOL)], look))

    def _update_if(self, condition: Register, state: Registers, update: Callable[[Registers], Registers]) -> Registers:
        return self.nest.fold(1, state, lambda _, carried: update(carried), stop=condition.select(long(1), 0))

    def _biases(self, query: Index, first: Index) -> Register:
        return _pair([self.bias(self.batch, self.head, query, *column) for column in self._columns(first, self.keys)])

    def _attend(self, first: Index, state: Registers) -> Registers:
        heads, weights, outputs = [], [], []
        halves = zip(self._dots(), self.rows, _halves(state), strict=True)
        for dots, (query, _), (old_peak, total, *old_outputs) in halves:
            row = [self._biases(query, first + key) for key in range(0, TILE, SIDE)]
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

        (top, bottom), stride = outputs, _stride(self.width)
        corner = self.lane % STEP * stride + self.lane // STEP * SIDE
        for key in range(0, TILE // SIDE, 2):
            left = [half[key + side] for side in range(2) for half in weights]
            for column in range(0, len(top), 2):
                right = load_fragments(self.value_tile, corner + (key * stride + column) * SIDE, transpose=True)
                _accumulate(top, bottom, column, left, right)
        return [*heads[0], *top, *heads[1], *bottom]

    def _add_strays(self, state: Registers) -> Registers:
        """Adds the infinities and NaNs among the values, which no weight changes, to the queries that may see them."""

        def add(key: Index, state: Registers) -> Registers:
            row, results = (self.batch, key, self.group_of(self.head)), []
            values = [
                _pair([self.at(self.op.value, (*row, x)) for x, _ in self._columns(Index(first), self.width)])
                for first in range(0, round_up(self.width, STEP), SIDE)
            ]
            for (query, _), (peak, total, *outputs) in zip(self.rows, _halves(state), strict=True):
                sees = is_open(bias_at(self.emitter, self.op, (self.batch, self.head, query, key)))
                sums = ((sees & _is_stray(x)).select(old + x, old) for x, old in zip(values, outputs, strict=True))
                results += [peak, total, *sums]
            return results

        return self.nest.fold(self.keys, state, add, self.key_range.start, self.key_range.stop)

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


def _pair(parts: list[Register]) -> Register:
    """The values of `_columns`, as one vector."""
    return parts[0].splat(2) if len(parts) == 1 else from_lanes(parts)


def _any_in_warp(conditions: Registers) -> Register:
    return butterfly(any_lane(functools.reduce(Register.__or__, conditions)), Register.__or__, WARP)


def _is_stray(x: Register) -> Register:
    """Infinite or NaN."""
    return (x - x).compare("ne", 0)


def _stride(size: int) -> int:
    return round_up(size, STEP) + PADDING


def _halves(registers: Registers) -> tuple[Registers, Registers]:
    return registers[: len(registers) // 2], registers[len(registers) // 2 :]
