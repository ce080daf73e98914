"""Take back a write to a state, instead of keeping a copy of the state in case the write is not wanted.

Before:  %c = scatter %cache[%at], %new;  ...;  return %ok ? %c : %cache
After:   %was = gather %cache[%at];  %c = scatter %cache[%at], %new;  ...;  return scatter %c[%ok ? -1 : %at], %was

The write stays in place, and the cost is in proportion to what is written, not to the size of the cache.
"""

from mlir import ir

from placedc.ir import build
from placedc.ir.access import dense_source
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import functions
from placedc.ir.rewrite import before, clean_up
from placedc.ir.state import Update, select, updates_of
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.passes.options import Options
from placedc.sizes import surely_at_most


def undo_scatters(module: ir.Module, options: Options) -> None:
    changes = [_undo(update) for function in functions(module) for update in updates_of(function)]
    if any(changes):
        clean_up(module)


def _undo(update: Update) -> bool:
    """Says whether anything changed."""
    choice = producer(update.new)
    if not isinstance(choice, placed.ElementwiseOp) or choice.fn.value != "select":
        return False
    condition, state, otherwise = choice.inputs
    spread = producer(condition)
    if otherwise != update.old or not isinstance(spread, placed.BroadcastOp) or shape_of(spread.input):
        return False
    scatters = _scatters(state, update.old)
    if not scatters or surely_at_most(size_of(state), sum(size_of(op.updates) for op in scatters)):
        return False
    for op in scatters:
        with before(op):
            overwritten = build.gather(op.input, list(op.indices), op.batch.value)
        with ir.InsertionPoint(update.end), op.location:
            first, *others = op.indices
            indices = [select(spread.input, build.full(shape_of(first), -1, dtype_of(first)), first), *others]
            target = build.reshape(state, shape_of(op.input))
            state = build.scatter("set", target, indices, overwritten, op.batch.value)
    with before(update.end):
        update.end.operands[update.position] = build.reshape(state, shape_of(update.old))
    return True


def _scatters(new: ir.Value, old: ir.Value) -> list[placed.ScatterOp]:
    """The scatters that lead from `old` to `new`, last first, if each is into all of the state and in its order."""
    found = []
    while new != old:
        if isinstance(op := producer(new), placed.ScatterOp):
            found.append(op)
            new = op.input
        elif (dense := dense_source(new)) and size_of(dense[0]) == size_of(new):
            new = dense[0]
        else:
            return []
    return found
