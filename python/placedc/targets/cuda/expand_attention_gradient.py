"""Spell out attention's gradients as matmuls, which a GPU's library runs on its tensor cores.

Before:  %dq = attention_gradient query %g, %q, %k, %v;  %dk = attention_gradient key %g, %q, %k, %v
After:   %p = softmax (%q . %k);  %ds = %p * (%g . %v - mean);  %dq = %ds . %k;  %dk = (transpose %ds) . %q

The weights `%p` are stored, so a long sequence is taken a chunk of queries at a time, in linear memory.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, device_of, functions
from placedc.ir.masks import attention_key, mask_shape, masked_softmax, zeros_unless
from placedc.ir.rewrite import before, clean_up, replace
from placedc.ir.training import settings_of
from placedc.ir.types import dtype_of, shape_of

if TYPE_CHECKING:
    from placedc.passes.options import Options

CHUNK_QUERIES = 1024
_HEADS_FIRST = (0, 2, 1, 3)  # and back again


def expand_attention_gradient(module: ir.Module, options: "Options") -> None:
    for function in (function for function in functions(module) if device_of(function) == "cuda"):
        attentions: dict[Hashable, list[placed.AttentionGradientOp]] = defaultdict(list)
        for op in body_ops(function):
            if isinstance(op, placed.AttentionGradientOp):
                attentions[attention_key(op)].append(op)
        settings = settings_of(function)
        for siblings in list(attentions.values()):
            with before(siblings[0]):
                gradients = _gradients(siblings[0], in_bf16=settings is not None and settings.matmuls == "bf16")
            for op in siblings:
                replace(op, gradients[op.of.value])
    clean_up(module)


def _gradients(op: placed.AttentionGradientOp, in_bf16: bool) -> dict[str, ir.Value]:
    dtype, queries = dtype_of(op.query), mask_shape(op)[2]
    wide, narrow = dtypes.accumulator(dtype), dtypes.BFLOAT16 if in_bf16 and dtype == dtypes.FLOAT32 else dtype
    gradient, query, key, value = (build.transpose(x, _HEADS_FIRST) for x in (op.gradient, op.query, op.key, op.value))

    def product(lhs: ir.Value, rhs: ir.Value) -> ir.Value:
        return build.cast(build.matmul(build.cast(lhs, narrow), build.cast(rhs, narrow)), wide)

    def scaled(x: ir.Value) -> ir.Value:
        return build.elementwise("mul", x, build.full(shape_of(x), op.scale.value, wide))

    # An open key that is not finite spoils the slopes anyway. A masked one must not spoil slopes x key.
    finite_key = zeros_unless(build.is_finite(key), key) if len(op.terms) else key
    of_queries: list[ir.Value] = []
    sums: dict[str, ir.Value] = {}
    for start in range(0, queries, CHUNK_QUERIES):
        chunk = range(start, min(start + CHUNK_QUERIES, queries))
        own_gradient, own_query = build.slice_(gradient, 2, chunk), build.slice_(query, 2, chunk)
        powers, total, is_open = masked_softmax(op, scaled(product(own_query, _transposed(key))), chunk)
        weights = build.elementwise("div", powers, _along_keys(total, powers))
        of_weights = product(own_gradient, _transposed(value))
        of_weights = of_weights if is_open is None else zeros_unless(is_open, of_weights)
        mean = _along_keys(build.reduce("sum", build.elementwise("mul", weights, of_weights), [3]), weights)
        slopes = build.cast(
            scaled(build.elementwise("mul", weights, build.elementwise("sub", of_weights, mean))), narrow
        )
        of_queries.append(product(slopes, finite_key))
        for name, lhs, rhs in (("key", slopes, own_query), ("value", build.cast(weights, narrow), own_gradient)):
            part = product(_transposed(lhs), rhs)
            sums[name] = build.elementwise("add", part, sums[name]) if start else part
    results = {"query": build.concat(of_queries, 2), **sums}
    return {name: build.transpose(_narrowed(x, dtype), _HEADS_FIRST) for name, x in results.items()}


def _narrowed(x: ir.Value, dtype: dtypes.DType) -> ir.Value:
    """Without a round trip through the wide type, which would cost a kernel."""
    op = build.producer(x)
    return build.cast(op.inputs[0] if build.is_cast(op) else x, dtype)


def _transposed(x: ir.Value) -> ir.Value:
    return build.transpose(x, (0, 1, 3, 2))


def _along_keys(x: ir.Value, scores: ir.Value) -> ir.Value:
    return build.broadcast(x, shape_of(scores), (0, 1, 2))
