"""The attention kernel: blocks of keys against tiles of queries, with an online softmax.

A task is one block of one head's queries. Operands are read through their views into scratch memory, the keys
transposed, so the products see small dense arrays whatever the strides and the element type were. A task visits only
its range of keys, and a tile only those from the first to the last that its mask leaves open. A block of keys is not
even read until some tile looks at it.

The few queries of a decoding step could not repay those copies, so they read the keys and values where they lie.
"""

import functools
import math
from collections.abc import Callable

from placedc import dtypes
from placedc.arrays import ceil_div, round_up
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import KeyRange, bias_at, is_open, key_range, masked_score
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, long
from placedc.ir.dialect import placed
from placedc.ir.index import Index, flatten, unflatten
from placedc.ir.kernels import stored_op
from placedc.ir.masks import BAND
from placedc.ir.types import dtype_of, shape_of
from placedc.targets.cpu.frame import Frame, Work
from placedc.targets.cpu.tiles import lane_sums, multiply_tile, transpose

# With a depth of 64, a block of keys and one of values each fit the first-level cache.
BLOCK_KEYS = 128
BLOCK_QUERIES = 128
FEW_QUERIES = 3


def generate_attention(frame: Frame) -> Work:
    return _Attention(frame).generate()


class _Attention:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest, self.at = frame, frame.nest, frame.emitter.at
        self.op = op = stored_op(frame.kernel, placed.AttentionOp)
        self.batches, self.queries, self.heads, self.depth = shape_of(op.query)
        _, self.keys, self.groups, self.width = shape_of(op.value)
        self.dtype = dtypes.accumulator(dtype_of(op.result))
        self.lanes = frame.target.lanes(self.dtype)
        self.is_direct = self.queries <= FEW_QUERIES
        self.tile_rows = 1 if self.is_direct else min(frame.target.registers // 4, self.queries)
        self.block_queries = min(BLOCK_QUERIES, round_up(self.queries, self.tile_rows))
        self.block_keys = min(BLOCK_KEYS // (2 if self.is_direct else 1), round_up(self.keys, self.lanes))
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

    def generate(self) -> Work:
        nest, grid = self.nest, (self.batches, self.heads, ceil_div(self.queries, self.block_queries))
        with nest.loop(math.prod(grid), self.frame.begin, self.frame.end) as task:
            self.batch, self.head, block = unflatten(task, grid)
            self.next_task = unflatten(task + 1, grid)
            self.group, self.top = self.head // (self.heads // self.groups), block * self.block_queries
            self.height = nest.compute(self.top * -1 + self.queries).at_most(self.block_queries)
            self._start()
            full, rest = divmod(self.keys, self.block_keys)
            start, stop = self._key_range()
            if full:
                end = ((stop + (self.block_keys - 1)) / self.block_keys).at_most(full)
                with nest.loop(full, start / self.block_keys, end) as number:
                    self._key_block(number * self.block_keys, self.block_keys)
            if rest:
                with nest.only_if(stop > full * self.block_keys):
                    self._key_block(Index(full * self.block_keys), rest)
            self._finish()
        products = self.batches * self.heads * self.queries * self.keys * (self.depth + self.width)
        return Work(math.prod(grid), products / self.lanes)

    def _number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def _vector(self, number: Index | int) -> Index:
        return self.nest.lanes(self.lanes) + number * self.lanes

    def _query_at(self, row: Index) -> Index:
        """The rows that pad the last tile repeat the last query."""
        return self.nest.bind(self.nest.compute(self.top + row).at_most(self.queries - 1), self.queries)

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

    def _key_block(self, start: Index, count: int) -> None:
        nest = self.nest
        self.is_loaded[Index()] = elements.number(0, dtypes.BOOL)
        with nest.loop(self.block_queries, stop=self.height, step=self.tile_rows) as top:
            span = self._read_mask(top, start, count)
            with nest.only_if(span.stop > 0):
                (self._attend_directly if self.is_direct else self._attend)(top, start, count, span)

    def _attend(self, top: Index, start: Index, count: int, span: KeyRange) -> None:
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

    def _overlaps(self, span: KeyRange, first: Index, keys: int) -> Register:
        return (self.nest.compute(first) < span.stop) & (self.nest.compute(first + keys) > span.start)

    def _sum_open(
        self, top: Index, line: Index, start: Index, count: int, value: Callable[[Index], Register], lanes: int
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

    def _attend_directly(self, row: Index, start: Index, count: int, span: KeyRange) -> None:
        nest, zero = self.nest, self._number(0, self.lanes)

        def score(first: Index, keys: int) -> None:
            with nest.only_if(self._overlaps(span, first, keys)):
                score_vector(first, keys)

        def score_vector(first: Index, keys: int) -> None:
            """A vector of products for each key; transposed, their sum is a score in each lane."""

            def add(k: Index, lanes: int, sums: Registers) -> Registers:
                depth = k + nest.lanes(lanes)
                query = self._padded(self.query[row * self.depth + depth], lanes, self._number(0))
                rows = (
                    self.at(self.op.key, (self.batch, start + first + key, self.group, depth)) for key in range(keys)
                )
                return [
                    query.multiply_add(self._padded(x, lanes, self._number(0)), total)
                    for x, total in zip(rows, sums, strict=True)
                ]

            full, rest = divmod(self.depth, self.lanes)
            sums: Registers = [zero] * keys
            sums = nest.fold(full, sums, lambda k, sums: add(k * self.lanes, self.lanes, sums)) if full else sums
            sums = add(Index(full * self.lanes), rest, sums) if rest else sums
            place = first + self._vector(0)
            self.scores[place] = masked_score(lane_sums([*sums, *[zero] * (self.lanes - keys)]), self.scores[place])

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

        self._in_runs(count, self.lanes, score)
        self._softmax(Index(), row, ceil_div(count, self.lanes))
        self._in_runs(self.width, 4 * self.lanes, add_values)

    def _read_mask(self, top: Index, start: Index, count: int) -> KeyRange:
        """Starts a tile's scores from its mask. Gives the vectors from the first open key to the last, if any."""
        firsts = range(0, count, self.lanes)

        def read_row(line: Index, carried: Registers) -> Registers:
            query, seen = self._query_at(top + line), []
            for first, seen_before in zip(firsts, carried, strict=True):
                lanes = min(self.lanes, count - first)
                bias = self._bias(query, start + first + self.nest.lanes(lanes))
                bias = self._padded(bias, lanes, self._number(-math.inf))
                self.scores[line * self.block_keys + self._vector(first // self.lanes)] = bias
                seen.append(seen_before | is_open(bias))
            return seen

        none, span = [elements.number(0, dtypes.BOOL, self.lanes)] * len(firsts), KeyRange(long(count), long(0))
        for first, seen in zip(firsts, self.nest.fold(self.tile_rows, none, read_row), strict=True):
            is_needed, stop = scalars.any_lane(seen), long(min(first + self.lanes, count))
            span = KeyRange(is_needed.select(span.start.at_most(first), span.start), is_needed.select(stop, span.stop))
        return span

    def _padded(self, x: Register, lanes: int, filler: Register) -> Register:
        """`x` in its first `lanes` lanes, as a whole vector."""
        if lanes == self.lanes:
            return x.splat(lanes)
        return x.splat(lanes).shuffle(filler.splat(lanes), [min(lane, lanes) for lane in range(self.lanes)])

    def _in_runs(self, size: int, length: int, body: Callable[[Index, int], None]) -> None:
        """Covers [0, size) with runs of `length` and one shorter run; `body` gets each one's start and length."""
        if size >= length:
            with self.nest.loop(size // length) as number:
                body(number * length, length)
        if size % length:
            body(Index(size - size % length), size % length)

    def _load_keys(self, start: Index, count: int) -> None:
        zero = self._number(0)

        def square(first: Index, keys: int, k: Index, lanes: int) -> None:
            depth = k + self.nest.lanes(lanes)
            rows = [self.at(self.op.key, (self.batch, start + first + key, self.group, depth)) for key in range(keys)]
            rows = [self._padded(row, lanes, zero) for row in rows] + [zero.splat(self.lanes)] * (self.lanes - keys)
            for offset, column in enumerate(transpose(rows)[:lanes]):
                self.key[(k + offset) * self.block_keys + first + self._vector(0)] = column

        def strip(first: Index, keys: int) -> None:
            self._in_runs(self.depth, self.lanes, lambda k, lanes: square(first, keys, k, lanes))

        self._in_runs(count, self.lanes, strip)

    def _load_values(self, start: Index, count: int) -> None:
        zero = self._number(0, self.lanes)

        def copy_row(key: Index, carried: Registers) -> Registers:
            checks = []
            for first in range(0, self.width, self.lanes):
                lanes = min(self.lanes, self.width - first)
                value = self.at(self.op.value, (self.batch, start + key, self.group, self.nest.lanes(lanes) + first))
                value = self._padded(value, lanes, self._number(0))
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

    def _softmax(self, line: Index, row: Index, vectors: int) -> None:
        """Turns a row of scores into weights, and scales what the query has so far to the new peak."""
        places = [line * self.block_keys + self._vector(vector) for vector in range(vectors)]
        scores, old_peak = [self.scores[place] for place in places], self.peak[row]
        peaks = old_peak.splat(self.lanes)
        for score in scores:
            peaks = peaks.at_least(score)  # a NaN is ignored here, and spreads through the weights
        self.peak[row] = peak = scalars.combine_lanes(peaks, Register.at_least)
        shift = peak.compare("eq", -math.inf).select(0, peak)
        scale = self._exp(old_peak - shift)
        total = self.total[self._vector(row)] * scale
        for place, score in zip(places, scores, strict=True):
            self.scores[place] = weight = self._exp(score - shift)
            total += weight
        self.total[self._vector(row)] = total
        if self.keys > self.block_keys:
            with self.nest.loop(self.padded_width // self.lanes) as vector:
                place = row * self.padded_width + self._vector(vector)
                self.output[place] = self.output[place] * scale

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
