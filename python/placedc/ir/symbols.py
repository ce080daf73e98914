"""Which run-time sizes an op depends on."""

from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import func

from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, class_of
from placedc.ir.types import shape_of, size_from, where_of
from placedc.sizes import Size, Symbol, symbols_in

BLOCK_COUNT = "placedc_blocks"  # and a number: the symbols of `sort-groups`


def symbols_named_by(op: ir.OpView) -> list[Symbol]:
    """In its types, its attributes and its regions. An op that names any is no constant, whatever its operands."""
    return symbols_in(sizes_named_by(op))


def prerequisites(ops: Sequence[ir.OpView]) -> list[list[int]]:
    """For each op, the positions of those that must stay ahead of it: they give its operands, or set its symbols."""
    makers: dict[ir.Value, int] = {result: number for number, op in enumerate(ops) for result in op.results}
    setters: dict[tuple[str, object], int] = {}
    found = []
    for number, op in enumerate(ops):
        found.append([makers[operand] for operand in op.operands if operand in makers])
        if isinstance(op, placed.SetSizeOp):
            setters[str(size_from(op.symbol)), where_of(op.value)] = number
        elif setters:
            homes = dict.fromkeys(map(where_of, (*op.operands, *op.results)))
            needed = ((symbol.name, home) for symbol in symbols_named_by(op) for home in homes)
            found[-1] += [setters[key] for key in needed if key in setters]
    return found


def worker_symbols(function: func.FuncOp) -> list[dict[str, int]]:
    """For each worker of the function's class, the symbols that it sets from a table."""
    setters = (op for op in body_ops(function) if isinstance(op, placed.SetSizeOp))
    sources = {str(size_from(op.symbol)): producer(op.value) for op in setters}
    tables = {name: list(op.values) for name, op in sources.items() if isinstance(op, placed.PerWorkerOp)}
    return [{name: table[position] for name, table in tables.items()} for position in range(len(class_of(function)))]


def sizes_named_by(op: ir.OpView) -> Iterator[Size]:
    for value in (*op.operands, *op.results):
        yield from shape_of(value)
    if isinstance(op, placed.SizeOp | placed.SliceOp):
        yield size_from(op.extent if isinstance(op, placed.SizeOp) else op.start)
    for inner in (inner for region in op.regions for block in region.blocks for inner in block.operations):
        yield from sizes_named_by(inner)
