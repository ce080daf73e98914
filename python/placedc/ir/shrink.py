"""The op that does a piece of another's work: a rank's shard of it, or a microbatch."""

from collections.abc import Sequence

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.rewrite import copy_op
from placedc.ir.types import shape_of, size_attribute, size_from


def shrunk_copy(op: ir.OpView, operands: Sequence[ir.Value], types: Sequence[ir.Type]) -> ir.OpView:
    """A copy on pieces of the operands that follow one of the op's signatures."""
    copy = copy_op(op, operands, types)
    if isinstance(op, placed.SliceOp):  # where the sliced dimension is split, every block has shrunk alike
        block, piece = shape_of(op.result)[op.dim.value], shape_of(copy.result)[op.dim.value]
        if block != piece:
            downcast(copy, placed.SliceOp).start = size_attribute(size_from(op.start) // block * piece)
    return copy
