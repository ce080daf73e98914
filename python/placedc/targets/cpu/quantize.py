"""Rounds activations to int8, in a kernel of their own or at the end of the matmul that makes them."""

from collections.abc import Callable

from mlir.dialects import arith, vector

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.register import Register, integer_type, shaped
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import body_of, stored_op
from placedc.ir.quantized import Grouping, grouping_of
from placedc.ir.types import shape_of, size_of
from placedc.sizes import product
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.rows import INTERLEAVE

# Adding this leaves a small number's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# The bits of 2^-120. A group that is all below that is scaled as if it reached it, so that 127 over it is finite.
_LEAST_PEAK = 7 << 23
# Instructions for each vector, besides the ops that compute it.
_COST = 8


def generate_quantize(frame: Frame) -> None:
    op, emitter = stored_op(frame.kernel, placed.QuantizeOp), frame.emitter
    *outer, columns = shape_of(op.input)
    cost = size_of(op.input) * (_COST + len(body_of(frame.kernel).operations)) // emitter.width
    emitter.width *= INTERLEAVE
    size = op.group.value
    with frame.each_task(product(outer), cost) as row, frame.nest.loop(columns // size) as group:
        store_group(frame, op, row * columns + group * size + frame.nest.lanes(size))


def store_group(frame: Frame, op: placed.QuantizeOp, offsets: Index) -> None:
    """Of the group at these offsets in the op's input."""
    grouping, nest = grouping_of(op), frame.nest
    x = frame.emitter.at(op.input, unflatten(offsets, shape_of(op.input))).splat(grouping.group)
    codes, header = _rounded(x, grouping)
    place = nest.first_lane(offsets) // grouping.group * grouping.words
    frame.result[place + nest.lanes(codes.lanes)] = codes
    for number, word in enumerate(header, grouping.scale_at):
        frame.result[place + number] = word


def _rounded(x: Register, grouping: Grouping) -> tuple[Register, list[Register]]:
    """The words of the codes, and the others."""
    # As integers, infinities and NaNs are the largest. They reach the scale, and so the matmul's result.
    peak = _in_every_lane(_bits(x) & 0x7FFFFFFF, _larger)
    peak = elements.bitcast(_larger(peak, peak.like(_LEAST_PEAK)), dtypes.INT32, dtypes.FLOAT32)
    peak = scalars.lane_of(peak, 0)
    rounder = peak.like(_ROUNDER)
    steps = _bits(x.multiply_add(peak.like(127) / peak, rounder))
    spans = (steps.shuffle(steps, range(i, i + grouping.span)) for i in range(0, grouping.group, grouping.span))
    sums = [
        _bits(rounder) * grouping.span - scalars.lane_of(_in_every_lane(span, Register.__add__), 0) for span in spans
    ]
    codes = vector.bitcast(shaped(integer_type(32), grouping.scale_at), steps.resize(integer_type(8)).value)
    return Register(codes), [_bits(peak * (1 / 127)), *sums]


def _in_every_lane(x: Register, combine: Callable[[Register, Register], Register]) -> Register:
    """All the lanes combined, in each of four. Taking integers out of vectors on the way would be slower."""
    while x.lanes > 4:
        x = combine(x.shuffle(x, range(x.lanes // 2)), x.shuffle(x, range(x.lanes // 2, x.lanes)))
    for picks in ([2, 3, 0, 1], [1, 0, 3, 2]):
        x = combine(x, x.shuffle(x, picks))
    return x


def _bits(x: Register) -> Register:
    return elements.bitcast(x, dtypes.FLOAT32, dtypes.INT32)


def _larger(a: Register, b: Register) -> Register:
    return Register(arith.maxsi(a.value, b.value))
