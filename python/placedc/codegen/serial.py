"""Scan, sort and scatter. Each is sequential within a row, so every target gives whole rows to its threads."""

import math

from mlir import ir

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer
from placedc.codegen.emitter import Emitter, Reduction
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, long
from placedc.ir.access import indexed_position
from placedc.ir.dialect import placed
from placedc.ir.index import Index, flatten, unflatten
from placedc.ir.types import dtype_of, shape_of, size_of


def count_rows(op: ir.OpView) -> int:
    shape = shape_of(op.input)
    return math.prod(shape[: op.batch.value] if isinstance(op, placed.ScatterOp) else shape[:-1])


def row_cost(op: ir.OpView) -> float:
    """Roughly, in instructions."""
    if isinstance(op, placed.ScatterOp):
        return size_of(op.updates) / count_rows(op)
    size = shape_of(op.input)[-1]
    return 30 * size * math.log2(size) if isinstance(op, placed.SortOp) else 4 * size


def emit_row(emitter: Emitter, op: ir.OpView, result: Buffer, row: Index) -> None:
    {placed.ScanOp: _scan, placed.SortOp: _sort, placed.ScatterOp: _scatter}[type(op)](emitter, op, result, row)


def _scan(emitter: Emitter, op: placed.ScanOp, result: Buffer, row: Index) -> None:
    *outer, size = shape_of(op.input)
    dtype = dtype_of(op.input)
    # Every prefix is a result, so errors cannot be kept down by summing in blocks. PyTorch widens too.
    wide = dtypes.FLOAT64 if dtypes.is_float(dtype) else dtype
    reduction = Reduction(emitter.nest, op.combiner.value, wide)

    def step(i: Index, carried: Registers) -> Registers:
        element = emitter.at(op.input, (*unflatten(row, outer), i))
        total = reduction.combine(carried[0], element.resize(elements.register_type(wide)))
        result[row * size + i] = total.resize(elements.register_type(dtype))
        return [total]

    emitter.nest.fold(size, [reduction.identity(0)], step)


def _sort(emitter: Emitter, op: placed.SortOp, result: Buffer, row: Index) -> None:
    """Heapsort of the positions. It needs no memory but the result, and breaking ties by position makes it stable."""
    *outer, size = shape_of(op.input)
    nest, dtype = emitter.nest, dtype_of(op.input)

    def slot(place: Register) -> Index:
        return row * size + nest.bind(place, size)

    def precedes(a: Register, b: Register) -> Register:
        x, y = (emitter.at(op.input, (*unflatten(row, outer), nest.bind(place, size))) for place in (a, b))
        if op.descending:
            x, y = y, x
        x_is_nan, y_is_nan = x.compare("ne", x), y.compare("ne", y)
        is_less = scalars.apply("lt", [x, y], dtype, dtypes.BOOL) | (y_is_nan & ~x_is_nan)
        return is_less | ((x.compare("eq", y) | (x_is_nan & y_is_nan)) & (a < b))

    def sift_down(item: Register, root: Register, end: Register) -> None:
        """Puts `item` into the heap below `root`, whose own slot is free."""

        def step(state: Registers) -> Registers:
            hole = state[0]
            left, right = hole * 2 + 1, (hole * 2 + 2).at_most(end - 1)
            child = precedes(result[slot(left)], result[slot(right)]).select(right, left)
            larger = result[slot(child)]
            sinks = precedes(item, larger)
            result[slot(hole)] = larger
            return [sinks.select(child, hole), sinks]

        start = [root, elements.number(1, dtypes.BOOL)]
        hole, _ = nest.repeat_while(start, lambda state: state[1] & (state[0] * 2 + 1 < end), step)
        result[slot(hole)] = item

    with nest.loop(size) as i:
        result[row * size + i] = nest.compute(i)
    if size == 1:
        return
    with nest.loop(size // 2) as i:
        root = long(size // 2 - 1) - nest.compute(i)
        sift_down(root, root, long(size))
    with nest.loop(size - 1) as i:
        end = long(size - 1) - nest.compute(i)
        item = result[slot(end)]
        result[slot(end)] = result[row * size]
        sift_down(item, long(0), end)


def _scatter(emitter: Emitter, op: placed.ScatterOp, result: Buffer, row: Index) -> None:
    shape, picks, batch = shape_of(op.input), shape_of(op.indices[0]), op.batch.value
    rest, combiner = shape[batch + len(op.indices) :], op.combiner.value
    columns = math.prod(rest[-1:])
    with emitter.nest.loop(math.prod(picks[batch:])) as pick:
        picked = (*unflatten(row, picks[:batch]), *unflatten(pick, picks[batch:]))
        indices, valid = emitter.look_up(op, picked)
        with emitter.nest.only_if(valid), emitter.nest.loop(math.prod(rest[:-1])) as line:

            def update(column: Index) -> None:
                position = (*picked, *unflatten(line * columns + column, rest))
                offset, value = (
                    flatten(indexed_position(op, position, indices), shape),
                    emitter.at(op.updates, position),
                )
                result[offset] = (
                    value if combiner == "set" else scalars.combine(combiner, result[offset], value, result.dtype)
                )

            emitter.nest.sweep(columns, emitter.width, update)
