"""Builders of `barrier` and `pin`, the views that tell later passes not to merge or fuse."""

from mlir import ir

from placedc.ir.access import is_view, view_chain
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.rewrite import users
from placedc.ir.types import shape_of, size_of


def barrier(x: ir.Value, number: int) -> ir.Value:
    """What is computed from the result is computed anew. A scalar needs no barrier: keeping it costs nothing."""
    return placed.BarrierOp(x.type, x, number).result if shape_of(x) and size_of(x) else x


def pinned(x: ir.Value) -> ir.Value:
    """`x` in memory of its own, even if it is a view. If it depends only on weights, it is made at load."""
    return placed.PinOp(x.type, x).result


def pin(x: ir.Value) -> None:
    """Has the op behind `x` store its result, and so run where it stands, not in the kernel of a later user."""
    x = view_chain(x, (placed.ReshapeOp, placed.TransposeOp)).source
    op = producer(x)
    if op is None or not op.operands or is_view(op) or not size_of(x):
        return
    readers = users(x)
    with ir.InsertionPoint.after(op), op.location:
        stored = pinned(x)
    for reader, position in readers:
        reader.operands[position] = stored
