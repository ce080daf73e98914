"""Attention for many queries, as products of register tiles. A task is a block of one head's queries.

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
from placedc.ir.index import Index, unflatten
from placedc.ir.masks import BAND
from placedc.sizes import Size, ceil_div, is_static, product, round_up, upper
from placedc.targets.cpu.attention_task import AttentionTask
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import multiply_tile, paired, rounded_pairs, transpose

# With a depth of 64, a block of keys and one of values each fit the first-level cache.
BLOCK_KEYS = 128
BLOCK_QUERIES = 128


class TiledAttention(AttentionTask):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, BLOCK_KEYS)
        self.keys_in_step = 2 if self.in_pairs else 1  # of the product of weights and values
        self.value_steps = self.block_keys // self.keys_in_step
        self.key = frame.scratch(round_up(self.steps, self.lanes) * self.block_keys, self.factor_dtype)
        self.value = frame.scratch(self.value_steps * self.padded_width, self.factor_dtype)
        self.weights = frame.scratch(self.tile_rows * self.value_steps, dtypes.INT32) if self.in_pairs else self.scores
        self.is_loaded = frame.scratch(1, dtypes.BOOL)
        self.is_finite = frame.scratch(1, dtypes.BOOL)  # all of the loaded values. A mask makes the others zeros

    def emit(self) -> None:
        grid = self.batches, self.heads, ceil_div(self.queries, self.block_queries)
        with self.frame.each_task(product(grid), self.cost) as number:
            (self.batch, self.head, block), self.next_task = unflatten(number, grid), unflatten(number + 1, grid)
            self.group, self.top = self.head // (self.heads // self.groups), block * self.block_queries
            self.height = self.nest.compute(self.top * -1 + self.queries).at_most(self.block_queries)
            self._emit_task(BAND)

    def _row_counts(self) -> tuple[int, int]:
        tile_rows = min(self.frame.target.registers // 4, upper(self.queries))
        return tile_rows, min(BLOCK_QUERIES, round_up(upper(self.queries), tile_rows))

    def _row_at(self, row: Index) -> tuple[Index, Index]:
        """The rows that pad the last tile repeat the last query."""
        nest = self.nest
        return self.head, nest.bind(nest.compute(self.top + row).at_most(nest.compute(self.queries - 1)), self.queries)

    def _keep_weights(self, place: Index, weights: Register) -> None:
        if self.in_pairs:
            self.weights[self.nest.first_lane(place) // 2 + self.nest.lanes(self.lanes // 2)] = rounded_pairs(weights)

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
                query, key = (self.query, top, self.steps), (self.key, self.block_keys)
                add = masked_score if self.is_masked else Register.__add__
                self._add_product(scores, query, key, self.steps, first, size, lambda x, y: add(self._score(x), y))

        def add_values(first: Index, size: int) -> None:
            weights, values = (self.weights, Index(), self.value_steps), (self.value, self.padded_width)
            each = self.keys_in_step
            steps = KeyRange(span.start / each, (span.stop + (each - 1)) / each)
            self._add_product(output, weights, values, ceil_div(count, each), first, size, Register.__add__, steps)

        def add_strays(line: Index, columns: Index) -> None:
            def stray(key: Index) -> Register:
                value = self._value_at(start + key, columns)
                return _is_finite(value).select(0, value)

            place = (top + line) * self.padded_width + columns
            self.output[place] = self.output[place] + self._sum_open(top, line, start, count, stray, columns.lanes)

        self._in_runs(vectors, step, score)
        with self.nest.loop(self.tile_rows) as line:
            self._prefetch(top + line, start)
            self._softmax(line, top + line, vectors)
        self._in_runs(self.padded_width // self.lanes, step, add_values)
        if self.is_masked:
            with self.nest.only_if(~self.is_finite[Index()]), self.nest.loop(self.tile_rows) as line:
                self.nest.sweep(self.width, self.lanes, functools.partial(add_strays, line))

    def _prefetch(self, row: Index, start: Index) -> None:
        """A row of each operand for the next task, whose copies would otherwise wait for one line after another."""
        (batch, head, block), prefetch_row = self.next_task, self.frame.emitter.prefetch_row
        prefetch_row(self.op.query, (batch, block * self.block_queries + row, head))
        for operand in (self.op.key, self.op.value):
            prefetch_row(operand, (batch, start + row, head // (self.heads // self.groups)))

    def _load_keys(self, start: Index, count: Size) -> None:
        def strip(first: Index, keys: list[Index]) -> None:
            def square(depth: Index) -> None:
                rows = [self._factors(self.op.key, (self.batch, start + key, self.group), depth) for key in keys]
                rows += [rows[0].like(0)] * (self.lanes - len(keys))
                for offset, column in enumerate(transpose(rows)[: depth.lanes or 1]):
                    self.key[(self.nest.first_lane(depth) + offset) * self.block_keys + first + self._vector(0)] = (
                        column
                    )

            self.nest.sweep(self.steps, self.lanes, square)

        self._in_strips(count, strip)

    def _load_values(self, start: Index, count: Size) -> None:
        nest, each = self.nest, self.keys_in_step

        def copy_row(step: Index, carried: Registers) -> Registers:
            def copy(columns: Index, all_finite: Registers) -> Registers:
                rows = [self._whole(self._value_at(start + step * each, columns), columns)]
                if self.in_pairs:
                    key, last = nest.compute(step * 2 + 1), nest.compute(count - 1)
                    second = self._value_at(start + nest.bind(key.at_most(last), count), columns)
                    rows.append((key <= last).select(self._whole(second, columns), 0))
                if self.is_masked:
                    all_finite = [functools.reduce(Register.__and__, map(_is_finite, rows), all_finite[0])]
                    rows = [_is_finite(row).select(row, 0) for row in rows]
                place = step * self.padded_width + nest.first_lane(columns) + self._vector(0)
                self.value[place] = paired(*rows) if self.in_pairs else rows[0]
                return all_finite

            def copy_whole(first: Index, all_finite: Registers) -> Registers:
                return copy(first * self.lanes + self._vector(0), all_finite)

            carried = nest.fold_unrolled(self.width // self.lanes, carried, copy_whole)
            return nest.fold_rest(self.width, self.lanes, carried, copy)

        (all_finite,) = nest.fold(ceil_div(count, each), [elements.number(1, dtypes.BOOL, self.lanes)], copy_row)
        self.is_finite[Index()] = ~scalars.any_lane(~all_finite)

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
                multiply_add=self.multiply_add,
            )
            for row, registers in enumerate(tile):
                for v, register in enumerate(registers):
                    place = (target_top + top + row) * target_stride + self._vector(first + v)
                    # Added last: a large mask or total would swallow the low bits of every term.
                    target[place] = add(register, target[place])

        passes = ceil_div(self.tile_rows, self.frame.target.tile_rows(count))
        self._in_runs(self.tile_rows, ceil_div(self.tile_rows, passes), rows)


def _is_finite(x: Register) -> Register:
    return (x - x).compare("eq", 0)
