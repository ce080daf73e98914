"""How a function changes its states, and how a change is made to depend on a condition."""

from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir.access import any_position, concat_parts, is_static_view, moved, view
from placedc.ir.build import defining_op, producer, retyped
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import arguments_of, result_ports, terminator
from placedc.ir.index import Index, Position, flatten
from placedc.ir.rewrite import users
from placedc.ir.types import shape_of, size_of
from placedc.plan.signature import RANDOM_STATE


class Update(NamedTuple):
    """A state that a function changes."""

    old: ir.Value  # the argument
    end: func.ReturnOp
    position: int  # among the results

    @property
    def new(self) -> ir.Value:
        return self.end.operands[self.position]


def updates_of(function: func.FuncOp) -> list[Update]:
    """What a failed call must leave as it was. Random values alone are no such thing: they go on, as PyTorch's do."""
    states = {port.name: argument for argument, port in arguments_of(function) if port.role == "state"}
    end, updates = downcast(terminator(function), func.ReturnOp), {}
    for position, port in enumerate(result_ports(function)):
        if port.role == "state" and port.name in states:
            update = Update(states[port.name], end, position)
            if size_of(update.old) and update.new != update.old:
                updates[port.name] = update
    return list(updates.values()) if set(updates) - {RANDOM_STATE} else []


def select(ok: ir.Value, new: ir.Value, old: ir.Value) -> ir.Value:
    """All of `new` or all of `old`, as the scalar `ok` says. The result has the layout of `new`, if that has one."""
    if shape_of(new):
        ok = placed.BroadcastOp(retyped(new, dtypes.BOOL), ok, []).result
    return placed.ElementwiseOp(new.type, ir.StringAttr.get("select"), [ok, new, old]).result


def update_only_if(ok: ir.Value, update: Update) -> None:
    """Selects as early as it can, so that the new value can be stored straight over the old."""
    new, source, decision = update.new, producer(update.new), defining_op(ok)
    if source is None or not decision.operation.is_before_in_block(source.operation):
        with ir.InsertionPoint.after(decision), new.location:
            update.end.operands[update.position] = select(ok, new, update.old)
        return
    # With the select as its only reader, the arithmetic fuses into it. A failed call returns nothing anyway.
    readers = [use for use in users(new) if use[0] != update.end] if isinstance(source, placed.ElementwiseOp) else []
    with ir.InsertionPoint.after(source), source.location:
        kept = select(ok, new, update.old)
    for reader, position in [*readers, (update.end, update.position)]:
        reader.operands[position] = kept


def scatters_of(update: Update) -> list[placed.ScatterOp]:
    """The scatters that make the update, in order. Empty unless the state would stay as it is without them."""
    ops = _writes(update)
    elements = _Elements(update.old)
    if not ops or not all(map(elements.follow, ops)) or not elements.are_in_order(update.new):
        return []
    return [op for op in ops if isinstance(op, placed.ScatterOp)]


def _writes(update: Update) -> list[ir.OpView]:
    """The ops between the old value and the new, each after its operands, if all are scatters, views and concats."""
    ops, done, pending = [], {update.old}, [update.new]
    while pending:
        if pending[-1] in done:
            pending.pop()
            continue
        op = producer(pending[-1])
        if op is None or not (op in view or isinstance(op, placed.ScatterOp | placed.ConcatOp)):
            return []
        sources = op.inputs if isinstance(op, placed.ConcatOp) else [op.operands[0]]
        if missing := [source for source in sources if source not in done]:
            pending += missing
        else:
            ops.append(op)
            done.add(op.result)
    return ops


class _Elements:
    """Which element of a state each element of a value would be, if no scatter wrote anything."""

    def __init__(self, state: ir.Value) -> None:
        self.size = size_of(state)
        self.in_order = {state}  # values that have all of the state's elements, in its order
        self.same_as: dict[ir.Value, ir.Value] = {}

    def follow(self, op: ir.OpView) -> bool:
        """Takes in the next op. False if its elements cannot be traced."""
        if not size_of(op.result):
            return False
        if isinstance(op, placed.ScatterOp | placed.ConcatOp):
            source = op.input if isinstance(op, placed.ScatterOp) else self._rejoined(op)
            if source is None:
                return False
            self.same_as[op.result] = self.same_as.get(source, source)
        if self.are_in_order(op.result):
            self.in_order.add(op.result)
        return True

    def are_in_order(self, value: ir.Value) -> bool:
        position = any_position(value)
        return size_of(value) == self.size and self._offset(value, position) == flatten(position, shape_of(value))

    def _rejoined(self, op: placed.ConcatOp) -> ir.Value | None:
        """The value whose slices the concat puts together again."""
        sliced = (part.input for part in map(producer, op.inputs) if isinstance(part, placed.SliceOp))
        whole = next((value for value in sliced if shape_of(value) == shape_of(op.result)), None)
        if whole is None:
            return None
        dim = op.dim.value
        for part, span in concat_parts(op):
            position = any_position(part)
            if self._offset(part, position) != self._offset(whole, moved(position, dim, position[dim] + span.start)):
                return None
        return whole

    def _offset(self, value: ir.Value, position: Position) -> Index:
        while (value := self.same_as.get(value, value)) not in self.in_order:
            op = producer(value)
            assert is_static_view(op)
            value, position = op.input, view[op](op, position)
        return flatten(position, shape_of(value))
