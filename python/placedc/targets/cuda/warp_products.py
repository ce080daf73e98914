"""The two products that a warp needs for attention, on tensor cores or with scalar arithmetic.

Four neighbouring threads share a row, and each thread has a part in every eighth row. Of the scores, thread t holds
columns 2 * (t % 4) and the next in every eight. That is how the tensor cores give a product, and how they take the left
factor of the next, so scores never leave the registers.
"""

import itertools
from collections.abc import Callable, Sequence

from mlir.dialects import llvm

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.nest import Nest, Registers
from placedc.codegen.register import Register, integer_type, shaped
from placedc.codegen.scalars import lane_of
from placedc.ir.index import Index
from placedc.sizes import ceil_div
from placedc.targets.cuda.attention_operands import Rows, Tile
from placedc.targets.cuda.attention_tiling import SIDE, STEP, Tiling
from placedc.targets.cuda.buffer import from_lanes, memory_type
from placedc.targets.cuda.target import VECTOR_BYTES
from placedc.targets.cuda.team import shuffled
from placedc.targets.cuda.tensor_cores import Fragments, load_fragments, multiply

ROW_THREADS = 4

Grid = list[list[Register]]  # for each of a thread's rows, its vectors
Dots = Callable[[Rows | Tile, Grid], Grid]  # adds the products of each owned row with each of these rows to a grid


def as_grid(registers: Registers, rows: int) -> Grid:
    return [list(row) for row in itertools.batched(registers, len(registers) // rows, strict=True)]


def flattened(grid: Grid) -> list[Register]:
    return [x for row in grid for x in row]


class Products:
    """With scalar arithmetic."""

    def __init__(self, nest: Nest, tiling: Tiling, lane: Index) -> None:
        self.nest, self.tiling, self.lane = nest, tiling, lane
        self.line, self.member = divmod(lane, ROW_THREADS)
        self.rows, self.dtype = tiling.warp_rows // SIDE, dtypes.accumulator(tiling.problem.dtype)
        self.lanes = 2 if tiling.uses_tensor_cores else VECTOR_BYTES // self.dtype.itemsize  # of the weighted sums

    def columns(self, count: int, lanes: int) -> list[Index]:
        """Where this thread's vectors start, among the first `count` columns."""
        return [self.member * lanes + first for first in range(0, count, ROW_THREADS * lanes)]

    def zeros(self, count: int, lanes: int) -> Grid:
        return [[elements.number(0, self.dtype, lanes)] * (count // ROW_THREADS // lanes) for _ in range(self.rows)]

    def for_storing(self, sums: Grid, count: int) -> tuple[list[Index], Grid]:
        """The weighted sums of `count` columns as they are best stored, with where this thread's vectors start."""
        return self.columns(count, self.lanes), sums

    def owning(self, owned: Rows | Tile, depth: int) -> Dots:
        lanes, columns = self.lanes, self.columns(self.tiling.warp_step, 2)

        def dots(streamed: Rows | Tile, initial: Grid) -> Grid:
            def add(k: Index, carried: Registers) -> Registers:
                sums = as_grid(carried, self.rows)
                left = [owned.read(self.line + row * SIDE, k * lanes, lanes) for row in range(self.rows)]
                for number, column in enumerate(columns):
                    even, odd = (streamed.read(column + side, k * lanes, lanes) for side in range(2))
                    for lane in range(lanes):
                        right = even.shuffle(odd, [lane, lanes + lane])
                        for row, x in zip(sums, left, strict=True):
                            row[number] = right.multiply_add(lane_of(x, lane), row[number])
                return flattened(sums)

            return as_grid(self.nest.fold(ceil_div(depth, lanes), flattened(initial), add), self.rows)

        return dots

    def add_weighted(self, sums: Grid, weights: Grid, streamed: Tile) -> Grid:
        """sums + weights x streamed. A thread takes the weights of each thread of its row in turn."""
        columns = self.columns(len(sums[0]) * ROW_THREADS * self.lanes, self.lanes)

        def add(turn: Index, carried: Registers) -> Registers:
            sums, distance = as_grid(carried, self.rows), self.nest.compute(turn)
            partner = self.nest.bind(self.nest.compute(self.member) ^ distance, ROW_THREADS)
            for number, pairs in enumerate(zip(*weights, strict=True)):
                taken = [shuffled(pair, distance) for pair in pairs]
                for side in range(2):
                    values = [streamed.read(partner * 2 + (number * SIDE + side), x, self.lanes) for x in columns]
                    for row, pair in zip(sums, taken, strict=True):
                        weight = lane_of(pair, side).splat(self.lanes)
                        row[:] = [x.multiply_add(weight, total) for x, total in zip(values, row, strict=True)]
            return flattened(sums)

        return as_grid(self.nest.fold(ROW_THREADS, flattened(sums), add), self.rows)


class TensorCoreProducts(Products):
    def owning(self, owned: Rows | Tile, depth: int) -> Dots:
        """Rows that are not in a tile are read now, and kept in registers."""
        steps = range(0, depth, STEP)
        held = [self._owned_fragments(owned, k) for k in steps] if isinstance(owned, Rows) else None

        def dots(streamed: Rows | Tile, initial: Grid) -> Grid:
            assert isinstance(streamed, Tile)
            sums = [list(row) for row in initial]
            row, column = self.lane // STEP * SIDE + self.lane % SIDE, self.lane // SIDE % 2 * SIDE
            for k in steps:
                left = held[k // STEP] if held else self._owned_fragments(owned, k)
                for top in range(0, self.tiling.warp_step, STEP):
                    _accumulate(
                        sums, top, left, load_fragments(streamed.buffer, streamed.offset(row + top, column + k))
                    )
            return sums

        return dots

    def add_weighted(self, sums: Grid, weights: Grid, streamed: Tile) -> Grid:
        sums, narrow = [list(row) for row in sums], memory_type(self.tiling.problem.dtype)
        for k in range(0, self.tiling.warp_step, STEP):
            left = [
                [row[k // SIDE + side].resize(narrow) for side in range(2) for row in pair]
                for pair in itertools.batched(weights, 2, strict=True)
            ]
            for column in range(0, len(sums[0]) * SIDE, STEP):
                _accumulate(sums, column, left, self._square(streamed, k, column, transpose=True))
        return sums

    def for_storing(self, sums: Grid, count: int) -> tuple[list[Index], Grid]:
        """Neighbours trade halves of two fragments, so that each store of a row fills a sector of memory."""
        (pair, side), narrow = divmod(self.member, 2), memory_type(self.tiling.problem.dtype)
        is_odd = self.nest.compute(side) > 0

        def traded(fragments: Fragments) -> Register:
            first, second = (Register(llvm.bitcast(integer_type(32), x.resize(narrow).value)) for x in fragments)
            taken = shuffled(is_odd.select(first, second), 1)
            words = from_lanes([is_odd.select(taken, first), is_odd.select(second, taken)])
            return Register(llvm.bitcast(shaped(narrow, 4), words.value))

        starts = [side * SIDE + pair * 4 + first for first in range(0, count, STEP)]
        return starts, [[traded(x) for x in itertools.batched(row, 2, strict=True)] for row in sums]

    def _square(self, tile: Tile, top: int, left: int, transpose: bool = False) -> Fragments:
        corner = tile.offset(self.lane % STEP + top, self.lane // STEP * SIDE + left)
        return load_fragments(tile.buffer, corner, transpose)

    def _owned_fragments(self, owned: Rows | Tile, k: int) -> list[Fragments]:
        tops, narrow = range(0, self.tiling.warp_rows, STEP), memory_type(self.tiling.problem.dtype)
        if isinstance(owned, Tile):
            return [self._square(owned, top, k) for top in tops]
        corners = [(self.line + down, self.member * 2 + (k + across)) for across in (0, SIDE) for down in (0, SIDE)]
        return [[owned.read(row + top, column, 2).resize(narrow) for row, column in corners] for top in tops]


def _accumulate(sums: Grid, column: int, left: Sequence[Fragments], right: Fragments) -> None:
    """Adds products of 16 x 16 by 16 x 16 to the sums from this column on."""
    for (top, bottom), square in zip(itertools.batched(sums, 2, strict=True), left, strict=True):
        for number, half in enumerate((right[:2], right[2:]), column // SIDE):
            top[number], bottom[number] = multiply(square, half, [top[number], bottom[number]])
