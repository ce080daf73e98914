"""The mask of an attention op or of its gradient: a scalar function of a few small terms."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.rewrite import block_recipe, copy_op
from placedc.ir.types import dtype_of, shape_of, tensor_type
from placedc.sizes import Positions, Size

Masked: TypeAlias = placed.AttentionOp | placed.AttentionStatisticsOp | placed.AttentionGradientOp
MaskStep: TypeAlias = placed.ConstantOp | placed.ElementwiseOp

BAND = 64  # the queries that share one of `key_ranges`


def mask_shape(op: Masked) -> tuple[Size, Size, Size, Size]:
    batch, queries, heads, _ = shape_of(op.query)
    return batch, heads, queries, shape_of(op.key)[1]


def evaluate_mask[Element](
    op: Masked, terms: Sequence[Element], apply: Callable[[MaskStep, list[Element]], Element]
) -> Element:
    """The mask, in whatever form `terms` has. `apply` gives the result of a constant or of an elementwise op."""
    if not len(op.mask.blocks):
        return terms[0]
    block = op.mask.blocks[0]
    values: dict[ir.Value, Element] = dict(zip(block.arguments, terms, strict=True))
    *steps, end = block.operations
    for step in steps:
        assert isinstance(step, MaskStep)
        values[step.result] = apply(step, [values[operand] for operand in step.operands])
    return values[end.operands[0]]


def is_additive(op: Masked) -> bool:
    """Whether the mask is a float, which may change the scores that it leaves open."""
    return bool(len(op.terms)) and dtype_of(evaluate_mask(op, list(op.terms), lambda x, _: x.result)) != dtypes.BOOL


def copy_mask(source: Masked, target: Masked) -> ir.Value:
    """Gives a new op the mask region of another, and gives its result."""
    copy = source.operation.clone().opview
    for block in list(copy.regions[0].blocks):
        block.append_to(target.mask)
    copy.operation.erase()
    return target.result


def mask_recipe(op: Masked) -> Hashable:
    """Equal for ops that have the same mask."""
    return mask_shape(op), tuple(op.terms), tuple(map(block_recipe, op.mask.blocks))


def attention_key(op: Masked) -> Hashable:
    """Equal for the ops that run as one kernel: an attention and its statistics, or its gradients."""
    return tuple(op.operands), op.scale.value, mask_recipe(op)


def zeros_unless(condition: ir.Value, x: ir.Value) -> ir.Value:
    return build.elementwise("select", condition, x, build.full(shape_of(x), 0, dtype_of(x)))


class Softmax(NamedTuple):
    powers: ir.Value  # the weights, before they are divided by
    total: ir.Value  # their sum for each query
    is_open: ir.Value | None  # None without a mask


def masked_softmax(op: Masked, scores: ir.Value, queries: Positions) -> Softmax:
    """As ordinary ops, of the [batch, heads, queries, keys] scores of some of the op's queries."""
    shape, dtype, is_open = shape_of(scores), dtype_of(scores), None

    def over_keys(combiner: str, x: ir.Value, blind: float, instead: float) -> ir.Value:
        """A reduction. It is `blind` for a query that may look nowhere, whose weights must be zeros."""
        result = build.reduce(combiner, x, [3])
        is_blind = build.elementwise("eq", result, build.full(shape[:3], blind, dtype))
        return build.elementwise("select", is_blind, build.full(shape[:3], instead, dtype), result)

    if len(op.terms):
        is_open = mask = mask_tensor(op, queries, shape)
        masked = build.full(shape, -math.inf, dtype)
        if dtype_of(mask) != dtypes.BOOL:
            bias = build.cast(mask, dtype)
            scores, is_open = build.elementwise("add", scores, bias), build.elementwise("ne", bias, masked)
        scores = build.elementwise("select", is_open, scores, masked)
    peak = build.broadcast(over_keys("max", scores, -math.inf, 0), shape, (0, 1, 2))
    powers = build.elementwise("exp", build.elementwise("sub", scores, peak))
    return Softmax(powers, over_keys("sum", powers, 0, 1), is_open)


def mask_tensor(op: Masked, queries: Positions, shape: Sequence[Size]) -> ir.Value:
    """Computed once for all the heads, or other dimensions, that no term varies in."""
    own = [size if any(shape_of(term)[dim] != 1 for term in op.terms) else 1 for dim, size in enumerate(shape)]

    def apply(step: ir.OpView, operands: list[ir.Value]) -> ir.Value:
        if not operands:
            return build.expand(copy_op(step, []).result, own)
        return copy_op(step, operands, [tensor_type(own, dtype_of(step.result))]).result

    terms = (term if shape_of(term)[2] == 1 else build.slice_(term, 2, queries) for term in op.terms)
    return build.expand(evaluate_mask(op, [build.expand(term, own) for term in terms], apply), shape)
