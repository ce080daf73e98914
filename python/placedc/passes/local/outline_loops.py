"""Cut a function that has loops into blocks without any, for the runtime to run in turn.

Before:  func @f:  %c = carry "0" slot 1 %x;  %y = exp %c;  carry_next "0" slot 1 %y;  return (carried "0" slot 1)
After:   func @f/1:  return %x as v1      func @f/2 (v1):  return (exp v1) as v1      func @f (v1):  return v1
         module {placed.control = {f = [1, ["v0", 2], 0]}}

What passes from one block to another is a variable, which the blocks see as a state: it keeps its layout and its
memory, and a scatter works on it in place. Views, and what depends on the weights alone, are repeated in each block
instead. Each block ends all its exchanges, so the proof against deadlock holds for any order of blocks. Block 0 comes
last, and alone changes the entry's state, so a call that fails before it changes nothing.

A block also ends where data gives a size to something that is sent, so that the runtime can send no more than that.
"""

from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import func

from placedc.ir import build
from placedc.ir.access import is_view
from placedc.ir.attributes import CONTROL, VARIABLES
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import (
    Port,
    arguments_of,
    body_ops,
    finish_function,
    functions,
    new_function,
    result_ports,
    set_argument_ports,
    terminator,
)
from placedc.ir.loops import Loop, has_loops, nested
from placedc.ir.rewrite import before, clean_up, copy_op
from placedc.ir.symbols import symbols_named_by
from placedc.ir.training import set_settings, settings_of
from placedc.ir.types import integer, layout_of, shape_of, size_from
from placedc.layout.routes import moved_elements
from placedc.passes.options import Options


@dataclass
class Block:
    ops: list[ir.OpView] = field(default_factory=list)
    writes: list[tuple[Port, ir.Value, ir.Value]] = field(default_factory=list)  # each with a value of the port's type


def outline_loops(module: ir.Module, options: Options) -> None:
    outliners = {x.name.value: _Outliner(x) for x in functions(module) if has_loops(x) or _sent_sizes(x)}
    if outliners:
        module.operation.attributes[CONTROL] = ir.DictAttr.get({name: x.run() for name, x in outliners.items()})
        module.operation.attributes[VARIABLES] = ir.DictAttr.get(
            {name: ir.DictAttr.get(x.variables) for name, x in outliners.items()}
        )
        clean_up(module)


def block_name(entry: str, number: int) -> str:
    return f"{entry}/{number}" if number else entry


def _sent_sizes(function: func.FuncOp) -> set[str]:
    """The symbols from data that the function's messages depend on."""
    ops = body_ops(function)
    from_data = {str(size_from(op.symbol)) for op in ops if isinstance(op, placed.SetSizeOp)}
    return from_data and from_data & {x.name for op in filter(_communicates, ops) for x in symbols_named_by(op)}


class _Outliner:
    def __init__(self, function: func.FuncOp) -> None:
        self.function = function
        self.variables: dict[str, ir.Attribute] = {}  # with their types
        self.blocks = [Block()]
        self.homes = {value: Port(port.role, port.name) for value, port in arguments_of(function)}
        self.slots: dict[tuple[str, int], ir.Value] = {}  # the `carry` of each
        self.owners: dict[ir.Value, Block] = {}  # of the values that are computed once
        self.unread_sizes = _sent_sizes(function)
        self.constants: set[ir.Value] = set()
        self.setters = [op for op in body_ops(function) if isinstance(op, placed.SetSizeOp)]

    def run(self) -> ir.Attribute:
        control = self._cut(nested(self.function), self.blocks[0])
        results = zip(result_ports(self.function), terminator(self.function).operands, strict=True)
        self.blocks[0].writes += [(port, value, value) for port, value in results]
        with before(self.function):
            copiers = [_Copier(self, block, number) for number, block in enumerate(self.blocks)]
            for copier in copiers:
                copier.copy_ops()
            for copier in copiers:  # only now is it known what later blocks read
                copier.finish()
        self.function.operation.erase()
        return control

    def variable(self, value: ir.Value) -> Port:
        """From which other blocks read the value."""
        self.homes[value] = self._new_variable(value)
        return self.homes[value]

    def _new_variable(self, like: ir.Value) -> Port:
        name = f"placedc.variable.{len(self.variables)}"
        self.variables[name] = ir.TypeAttr.get(like.type)
        return Port("state", name)

    def _cut(self, items: list[ir.OpView | Loop], last: Block) -> ir.ArrayAttr:
        control: list[ir.Attribute] = []
        pending: list[ir.OpView] = []
        for item in items:
            if isinstance(item, Loop):
                control.append(self._fill(start := Block(), pending))
                control.append(self._cut_loop(item, start))
                pending = []
            elif isinstance(item, placed.SetSizeOp) and (name := str(size_from(item.symbol))) in self.unread_sizes:
                self.unread_sizes.remove(name)
                port = self._new_variable(item.value)
                control.append(self._fill(Block(writes=[(port, item.value, item.value)]), pending))
                control.append(ir.DictAttr.get({name: ir.StringAttr.get(port.name)}))
                pending = []
            else:
                pending.append(item)
        return ir.ArrayAttr.get([*control, self._fill(last, pending)])

    def _cut_loop(self, loop: Loop, start: Block) -> ir.Attribute:
        end = Block()
        for slot, carry in loop.carries.items():
            if slot in loop.nexts:
                self.slots[carry.loop.value, slot], port = carry.result, self.variable(carry.result)
                start.writes.append((port, carry.input, carry.result))
                end.writes.append((port, loop.nexts[slot].input, carry.result))
        predicate = ir.StringAttr.get(self.homes[loop.carries[0].result].name)
        return ir.ArrayAttr.get([predicate, *self._cut(loop.body, end)])

    def _fill(self, block: Block, ops: list[ir.OpView]) -> ir.Attribute:
        for op in ops:
            if op.results and self.constants.issuperset(op.operands) and not _communicates(op):
                self.constants.add(op.result)
            elif not (is_view(op) or isinstance(op, placed.CarriedOp)):
                block.ops.append(op)
                self.owners.update(dict.fromkeys(op.results, block))
        if block is not self.blocks[0]:
            self.blocks.append(block)
        return integer(len(self.blocks) - 1 if block is not self.blocks[0] else 0)


def _communicates(op: ir.OpView) -> bool:
    is_boxing = isinstance(op, placed.BoxingOp)
    return is_boxing and bool(moved_elements(shape_of(op.result), layout_of(op.operands[0]), layout_of(op.result)))


class _Copier:
    """Writes the function of one block."""

    def __init__(self, outliner: _Outliner, block: Block, number: int) -> None:
        self.outliner, self.block = outliner, block
        self.function = new_function(block_name(outliner.function.name.value, number), [])
        if settings := settings_of(outliner.function):
            set_settings(self.function, settings)
        self.ports: list[Port] = []
        self.copies: dict[ir.Value, ir.Value] = {}
        self.set_sizes: set[ir.OpView] = set()

    def copy_ops(self) -> None:
        with ir.InsertionPoint(self.function.entry_block):
            for op in self.block.ops:
                self._copy(op)
            for _, value, _ in self.block.writes:
                self._value(value)

    def finish(self) -> None:
        with ir.InsertionPoint(self.function.entry_block):
            results = [(port, build.boxing(self.copies[x], layout_of(like))) for port, x, like in self.block.writes]
        set_argument_ports(self.function, self.ports)
        finish_function(self.function, results)

    def _copy(self, op: ir.OpView) -> None:
        if op in self.set_sizes:
            return
        self._set_sizes_of(op)
        copy = copy_op(op, [self._value(operand) for operand in op.operands])
        self.copies.update(zip(op.results, copy.results, strict=True))
        self.set_sizes.update([op] if isinstance(op, placed.SetSizeOp) else [])

    def _set_sizes_of(self, op: ir.OpView) -> None:
        """A size from data is set again in each block that names it. Other placements may learn it only later."""
        names = {symbol.name for symbol in symbols_named_by(op)} if self.outliner.setters else ()
        for setter in (x for x in self.outliner.setters if str(size_from(x.symbol)) in names):
            if any(layout_of(x).placement == layout_of(setter.value).placement for x in (*op.operands, *op.results)):
                self._copy(setter)

    def _value(self, value: ir.Value) -> ir.Value:
        if value in self.copies:
            return self.copies[value]
        outliner, op = self.outliner, producer(value)
        if value in outliner.owners and value not in outliner.homes:
            outliner.owners[value].writes.append((outliner.variable(value), value, value))
        if op is None or value in outliner.homes:
            if op is not None:
                self._set_sizes_of(op)
            self.ports.append(outliner.homes[value])
            self.copies[value] = self.function.entry_block.add_argument(value.type, value.location)
        elif isinstance(op, placed.CarryOp):  # which no iteration changes
            self.copies[value] = self._value(op.input)
        elif isinstance(op, placed.CarriedOp):
            held = self._value(outliner.slots[op.loop.value, op.slot.value])
            self.copies[value] = build.boxing(held, layout_of(value))
        elif isinstance(op, placed.CarryNextOp):
            self.copies[value] = placed.ConstantOp(value.type, integer(1)).result
        else:
            self._copy(op)
        return self.copies[value]
