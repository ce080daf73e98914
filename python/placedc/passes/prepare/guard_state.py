"""Keep all state as it is in a call whose indices are bad, if the call trains or writes to a state at indices.

Before:  check %fits;  %c = scatter %cache[%at], %new;  %n = add %length, 4
After:   check %fits;  %ok = all %fits;  %c = scatter %cache[%ok ? %at : -1], %new;  %n = %ok ? add %length, 4 : %length

A call runs to its end even after a check has failed. Unguarded, a chunk that overflows a cache would be half written,
and its counter would move on. Guards are the checks that need only integer arithmetic on the arguments: they move to
the front, so that no write waits for a later layer.
"""

import functools
from collections.abc import Hashable

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import is_view
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions, result_ports, terminator
from placedc.ir.rewrite import before, recipe_of, replace
from placedc.ir.stages import take_stage
from placedc.ir.training import Part, part_of, settings_of, take_part
from placedc.ir.types import dtype_of, shape_of
from placedc.passes.options import Options
from placedc.plan.signature import RANDOM_STATE

_ARITHMETIC = (placed.ElementwiseOp, placed.ReduceOp, placed.ScanOp, placed.GatherOp, placed.IotaOp, placed.ConstantOp)


def guard_state(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        _guard(function)


def _guard(function: func.FuncOp) -> None:
    states = {port.name: x for x, port in arguments_of(function) if port.role == "state" and port.name != RANDOM_STATE}
    end = terminator(function)
    updated = {
        n: states[x.name] for n, x in enumerate(result_ports(function)) if x.role == "state" and x.name in states
    }
    writes = {number: _scatters(end.operands[number], state) for number, state in updated.items()}
    is_training = settings_of(function) is not None
    if not (any(writes.values()) or is_training) or (ok := _hoist_guards(function)) is None:
        return
    for number, scatters in writes.items():
        for op in scatters:
            with before(op):
                index = op.indices[0]
                op.operands[2] = _select(ok, index, build.full(shape_of(index), -1, dtype_of(index)))
        if (source := producer(new := end.operands[number])) and part_of(source) == Part("update"):
            # At once, and for all users: an update then stays one kernel that works in place.
            with ir.InsertionPoint.after(source), source.location:
                kept = _select(ok, new, updated[number])
            new.replace_all_uses_except(kept, kept.owner.operation)
        elif not scatters:
            with ir.InsertionPoint(end), end.operands[number].location:
                end.operands[number] = _select(ok, end.operands[number], updated[number])


def _scatters(new: ir.Value, state: ir.Value) -> list[placed.ScatterOp]:
    """The scatters that lead from `state` to `new`, if nothing but they and views do."""
    found, seen, pending = [], {state}, [new]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if isinstance(op := producer(value), placed.ScatterOp):
                found.append(op)
            elif op is None or not is_view(op):
                return []
            pending += op.operands if isinstance(op, placed.ConcatOp) else [op.operands[0]]
    return found


def _hoist_guards(function: func.FuncOp) -> ir.Value | None:
    """Gives whether all guards hold. Every layer makes the same checks, so equal ops are merged on the way."""
    early = set(function.arguments)
    guards = []
    for op in body_ops(function):
        if early.issuperset(op.operands):
            if isinstance(op, placed.CheckOp):
                guards.append(op)
            elif (is_view(op) or isinstance(op, _ARITHMETIC)) and not dtypes.is_float(dtype_of(op.result)):
                early.add(op.result)
    needed = set(guards)
    for op in reversed(body_ops(function)):
        if op in needed:
            needed.update(filter(None, map(producer, op.operands)))
    front = next(op for op in body_ops(function) if op not in needed)
    distinct: dict[Hashable, ir.OpView] = {}
    for op in [op for op in body_ops(function) if op in needed]:  # an op's hash changes with its operands
        take_stage(op)
        take_part(op)
        twin = distinct.setdefault((recipe_of(op), *op.operands), op)
        if twin == op:
            op.move_before(front)
        elif op.results:
            replace(op, twin.result)
        else:
            op.operation.erase()
    conditions = [op.condition for op in distinct.values() if isinstance(op, placed.CheckOp)]
    with before(front):
        holds = [build.reduce("min", condition, range(len(shape_of(condition)))) for condition in conditions]
        return functools.reduce(functools.partial(build.elementwise, "and"), holds) if holds else None


def _select(ok: ir.Value, new: ir.Value, old: ir.Value) -> ir.Value:
    return build.elementwise("select", build.broadcast(ok, shape_of(new), []), new, old)
