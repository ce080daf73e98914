"""Remove what no kernel can take: empty tensors, and checks of more than one element.

Before:  %s = reduce sum %x : tensor<3x0>;  check %fits : tensor<8xi1>
After:   %s = broadcast (constant 0);  check (reduce min %fits) : tensor<i1>

A rank's shard is empty where a dimension is shorter than the mesh. After this pass no op reads an empty tensor, so the
code generators need not ask about constant sizes of zero. An extent may still be zero in a call.
"""

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.masks import Masked
from placedc.ir.rewrite import before, clean_up, copy_op, replace
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.passes.options import Options


def legalize(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.CheckOp):
                _reduce_condition(op)
            elif not isinstance(op, placed.ExchangeOp) and not all(map(size_of, [*op.results, *op.operands])):
                with before(op):
                    replacement = _without_empties(op)
                replace(op, replacement)
    clean_up(module)


def _reduce_condition(op: placed.CheckOp) -> None:
    if not size_of(op.condition):
        op.operation.erase()
        return
    with before(op):
        op.operands[0] = build.reduce("min", op.condition, range(len(shape_of(op.condition))))


def _without_empties(op: ir.OpView) -> ir.Value:
    shape, dtype = shape_of(op.result), dtype_of(op.result)
    if size_of(op.result):
        if isinstance(op, placed.ConcatOp):
            return build.concat(list(op.inputs), op.dim.value)
        if isinstance(op, placed.ScatterOp):
            return op.input
        if isinstance(op, placed.ReduceOp):
            return build.full(shape, dtypes.identity(op.combiner.value, dtype), dtype)
        if isinstance(op, Masked) and size_of(op.value) and not shape_of(op.query)[3]:  # no depth: every score is zero
            query, key = (build.full((*shape_of(x)[:-1], 1), 0, dtype) for x in (op.query, op.key))
            first = [op.gradient] if isinstance(op, placed.AttentionGradientOp) else []
            return copy_op(op, [*first, query, key]).result
    return build.full(shape, 0, dtype)
