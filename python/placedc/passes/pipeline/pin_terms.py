"""Store the terms of a training step's sums where they are made.

Before:  %a = matmul %x0, %g0;  ...;  %b = matmul %x1, %g1;  %sum = add %a, %b
After:   %a = pin (matmul %x0, %g0);  ...;  %b = matmul %x1, %g1;  %sum = add %a, %b

Fused into the sum, a term from an earlier microbatch or a later layer would be computed there, and would keep the
activations that it reads alive until then.
"""

from mlir import ir

from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.markers import pin
from placedc.ir.stages import microbatch_of
from placedc.ir.training import settings_of, task_mark_of
from placedc.passes.options import Options


def pin_terms(module: ir.Module, options: Options) -> None:
    for function in filter(settings_of, functions(module)):
        for op in filter(_is_accumulation, body_ops(function)):
            for term in list(op.operands):
                if (source := producer(term)) is not None and not _is_beside(source, op):
                    pin(term)


def _is_accumulation(op: ir.OpView) -> bool:
    is_sum = isinstance(op, placed.ElementwiseOp) and op.fn.value == "add"
    return is_sum and ((mark := task_mark_of(op)) is None or mark.kind == "backward")


def _is_beside(term: ir.OpView, total: ir.OpView) -> bool:
    is_scattered = isinstance(term, placed.ToGlobalOp) or (task_mark_of(term) is None and microbatch_of(term) is None)
    return not is_scattered and term.location == total.location and microbatch_of(term) == microbatch_of(total)
