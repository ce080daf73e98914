"""Kernels that give each thread some rows: elementwise chains with the reductions between them, and serial ops."""

from placedc.codegen import serial
from placedc.codegen.cpu.frame import Frame, Work
from placedc.codegen.vectorise import choose_walk
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import stored_value
from placedc.ir.types import shape_of, size_of

# Several machine vectors at a time hide the latency of a long chain of arithmetic.
# They are used unless they cost more instructions, as they do where they straddle views.
INTERLEAVE = 4


def generate_rows(frame: Frame) -> Work:
    value, nest = stored_value(frame.kernel), frame.nest
    if not size_of(value):
        return Work(0, 0)
    narrow, wide = (choose_walk(value, frame.emitter.width * count) for count in (1, INTERLEAVE))
    is_wide = wide.cost * INTERLEAVE <= narrow.cost * 1.25
    rows, columns, width, cost, has_row_work = wide._replace(cost=narrow.cost) if is_wide else narrow
    frame.emitter.width = width

    def store(offset: Index) -> None:
        frame.result[offset] = frame.emitter.at(value, unflatten(offset, shape_of(value)))

    if rows > 1 or has_row_work or columns < width:
        with nest.loop(rows, frame.begin, frame.end) as row:
            nest.sweep(columns, width, lambda column: store(row * columns + column))
        return Work(rows, cost)

    # One long row: a task is a vector, and the last task takes what is left over.
    vectors, rest = divmod(columns, width)
    with nest.loop(vectors, frame.begin, frame.end) as step:
        store(step * width + nest.lanes(width))
    if rest:
        with nest.only_if(frame.end >= vectors):
            store(nest.lanes(rest) + vectors * width)
    return Work(vectors, cost)


def generate_serial(frame: Frame) -> Work:
    op = stored_value(frame.kernel).owner.opview
    rows = serial.count_rows(op)
    with frame.nest.loop(rows, frame.begin, frame.end) as row:
        serial.emit_row(frame.emitter, op, frame.result, row)
    return Work(rows, rows * serial.row_cost(op))
