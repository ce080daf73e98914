"""The mask of an attention op or of its gradient: a scalar function of a few small terms."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from mlir import ir

from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.rewrite import copy_op
from placedc.ir.types import dtype_of, shape_of, tensor_type

Masked: TypeAlias = placed.AttentionOp | placed.AttentionGradientOp
Element = TypeVar("Element")

BAND = 64  # the queries that share one of `key_ranges`


def mask_shape(op: Masked) -> tuple[int, int, int, int]:
    batch, queries, heads, _ = shape_of(op.query)
    return batch, heads, queries, shape_of(op.key)[1]


def evaluate_mask(
    op: Masked, terms: Sequence[Element], apply: Callable[[ir.OpView, list[Element]], Element]
) -> Element:
    """The mask, in whatever form `terms` has. `apply` gives the result of a constant or of an elementwise op."""
    if not len(op.mask.blocks):
        return terms[0]
    block = op.mask.blocks[0]
    values = dict(zip(block.arguments, terms, strict=True))
    *steps, end = block.operations
    for step in steps:
        values[step.result] = apply(step, [values[operand] for operand in step.operands])
    return values[end.operands[0]]


def whole_mask(op: Masked) -> ir.Value:
    """The mask as ordinary ops at the insertion point."""
    shape = mask_shape(op)

    def apply(step: ir.OpView, operands: list[ir.Value]) -> ir.Value:
        if not operands:
            return build.expand(copy_op(step, []).result, shape)
        return copy_op(step, operands, [tensor_type(shape, dtype_of(step.result))]).result

    return evaluate_mask(op, [build.expand(term, shape) for term in op.terms], apply)
