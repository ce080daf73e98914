"""Compute a checkpointed module's activations again for its gradient, instead of keeping them.

Before:  %a = exp %x {forward, region 1};  ...;  %d = mul %g, %a {backward, region 1}
After:   %a = exp %x;  ...;  %b = barrier %x;  %again = exp %b {backward};  %d = mul %g, %again

Only what the gradient reads is computed again, just before it does. A random value is a function of the step and of
its position, so dropout repeats exactly.
"""

from mlir import ir

from placedc.ir.attributes import REGION
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.loops import ops_in_loops
from placedc.ir.markers import barrier
from placedc.ir.rewrite import before, copy_op, drop_dead_ops
from placedc.ir.training import TaskMark, set_task_mark, settings_of, task_mark_of
from placedc.ir.types import integer_from
from placedc.passes.options import Options


def recompute(module: ir.Module, options: Options) -> None:
    for function in filter(settings_of, functions(module)):
        regions: dict[int, _Region] = {}
        in_loops = ops_in_loops(function)  # whose gradient already computes each step again
        for op, is_in_loop in [(op, op in in_loops) for op in body_ops(function)]:  # an op's hash changes below
            if REGION in op.attributes:
                number = integer_from(op.attributes[REGION])
                del op.attributes[REGION]
                if not is_in_loop and not isinstance(op, placed.CarriedOp):
                    regions.setdefault(number, _Region(number)).add(op)
        drop_dead_ops(function)


class _Region:
    def __init__(self, number: int) -> None:
        self.number = number
        self.forward: dict[ir.Value, int] = {}  # the results of its forward ops, in order
        self.again: dict[ir.Value, ir.Value] = {}

    def add(self, op: ir.OpView) -> None:
        mark = task_mark_of(op)
        if mark is None or mark.kind == "forward":
            self.forward.update(dict.fromkeys(op.results, len(self.forward)))
            return
        for position, operand in enumerate(op.operands):
            if operand in self.forward:
                with before(op):
                    op.operands[position] = self._computed_again(operand)

    def _computed_again(self, wanted: ir.Value) -> ir.Value:
        missing, pending = set(), [wanted]
        while pending:
            if (value := pending.pop()) in self.forward and value not in self.again and value not in missing:
                missing.add(value)
                pending += defining_op(value).operands
        for value in sorted(missing, key=self.forward.__getitem__):
            op = defining_op(value)
            copy = copy_op(op, [self._input(operand) for operand in op.operands])
            if mark := task_mark_of(op):
                set_task_mark(copy, TaskMark("backward", mark.stage))
            self.again[value] = barrier(copy.result, self.number) if isinstance(op, placed.IotaOp) else copy.result
        return self.again[wanted]

    def _input(self, value: ir.Value) -> ir.Value:
        if value not in self.again:
            self.again[value] = barrier(value, self.number)
        return self.again[value]
