"""Rounds activations to int8, in a kernel of their own or at the end of the matmul that makes them."""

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
    peak = scalars.combine_lanes(_bits(x) & 0x7FFFFFFF, _larger).at_least(_LEAST_PEAK)
    peak = elements.bitcast(peak, dtypes.INT32, dtypes.FLOAT32)
    rounder = peak.like(_ROUNDER)
    steps = _bits(x * (peak.like(127) / peak) + rounder)
    spans = (steps.shuffle(steps, range(i, i + grouping.span)) for i in range(0, grouping.group, grouping.span))
    sums = [_bits(rounder) * grouping.span - scalars.combine_lanes(span, Register.__add__) for span in spans]
    codes = vector.bitcast(shaped(integer_type(32), grouping.scale_at), steps.resize(integer_type(8)).value)
    return Register(codes), [_bits(peak * (1 / 127)), *sums]


def _bits(x: Register) -> Register:
    return elements.bitcast(x, dtypes.FLOAT32, dtypes.INT32)


def _larger(a: Register, b: Register) -> Register:
    return Register(arith.maxsi(a.value, b.value))
