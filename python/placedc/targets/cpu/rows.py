"""Kernels that give each thread some rows: elementwise chains with the reductions between them, and serial ops."""

import math

from mlir import ir

from placedc.codegen import serial
from placedc.codegen.buffer import Buffer
from placedc.codegen.nest import Bound
from placedc.codegen.vectorise import MANY_ROWS, Walk, choose_walk, cost_across
from placedc.ir.access import Reach, reach_into
from placedc.ir.attributes import IN_PLACE
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import body_of, stored_op, stored_value, stored_values
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.sizes import Size, ceil_div, estimate, is_static, lower, maximum, product, static, upper
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import transpose

# Several machine vectors at a time hide the latency of a long chain of arithmetic.
# They are used unless they cost more instructions, as they do where they straddle views.
INTERLEAVE = 4
# Instructions for each vector of a square that is transposed.
TRANSPOSE_COST = 8
MIN_SQUARE = 4
# Instructions for each vector that is scattered.
SCATTER_COST = 4
# Threads share a row of this many vectors, if a call may have too few rows to go round.
LONG_ROW = 64

_Results = list[tuple[ir.Value, Buffer]]


def generate_rows(frame: Frame) -> None:
    values, width = stored_values(frame.kernel), frame.emitter.width
    if not size_of(values[0]):
        return
    narrow, wide = (choose_walk(values, width * count) for count in (1, INTERLEAVE))
    is_settled = len(values) > 1 or (narrow.is_dense and estimate(narrow.columns) >= width)
    squares = () if is_settled else _squares(values[0], width, _may_step_back(frame))
    cost, dim, side = min(squares, default=(math.inf, 0, 0))
    if cost < narrow.cost and not narrow.has_row_work:
        _in_squares(frame, values[0], dim, side, _live_cost(frame, cost))
    else:
        walk = wide if wide.cost * INTERLEAVE <= narrow.cost * 1.5 else narrow
        _in_rows(frame, values, walk, _live_cost(frame, narrow.cost))


def _live_cost(frame: Frame, cost: float) -> Size:
    """From that of the largest call. It follows the size of the result, or of the most that is reduced."""
    reduced = [op.input for op in body_of(frame.kernel).operations if isinstance(op, placed.ReduceOp)]
    size = max(map(size_of, [frame.kernel.results[0], *reduced]), key=estimate)
    return int(cost) if is_static(size) else size * math.ceil(256 * cost / max(estimate(size), 1)) // 256


def _may_step_back(frame: Frame) -> bool:
    """Whether the last vector of a row may be made whole by storing some elements again."""
    return IN_PLACE not in frame.kernel.attributes


def _in_rows(frame: Frame, values: list[ir.Value], walk: Walk, cost: Size) -> None:
    nest, emitter = frame.nest, frame.emitter
    rows, columns, emitter.width = walk.rows, walk.columns, walk.width
    results, vectors = list(zip(values, frame.results, strict=True)), columns // walk.width

    def store(results: _Results, offset: Index) -> None:
        """All are computed before any is stored, since a result may be where an input is."""
        computed = [emitter.at(value, unflatten(offset, shape_of(value))) for value, _ in results]
        for (_, buffer), register in zip(results, computed, strict=True):
            buffer[offset] = register

    def store_vectors(results: _Results, row: Index, start: Bound = 0, stop: Bound | None = None) -> None:
        if vectors:
            with nest.loop(vectors, start, stop) as step:
                store(results, row * columns + step * walk.width + nest.lanes(walk.width))

    def store_rest(results: _Results, row: Index) -> None:
        if is_static(columns) and columns % walk.width and _may_step_back(frame):
            store(results, row * columns + emitter.last_vector(static(columns)))
        else:
            nest.sweep_rest(columns, walk.width, lambda x: store(results, row * columns + x), emitter.machine_width)

    def store_row(results: _Results, row: Index) -> None:
        store_vectors(results, row)
        store_rest(results, row)

    if _shares_rows(walk):  # a task is a vector, and a row's last task takes what is left over
        tasks = maximum(vectors, 1)
        with frame.each_row(rows, tasks, cost) as (row, start, stop):
            store_vectors(results, row, start, stop.at_most(nest.compute(vectors)))
            if columns % walk.width:
                with nest.only_if(stop >= nest.compute(tasks)):
                    store_rest(results, row)
        return
    *early, last = results
    with frame.each_task(rows, cost) as row:
        if _reads_back(values, walk):
            store_row(early, row)
            emitter.buffers.update(early)
            store_row([last], row)
        else:
            store_row(results, row)


def _shares_rows(walk: Walk) -> bool:
    """Whether threads share out the vectors of the rows, and not whole rows."""
    vectors = upper(walk.columns) // walk.width
    may_lack_rows = not is_static(walk.rows, walk.columns) and lower(walk.rows) < MANY_ROWS and vectors >= LONG_ROW
    return not walk.has_row_work and vectors > 0 and (walk.rows == 1 or may_lack_rows)


def _reads_back(values: list[ir.Value], walk: Walk) -> bool:
    """Whether the last result's passes over a row can read the other results, and need not compute them again.

    Not with a single row: the nest would hoist those reads out of the loop, and so before the stores.
    """
    *early, last = values
    is_by_row = walk.has_row_work and walk.rows != 1 and walk.columns == shape_of(last)[-1]
    return is_by_row and reach_into([last], early) == Reach.ROW


def _squares(value: ir.Value, width: int, may_step_back: bool) -> list[tuple[float, int, int]]:
    """The cost of computing vectors along each earlier dimension and transposing them; the dimension; their lanes."""
    shape, options = shape_of(value), []
    for dim, size in enumerate(shape[:-1]):
        columns = product(shape[dim + 1 :])
        side = 1 << (max(min(estimate(size), estimate(columns), width), 1).bit_length() - 1)
        if side >= MIN_SQUARE and (may_step_back or not is_static(columns) or columns % side == 0):
            transposing = TRANSPOSE_COST * estimate(size_of(value)) / side
            options.append((cost_across(value, dim, side) + transposing, dim, side))
    return options


def _in_squares(frame: Frame, value: ir.Value, dim: int, side: int, cost: Size) -> None:
    """A task is a strip of `side` rows. A square stores only its own rows.

    At the edge of a constant size it steps back to be whole. At that of one that varies, it overhangs.
    """
    nest, shape = frame.nest, shape_of(value)
    outer, rows, columns = product(shape[:dim]), shape[dim], product(shape[dim + 1 :])
    strips, square = ceil_div(rows, side), frame.scratch(side * side, dtype_of(value))

    def start(block: Index, size: Size) -> Index:
        if is_static(size) and size % side:
            return nest.bind(nest.compute(block * side).at_most(static(size) - side), size - side + 1)
        return block * side

    with frame.each_task(outer * strips, cost) as task, nest.loop(ceil_div(columns, side)) as block:
        batch, strip = divmod(task, strips)
        top, left = start(strip, rows), start(block, columns)
        down, across = nest.lanes_from(top, side, rows), nest.lanes_from(left, side, columns)
        overhangs = nest.live_lanes(across) is not None
        with nest.loop(side, stop=nest.compute(left * -1 + columns).at_most(side) if overhangs else side) as line:
            column = nest.bind(nest.compute(left + line), columns) if overhangs else left + line
            position = (*unflatten(batch, shape[:dim]), down, *unflatten(column, shape[dim + 1 :]))
            square[line * side + nest.lanes(side)] = frame.emitter.at(value, position)
        for number, vector in enumerate(transpose([square[nest.lanes(side) + i * side] for i in range(side)])):
            row = top + number
            is_own = nest.compute(row - strip * side) >= 0 if is_static(rows) else nest.compute(row - rows) < 0
            with nest.only_if(is_own):
                frame.result[(batch * rows + row) * columns + across] = vector


def generate_scatter(frame: Frame) -> None:
    """Of whole slices, a task is one slice of the target. Every thread reads all picks, so each keeps its order."""
    op, width = stored_op(frame.kernel, placed.ScatterOp), frame.emitter.width
    if serial.count_rows(op) != 1 or estimate(product(serial.slice_shape(op))) < width:
        generate_serial(frame)
        return
    with frame.own_tasks(shape_of(op.input)[op.batch.value], SCATTER_COST * size_of(op.updates) // width) as owned:
        serial.scatter_row(frame.emitter, op, frame.result, Index(), owned)


def generate_serial(frame: Frame) -> None:
    op = defining_op(stored_value(frame.kernel))
    assert isinstance(op, serial.SerialOp)
    with frame.each_task(serial.count_rows(op), serial.cost_of(op)) as row:
        serial.emit_row(frame.emitter, op, frame.result, row)
