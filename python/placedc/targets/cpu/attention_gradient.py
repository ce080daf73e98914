"""The kernel of attention's gradient. It computes the weights again, for one block of queries at a time.

A task is one head. Its keys and values are copied to scratch memory once, and then for each block of queries:

    weights = softmax(query . key + mask)       slopes = weights * (gradient . value - their mean under the weights)
    of the query = slopes . key                 of the key += slopes' . query        of the value += weights' . gradient

So memory is linear in the length. A block works from the first key that its mask leaves open to the last.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import KeyRange, bias_at, is_open, key_range, masked_score, widened
from placedc.codegen.nest import Bound, Registers
from placedc.codegen.register import Register, long
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index, flatten
from placedc.ir.kernels import stored_values
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, ceil_div, is_static, round_up, upper
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import multiply_tile, transpose

BLOCK_QUERIES = 32
TILE_ROWS = 4


class _Matrix(NamedTuple):
    """In scratch memory. Rows are whole vectors."""

    buffer: Buffer
    rows: Size
    columns: Size
    stride: Size

    def read(self, row: Index, column: Index) -> Register:
        return self.buffer[row * self.stride + column]

    def read_transposed(self, column: Index, row: Index) -> Register:
        return self.read(row, column)

    def write(self, row: Index, column: Index, value: Register) -> None:
        self.buffer[row * self.stride + column] = value


def generate_attention_gradient(frame: Frame) -> None:
    _Gradient(frame).generate()


class _Gradient:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest, self.at = frame, frame.nest, frame.emitter.at
        ops = [downcast(defining_op(value), placed.AttentionGradientOp) for value in stored_values(frame.kernel)]
        self.op = op = ops[0]
        # What is not here, such as the gradient of a frozen key, is not computed.
        self.results = {sibling.of.value: result for sibling, result in zip(ops, frame.results, strict=True)}
        self.batches, self.queries, self.heads, self.depth = shape_of(op.query)
        self.keys, self.dtype = shape_of(op.key)[1], dtypes.accumulator(dtype_of(op.result))
        self.lanes = lanes = frame.target.lanes(self.dtype)
        self.block = min(BLOCK_QUERIES, round_up(upper(self.queries), TILE_ROWS))
        self.key_step, self.is_masked = max(lanes, TILE_ROWS), bool(len(op.terms))
        keys = round_up(self.keys, self.key_step)
        depth, width = round_up(self.depth, lanes), round_up(shape_of(op.value)[3], lanes)

        def matrix(rows: Size, columns: Size) -> _Matrix:
            # Long rows are a vector further apart, so that a column does not fall into one set of the cache.
            stride = columns + lanes * (upper(columns) > 4 * lanes)
            return _Matrix(frame.scratch(rows * stride, self.dtype), rows, columns, stride)

        self.key, self.of_key, self.of_value = matrix(keys, depth), matrix(keys, depth), matrix(keys, width)
        self.key_columns, self.value_columns = matrix(depth, keys), matrix(width, keys)
        self.query, self.of_query = matrix(self.block, depth), matrix(self.block, depth)
        self.gradient = matrix(self.block, width)
        self.bias, self.weights, self.slopes = (matrix(self.block, keys) for _ in range(3))

    def generate(self) -> None:
        nest, op, tasks = self.nest, self.op, self.batches * self.heads
        with self.frame.each_task(tasks, 5 * tasks * self.queries * self.keys * self.depth // self.lanes) as task:
            self.batch, self.head = divmod(task, self.heads)
            # The values are needed only as columns, so their rows pass through the place of their gradient.
            for rows, columns, source in (
                (self.key, self.key_columns, op.key),
                (self.of_value, self.value_columns, op.value),
            ):
                self._load(rows, source, Index())
                self._transpose(columns, rows)
            if self.is_masked:
                self._keep_finite(self.key)
            for total in (self.of_key, self.of_value):
                self._fill(total, 0)
            with nest.loop(ceil_div(self.queries, self.block)) as number:
                self._block(number * self.block)
            if "key" in self.results:
                self._store("key", self.of_key, Index(), self.keys, op.scale.value)
            if "value" in self.results:
                self._store("value", self.of_value, Index(), self.keys, 1)

    def _block(self, top: Index) -> None:
        nest, weights, slopes, query, gradient = self.nest, self.weights, self.slopes, self.query, self.gradient
        self._load(query, self.op.query, top)
        self._load(gradient, self.op.gradient, top)
        height = nest.compute(top * -1 + self.queries).at_most(self.block)
        span = self._read_mask(top, height)
        self._multiply(weights, query.read, self.key_columns, columns=span)
        self._multiply(slopes, gradient.read, self.value_columns, columns=span)
        with nest.loop(self.block) as row:
            self._softmax(row, span)
            self._through_softmax(row, span)
        if "query" in self.results:
            self._multiply(self.of_query, slopes.read, self.key, depth=span)
            self._store("query", self.of_query, top, height, self.op.scale.value)
        if "key" in self.results:
            self._multiply(self.of_key, slopes.read_transposed, query, rows=span, adds=True)
        if "value" in self.results:
            self._multiply(self.of_value, weights.read_transposed, gradient, rows=span, adds=True)

    def _number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def _fill(self, matrix: _Matrix, value: float) -> None:
        with self.nest.loop(matrix.rows) as row:
            self.nest.sweep(matrix.columns, self.lanes, lambda column: matrix.write(row, column, self._number(value)))

    def _load(self, matrix: _Matrix, source: ir.Value, top: Index) -> None:
        """Padded with zeros."""
        nest, (_, length, _, size) = self.nest, shape_of(source)
        if length % matrix.rows or size != matrix.columns:
            self._fill(matrix, 0)
        with nest.loop(matrix.rows, stop=nest.compute(top * -1 + length).at_most(nest.compute(matrix.rows))) as row:
            outer = self.batch, nest.bind(nest.compute(top + row), length), self.head
            nest.sweep(size, self.lanes, lambda k: matrix.write(row, k, self.at(source, (*outer, k))))

    def _store(self, of: str, matrix: _Matrix, top: Index, height: Bound, scale: float) -> None:
        shape = shape_of(getattr(self.op, of))
        with self.nest.loop(matrix.rows, stop=height) as row:

            def store(k: Index) -> None:
                offset = flatten((self.batch, top + row, self.head, k), shape)
                self.results[of][offset] = matrix.read(row, k) * scale

            self.nest.sweep(shape[3], self.lanes, store)

    def _transpose(self, target: _Matrix, source: _Matrix) -> None:
        nest, side = self.nest, self.lanes
        with nest.loop(source.rows // side) as i, nest.loop(source.columns // side) as j:
            square = [source.read(i * side + row, j * side + nest.lanes(side)) for row in range(side)]
            for row, vector in enumerate(transpose(square)):
                target.write(j * side + row, i * side + nest.lanes(side), vector)

    def _keep_finite(self, matrix: _Matrix) -> None:
        """An open key that is not finite spoils the slopes anyway. A masked one must not spoil slopes x key."""

        def clean(row: Index, column: Index) -> None:
            x = matrix.read(row, column)
            matrix.write(row, column, (x - x).compare("eq", 0).select(x, 0))

        with self.nest.loop(matrix.rows) as row:
            self.nest.sweep(matrix.columns, self.lanes, functools.partial(clean, row))

    def _read_mask(self, top: Index, height: Register) -> KeyRange:
        """Fills `bias`, and gives the keys from the first to the last that any of the queries sees."""
        nest, step, emitter = self.nest, self.key_step, self.frame.emitter

        def read(keys: Index, span: Registers) -> Registers:
            first = nest.first_lane(keys)

            def in_row(row: Index, seen: Registers) -> Registers:
                query = nest.bind(nest.compute(top + row).at_most(nest.compute(self.queries - 1)), self.queries)
                bias = bias_at(emitter, self.op, (self.batch, self.head, query, keys))
                bias = emitter.padded(bias, keys, step, self._number(-math.inf))
                if self.queries % self.block:
                    bias = (nest.compute(row) < height).select(bias, -math.inf)
                self.bias.write(row, first + nest.lanes(step), bias)
                return [seen[0] | is_open(bias)]

            (seen,) = nest.fold(self.block, [elements.number(0, dtypes.BOOL, step)], in_row)
            return widened(KeyRange(*span), scalars.any_lane(seen), nest.compute(first), step)

        start, stop = key_range(emitter, self.op, self.batch, self.head, top)
        full = self.keys // step
        span: Registers = [nest.compute(self.bias.columns), long(0)]
        if full:
            end = ((stop + (step - 1)) / step).at_most(nest.compute(full))
            span = nest.fold(full, span, lambda i, span: read(i * step + nest.lanes(step), span), start / step, end)
        if self.keys % step:
            rounds = (stop > nest.compute(full * step)).select(long(1), 0)
            span = nest.fold(1, span, lambda _, span: nest.fold_rest(self.keys, step, span, read), stop=rounds)
        return KeyRange(span[0].at_most(span[1]), span[1])

    def _along_row(self, span: KeyRange, initial: float, step: Callable[[Index, Register], Register]) -> Register:
        """Carries a vector through the open part of a row."""
        nest, lanes = self.nest, self.lanes

        def body(number: Index, carried: Registers) -> Registers:
            return [step(number * lanes + nest.lanes(lanes), carried[0])]

        vectors = self.weights.columns // lanes
        return nest.fold(vectors, [self._number(initial, lanes)], body, span.start / lanes, span.stop / lanes)[0]

    def _softmax(self, row: Index, span: KeyRange) -> None:
        weights = self.weights

        def add_mask(key: Index, peak: Register) -> Register:
            score = masked_score(weights.read(row, key) * self.op.scale.value, self.bias.read(row, key))
            weights.write(row, key, score)
            return peak.at_least(score)  # a NaN is ignored here, and spreads through the weights

        def exponentiate(key: Index, total: Register) -> Register:
            power = scalars.apply("exp", [weights.read(row, key) - shift], self.dtype, self.dtype)
            weights.write(row, key, power)
            return total + power

        def normalise(key: Index, unused: Register) -> Register:
            weights.write(row, key, weights.read(row, key) * scale)
            return unused

        peak = scalars.combine_lanes(self._along_row(span, -math.inf, add_mask), Register.at_least)
        shift = peak.compare("eq", -math.inf).select(0, peak)
        total = scalars.combine_lanes(self._along_row(span, 0, exponentiate), Register.__add__)
        scale = total.compare("eq", 0).select(0, self._number(1) / total)
        self._along_row(span, 0, normalise)

    def _through_softmax(self, row: Index, span: KeyRange) -> None:
        """From the gradient of the weights to that of the scores."""
        weights, slopes = self.weights, self.slopes

        def slope(key: Index) -> Register:
            return is_open(self.bias.read(row, key)).select(slopes.read(row, key), 0)

        def add_weighted(key: Index, total: Register) -> Register:
            return weights.read(row, key).multiply_add(slope(key), total)

        def centre(key: Index, unused: Register) -> Register:
            slopes.write(row, key, weights.read(row, key) * (slope(key) - mean))
            return unused

        mean = scalars.combine_lanes(self._along_row(span, 0, add_weighted), Register.__add__)
        self._along_row(span, 0, centre)

    def _multiply(
        self,
        target: _Matrix,
        left: Callable[[Index, Index], Register],
        right: _Matrix,
        rows: KeyRange | None = None,
        depth: KeyRange | None = None,
        columns: KeyRange | None = None,
        adds: bool = False,
    ) -> None:
        """Sets `target` to left x right, or adds that to it. `rows`, `depth` and `columns` limit the product."""
        nest = self.nest
        skipped = nest.bind(depth.start, right.rows + 1) if depth else Index()

        def tile(top: Index, panel: Index) -> None:
            sums = multiply_tile(
                nest,
                [[self._number(0, panel.lanes)]] * TILE_ROWS,
                upper(right.rows),
                lambda row, k: left(top + row, skipped + k),
                lambda k, _: right.read(skipped + k, panel),
                depth.stop - depth.start if depth else None if is_static(right.rows) else nest.compute(right.rows),
            )
            for row, (total,) in enumerate(sums):
                target.write(top + row, panel, target.read(top + row, panel) + total if adds else total)

        def column_of_tiles(panel: Index) -> None:
            first, last = rows or (0, target.rows)
            with nest.loop(target.rows, first, last, TILE_ROWS) as top:
                tile(top, panel)

        width = self.lanes * (self.frame.target.registers // 8)
        full = target.columns // width
        start, stop = columns or (long(0), nest.compute(target.columns))
        if full:
            with nest.loop(full, start / width, ((stop + (width - 1)) / width).at_most(nest.compute(full))) as number:
                column_of_tiles(number * width + nest.lanes(width))
        if target.columns % width:
            with nest.only_if(stop > nest.compute(full * width)):
                nest.sweep_rest(target.columns, width, column_of_tiles, self.lanes)
