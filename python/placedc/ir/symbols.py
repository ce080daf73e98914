"""Which run-time sizes an op depends on."""

from collections.abc import Iterator

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.types import shape_of, size_from
from placedc.sizes import Size, Symbol, symbols_in


def symbols_named_by(op: ir.OpView) -> list[Symbol]:
    """In its types, its attributes and its regions. An op that names any is no constant, whatever its operands."""
    return symbols_in(_sizes(op))


def _sizes(op: ir.OpView) -> Iterator[Size]:
    for value in (*op.operands, *op.results):
        yield from shape_of(value)
    if isinstance(op, placed.SizeOp | placed.SliceOp):
        yield size_from(op.extent if isinstance(op, placed.SizeOp) else op.start)
    for inner in (inner for region in op.regions for block in region.blocks for inner in block.operations):
        yield from _sizes(inner)
