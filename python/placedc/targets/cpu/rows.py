"""Kernels that give each thread some rows: elementwise chains with the reductions between them, and serial ops."""

import math

from mlir import ir

from placedc.arrays import ceil_div
from placedc.codegen import serial
from placedc.codegen.buffer import Buffer
from placedc.codegen.vectorise import Walk, choose_walk, cost_across
from placedc.ir.access import Reach, reach_into
from placedc.ir.attributes import IN_PLACE
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import stored_op, stored_value, stored_values
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.targets.cpu.frame import Frame, Work
from placedc.targets.cpu.tiles import transpose

# Several machine vectors at a time hide the latency of a long chain of arithmetic.
# They are used unless they cost more instructions, as they do where they straddle views.
INTERLEAVE = 4
# Instructions for each vector of a square that is transposed.
TRANSPOSE_COST = 8
MIN_SQUARE = 4
# Instructions for each vector that is scattered.
SCATTER_COST = 4

_Results = list[tuple[ir.Value, Buffer]]


def generate_rows(frame: Frame) -> Work:
    values, width = stored_values(frame.kernel), frame.emitter.width
    if not size_of(values[0]):
        return Work(0, 0)
    narrow, wide = (choose_walk(values, width * count) for count in (1, INTERLEAVE))
    is_settled = len(values) > 1 or (narrow.is_dense and narrow.columns >= width)
    squares = () if is_settled else _squares(values[0], width, _may_step_back(frame))
    cost, dim, side = min(squares, default=(math.inf, 0, 0))
    if cost < narrow.cost and not narrow.has_row_work:
        return Work(_in_squares(frame, values[0], dim, side), cost)
    return Work(_in_rows(frame, values, wide if wide.cost * INTERLEAVE <= narrow.cost * 1.5 else narrow), narrow.cost)


def _may_step_back(frame: Frame) -> bool:
    """Whether the last vector of a row may be made whole by storing some elements again."""
    return IN_PLACE not in frame.kernel.attributes


def _in_rows(frame: Frame, values: list[ir.Value], walk: Walk) -> int:
    nest, emitter = frame.nest, frame.emitter
    rows, columns, emitter.width = walk.rows, walk.columns, walk.width
    results, rest = list(zip(values, frame.results, strict=True)), columns % walk.width

    def store(results: _Results, offset: Index) -> None:
        """All are computed before any is stored, since a result may be where an input is."""
        computed = [emitter.at(value, unflatten(offset, shape_of(value))) for value, _ in results]
        for (_, buffer), register in zip(results, computed, strict=True):
            buffer[offset] = register

    def store_rest(results: _Results, row: Index) -> None:
        last = emitter.last_vector(columns) if _may_step_back(frame) else nest.lanes(rest) + (columns - rest)
        store(results, row * columns + last)

    def store_row(results: _Results, row: Index) -> None:
        nest.sweep(columns - rest, walk.width, lambda column: store(results, row * columns + column))
        if rest:
            store_rest(results, row)

    if rows > 1 or walk.has_row_work or columns < walk.width:
        *early, last = results
        with nest.loop(rows, frame.begin, frame.end) as row:
            if _reads_back(values, walk):
                store_row(early, row)
                emitter.buffers.update(early)
                store_row([last], row)
            else:
                store_row(results, row)
        return rows

    # One long row: a task is a vector, and the last task takes what is left over.
    vectors = columns // walk.width
    with nest.loop(vectors, frame.begin, frame.end) as step:
        store(results, step * walk.width + nest.lanes(walk.width))
    if rest:
        with nest.only_if(frame.end >= vectors):
            store_rest(results, Index())
    return vectors


def _reads_back(values: list[ir.Value], walk: Walk) -> bool:
    """Whether the last result's passes over a row can read the other results, and need not compute them again.

    Not with a single row: the nest would hoist those reads out of the loop, and so before the stores.
    """
    *early, last = values
    is_by_row = walk.has_row_work and walk.rows > 1 and walk.columns == shape_of(last)[-1]
    return is_by_row and reach_into([last], early) == Reach.ROW


def _squares(value: ir.Value, width: int, may_step_back: bool) -> list[tuple[float, int, int]]:
    """The cost of computing vectors along each earlier dimension and transposing them; the dimension; their lanes."""
    shape, options = shape_of(value), []
    for dim, size in enumerate(shape[:-1]):
        side = 1 << (min(size, math.prod(shape[dim + 1 :]), width).bit_length() - 1)
        if side >= MIN_SQUARE and (may_step_back or math.prod(shape[dim + 1 :]) % side == 0):
            options.append((cost_across(value, dim, side) + TRANSPOSE_COST * size_of(value) / side, dim, side))
    return options


def _in_squares(frame: Frame, value: ir.Value, dim: int, side: int) -> int:
    """A task is a strip of `side` rows. Squares at the edges step back to be whole, but store only their own rows."""
    nest, shape = frame.nest, shape_of(value)
    outer, rows, columns = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    strips, square = ceil_div(rows, side), frame.scratch(side * side, dtype_of(value))

    def start(block: Index, size: int) -> Index:
        return (
            nest.bind(nest.compute(block * side).at_most(size - side), size - side + 1) if size % side else block * side
        )

    with nest.loop(outer * strips, frame.begin, frame.end) as task, nest.loop(ceil_div(columns, side)) as block:
        batch, strip = divmod(task, strips)
        top, left = start(strip, rows), start(block, columns)
        with nest.loop(side) as column:
            position = (
                *unflatten(batch, shape[:dim]),
                top + nest.lanes(side),
                *unflatten(left + column, shape[dim + 1 :]),
            )
            square[column * side + nest.lanes(side)] = frame.emitter.at(value, position)
        for row, vector in enumerate(transpose([square[nest.lanes(side) + i * side] for i in range(side)])):
            with nest.only_if(nest.compute(top + row - strip * side) >= 0):
                frame.result[(batch * rows + top + row) * columns + left + nest.lanes(side)] = vector
    return outer * strips


def generate_scatter(frame: Frame) -> Work:
    """Of whole slices, a task is one slice of the target. Every thread reads all picks, so each keeps its order."""
    op = stored_op(frame.kernel, placed.ScatterOp)
    if serial.count_rows(op) > 1 or math.prod(serial.slice_shape(op)) < frame.emitter.width:
        return generate_serial(frame)
    serial.scatter_row(frame.emitter, op, frame.result, Index(), (frame.begin, frame.end))
    return Work(shape_of(op.input)[op.batch.value], SCATTER_COST * size_of(op.updates) / frame.emitter.width)


def generate_serial(frame: Frame) -> Work:
    op = defining_op(stored_value(frame.kernel))
    assert isinstance(op, serial.SerialOp)
    rows = serial.count_rows(op)
    with frame.nest.loop(rows, frame.begin, frame.end) as row:
        serial.emit_row(frame.emitter, op, frame.result, row)
    return Work(rows, rows * serial.row_cost(op))
