"""Keep all state as it is in a call whose indices are bad, where that can be told before anything is written.

Before:  check %fits;  %c = scatter %cache[%at], %new;  %n = add %length, 4
After:   check %fits;  %ok = all %fits;  %c = scatter %cache[%ok ? %at : -1], %new;  %n = %ok ? add %length, 4 : %length

A call runs to its end even after a check has failed. Unguarded, a chunk that overflows a cache would be half written,
and its counter would move on. Guards are the checks that need only arithmetic on integer arguments, such as tokens and
positions. They move to the front, and each pipeline stage computes them for itself, so no write waits for a later
layer. `commit-state` sees to the other checks.
"""

import functools
from collections.abc import Hashable

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import is_view
from placedc.ir.attributes import GUARD
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, recipe_of, replace
from placedc.ir.stages import take_stage
from placedc.ir.state import scatters_of, select, update_only_if, updates_of
from placedc.ir.symbols import symbols_named_by
from placedc.ir.training import take_task_mark
from placedc.ir.types import dtype_of, shape_of
from placedc.passes.options import Options
from placedc.sizes import symbols_in

_ARITHMETIC = (placed.ElementwiseOp, placed.ReduceOp, placed.ScanOp, placed.GatherOp)
_GENERATED = (placed.IotaOp, placed.ConstantOp, placed.SizeOp)


def guard_state(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        if updates_of(function) and (guards := _guards(function)):
            _guard(function, _hoist(function, guards))


def _guard(function: func.FuncOp, ok: ir.Value) -> None:
    for update in updates_of(function):
        scatters = scatters_of(update)
        for op in scatters:
            with before(op):
                index = op.indices[0]
                op.operands[2] = select(ok, index, build.full(shape_of(index), -1, dtype_of(index)))
        if not scatters:
            update_only_if(ok, update)


def _guards(function: func.FuncOp) -> list[placed.CheckOp]:
    """A check that depends on no argument and no size needs no guarding: it is made at load."""
    arguments = set[ir.Value](function.arguments)
    floats = {argument for argument in arguments if dtypes.is_float(dtype_of(argument))}
    cheap, varying, guards = set(arguments), set(arguments), []
    known_at_start = set(symbols_in(size for argument in arguments for size in shape_of(argument)))
    for op in body_ops(function):
        if not cheap.issuperset(op.operands) or not known_at_start.issuperset(symbols := symbols_named_by(op)):
            continue
        if symbols or not varying.isdisjoint(op.operands):
            varying.update(op.results)
        if isinstance(op, placed.CheckOp):
            if op.condition in varying:
                guards.append(op)
        elif is_view(op) or isinstance(op, (*_ARITHMETIC, *_GENERATED, placed.ParameterOp)):
            # Floats that come from weights or float inputs are the model itself, which must not move or be repeated.
            reads_floats = isinstance(op, placed.ParameterOp) or not floats.isdisjoint(op.operands)
            if not (reads_floats and dtypes.is_float(dtype_of(op.result))):
                cheap.add(op.result)
    return guards


def _hoist(function: func.FuncOp, guards: list[placed.CheckOp]) -> ir.Value:
    """Gives whether all guards hold. Every layer makes the same checks, so equal ops are merged on the way."""
    ops, needed = body_ops(function), set[ir.OpView](guards)
    for op in reversed(ops):
        if op in needed:
            needed.update(filter(None, map(producer, op.operands)))
    front = next(op for op in function.entry_block.operations if op not in needed)
    distinct: dict[Hashable, ir.OpView] = {}
    for op in [op for op in ops if op in needed]:  # an op's hash changes with its operands
        take_stage(op)
        take_task_mark(op)
        twin = distinct.setdefault((recipe_of(op), *op.operands), op)
        if twin == op:
            op.move_before(front)
        elif op.results:
            replace(op, twin.result)
        else:
            op.operation.erase()
    checks = [op for op in distinct.values() if isinstance(op, placed.CheckOp)]
    for op in checks:
        op.attributes[GUARD] = ir.UnitAttr.get()
    with before(front):
        holds = [build.reduce("min", op.condition, range(len(shape_of(op.condition)))) for op in checks]
        ok = functools.reduce(functools.partial(build.elementwise, "and"), holds)
        return ok if producer(ok) else build.elementwise("and", ok, ok)  # the selects go behind an op
