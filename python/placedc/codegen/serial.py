"""Scan, sort and scatter. Each row in sequence, and the parts from which a GPU builds its parallel forms."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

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
from placedc.layout import Shape
from placedc.sizes import Size, product, upper

Span = tuple[Register, Register]  # a start and an end
SerialOp: TypeAlias = placed.ScanOp | placed.SortOp | placed.ScatterOp


def count_rows(op: SerialOp) -> Size:
    shape = shape_of(op.input)
    return product(shape[: op.batch.value] if isinstance(op, placed.ScatterOp) else shape[:-1])


def cost_of(op: SerialOp) -> Size:
    """Of all rows; roughly, in instructions."""
    if isinstance(op, placed.ScatterOp):
        return size_of(op.updates)
    levels = (upper(shape_of(op.input)[-1]) - 1).bit_length()
    return (30 * levels if isinstance(op, placed.SortOp) else 4) * size_of(op.input)


def emit_row(emitter: Emitter, op: SerialOp, result: Buffer, row: Index) -> None:
    match op:
        case placed.ScanOp():
            _scan(emitter, op, result, row)
        case placed.SortOp():
            _sort(emitter, op, result, row)
        case placed.ScatterOp():
            scatter_row(emitter, op, result, row)


def scan_reduction(emitter: Emitter, op: placed.ScanOp) -> Reduction:
    # Every prefix is a result, so errors cannot be kept down by summing in blocks. PyTorch widens too.
    dtype = dtype_of(op.input)
    return Reduction(emitter.nest, op.combiner.value, dtypes.FLOAT64 if dtypes.is_float(dtype) else dtype)


def _scan(emitter: Emitter, op: placed.ScanOp, result: Buffer, row: Index) -> None:
    (*outer, size), reduction = shape_of(op.input), scan_reduction(emitter, op)

    def step(i: Index, carried: Registers) -> Registers:
        element = emitter.at(op.input, (*unflatten(row, outer), i))
        total = reduction.combine(carried[0], element.resize(carried[0].element))
        result[row * size + i] = total.resize(element.element)
        return [total]

    emitter.nest.fold(size, [reduction.identity(0)], step)


def sorts_before(emitter: Emitter, op: placed.SortOp, row: Index, a: Register, b: Register) -> Register:
    """The order of two positions in a row. Breaking ties by position makes any sort stable."""
    *outer, size = shape_of(op.input)
    x, y = (emitter.at(op.input, (*unflatten(row, outer), emitter.nest.bind(place, size))) for place in (a, b))
    if op.descending:
        x, y = y, x
    x_is_nan, y_is_nan = x.compare("ne", x), y.compare("ne", y)
    is_less = scalars.apply("lt", [x, y], dtype_of(op.input), dtypes.BOOL) | (y_is_nan & ~x_is_nan)
    return is_less | ((x.compare("eq", y) | (x_is_nan & y_is_nan)) & (a < b))


def _sort(emitter: Emitter, op: placed.SortOp, result: Buffer, row: Index) -> None:
    """Heapsort of the positions. It needs no memory but the result."""
    nest, size, precedes = emitter.nest, shape_of(op.input)[-1], partial(sorts_before, emitter, op, row)

    def slot(place: Register) -> Index:
        return row * size + nest.bind(place, size)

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
        root = nest.compute(size // 2 - 1) - nest.compute(i)
        sift_down(root, root, nest.compute(size))
    with nest.loop(size - 1) as i:
        end = nest.compute(size - 1) - nest.compute(i)
        item = result[slot(end)]
        result[slot(end)] = result[row * size]
        sift_down(item, long(0), end)


def slice_shape(op: placed.ScatterOp) -> Shape:
    """Of what one pick updates."""
    return shape_of(op.input)[op.batch.value + len(op.indices) :]


@contextmanager
def each_pick(
    emitter: Emitter, op: placed.ScatterOp, result: Buffer, row: Index, owned: Span | None = None
) -> Iterator[Callable[[Index], None]]:
    """A loop over a row's picks that are in range, and whose first index is `owned`, if that is given.

    It gives a function that updates the pick's slice at an offset.
    """
    picks, batch, combiner = shape_of(op.indices[0]), op.batch.value, op.combiner.value
    with emitter.nest.loop(product(picks[batch:])) as pick:
        picked = (*unflatten(row, picks[:batch]), *unflatten(pick, picks[batch:]))
        indices, valid = emitter.look_up(op, picked)
        if owned:
            first = emitter.nest.compute(indices[0])
            valid &= (first >= owned[0]) & (first < owned[1])

        def update(within: Index) -> None:
            position = (*picked, *unflatten(within, slice_shape(op)))
            offset = flatten(indexed_position(op, position, indices), shape_of(op.input))
            value = emitter.at(op.updates, position)
            if combiner != "set":
                value = scalars.combine(combiner, result[offset], value, result.dtype)
            result[offset] = value

        with emitter.nest.only_if(valid):
            yield update


def scatter_row(emitter: Emitter, op: placed.ScatterOp, result: Buffer, row: Index, owned: Span | None = None) -> None:
    rest = slice_shape(op)
    columns = product(rest[-1:])
    with each_pick(emitter, op, result, row, owned) as update, emitter.nest.loop(product(rest[:-1])) as line:
        emitter.nest.sweep(columns, emitter.width, lambda column: update(line * columns + column))
