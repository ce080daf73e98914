"""Attention for many queries, as products of register tiles.

Operands are read through their views into scratch memory, the keys transposed, so the products see small dense arrays
whatever the strides and the element type were. A block of keys is not even read until some tile looks at it.
"""

import functools
from collections.abc import Callable

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import KeyRange, masked_score
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.ir.index import Index
from placedc.sizes import Size, ceil_div, is_static, round_up, upper
from placedc.targets.cpu.attention_task import AttentionTask
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import multiply_tile, transpose

# With a depth of 64, a block of keys and one of values each fit the first-level cache.
BLOCK_KEYS = 128
BLOCK_QUERIES = 128


class TiledAttention(AttentionTask):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, frame.target.registers // 4, BLOCK_QUERIES, BLOCK_KEYS)
        self.key = self._scratch(round_up(self.depth, self.lanes), self.block_keys)
        self.value = self._scratch(self.block_keys, self.padded_width)
        self.is_loaded = frame.scratch(1, dtypes.BOOL)
        self.is_finite = frame.scratch(1, dtypes.BOOL)  # all of the loaded values

    def _key_block(self, start: Index, count: Size) -> None:
        self.is_loaded[Index()] = elements.number(0, dtypes.BOOL)
        super()._key_block(start, count)

    def _attend(self, top: Index, start: Index, count: Size, span: KeyRange) -> None:
        with self.nest.only_if(~self.is_loaded[Index()]):
            self._load_keys(start, count)
            self._load_values(start, count)
            self.is_loaded[Index()] = elements.number(1, dtypes.BOOL)
        vectors = ceil_div(count, self.lanes)
        scores, output = (self.scores, Index(), self.block_keys), (self.output, top, self.padded_width)
        step = self.frame.target.registers // 8

        def score(first: Index, size: int) -> None:
            with self.nest.only_if(self._overlaps(span, first * self.lanes, size * self.lanes)):
                query, key = (self.query, top, self.depth), (self.key, self.block_keys)
                add = masked_score if self.is_masked else Register.__add__
                self._add_product(scores, query, key, self.depth, first, size, add)

        def add_values(first: Index, size: int) -> None:
            values = self.value, self.padded_width
            self._add_product(output, scores, values, count, first, size, Register.__add__, span)

        def add_open_values(line: Index, columns: Index) -> None:
            def value(key: Index) -> Register:
                return self.value[key * self.padded_width + columns]

            place = (top + line) * self.padded_width + columns
            self.output[place] = self.output[place] + self._sum_open(top, line, start, count, value, columns.lanes)

        self._in_runs(vectors, step, score)
        with self.nest.loop(self.tile_rows) as line:
            self._prefetch(top + line, start)
            self._softmax(line, top + line, vectors)
        if not self.is_masked:
            self._in_runs(self.padded_width // self.lanes, step, add_values)
            return
        is_finite = self.is_finite[Index()]
        with self.nest.only_if(is_finite):
            self._in_runs(self.padded_width // self.lanes, step, add_values)
        with self.nest.only_if(~is_finite), self.nest.loop(self.tile_rows) as line:
            self.nest.sweep(self.padded_width, self.lanes, functools.partial(add_open_values, line))

    def _prefetch(self, row: Index, start: Index) -> None:
        """A row of each operand for the next task, whose copies would otherwise wait for one line after another."""
        (batch, head, block), prefetch_row = self.next_task, self.frame.emitter.prefetch_row
        prefetch_row(self.op.query, (batch, block * self.block_queries + row, head))
        for operand in (self.op.key, self.op.value):
            prefetch_row(operand, (batch, start + row, head // (self.heads // self.groups)))

    def _load_keys(self, start: Index, count: Size) -> None:
        def strip(first: Index, keys: list[Index]) -> None:
            def square(depth: Index) -> None:
                rows = [
                    self._whole(self.at(self.op.key, (self.batch, start + key, self.group, depth)), depth)
                    for key in keys
                ]
                rows += [self._number(0, self.lanes)] * (self.lanes - len(keys))
                for offset, column in enumerate(transpose(rows)[: depth.lanes or 1]):
                    self.key[(self.nest.first_lane(depth) + offset) * self.block_keys + first + self._vector(0)] = (
                        column
                    )

            self.nest.sweep(self.depth, self.lanes, square)

        self._in_strips(count, strip)

    def _load_values(self, start: Index, count: Size) -> None:
        nest, zero = self.nest, self._number(0, self.lanes)

        def copy_row(key: Index, carried: Registers) -> Registers:
            def copy(columns: Index, check: Registers) -> Registers:
                value = self._whole(self.at(self.op.value, (self.batch, start + key, self.group, columns)), columns)
                self.value[key * self.padded_width + nest.first_lane(columns) + self._vector(0)] = value
                return [check[0] + (value - value)]  # NaN unless the value is finite

            def copy_whole(first: Index, check: Registers) -> Registers:
                return copy(first * self.lanes + self._vector(0), check)

            check = nest.fold_unrolled(self.width // self.lanes, [zero], copy_whole)
            return [carried[0] + nest.fold_rest(self.width, self.lanes, check, copy)[0]]

        (check,) = nest.fold(count, [zero], copy_row)
        if self.is_masked:
            self.is_finite[Index()] = ~scalars.any_lane(check.compare("ne", 0))

    def _add_product(
        self,
        sums: tuple[Buffer, Index, Size],
        left: tuple[Buffer, Index, Size],
        right: tuple[Buffer, Size],
        depth: Size,
        first: Index,
        count: int,
        add: Callable[[Register, Register], Register],
        span: KeyRange | None = None,
    ) -> None:
        """Adds left x right to `count` vectors of each row of a tile of `sums`, from the vector `first` on.

        Each is a buffer, its first row if it has one, and its stride. `span` is the part of the depth that counts.
        """
        (target, target_top, target_stride), (lhs, lhs_top, lhs_stride), (rhs, rhs_stride) = sums, left, right
        skipped = self.nest.bind(span.start, depth) if span else Index()
        stop = span.stop - span.start if span else None if is_static(depth) else self.nest.compute(depth)

        def rows(top: Index, height: int) -> None:
            tile = multiply_tile(
                self.nest,
                [[self._number(0, self.lanes)] * count] * height,
                upper(depth),
                lambda row, k: lhs[(lhs_top + top + row) * lhs_stride + skipped + k],
                lambda k, v: rhs[(skipped + k) * rhs_stride + self._vector(first + v)],
                stop,
            )
            for row, registers in enumerate(tile):
                for v, register in enumerate(registers):
                    place = (target_top + top + row) * target_stride + self._vector(first + v)
                    # Added last: a large mask or total would swallow the low bits of every term.
                    target[place] = add(register, target[place])

        passes = ceil_div(self.tile_rows, self.frame.target.tile_rows(count))
        self._in_runs(self.tile_rows, ceil_div(self.tile_rows, passes), rows)
