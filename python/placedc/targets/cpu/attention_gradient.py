"""The kernel of attention's gradient. It computes the weights again, for one block of queries at a time.

A task is one head. Its keys and values are copied to scratch memory once, and then for each block of queries:

    weights = softmax(query . key + mask)       slopes = weights * (gradient . value - their mean under the weights)
    of the query = slopes . key                 of the key += slopes' . query        of the value += weights' . gradient

So memory is linear in the length. A block stops at the last key that its mask leaves open.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.arrays import round_up
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.nest import Bound, Registers
from placedc.codegen.register import Register, constant, integer_type
from placedc.ir.index import Index, flatten
from placedc.ir.kernels import stored_value
from placedc.ir.types import dtype_of, shape_of
from placedc.targets.cpu.frame import Frame, Work
from placedc.targets.cpu.tiles import multiply_tile, transpose

BLOCK_QUERIES = 32
TILE_ROWS = 4


class _Matrix(NamedTuple):
    """In scratch memory. Rows are whole vectors."""

    buffer: Buffer
    rows: int
    columns: int
    stride: int

    def read(self, row: Index, column: Index) -> Register:
        return self.buffer[row * self.stride + column]

    def read_transposed(self, column: Index, row: Index) -> Register:
        return self.read(row, column)

    def write(self, row: Index, column: Index, value: Register) -> None:
        self.buffer[row * self.stride + column] = value


def generate_attention_gradient(frame: Frame) -> Work:
    return _Gradient(frame).generate()


class _Gradient:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest, self.at = frame, frame.nest, frame.emitter.at
        self.op = op = stored_value(frame.kernel).owner.opview
        self.batches, self.queries, self.heads, self.depth = shape_of(op.query)
        self.keys, self.dtype = shape_of(op.key)[1], dtypes.accumulator(dtype_of(op.result))
        self.lanes = lanes = frame.target.lanes(self.dtype)
        self.block = min(BLOCK_QUERIES, round_up(self.queries, TILE_ROWS))
        keys, depth = round_up(self.keys, max(lanes, TILE_ROWS)), round_up(self.depth, lanes)

        def matrices(count: int, rows: int, columns: int) -> list[_Matrix]:
            # Long rows are a vector further apart, so that a column does not fall into one set of the cache.
            stride = columns + lanes * (columns > 4 * lanes)
            return [_Matrix(frame.scratch(rows * stride, self.dtype), rows, columns, stride) for _ in range(count)]

        self.key, self.of_key, self.of_value = matrices(3, keys, depth)
        self.key_columns, self.value_columns = matrices(2, depth, keys)
        self.query, self.gradient, self.of_query = matrices(3, self.block, depth)
        self.weights, self.slopes = matrices(2, self.block, keys)

    def generate(self) -> Work:
        nest, op, tasks = self.nest, self.op, self.batches * self.heads
        with nest.loop(tasks, self.frame.begin, self.frame.end) as task:
            self.batch, self.head = divmod(task, self.heads)
            # The values are needed only as columns, so their rows pass through the place of their gradient.
            for rows, columns, source in (
                (self.key, self.key_columns, op.key),
                (self.of_value, self.value_columns, op.value),
            ):
                self._load(rows, source, Index())
                self._transpose(columns, rows)
            for total in (self.of_key, self.of_value):
                self._fill(total, 0)
            with nest.loop(-(-self.queries // self.block)) as number:
                self._block(number * self.block)
            self._store(self.of_key, Index(self.queries), self.keys, self.op.scale.value)
            self._store(self.of_value, Index(self.queries + self.keys), self.keys, 1)
        return Work(tasks, 5 * tasks * self.queries * self.keys * self.depth / self.lanes)

    def _block(self, top: Index) -> None:
        nest, weights, slopes, query, gradient = self.nest, self.weights, self.slopes, self.query, self.gradient
        self._load(query, self.op.query, top)
        self._load(gradient, self.op.gradient, top)
        height = nest.compute(top * -1 + self.queries).at_most(self.block)
        reach = self._read_mask(top, height)
        # The scores wait in the place of the slopes until they have been added to the mask.
        self._multiply(slopes, query.read, self.key_columns, columns=reach)
        with nest.loop(self.block) as row:
            self._soften(row, reach)
        self._multiply(slopes, gradient.read, self.value_columns, columns=reach)
        with nest.loop(self.block) as row:
            self._through_softmax(row, reach)
        self._multiply(self.of_query, slopes.read, self.key, depth=reach)
        self._multiply(self.of_key, slopes.read_transposed, query, rows=reach, adds=True)
        self._multiply(self.of_value, weights.read_transposed, gradient, rows=reach, adds=True)
        self._store(self.of_query, top, height, self.op.scale.value)

    def _number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def _fill(self, matrix: _Matrix, value: float) -> None:
        with self.nest.loop(matrix.rows) as row:
            self.nest.sweep(matrix.columns, self.lanes, lambda column: matrix.write(row, column, self._number(value)))

    def _load(self, matrix: _Matrix, source: ir.Value, top: Index) -> None:
        """Padded with zeros."""
        nest, length = self.nest, shape_of(source)[1]
        if length % matrix.rows or self.depth < matrix.columns:
            self._fill(matrix, 0)
        with nest.loop(matrix.rows, stop=nest.compute(top * -1 + length).at_most(matrix.rows)) as row:
            outer = self.batch, nest.bind(nest.compute(top + row), length), self.head
            nest.sweep(self.depth, self.lanes, lambda k: matrix.write(row, k, self.at(source, (*outer, k))))

    def _store(self, matrix: _Matrix, top: Index, height: Bound, scale: float) -> None:
        with self.nest.loop(matrix.rows, stop=height) as row:

            def store(k: Index) -> None:
                offset = flatten((self.batch, top + row, self.head, k), shape_of(self.op.result))
                self.frame.result[offset] = matrix.read(row, k) * scale

            self.nest.sweep(self.depth, self.lanes, store)

    def _transpose(self, target: _Matrix, source: _Matrix) -> None:
        nest, side = self.nest, self.lanes
        with nest.loop(source.rows // side) as i, nest.loop(source.columns // side) as j:
            square = [source.read(i * side + row, j * side + nest.lanes(side)) for row in range(side)]
            for row, vector in enumerate(transpose(square)):
                target.write(j * side + row, i * side + nest.lanes(side), vector)

    def _read_mask(self, top: Index, height: Register) -> Register:
        """Puts it where the weights will be. Gives the keys, in whole tiles, up to the last that any query sees."""
        nest, weights, shut = self.nest, self.weights, self._number(-math.inf)
        if self.queries % self.block or self.keys < weights.columns:
            self._fill(weights, -math.inf)
        with nest.loop(self.block, stop=height) as row:
            outer = self.batch, self.head, nest.bind(nest.compute(top + row), self.queries)

            def read(key: Index) -> None:
                bias = self._number(0) if self.op.mask is None else self.at(self.op.mask, (*outer, key))
                weights.write(row, key, bias if bias.is_float else bias.select(self._number(0), shut))

            nest.sweep(self.keys, self.lanes, read)
        step = max(self.lanes, TILE_ROWS)

        def look(number: Index, reach: Registers) -> Registers:
            def in_row(row: Index, seen: Registers) -> Registers:
                return [seen[0] | weights.read(row, number * step + nest.lanes(step)).compare("ne", shut)]

            (seen,) = nest.fold(self.block, [elements.number(0, dtypes.BOOL, step)], in_row)
            return [scalars.any_lane(seen).select(nest.compute((number + 1) * step), reach[0])]

        return nest.fold(weights.columns // step, [constant(0, integer_type())], look)[0]

    def _along_row(self, reach: Register, start: float, step: Callable[[Index, Register], Register]) -> Register:
        """Carries a vector through the open part of a row."""
        nest, lanes = self.nest, self.lanes

        def body(number: Index, carried: Registers) -> Registers:
            return [step(number * lanes + nest.lanes(lanes), carried[0])]

        return nest.fold(self.weights.columns // lanes, [self._number(start, lanes)], body, stop=reach / lanes)[0]

    def _soften(self, row: Index, reach: Register) -> None:
        weights = self.weights

        def add_mask(key: Index, peak: Register) -> Register:
            score = self.slopes.read(row, key) * self.op.scale.value + weights.read(row, key)
            weights.write(row, key, score)
            return peak.at_least(score)  # a NaN is ignored here, and spreads through the weights

        def exponentiate(key: Index, total: Register) -> Register:
            power = scalars.apply("exp", [weights.read(row, key) - shift], self.dtype, self.dtype)
            weights.write(row, key, power)
            return total + power

        def normalise(key: Index, unused: Register) -> Register:
            weights.write(row, key, weights.read(row, key) * scale)
            return unused

        peak = scalars.combine_lanes(self._along_row(reach, -math.inf, add_mask), Register.at_least)
        shift = peak.compare("eq", -math.inf).select(0, peak)
        total = scalars.combine_lanes(self._along_row(reach, 0, exponentiate), Register.__add__)
        scale = total.compare("eq", 0).select(0, self._number(1) / total)
        self._along_row(reach, 0, normalise)

    def _through_softmax(self, row: Index, reach: Register) -> None:
        """From the gradient of the weights to that of the scores."""
        weights, slopes = self.weights, self.slopes

        def weigh(key: Index, total: Register) -> Register:
            return weights.read(row, key).multiply_add(slopes.read(row, key), total)

        def centre(key: Index, unused: Register) -> Register:
            slopes.write(row, key, weights.read(row, key) * (slopes.read(row, key) - mean))
            return unused

        mean = scalars.combine_lanes(self._along_row(reach, 0, weigh), Register.__add__)
        self._along_row(reach, 0, centre)

    def _multiply(
        self,
        target: _Matrix,
        left: Callable[[Index, Index], Register],
        right: _Matrix,
        rows: Register | None = None,
        depth: Register | None = None,
        columns: Register | None = None,
        adds: bool = False,
    ) -> None:
        """Sets `target` to left x right, or adds that to it. `rows`, `depth` and `columns` end the product early."""
        nest = self.nest

        def tile(top: Index, panel: Index) -> None:
            sums = multiply_tile(
                nest,
                [[self._number(0, panel.lanes)]] * TILE_ROWS,
                right.rows,
                lambda row, k: left(top + row, k),
                lambda k, _: right.read(k, panel),
                depth,
            )
            for row, (total,) in enumerate(sums):
                target.write(top + row, panel, target.read(top + row, panel) + total if adds else total)

        def column_of_tiles(panel: Index) -> None:
            start = Index(panel.constant, {x: n for x, n in panel.terms.items() if not Index.of(x).lanes})
            is_needed = nest.compute(start) < (columns or target.columns)
            with nest.only_if(is_needed), nest.loop(target.rows, stop=rows, step=TILE_ROWS) as top:
                tile(top, panel)

        nest.sweep(target.columns, self.lanes * (self.frame.target.registers // 8), column_of_tiles)
