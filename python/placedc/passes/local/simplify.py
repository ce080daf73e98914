"""Move transposes out of the way of elementwise ops.

Before:  %a = transpose %x [0, 3, 1, 2];  %b = exp %a;  %c = transpose %b [0, 2, 3, 1]
After:   %c = exp %x

That keeps the activations of a convolutional network channels-last from end to end, although PyTorch describes them
as channels-first.
"""

from mlir import ir

from placedc.ir import build
from placedc.ir.attributes import SORTED
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, clean_up, copy_op, replace, users
from placedc.ir.types import dtype_of, integer, shape_of, size_from, tensor_type
from placedc.passes.options import Options
from placedc.sizes import is_static, static, upper


def simplify(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        for op in body_ops(function):
            with before(op):
                simpler = _simpler(op)
            if simpler is not None:
                replace(op, simpler)
    clean_up(module)


def _simpler(op: ir.OpView) -> ir.Value | None:
    if isinstance(op, placed.SortOp):
        _note_needed(op)
    if isinstance(op, placed.TransposeOp):
        return build.transpose(op.input, list(op.order))
    if isinstance(op, placed.ReshapeOp):
        return build.reshape(op.input, shape_of(op.result))
    return _sink_transposes(op) if isinstance(op, placed.ElementwiseOp) else None


def _note_needed(op: placed.SortOp) -> None:
    """Top-k reads only the start of a sort."""
    *outer, size = shape_of(op.result)
    ends = [
        size_from(user.start) + shape_of(user.result)[-1]
        if isinstance(user, placed.SliceOp) and (user.dim.value, user.step.value) == (len(outer), 1)
        else size
        for user, _ in users(op.result)
    ]
    if is_static(*ends) and 0 < (needed := max(map(static, ends), default=0)) < upper(size):
        op.attributes[SORTED] = integer(needed)


def _sink_transposes(op: placed.ElementwiseOp) -> ir.Value | None:
    sources = [producer(operand) for operand in op.inputs]
    orders = {tuple(source.order) for source in sources if isinstance(source, placed.TransposeOp)}
    if len(orders) != 1 or not all(isinstance(source, placed.TransposeOp | placed.BroadcastOp) for source in sources):
        return None
    (order,) = orders
    inverse = [order.index(dim) for dim in range(len(order))]
    operands = [build.transpose(operand, inverse) for operand in op.inputs]
    return build.transpose(
        copy_op(op, operands, [tensor_type(shape_of(operands[0]), dtype_of(op.result))]).result, order
    )
