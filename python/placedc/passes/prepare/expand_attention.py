"""Spell out attention over a cache that is split by position, so that the cache can stay where it is.

Before:  %y = attention %q, %keys, %values          (the attention op cannot be split along its keys)
After:   %s = %q . %keys;  %p = exp(%s - max %s);  %y = (%p . %values) / sum %p

Inference then splits the scores as the keys are, and only maxima, sums and results cross between ranks. Unlike the
attention kernels, this form reads masked positions too.
"""

import math

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions
from placedc.ir.rewrite import before, replace
from placedc.ir.training import settings_of
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.layout import Split
from placedc.passes.options import Options
from placedc.passes.place.refine_splits import splits_reached

# A matmul copies its right operand into panels, which only more queries than this repay.
FEW_QUERIES = 3


def expand_attention(module: ir.Module, options: Options) -> None:
    if all(len(placement.ranks) == 1 for placement in (options.placement, *options.stages)):
        return
    for function in (function for function in functions(module) if not settings_of(function)):
        attentions = [op for op in body_ops(function) if isinstance(op, placed.AttentionOp) and size_of(op.key)]
        by_position = {
            value
            for state, port in arguments_of(function)
            for sbp in (port.sbp or () if attentions and port.role == "state" else ())
            if isinstance(sbp, Split)
            for value, split in splits_reached(state, sbp).items()
            if split.dim == 1
        }
        for op in [op for op in attentions if op.key in by_position]:
            with before(op):
                replace(op, _expanded(op))


def _expanded(op: placed.AttentionOp) -> ir.Value:
    batch, queries, heads, depth = shape_of(op.query)
    _, keys, groups, width = shape_of(op.value)
    dtype, shape = dtypes.accumulator(dtype_of(op.result)), (batch, heads, queries, keys)
    query, key, value = (build.cast(x, dtype) for x in (op.query, op.key, op.value))

    def product(lhs: ir.Value, rhs: ir.Value) -> ir.Value:
        """Of [batch, heads, queries, k] and [batch, groups, k, n]."""
        inner, columns = shape_of(rhs)[2:]
        lhs = build.reshape(lhs, (batch, groups, heads // groups * queries, inner))
        if queries > FEW_QUERIES:
            result = build.matmul(lhs, rhs)
        else:
            terms = (*shape_of(lhs), columns)
            factors = build.broadcast(lhs, terms, (0, 1, 2, 3)), build.broadcast(rhs, terms, (0, 1, 3, 4))
            result = build.reduce("sum", build.elementwise("mul", *factors), [3])
        return build.reshape(result, (batch, heads, queries, columns))

    def for_each_query(combiner: str, x: ir.Value, blind: float, instead: float, columns: int) -> ir.Value:
        """A reduction over the keys. It is `blind` for a query that may look nowhere, which must give zeros."""
        total, rows = build.reduce(combiner, x, [3]), shape[:3]
        is_blind = build.elementwise("eq", total, build.full(rows, blind, dtype))
        total = build.elementwise("select", is_blind, build.full(rows, instead, dtype), total)
        return build.broadcast(total, (*rows, columns), (0, 1, 2))

    query = build.elementwise("mul", query, build.full((batch, queries, heads, depth), op.scale.value, dtype))
    scores = product(build.transpose(query, (0, 2, 1, 3)), build.transpose(key, (0, 2, 3, 1)))
    if op.mask is not None and dtype_of(op.mask) == dtypes.BOOL:
        scores = build.elementwise("select", op.mask, scores, build.full(shape, -math.inf, dtype))
    elif op.mask is not None:
        scores = build.elementwise("add", scores, build.cast(op.mask, dtype))
    weights = build.elementwise(
        "exp", build.elementwise("sub", scores, for_each_query("max", scores, -math.inf, 0, keys))
    )
    weighted = product(weights, build.transpose(value, (0, 2, 1, 3)))
    result = build.elementwise("div", weighted, for_each_query("sum", weights, 0, 1, width))
    return build.cast(build.transpose(result, (0, 2, 1, 3)), dtype_of(op.result))
