"""The attention kernel: blocks of keys against tiles of queries, with an online softmax.

A task is one block of one head's queries. Operands are read through their views into scratch memory, the keys
transposed, so the products see small dense arrays whatever the strides and the element type were. A task visits only
its range of keys, and a tile only those from the first to the last that its mask leaves open. A block of keys is not
even read until some tile looks at it.

The few queries of a decoding step could not repay those copies, so they read the keys and values where they lie. If the
number of queries varies, a kernel may have both forms.
"""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import KeyRange, bias_at, is_open, key_range, masked_score, widened
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, long
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, flatten, unflatten
from placedc.ir.kernels import stored_op
from placedc.ir.masks import BAND
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, ceil_div, is_static, lower, product, round_up, static, surely_at_most, upper
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import lane_sums, multiply_tile, transpose

# With a depth of 64, a block of keys and one of values each fit the first-level cache.
BLOCK_KEYS = 128
BLOCK_QUERIES = 128
FEW_QUERIES = 3


def generate_attention(frame: Frame) -> None:
    op, nest = stored_op(frame.kernel, placed.AttentionOp), frame.nest
    (batches, queries, heads, depth), (_, keys, _, width) = shape_of(op.query), shape_of(op.value)
    # With no more keys than queries, a call with few queries has next to nothing to do.
    may_decode = lower(queries) <= FEW_QUERIES and not surely_at_most(keys, queries)
    forms = [True] if upper(queries) <= FEW_QUERIES else [False, True] if may_decode else [False]
    kernels = [_Attention(frame, is_direct) for is_direct in forms]
    grid = batches, heads, ceil_div(queries, kernels[0].block_queries)
    cost = batches * heads * queries * keys * (depth + width) // kernels[0].lanes
    with frame.each_task(product(grid), cost) as task:
        for kernel in kernels:
            is_few = nest.compute(queries) <= FEW_QUERIES
            with nest.only_if(is_few if kernel.is_direct else ~is_few) if len(kernels) > 1 else nullcontext():
                kernel.attend(unflatten(task, grid), unflatten(task + 1, grid))


class _Attention:
    def __init__(self, frame: Frame, is_direct: bool) -> None:
        self.frame, self.nest, self.at, self.padded = frame, frame.nest, frame.emitter.at, frame.emitter.padded
        self.op = op = stored_op(frame.kernel, placed.AttentionOp)
        (_, self.queries, self.heads, depth), (_, self.keys, self.groups, width) = map(shape_of, (op.query, op.value))
        self.depth, self.width = static(depth), static(width)
        self.dtype = dtypes.accumulator(dtype_of(op.result))
        self.lanes, self.is_direct = frame.target.lanes(self.dtype), is_direct
        self.tile_rows = 1 if is_direct else min(frame.target.registers // 4, upper(self.queries))
        self.block_queries = min(
            FEW_QUERIES if is_direct else BLOCK_QUERIES, round_up(upper(self.queries), self.tile_rows)
        )
        self.block_keys = min(BLOCK_KEYS // (2 if is_direct else 1), round_up(upper(self.keys), self.lanes))
        self.padded_width = round_up(self.width, self.lanes)

        def scratch(rows: int, columns: int) -> Buffer:
            return frame.scratch(rows * columns, self.dtype)

        self.query = scratch(self.block_queries, self.depth)
        self.key = scratch(round_up(self.depth, self.lanes), self.block_keys)
        self.value = scratch(self.block_keys, self.padded_width)
        self.scores = scratch(self.tile_rows, self.block_keys)
        # For each query so far: the largest score, the sum of its weights lane by lane, and the weighted values.
        self.peak = scratch(self.block_queries, 1)
        self.total = scratch(self.block_queries, self.lanes)
        self.output = scratch(self.block_queries, self.padded_width)
        self.is_loaded = frame.scratch(1, dtypes.BOOL)
        self.is_finite = frame.scratch(1, dtypes.BOOL)  # all of the loaded values
        self.is_masked = bool(len(op.terms))

    def attend(self, task: Position, next_task: Position) -> None:
        """A task is a batch, a head and a block of queries."""
        nest, (self.batch, self.head, block), self.next_task = self.nest, task, next_task
        self.group, self.top = self.head // (self.heads // self.groups), block * self.block_queries
        self.height = nest.compute(self.top * -1 + self.queries).at_most(self.block_queries)
        self._start()
        start, stop = self._key_range()
        first, end = start / self.block_keys, (stop + (self.block_keys - 1)) / self.block_keys
        if is_static(self.keys):
            full, rest = divmod(static(self.keys), self.block_keys)
            if full:
                with nest.loop(full, first, end.at_most(full)) as number:
                    self._key_block(number * self.block_keys, self.block_keys)
            if rest:
                with nest.only_if(end > full):
                    self._key_block(Index(full * self.block_keys), rest)
        else:
            with nest.loop(ceil_div(self.keys, self.block_keys), first, end) as number:
                skipped = nest.compute(number * self.block_keys)
                count = nest.bind_size((nest.compute(self.keys) - skipped).at_most(self.block_keys), 1, self.block_keys)
                self._key_block(nest.bind(skipped, self.keys - count + 1), count)
        self._finish()

    def _number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def _vector(self, number: Index | int) -> Index:
        return self.nest.lanes(self.lanes) + number * self.lanes

    def _query_at(self, row: Index) -> Index:
        """The rows that pad the last tile repeat the last query."""
        return self.nest.bind(
            self.nest.compute(self.top + row).at_most(self.nest.compute(self.queries - 1)), self.queries
        )

    def _key_range(self) -> tuple[Register, Register]:
        """That of all the task's bands of queries."""
        queries = (self._query_at(Index(row)) for row in range(0, self.block_queries, BAND))
        starts, stops = zip(
            *(key_range(self.frame.emitter, self.op, self.batch, self.head, x) for x in queries), strict=True
        )
        return functools.reduce(Register.at_most, starts), functools.reduce(Register.at_least, stops)

    def _bias(self, query: Index, key: Index) -> Register:
        return bias_at(self.frame.emitter, self.op, (self.batch, self.head, query, key))

    def _start(self) -> None:
        tiles = (self.height + (self.tile_rows - 1)) / self.tile_rows
        with self.nest.loop(self.block_queries, stop=tiles * self.tile_rows) as row:
            query = self._query_at(row)

            def copy(k: Index) -> None:
                self.query[row * self.depth + k] = (
                    self.at(self.op.query, (self.batch, query, self.head, k)) * self.op.scale.value
                )

            self.nest.sweep(self.depth, self.lanes, copy)
            self.peak[row] = self._number(-math.inf)
            self.total[self._vector(row)] = self._number(0)
            with self.nest.loop(self.padded_width // self.lanes) as vector:
                self.output[row * self.padded_width + self._vector(vector)] = self._number(0)

    def _key_block(self, start: Index, count: Size) -> None:
        nest = self.nest
        self.is_loaded[Index()] = elements.number(0, dtypes.BOOL)
        with nest.loop(self.block_queries, stop=self.height, step=self.tile_rows) as top:
            span = self._read_mask(top, start, count)
            with nest.only_if(span.stop > 0):
                (self._attend_directly if self.is_direct else self._attend)(top, start, count, span)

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
            self._add_product(output, scores, values, upper(count), first, size, Register.__add__, span)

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

    def _overlaps(self, span: KeyRange, first: Index, keys: int) -> Register:
        return (self.nest.compute(first) < span.stop) & (self.nest.compute(first + keys) > span.start)

    def _sum_open(
        self, top: Index, line: Index, start: Index, count: Size, value: Callable[[Index], Register], lanes: int
    ) -> Register:
        """One query's weights x values, the slow way: a masked key's weight is zero, but zero times NaN is not."""
        query = self._query_at(top + line)

        def add(key: Index, total: Registers) -> Registers:
            more = self.scores[line * self.block_keys + key].multiply_add(value(key), total[0])
            return [is_open(self._bias(query, start + key)).select(more, total[0])]

        return self.nest.fold(count, [self._number(0, lanes)], add)[0]

    def _prefetch(self, row: Index, start: Index) -> None:
        """A row of each operand for the next task, whose copies would otherwise wait for one line after another."""
        (batch, head, block), prefetch_row = self.next_task, self.frame.emitter.prefetch_row
        prefetch_row(self.op.query, (batch, block * self.block_queries + row, head))
        for operand in (self.op.key, self.op.value):
            prefetch_row(operand, (batch, start + row, head // (self.heads // self.groups)))

    def _attend_directly(self, row: Index, start: Index, count: Size, span: KeyRange) -> None:
        nest, zero = self.nest, self._number(0, self.lanes)

        def score(first: Index, keys: list[Index]) -> None:
            with nest.only_if(self._overlaps(span, first, len(keys))):
                score_vector(first, keys)

        def score_vector(first: Index, keys: list[Index]) -> None:
            """A vector of products for each key; transposed, their sum is a score in each lane."""

            def add(depth: Index, sums: Registers) -> Registers:
                query = self._whole(self.query[row * self.depth + depth], depth)
                rows = (self.at(self.op.key, (self.batch, start + key, self.group, depth)) for key in keys)
                return [query.multiply_add(self._whole(x, depth), total) for x, total in zip(rows, sums, strict=True)]

            sums, place = nest.fold_vectors(self.depth, self.lanes, [zero] * len(keys), add), first + self._vector(0)
            self.scores[place] = masked_score(
                lane_sums([*sums, *[zero] * (self.lanes - len(keys))]), self.scores[place]
            )

        def add_values(first: Index, lanes: int) -> None:
            columns = first + nest.lanes(lanes)

            def value(key: Index) -> Register:
                return self.at(self.op.value, (self.batch, start + key, self.group, columns))

            def add(key: Index, total: Registers) -> Registers:
                return [self.scores[key].multiply_add(value(key), total[0])]

            (quick,) = nest.fold(count, [self._number(0, lanes)], add, span.start, span.stop)
            total = quick
            if self.is_masked:
                has_nan = scalars.any_lane(quick.compare("ne", quick))
                slow = functools.partial(self._sum_open, row, Index(), start, count, value, lanes)
                total = nest.either(has_nan, quick.element, lanes, slow, lambda: quick)
            place = row * self.padded_width + columns
            self.output[place] = self.output[place] + total

        self._in_strips(count, score)
        self._softmax(Index(), row, ceil_div(count, self.lanes))
        self._in_runs(self.width, 4 * self.lanes, add_values)

    def _read_mask(self, top: Index, start: Index, count: Size) -> KeyRange:
        """Starts a tile's scores from its mask. Gives the vectors from the first open key to the last, if any."""
        nest, lanes = self.nest, self.lanes

        def read_column(keys: Index, span: Registers) -> Registers:
            first = nest.first_lane(keys)

            def read_row(line: Index, seen: Registers) -> Registers:
                bias = self._bias(self._query_at(top + line), start + keys)
                bias = self.padded(bias, keys, lanes, self._number(-math.inf))
                self.scores[line * self.block_keys + first + self._vector(0)] = bias
                return [seen[0] | is_open(bias)]

            (seen,) = nest.fold(self.tile_rows, [elements.number(0, dtypes.BOOL, lanes)], read_row)
            return widened(KeyRange(*span), scalars.any_lane(seen), nest.compute(first), lanes)

        low, high = nest.fold_vectors(count, lanes, [nest.compute(count), long(0)], read_column)
        return KeyRange(low, high.at_most(nest.compute(count)))

    def _whole(self, x: Register, at: Index) -> Register:
        return self.padded(x, at, self.lanes, self._number(0))

    def _in_runs(self, size: Size, length: int, body: Callable[[Index, int], None]) -> None:
        """Covers [0, size) with runs of `length`; `body` gets each one's start and length.

        What is left is one shorter run, or if that varies, runs of 1.
        """
        rest = size % length
        if upper(size) >= length:
            with self.nest.loop(size // length) as number:
                body(number * length, length)
        if not is_static(rest):
            with self.nest.loop(size, size - rest) as start:
                body(start, 1)
        elif rest:
            body(Index(size - rest), static(rest))

    def _in_strips(self, count: Size, body: Callable[[Index, list[Index]], None]) -> None:
        """`body` gets the start and the keys of each vector. If `count` varies, the last key is repeated to fill it."""
        nest, lanes = self.nest, self.lanes
        if is_static(count):
            self._in_runs(count, lanes, lambda first, keys: body(first, [first + key for key in range(keys)]))
            return
        with nest.loop(ceil_div(count, lanes)) as number:
            keys = (nest.compute(number * lanes + key).at_most(nest.compute(count - 1)) for key in range(lanes))
            body(number * lanes, [nest.bind(key, count) for key in keys])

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
        zero = self._number(0, self.lanes)

        def copy_row(key: Index, carried: Registers) -> Registers:
            checks = []
            for first in range(0, self.width, self.lanes):
                columns = self.nest.lanes(min(self.lanes, self.width - first)) + first
                value = self._whole(self.at(self.op.value, (self.batch, start + key, self.group, columns)), columns)
                self.value[key * self.padded_width + first + self._vector(0)] = value
                checks.append(value - value)  # NaN unless the value is finite
            return [carried[0] + functools.reduce(Register.__add__, checks)]

        (check,) = self.nest.fold(count, [zero], copy_row)
        if self.is_masked:
            self.is_finite[Index()] = ~scalars.any_lane(check.compare("ne", 0))

    def _add_product(
        self,
        sums: tuple[Buffer, Index, int],
        left: tuple[Buffer, Index, int],
        right: tuple[Buffer, int],
        depth: int,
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

        def rows(top: Index, height: int) -> None:
            tile = multiply_tile(
                self.nest,
                [[self._number(0, self.lanes)] * count] * height,
                depth,
                lambda row, k: lhs[(lhs_top + top + row) * lhs_stride + skipped + k],
                lambda k, v: rhs[(skipped + k) * rhs_stride + self._vector(first + v)],
                span.stop - span.start if span else None,
            )
            for row, registers in enumerate(tile):
                for v, register in enumerate(registers):
                    place = (target_top + top + row) * target_stride + self._vector(first + v)
                    # Added last: a large mask or total would swallow the low bits of every term.
                    target[place] = add(register, target[place])

        passes = ceil_div(self.tile_rows, self.frame.target.tile_rows(count))
        self._in_runs(self.tile_rows, ceil_div(self.tile_rows, passes), rows)

    def _softmax(self, line: Index, row: Index, vectors: Size) -> None:
        """Turns a row of scores into weights, and scales what the query has so far to the new peak."""
        nest, old_peak = self.nest, self.peak[row]

        def place(vector: Index) -> Index:
            return line * self.block_keys + self._vector(vector)

        def raise_peak(vector: Index, peaks: Registers) -> Registers:
            # A NaN is ignored here, and spreads through the weights.
            return [peaks[0].at_least(self.scores[place(vector)])]

        def exponentiate(vector: Index, total: Registers) -> Registers:
            self.scores[place(vector)] = weight = self._exp(self.scores[place(vector)] - shift)
            return [total[0] + weight]

        (peaks,) = nest.fold_unrolled(vectors, [old_peak.splat(self.lanes)], raise_peak)
        self.peak[row] = peak = scalars.combine_lanes(peaks, Register.at_least)
        shift = peak.compare("eq", -math.inf).select(0, peak)
        scale = self._exp(old_peak - shift)
        total = self.total[self._vector(row)] * scale
        (self.total[self._vector(row)],) = nest.fold_unrolled(vectors, [total], exponentiate)
        if upper(self.keys) > self.block_keys:
            with nest.loop(self.padded_width // self.lanes) as vector:
                columns = row * self.padded_width + self._vector(vector)
                self.output[columns] = self.output[columns] * scale

    def _exp(self, x: Register) -> Register:
        return scalars.apply("exp", [x], self.dtype, self.dtype)

    def _finish(self) -> None:
        with self.nest.loop(self.block_queries, stop=self.height) as row:
            total = scalars.combine_lanes(self.total[self._vector(row)], Register.__add__)
            scale = total.compare("eq", 0).select(0, self._number(1) / total)

            def store(column: Index) -> None:
                offset = flatten((self.batch, self.top + row, self.head, column), shape_of(self.op.result))
                self.frame.result[offset] = self.output[row * self.padded_width + column] * scale

            self.nest.sweep(self.width, self.lanes, store)
