"""Spell out attention over a cache that is split by position, so that the cache can stay where it is.

Before:  %y = attention %q, %keys, %values          (the attention op cannot be split along its keys)
After:   %s = %q . %keys;  %p = exp(%s - max %s);  %y = (%p . %values) / sum %p

Inference then splits the scores as the keys are, and only maxima, sums and results cross between ranks. Unlike the
attention kernels, this form reads masked positions too, though they have no effect.
"""

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions
from placedc.ir.masks import masked_softmax, zeros_unless
from placedc.ir.rewrite import before, replace
from placedc.ir.training import settings_of
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.layout import Split
from placedc.passes.options import Options
from placedc.passes.place.refine_splits import splits_reached
from placedc.sizes import span, upper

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
    groups, dtype = shape_of(op.value)[2], dtypes.accumulator(dtype_of(op.result))
    query, key, value = (build.cast(x, dtype) for x in (op.query, op.key, op.value))

    def by_group(x: ir.Value) -> ir.Value:
        return build.reshape(x, (batch, groups, heads // groups * queries, shape_of(x)[3]))

    def product(lhs: ir.Value, rhs: ir.Value, is_open: ir.Value | None = None) -> ir.Value:
        """Of [batch, heads, queries, k] and [batch, groups, k, n], over the k that `is_open` picks for each query."""
        multiply = _by_matmul if upper(queries) > FEW_QUERIES else _by_elements
        result = multiply(by_group(lhs), rhs, None if is_open is None else by_group(is_open))
        return build.reshape(result, (batch, heads, queries, shape_of(rhs)[3]))

    query = build.elementwise("mul", query, build.full((batch, queries, heads, depth), op.scale.value, dtype))
    scores = product(build.transpose(query, (0, 2, 1, 3)), build.transpose(key, (0, 2, 3, 1)))
    powers, total, is_open = masked_softmax(op, scores, span(0, queries))
    weighted = product(powers, build.transpose(value, (0, 2, 1, 3)), is_open)
    result = build.elementwise("div", weighted, build.broadcast(total, shape_of(weighted), (0, 1, 2)))
    return build.cast(build.transpose(result, (0, 2, 1, 3)), dtype_of(op.result))


def _by_elements(lhs: ir.Value, rhs: ir.Value, is_open: ir.Value | None) -> ir.Value:
    shape = (*shape_of(lhs), shape_of(rhs)[3])
    terms = build.elementwise(
        "mul", build.broadcast(lhs, shape, (0, 1, 2, 3)), build.broadcast(rhs, shape, (0, 1, 3, 4))
    )
    if is_open is not None:
        terms = zeros_unless(build.broadcast(is_open, shape, (0, 1, 2, 3)), terms)
    return build.reduce("sum", terms, [3])


def _by_matmul(lhs: ir.Value, rhs: ir.Value, is_open: ir.Value | None) -> ir.Value:
    """A weight of zero does not stop a NaN. So what is not finite goes round the matmul, to the rows that see it."""
    if is_open is None:
        return build.matmul(lhs, rhs)
    may_have_strays = _is_stray(build.reduce("sum", rhs, range(4)))
    strays = build.masked_sum(is_open, zeros_unless(_is_stray(rhs), rhs), may_have_strays)
    return build.elementwise("add", build.matmul(lhs, zeros_unless(build.is_finite(rhs), rhs)), strays)


def _is_stray(x: ir.Value) -> ir.Value:
    """Infinite or NaN. Negating `is_finite` would give that two readers, and `fuse` would then store it."""
    return build.elementwise("ne", build.elementwise("sub", x, x), build.full(shape_of(x), 0, dtype_of(x)))
