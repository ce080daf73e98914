"""Pad a GPU's matmul with zeros where an odd size would keep it from reading whole, aligned vectors.

Before:  matmul %x, %w : tensor<512x50257>, tensor<50257x768>
After:   matmul (concat %x, 0), (concat %w, 0) : tensor<512x50304>, tensor<50304x768>

The padding goes below an operand's transposes and windows. So the products that share a tensor share its padded copy,
and a convolution pads the channels of its image, not its patches. A weight's copy is made at load.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc.ir import build
from placedc.ir.access import StaticView
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.markers import pinned
from placedc.ir.rewrite import before, clean_up, copy_op, replace
from placedc.ir.types import dtype_of, shape_of, tensor_type
from placedc.sizes import Size, estimate, is_static, product, span, static
from placedc.targets.cuda.factors import Factor, factors_of, has_windows
from placedc.targets.cuda.gemm import extents_of, is_tiled, is_widened, suits_library
from placedc.targets.cuda.target import VECTOR_BYTES

if TYPE_CHECKING:
    from placedc.passes.options import Options

WORTH_COPIES = 1 << 26  # multiplications
LONG, LONG_MULTIPLE = 4096, 64  # such a size is padded to whole cache lines


def pad_matmuls(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.MatmulOp) and _is_worth_padding(op):
                with before(op):
                    (_pad_channels if factors_of(op)[0].has_windows else _pad_matrices)(op)
        clean_up(function)


def _is_worth_padding(op: placed.MatmulOp) -> bool:
    is_large = estimate(product(extents_of(op))) >= WORTH_COPIES
    return op.groups is None and is_tiled(op) and not is_widened(op) and is_large


def _lacking(size: Size, like: ir.Value) -> int:
    lanes = VECTOR_BYTES // dtype_of(like).itemsize
    if not is_static(size) or static(size) % lanes == 0:
        return 0
    return -static(size) % (LONG_MULTIPLE if static(size) >= LONG else lanes)


def _pad_channels(op: placed.MatmulOp) -> None:
    """A row of patches is taps x channels."""
    flattened = producer(op.lhs)
    if not isinstance(flattened, placed.ReshapeOp):
        return
    *outer, channels = shape_of(flattened.input)
    *batch, depth, columns = shape_of(op.rhs)
    if (extra := _lacking(channels, op.lhs)) and depth % channels == 0 and _is_of_image(flattened.input, len(outer)):
        taps = depth // channels
        patches = _padded(flattened.input, len(outer), extra)
        weights = build.pad(build.reshape(op.rhs, (*batch, taps, channels, columns)), len(batch) + 1, 0, extra)
        op.operands[0] = build.reshape(patches, (*shape_of(op.lhs)[:-1], taps * (channels + extra)))
        op.operands[1] = build.reshape(pinned(weights), (*batch, taps * (channels + extra), columns))


def _pad_matrices(op: placed.MatmulOp) -> None:
    left, right = factors_of(op)

    def lacking(factor: Factor, along_depth: bool) -> int:
        is_dense = factor.vector_direction() is None and factor.has_adjacent_lines != along_depth
        return _lacking(factor.depth if along_depth else factor.lines, op.lhs) if is_dense else 0

    last, last_right = len(shape_of(op.lhs)) - 1, len(shape_of(op.rhs)) - 1
    depth = max(lacking(left, True), lacking(right, True))
    rows = lacking(left, False) if last == last_right else 0
    # Our own kernel can write odd rows at little cost, and the library cannot.
    columns = _lacking(right.lines, op.lhs) if suits_library(op) else lacking(right, False)
    if right.has_windows or not (depth or rows or columns):
        return
    lhs = _padded(_padded(op.lhs, last, depth), last - 1, rows)
    rhs = _padded(_padded(op.rhs, last_right - 1, depth), last_right, columns)
    shape = (*shape_of(lhs)[:-1], shape_of(rhs)[-1])
    result: ir.Value = copy_op(op, [lhs, rhs], [tensor_type(shape, dtype_of(op.result))]).result
    for dim in (last - 1, last):
        result = build.slice_(result, dim, span(0, shape_of(op.result)[dim]))
    replace(op, result)


def _below(value: ir.Value, dim: int) -> tuple[StaticView, int] | None:
    """If padding can go below the view that gives `value`: that view, and the dimension of its input."""
    match op := producer(value):
        case placed.TransposeOp() if len(op.order) <= 3 or has_windows(op.input):  # an image is stored channels-last
            return op, op.order[dim]
        case placed.WindowsOp() if dim > op.dim.value + 1:
            return op, dim - 1
        case placed.SliceOp() if dim != op.dim.value and has_windows(op.input):
            return op, dim
    return None


def _is_of_image(value: ir.Value, dim: int) -> bool:
    """Whether padding this dimension of patches would store no patches."""
    below = _below(value, dim)
    return not has_windows(value) or (below is not None and _is_of_image(below[0].input, below[1]))


def _padded(value: ir.Value, dim: int, extra: int) -> ir.Value:
    """With zeros after the end of a dimension. They are stored, below the views that leave that dimension alone."""
    if not extra:
        return value
    if (below := _below(value, dim)) is None:
        return pinned(build.pad(value, dim, 0, extra))
    (op, inner), shape = below, build.resized(shape_of(value), dim, shape_of(value)[dim] + extra)
    return copy_op(op, [_padded(op.input, inner, extra)], [tensor_type(shape, dtype_of(value))]).result
