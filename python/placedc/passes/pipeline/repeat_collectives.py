"""Repeat ZeRO's collectives, so that neither a whole parameter nor a whole gradient is kept for long.

Before:  %w = to_global %shard {gathers};  forward (%w);  backward (%w);  to_global (add %g0, %g1) {scatters}
After:   forward (to_global (barrier %shard));  backward (to_global (barrier %shard));
         add (to_global %g0), (to_global %g1)

A parameter is gathered for each microbatch's forward and backward pass, and each microbatch's gradient is scattered
before it is added to the others.
"""

import functools
import math

from mlir import ir

from placedc.ir.access import is_view
from placedc.ir.attributes import GATHERS, SCATTERS
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, functions
from placedc.ir.markers import barrier
from placedc.ir.rewrite import before, copy_op, drop_dead_ops, users
from placedc.ir.stages import microbatch_of
from placedc.ir.training import settings_of, task_mark_of
from placedc.ir.types import where_of
from placedc.passes.options import Options


def repeat_collectives(module: ir.Module, options: Options) -> None:
    for function in filter(settings_of, functions(module)):
        gatherer = _Gatherer()
        for op in body_ops(function):
            if SCATTERS in op.attributes:
                del op.attributes[SCATTERS]
                _scatter_each_term(downcast(op, placed.ToGlobalOp))
            else:
                gatherer.visit(op)
        drop_dead_ops(function)


class _Gatherer:
    def __init__(self) -> None:
        self.gathered: set[ir.Value] = set()  # whole parameters, and views of them
        self.tasks: dict[object, int] = {}
        self.copies: dict[tuple[ir.Value, int], ir.Value] = {}

    def visit(self, op: ir.OpView) -> None:
        if GATHERS in op.attributes:
            del op.attributes[GATHERS]
            self.gathered.add(op.result)
        elif is_view(op) and microbatch_of(op) is None and self.gathered.issuperset(op.operands):
            self.gathered.add(op.result)
        elif not self.gathered.isdisjoint(op.operands):
            task = self.tasks.setdefault((task_mark_of(op), microbatch_of(op)), len(self.tasks))
            for position, operand in enumerate(op.operands):
                if operand in self.gathered:
                    with before(op):
                        op.operands[position] = self._copy(operand, task)

    def _copy(self, value: ir.Value, task: int) -> ir.Value:
        if (value, task) not in self.copies:
            op = defining_op(value)
            operands = [self._copy(x, task) if x in self.gathered else barrier(x, task) for x in op.operands]
            self.copies[value, task] = copy_op(op, operands).result
        return self.copies[value, task]


def _scatter_each_term(op: placed.ToGlobalOp) -> None:
    numbered = [(_microbatch(term[0]), term) for term in _terms(op.input)]
    if all(number is None for number, _ in numbered):
        return
    terms = [term for _, term in sorted(numbered, key=lambda pair: math.inf if pair[0] is None else pair[0])]
    with before(op):
        scattered = [
            functools.reduce(lambda x, view: copy_op(view, [x]).result, [*views, op], term) for term, views in terms
        ]
        add = ir.StringAttr.get("add")
        total = functools.reduce(lambda a, b: placed.ElementwiseOp(a.type, add, [a, b]).result, scattered)
    op.result.replace_all_uses_with(total)


def _microbatch(value: ir.Value) -> int | None:
    op = producer(value)
    return None if op is None else microbatch_of(op)


def _terms(value: ir.Value) -> list[tuple[ir.Value, list[ir.OpView]]]:
    """The microbatches' terms of a gradient, each with the views that it goes through after the sum."""
    terms, pending = [], [(value, list[ir.OpView]())]
    while pending:
        value, views = pending.pop()
        op = producer(value)
        is_private = op is not None and len(users(value)) == 1 and {*map(where_of, op.operands)} == {where_of(value)}
        if is_private and isinstance(op, placed.ReshapeOp | placed.TransposeOp) and microbatch_of(op) is None:
            pending.append((op.input, [op, *views]))
        elif is_private and isinstance(op, placed.ElementwiseOp) and op.fn.value == "add":
            pending += ((operand, views) for operand in reversed(list(op.inputs)))
        else:
            terms.append((value, views))
    return terms
