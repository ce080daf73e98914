"""Matrix products and attention."""

import math

import torch

import placedc.frontend.experts  # noqa: F401 (defines the ops)
from placedc import dtypes
from placedc.frontend.aten.normalization import softmax_of
from placedc.frontend.aten.random import dropped_out
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.mask import Mask
from placedc.frontend.shapes import broadcast_shapes
from placedc.frontend.value import Value, apply, as_value, positions, where
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.sizes import Size


@lowers(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(call: Call, a: Value, b: Value) -> Value:
    # A vector is a matrix of one row on the left, and of one column on the right.
    a, b = a.reshape((1, *a.shape)) if a.ndim == 1 else a, b.reshape((*b.shape, 1)) if b.ndim == 1 else b
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # Along the last batch dimensions that `b` does not vary in, `a` just has more rows.
    varying = [1] * (len(batch) + 2 - b.ndim) + list(b.shape[:-2])
    while varying and varying[-1] == 1 and (batch[len(varying) - 1] != 1 or b.ndim == 2):
        varying.pop()
    b = b.reshape((*varying, *b.shape[-2:])).expand((*batch[: len(varying)], *b.shape[-2:]))
    return a.expand((*batch, *a.shape[-2:])) @ b


@lowers(torch.ops.placedc.routed_product)
def routed_product(call: Call, rows: Value, matrices: Value, groups: Value) -> Value:
    return Value(build.matmul(rows.spelt(groups.shape).ir, matrices.ir, groups.cast(dtypes.INT64).ir))


@lowers(torch.ops.placedc.grouped_outer)
def grouped_outer(call: Call, lhs: Value, rhs: Value, groups: Value, like: Value) -> Value:
    lhs, rhs = lhs.spelt(groups.shape), rhs.spelt(groups.shape)
    return Value(build.grouped_outer(lhs.ir, rhs.ir, groups.cast(dtypes.INT64).ir, like.ir))


@lowers(aten.linear)
def linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(call, x, weight.move(0, -1)).reshape(call.shape)
    return product if bias is None else product + bias.cast(product.dtype)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(call: Call, addend: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    return _scaled_sum(addend, matmul(call, a, b).reshape(call.shape), beta, alpha)


@lowers(aten.addbmm)
def addbmm(call: Call, addend: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    return _scaled_sum(addend, (a.wide() @ b.wide()).reduce("sum", [0]), beta, alpha)


def _scaled_sum(addend: Value, product: Value, beta: float, alpha: float) -> Value:
    if alpha != 1:
        product = product.wide() * alpha
    # With beta = 0, not even a NaN in the addend counts.
    if beta == 0:
        return product
    return product + addend.cast(product.dtype) if beta == 1 else product.wide() + addend.wide() * beta


@lowers(aten.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    *batch, heads, queries, _ = (1,) * (4 - len(call.shape)) + call.shape
    keys, depth = key.shape[-2:]
    key, value = _unrepeated(key), _unrepeated(value)
    key_heads = [x.shape[-3] if x.ndim > 2 else 1 for x in (key, value)]
    groups = key_heads[0] if key_heads[0] == key_heads[1] and not dropout else heads
    query, key, value = _heads(query, batch, heads), _heads(key, batch, groups), _heads(value, batch, groups)
    if is_causal:
        mask = positions((queries, keys), 0) >= positions((queries, keys), 1)
    mask = _whole_mask(mask, batch, query, key)
    key = key.spelt((*key.shape[:3], query.shape[3]))
    value = value.spelt(key.shape[:3])
    if scale is None and isinstance(depth, int):
        scale = 1 / math.sqrt(max(depth, 1))
    elif scale is None:
        query, scale = (query.wide() / apply("sqrt", as_value(depth, query.wide().dtype))).cast(query.dtype), 1
    if dropout:
        weights = _attention_weights(query.wide() @ key.wide().move(2, 3) * scale, mask)
        return (dropped_out(call, weights, dropout)[0] @ value.wide()).reshape(call.shape)
    query, key, value = (x.move(1, 2) for x in (query, key, value))
    formula = Mask(mask)
    op = build.attention(query.ir, key.ir, value.ir, formula.terms, scale)
    formula.define_in(op)
    return Value(op.result).move(1, 2).reshape(call.shape)


def attention_gradients(
    call: Call, gradient: Value, query: Value, key: Value, value: Value, mask: Value | None, scale: float
) -> list[Value]:
    """Of the query, the key and the value."""
    *batch, heads, _, _ = (1,) * (4 - gradient.ndim) + gradient.shape
    operands = _, query, key, _ = [_heads(x, batch, heads) for x in (gradient, query, key, value)]
    formula = Mask(_whole_mask(mask, batch, query, key))
    g, q, k, v = (x.move(1, 2).ir for x in operands)
    ops = [build.attention_gradient(of, g, q, k, v, formula.terms, scale) for of in ("query", "key", "value")]
    for op in ops:
        formula.define_in(op)
    return [Value(op.result).move(1, 2).reshape(shape) for op, (shape, _) in zip(ops, call.types, strict=True)]


def _whole_mask(mask: Value | None, batch: list[Size], query: Value, key: Value) -> Value | None:
    """As [batch, heads, queries, keys]. The query and the key are from `_heads`."""
    if mask is None:
        return None
    shape = (*query.shape[:3], key.shape[2])
    return mask.expand((*batch, *shape[1:])).reshape(shape)


def _unrepeated(x: Value) -> Value:
    """Models often repeat each key head by hand. Attention can share the heads, and so read each once."""
    merged = build.producer(x.ir)
    repeated = build.producer(merged.input) if isinstance(merged, placed.ReshapeOp) else None
    if not isinstance(repeated, placed.BroadcastOp) or list(repeated.dims) != [0, 1, 3, 4]:
        return x
    batch, heads, times, *rest = Value(repeated.result).shape
    return Value(repeated.input) if x.shape == (batch, heads * times, *rest) and x.size else x


def _heads(x: Value, batch: list[Size], heads: Size) -> Value:
    """As [batch, heads, positions, depth], with each head repeated as often as that takes."""
    *_, own, length, depth = (1, *x.shape)
    x = x.expand((*batch, own, length, depth))
    if own != heads:
        x = x.reshape_dim(-3, own, 1).expand((*batch, own, heads // own, length, depth))
    return x.reshape((math.prod(batch), heads, length, depth))


def _attention_weights(scores: Value, mask: Value | None) -> Value:
    if mask is not None:
        scores = scores + mask.cast(scores.dtype) if mask.is_float else where(mask, scores, -math.inf)
    sees_nothing = scores.reduce("max", [-1]).eq(-math.inf)
    return where(sees_nothing.spread(scores, [-1]), 0, softmax_of(scores, -1))


@lowers(aten.bilinear)
def bilinear(call: Call, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    outputs, rows, columns = weight.shape
    partial = matmul(call, a, weight.move(1, 0).reshape((rows, outputs * columns))).reshape((*call.shape, columns))
    result = (partial.wide() * b.wide().spread(partial, [-2])).reduce("sum", [-1])
    return result if bias is None else result + bias.wide()
