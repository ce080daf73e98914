"""What both forms of the attention kernel do for a task: the mask and the online softmax.

A task is a block of rows, each a query of some head, that share their keys. It visits only its range of keys, and a
tile of rows only those from the first to the last that its mask leaves open.

A CPU with dot products for bf16 multiplies such operands in pairs, two to each 32-bit lane.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from mlir import ir

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import KeyRange, bias_at, is_open, key_range, widened
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, long
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, flatten
from placedc.ir.kernels import stored_op
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, ceil_div, is_static, round_up, static, upper
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import as_pairs, multiply_add_pairs


class AttentionTask(ABC):
    # Of the task that is being emitted
    batch: Index
    group: Index
    height: Register  # how many rows it has

    def __init__(self, frame: Frame, block_keys: int) -> None:
        """`block_keys` is the most that the form wants."""
        self.frame, self.nest, self.at, self.padded = frame, frame.nest, frame.emitter.at, frame.emitter.padded
        self.op = op = stored_op(frame.kernel, placed.AttentionOp)
        self.batches, self.queries, self.heads, self.depth = shape_of(op.query)
        _, self.keys, self.groups, self.width = shape_of(op.value)
        self.dtype, self.is_masked = dtypes.accumulator(dtype_of(op.result)), bool(len(op.terms))
        self.lanes = frame.target.lanes(self.dtype)
        self.tile_rows, self.block_queries = self._row_counts()
        self.block_keys = min(block_keys, round_up(upper(self.keys), self.lanes))
        self.padded_width = round_up(self.width, self.lanes)
        self.cost = self.batches * self.heads * self.queries * self.keys * (self.depth + self.width) // self.lanes

        self.in_pairs = dtype_of(op.query) == dtypes.BFLOAT16 and frame.target.multiplies_in_pairs(self.depth)
        self.factor_dtype = dtypes.INT32 if self.in_pairs else self.dtype
        self.steps = self.depth // 2 if self.in_pairs else self.depth  # of the product of a query and a key
        self.multiply_add = multiply_add_pairs if self.in_pairs else Register.multiply_add

        self.query = frame.scratch(self.block_queries * self.steps, self.factor_dtype)
        self.scores = self._scratch(self.tile_rows, self.block_keys)
        # For each query so far: the largest score, the sum of its weights lane by lane, and the weighted values.
        self.peak = self._scratch(self.block_queries, 1)
        self.total = self._scratch(self.block_queries, self.lanes)
        self.output = self._scratch(self.block_queries, self.padded_width)

    @abstractmethod
    def emit(self) -> None:
        """The loop over this thread's tasks."""

    def _emit_task(self, band: int) -> None:
        """Each `band` of rows has one range of keys."""
        nest = self.nest
        self._start()
        start, stop = self._key_range(band)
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

    @abstractmethod
    def _row_counts(self) -> tuple[int, int]:
        """The rows of a tile, and the most of a task."""

    @abstractmethod
    def _row_at(self, row: Index) -> tuple[Index, Index]:
        """Its head and its query."""

    @abstractmethod
    def _attend(self, top: Index, start: Index, count: Size, span: KeyRange) -> None:
        """Adds `count` keys from `start` on to the tile of queries at `top`. Its scores hold its mask."""

    def _scratch(self, rows: Size, columns: Size) -> Buffer:
        return self.frame.scratch(rows * columns, self.dtype)

    def _number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def _vector(self, number: Index | int) -> Index:
        return self.nest.lanes(self.lanes) + number * self.lanes

    def _whole(self, x: Register, at: Index) -> Register:
        return self.padded(x, at, self.lanes, self._number(0))

    def _factors(self, operand: ir.Value, row: Position, steps: Index) -> Register:
        """A whole vector of a query's or a key's row: its elements, or their pairs."""
        if not self.in_pairs:
            return self._whole(self.at(operand, (*row, steps)), steps)
        depths = self.nest.first_lane(steps) * 2 + self.nest.lanes(2 * self.lanes)
        return as_pairs(self.at(operand, (*row, depths)).splat(depths.lanes))

    def _score(self, dot: Register) -> Register:
        """Scaled pairs would have to be rounded again. Other queries are scaled as they are copied."""
        return dot * self.op.scale.value if self.in_pairs else dot

    def _key_range(self, band: int) -> Registers:
        """That of all the task's rows."""

        def widen(row: Index, span: Registers) -> Registers:
            start, stop = key_range(self.frame.emitter, self.op, self.batch, *self._row_at(row))
            return [span[0].at_most(start), span[1].at_least(stop)]

        return self.nest.fold(self.block_queries, [self.nest.compute(self.keys), long(0)], widen, 0, self.height, band)

    def _bias(self, row: Index, key: Index) -> Register:
        return bias_at(self.frame.emitter, self.op, (self.batch, *self._row_at(row), key))

    def _start(self) -> None:
        tiles = (self.height + (self.tile_rows - 1)) / self.tile_rows
        with self.nest.loop(self.block_queries, stop=tiles * self.tile_rows) as row:
            head, query = self._row_at(row)

            def copy(k: Index) -> None:
                self.query[row * self.steps + k] = (
                    self._factors(self.op.query, (self.batch, query, head), k)
                    if self.in_pairs
                    else self.at(self.op.query, (self.batch, query, head, k)) * self.op.scale.value
                )

            self.nest.sweep(self.steps, self.lanes, copy)
            self.peak[row] = self._number(-math.inf)
            self.total[self._vector(row)] = self._number(0)
            with self.nest.loop(self.padded_width // self.lanes) as vector:
                self.output[row * self.padded_width + self._vector(vector)] = self._number(0)

    def _key_block(self, start: Index, count: Size) -> None:
        nest = self.nest
        with nest.loop(self.block_queries, stop=self.height, step=self.tile_rows) as top:
            span = self._read_mask(top, start, count)
            with nest.only_if(span.stop > 0):
                self._attend(top, start, count, span)

    def _read_mask(self, top: Index, start: Index, count: Size) -> KeyRange:
        """Starts a tile's scores from its mask. Gives the vectors from the first open key to the last, if any."""
        nest, lanes = self.nest, self.lanes

        def read_column(keys: Index, span: Registers) -> Registers:
            first = nest.first_lane(keys)

            def read_row(line: Index, seen: Registers) -> Registers:
                bias = self._bias(top + line, start + keys)
                bias = self.padded(bias, keys, lanes, self._number(-math.inf))
                self.scores[line * self.block_keys + first + self._vector(0)] = bias
                return [seen[0] | is_open(bias)]

            (seen,) = nest.fold(self.tile_rows, [elements.number(0, dtypes.BOOL, lanes)], read_row)
            return widened(KeyRange(*span), scalars.any_lane(seen), nest.compute(first), lanes)

        low, high = nest.fold_vectors(count, lanes, [nest.compute(count), long(0)], read_column)
        return KeyRange(low, high.at_most(nest.compute(count)))

    def _overlaps(self, span: KeyRange, first: Index, keys: int) -> Register:
        return (self.nest.compute(first) < span.stop) & (self.nest.compute(first + keys) > span.start)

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
            self._keep_weights(place(vector), weight)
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

    def _keep_weights(self, place: Index, weights: Register) -> None:  # noqa: B027
        """For a form that multiplies a copy of them."""

    def _exp(self, x: Register) -> Register:
        return scalars.apply("exp", [x], self.dtype, self.dtype)

    def _value_at(self, key: Index, columns: Index) -> Register:
        return self.at(self.op.value, (self.batch, key, self.group, columns))

    def _sum_open(
        self, top: Index, line: Index, start: Index, count: Size, value: Callable[[Index], Register], lanes: int
    ) -> Register:
        """One query's weights x values, the slow way: a masked key's weight is zero, but zero times NaN is not."""

        def add(key: Index, total: Registers) -> Registers:
            more = self.scores[line * self.block_keys + key].multiply_add(value(key), total[0])
            return [is_open(self._bias(top + line, start + key)).select(more, total[0])]

        return self.nest.fold(count, [self._number(0, lanes)], add)[0]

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

    def _finish(self) -> None:
        with self.nest.loop(self.block_queries, stop=self.height) as row:
            total = scalars.combine_lanes(self.total[self._vector(row)], Register.__add__)
            scale = total.compare("eq", 0).select(0, self._number(1) / total)
            head, query = self._row_at(row)

            def store(column: Index) -> None:
                offset = flatten((self.batch, query, head, column), shape_of(self.op.result))
                self.frame.result[offset] = self.output[row * self.padded_width + column] * scale

            self.nest.sweep(self.width, self.lanes, store)
