"""Which run-time sizes an op depends on."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import func

from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, class_of
from placedc.ir.types import shape_of, size_from
from placedc.sizes import Size, Symbol, symbols_in


def symbols_named_by(op: ir.OpView) -> list[Symbol]:
    """In its types, its attributes and its regions. An op that names any is no constant, whatever its operands."""
    return symbols_in(_sizes(op))


def worker_symbols(function: func.FuncOp) -> list[dict[str, int]]:
    """For each worker of the function's class, the symbols that it sets from a table."""
    setters = (op for op in body_ops(function) if isinstance(op, placed.SetSizeOp))
    sources = {str(size_from(op.symbol)): producer(op.value) for op in setters}
    tables = {name: list(op.values) for name, op in sources.items() if isinstance(op, placed.PerWorkerOp)}
    return [{name: table[position] for name, table in tables.items()} for position in range(len(class_of(function)))]


def _sizes(op: ir.OpView) -> Iterator[Size]:
    for value in (*op.operands, *op.results):
        yield from shape_of(value)
    if isinstance(op, placed.SizeOp | placed.SliceOp):
        yield size_from(op.extent if isinstance(op, placed.SizeOp) else op.start)
    for inner in (inner for region in op.regions for block in region.blocks for inner in block.operations):
        yield from _sizes(inner)
