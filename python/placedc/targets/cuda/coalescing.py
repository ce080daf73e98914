"""How a kernel's loads lie in memory, and so which vectors and tiles suit it."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from placedc.ir.access import all_reads, any_position
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, Variable, flatten, unflatten
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.sizes import Size, estimate, product
from placedc.targets.cuda.target import VECTOR_BYTES

MINOR = 16  # an operand that is this many times smaller than another makes no difference to the time
MIN_LINES = 8  # to be worth a tile, which would else be mostly empty


class Transposition(NamedTuple):
    """A result as batches x lines x vectors, for which an operand is dense from line to line."""

    batches: Size
    lines: Size
    vectors: Size
    width: int


def widest_dividing(most: int, *sizes: Size) -> int:
    """The lanes, a power of two up to `most`, that go into each size in every call."""
    return math.gcd(most, *(Index(size).alignment for size in sizes))


def vector_width(kernel: placed.KernelOp) -> int:
    """One access of the widest large operand, since a warp then asks for whole sectors with each instruction."""
    values = [*kernel.inputs, *kernel.results]
    largest = max(estimate(size_of(value)) for value in values)
    itemsize = max(dtype_of(value).itemsize for value in values if estimate(size_of(value)) * MINOR >= largest)
    return VECTOR_BYTES // min(max(itemsize, 2), 4)


def loads(value: ir.Value, position: Position) -> Iterator[tuple[ir.Value, Index]]:
    """The operands that are not minor, each with an offset at which it is read for this element."""
    for source, place in all_reads([(value, position)]):
        if producer(source) is None and estimate(size_of(source)) * MINOR >= estimate(size_of(value)):
            yield source, flatten(place, shape_of(source))


def has_dense_rows(value: ir.Value) -> bool:
    """Whether a step along the last dimension is at most one in all that the value is computed from."""
    position = any_position(value)
    return all(x.stride(column) in (0, 1) for _, x in loads(value, position) for column in position[-1].variables)


def has_aligned_rows(value: ir.Value, width: int) -> bool:
    """Whether vectors from the start of each row are aligned in all that they are computed from."""
    *outer, columns = shape_of(value)
    lane = Variable(width, width)
    column = Index.of(Variable(columns // width)) * width + Index.of(lane)
    offsets = (offset for _, offset in loads(value, (*(Index.of(Variable(size)) for size in outer), column)))
    return all(x.stride(lane) in (0, 1) and (x - Index.of(lane)).alignment % width == 0 for x in offsets if x.lanes)


def transposition_in(values: Sequence[ir.Value], most: int) -> Transposition | None:
    """Of the ways to see the last value as lines across which some value's load is dense, that with the most lines."""
    shape, found = shape_of(values[-1]), []
    for stop in range(len(shape) - 1, 0, -1):
        for start in range(stop):
            batches, lines, columns = product(shape[:start]), product(shape[start:stop]), product(shape[stop:])
            if min(estimate(lines), estimate(columns) // most) < MIN_LINES:
                continue
            line, column = Variable(lines), Variable(columns)
            offset = (Index.of(Variable(batches)) * lines + Index.of(line)) * columns + Index.of(column)
            reads = (read for value in values for read in loads(value, unflatten(offset, shape_of(value))))
            if any(place.stride(line) == 1 and place.stride(column) not in (0, 1) for _, place in reads):
                width = widest_dividing(most, columns)
                found.append(Transposition(batches, lines, columns // width, width))
    return max(found, key=lambda turned: estimate(turned.lines), default=None)
