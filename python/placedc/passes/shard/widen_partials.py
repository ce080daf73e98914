"""Keep the partial sums of an f16 matmul in f32 until they are combined.

Before:  %p = matmul %x, %w : f16 [P];  %y = boxing %p to [B]
After:   %p = matmul %x, %w : f32 [P];  %b = boxing %p to [B];  %y = cast %b : f16

One rank's terms can pass 65504 and be cancelled by another's. bf16 has the range of f32, and stays narrow.
"""

from mlir import ir

from placedc import dtypes
from placedc.ir.build import placed_cast, retyped
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, copy_op, drop_dead_ops, replace
from placedc.ir.types import dtype_of, layout_of
from placedc.passes.options import Options


def widen_partials(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        wide: dict[ir.Value, ir.Value] = {}  # for a rounded partial, what it was rounded from
        for op in body_ops(function):
            is_start = _can_overflow_in_parts(op) and _is_partial(op.result)
            if not is_start and not (any(x in wide for x in op.operands) and _carries_terms(op)):
                continue
            with before(op):
                operands = [x if is_start else wide.get(x) or placed_cast(x, dtypes.FLOAT32) for x in op.operands]
                result = copy_op(op, operands, [retyped(op.result, dtypes.FLOAT32)]).result
                rounded = placed_cast(result, dtypes.FLOAT16)
            replace(op, rounded)
            if _is_partial(rounded):
                wide[rounded] = result
        if wide:
            drop_dead_ops(function)


def _can_overflow_in_parts(op: ir.OpView) -> bool:
    return isinstance(op, placed.MatmulOp) and dtype_of(op.result) == dtypes.FLOAT16


def _is_partial(value: ir.Value) -> bool:
    return layout_of(value).combiner == "sum"


def _carries_terms(op: ir.OpView) -> bool:
    """Whether an op on a partial sum passes it on, or combines it. A mapped function takes shards as they are typed."""
    if isinstance(op, placed.ToLocalOp | placed.FromLocalOp | placed.RelabelOp):
        return False
    return isinstance(op, placed.BoxingOp) or (len(op.results) == 1 and _is_partial(op.result))
