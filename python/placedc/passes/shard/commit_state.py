"""Keep all state as it is in a call that fails a check on something that the model computes.

Before:  check %fits [S(0)];  %w1 = sub %w, %step
After:   check %fits;  %ok = boxing (all %fits) [P(min)] to [B];  %w1 = %ok ? sub %w, %step : %w

Such a check may come last, and on any rank. So every placement that holds a state is sent the verdict of all of them,
once the last has been made. A training step changes its weights after that anyway. A cache is written before, and
`undo-scatters` spares it a copy. A function whose checks are all guards (see `guard-state`) is left alone.
"""

import functools
from collections import defaultdict

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir.attributes import GUARD
from placedc.ir.build import boxing
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.loops import ops_in_loops
from placedc.ir.rewrite import before
from placedc.ir.state import Update, select, update_only_if, updates_of
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import layout_of, shape_of, tensor_type
from placedc.layout import Layout, Partial, Placement, Split, broadcast
from placedc.layout.routes import moved_elements
from placedc.passes.options import Options


def commit_state(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        checks, updates = _take_unguarded(function), updates_of(function)
        if not checks or not updates:
            continue
        verdicts = list(map(_verdict, checks))
        homes = dict.fromkeys(layout_of(update.old).placement for update in updates)
        with ir.InsertionPoint.after(checks[-1]), checks[-1].location:
            joined = _joined(verdicts)
            ok = {home: _all_on(home, joined) for home in homes}
        for update in updates:
            _commit(ok[layout_of(update.old).placement], update)


def _take_unguarded(function: func.FuncOp) -> list[placed.CheckOp]:
    """The checks that can fail in a call, and that no state depends on yet. Removes the marks of the guards."""
    varying, checks = set[ir.Value](function.arguments), []
    in_loops = ops_in_loops(function)  # where a failure ends the call at once
    for op in body_ops(function):
        if GUARD in op.attributes:
            del op.attributes[GUARD]
        elif not varying.isdisjoint(op.operands) or _communicates(op) or symbols_named_by(op):
            varying.update(op.results)
            if isinstance(op, placed.CheckOp) and op not in in_loops:
                checks.append(op)
    return checks


def _communicates(op: ir.OpView) -> bool:
    """What comes from another rank is never computed at load."""
    if not isinstance(op, placed.BoxingOp):
        return False
    return moved_elements(shape_of(op.result), layout_of(op.input), layout_of(op.result)) > 0


def _verdict(op: placed.CheckOp) -> ir.Value:
    """Whether the check holds, as each rank sees it. The check's own kernel computes that."""
    layout, dims = layout_of(op.condition), list(range(len(shape_of(op.condition))))
    if not dims:
        return op.condition
    sbp = tuple(Partial("min") if isinstance(axis, Split) else broadcast for axis in layout.sbp)
    with before(op):
        return _all(op.condition, dims, Layout(layout.placement, sbp))


def _joined(verdicts: list[ir.Value]) -> list[ir.Value]:
    """One verdict for each layout, so that the number of exchanges does not grow with the number of layers."""
    alike: dict[Layout, list[ir.Value]] = defaultdict(list)
    for verdict in verdicts:
        alike[layout_of(verdict)].append(verdict)
    joined = []
    for layout, group in alike.items():
        parts = [placed.ReshapeOp(tensor_type((1,), dtypes.BOOL, layout), verdict).result for verdict in group]
        vector = placed.ConcatOp(tensor_type((len(parts),), dtypes.BOOL, layout), parts, 0).result
        joined.append(_all(vector, [0], layout))
    return joined


def _all(condition: ir.Value, dims: list[int], layout: Layout) -> ir.Value:
    return placed.ReduceOp(tensor_type((), dtypes.BOOL, layout), ir.StringAttr.get("min"), condition, dims).result


def _all_on(home: Placement, verdicts: list[ir.Value]) -> ir.Value:
    here = [boxing(verdict, Layout.replicated(home)) for verdict in verdicts]
    return functools.reduce(lambda a, b: placed.ElementwiseOp(a.type, ir.StringAttr.get("and"), [a, b]).result, here)


def _commit(ok: ir.Value, update: Update) -> None:
    layout = layout_of(update.old)
    if not layout.combiner:
        update_only_if(ok, update)
        return
    with ir.InsertionPoint(update.end), update.new.location:  # a select takes no partials
        kept = select(ok, boxing(update.new, layout.combined()), boxing(update.old, layout.combined()))
        update.end.operands[update.position] = boxing(kept, layout)
