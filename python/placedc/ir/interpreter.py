"""The meaning of each global op, in NumPy. It serves tests and debugging; no plan runs through it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.errors import InputError
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, terminator
from placedc.ir.kernels import body_of, stored_values
from placedc.ir.loops import Loop, has_loops, nested
from placedc.ir.masks import Masked, evaluate_mask
from placedc.ir.quantized import format_from
from placedc.ir.types import dtype_of, layout_from, shape_of, size_from
from placedc.layout.shards import COMBINE, join_shards, take_shard
from placedc.sizes import Size, static
from placedc.sizes import evaluate as size_in

Array = np.ndarray
Shape = tuple[int, ...]
Values = dict[ir.Value, Array]

# Their attributes can name symbols, so their functions take the symbols' values too.
_NAME_SIZES = (placed.SizeOp, placed.SliceOp, placed.ToLocalOp, placed.FromLocalOp)


def interpret(
    function: func.FuncOp,
    arguments: Sequence[Array],
    weights: Mapping[str, Array],
    sizes: Mapping[str, int] | None = None,
) -> list[Array]:
    """The results of a function that is not yet partitioned, before or after `fuse`. Layouts are ignored.

    `sizes` has the value of each symbol in the arguments' shapes.
    """
    values: Values = dict(zip(function.arguments, map(np.asarray, arguments), strict=True))
    _run(nested(function) if has_loops(function) else body_ops(function), values, weights, dict(sizes or {}))
    return [np.array(values[result]) for result in terminator(function).operands]


def _repeat(loop: Loop, values: Values, weights: Mapping[str, Array], sizes: dict[str, int]) -> None:
    values.update({op.result: values[op.input] for op in loop.carries.values()})
    while values[loop.carries[0].result]:
        _run(loop.body, values, weights, sizes)
        values.update({op.result: values[loop.nexts[n].input] for n, op in loop.carries.items() if n in loop.nexts})
    values.update({op.result: np.array(True) for op in loop.nexts.values()})


def _run(ops: Sequence[ir.OpView | Loop], values: Values, weights: Mapping[str, Array], sizes: dict[str, int]) -> None:
    for op in ops:
        if isinstance(op, Loop):
            _repeat(op, values, weights, sizes)
            continue
        operands = [values[operand] for operand in op.operands]
        if isinstance(op, placed.CheckOp):
            if not operands[0].all():
                raise InputError(op.message.value)
        elif isinstance(op, placed.SetSizeOp):
            sizes[str(size_from(op.symbol))] = int(operands[0])
        elif isinstance(op, placed.ParameterOp):
            values[op.result] = weights[op.key.value]
        elif isinstance(op, placed.KernelOp):
            inner: Values = dict(zip(body_of(op).arguments, operands, strict=True))
            _run(list(body_of(op).operations)[:-1], inner, weights, sizes)
            values.update(zip(op.results, map(inner.__getitem__, stored_values(op)), strict=True))
        else:
            values[op.result] = evaluate(op, operands, shape_of(op.result), sizes)


def evaluate(
    op: ir.OpView, operands: Sequence[Array], result_shape: Sequence[Size], sizes: Mapping[str, int] | None = None
) -> Array:
    """The result of one op. The operands may be shards, so no shape is read from the op's types."""
    shape = tuple(static(size_in(size, sizes or {})) for size in result_shape)
    extra = [sizes or {}] if isinstance(op, _NAME_SIZES) else []
    with np.errstate(all="ignore"):
        return np.asarray(_SEMANTICS[type(op)](op, shape, *extra, *operands)).astype(dtype_of(op.result), copy=False)


def _wide(x: Array) -> Array:
    return x.astype(dtypes.accumulator(x.dtype), copy=False)


def _remainder(a: Array, b: Array) -> Array:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.fmod(a.astype(np.int64), b.astype(np.int64))


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a.astype(np.int64) - _remainder(a, b)) // b


def _mix(z: Array) -> Array:
    """The finaliser of SplitMix64."""
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _random(key: Array, counter: Array) -> Array:
    return _mix(_mix(key.astype(np.uint64)) + (counter.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15))


_SAME_NAME = "exp expm1 log log1p sqrt tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh floor ceil trunc"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_SAME_NAME.split(), "pow", "atan2", "abs", "add")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "round": np.rint,
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": _remainder,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "random": _random,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select": np.where,
    "cast": np.asarray,
}


def _elementwise(op: placed.ElementwiseOp, shape: Shape, *inputs: Array) -> Array:
    if op.fn.value == "bitcast":
        return inputs[0].view(dtype_of(op.result))
    return _FUNCTIONS[op.fn.value](*map(_wide, inputs))


def _reduce(op: placed.ReduceOp, shape: Shape, x: Array) -> Array:
    x, combiner = _wide(x), op.combiner.value
    return COMBINE[combiner].reduce(x, tuple(op.dims), x.dtype, initial=dtypes.identity(combiner, x.dtype))


def _sort(op: placed.SortOp, shape: Shape, x: Array) -> Array:
    if not op.descending:
        return np.argsort(_wide(x), kind="stable")
    # Reversing before and after keeps equal elements in their order.
    return shape[-1] - 1 - np.argsort(_wide(x)[..., ::-1], kind="stable")[..., ::-1]


def _matmul(op: placed.MatmulOp, shape: Shape, lhs: Array, rhs: Array, groups: Array | None = None) -> Array:
    if groups is not None:
        result = np.zeros(shape, _wide(lhs).dtype)
        for number, matrix in enumerate(rhs):
            result[groups == number] = _wide(lhs[groups == number]) @ _wide(matrix)
        return result
    batch = rhs.ndim - 2
    rows = lhs.reshape(*lhs.shape[:batch], math.prod(lhs.shape[batch:-1]), lhs.shape[-1])
    return (_wide(rows) @ _wide(rhs)).reshape(shape)


def _grouped_outer(
    op: placed.GroupedOuterOp, shape: Shape, lhs: Array, rhs: Array, groups: Array, like: Array
) -> Array:
    return np.reshape([_wide(lhs[groups == x]).T @ _wide(rhs[groups == x]) for x in range(len(like))], shape)


def _masked_sum(op: placed.MaskedSumOp, shape: Shape, mask: Array, x: Array, enabled: Array) -> Array:
    if not enabled:
        return np.zeros(shape, x.dtype)
    terms = np.where(mask[..., None], _wide(x)[..., None, :, :], 0)
    return terms.sum(-2)


def _attention(op: placed.AttentionOp, shape: Shape, query: Array, key: Array, value: Array, *terms: Array) -> Array:
    group = query.shape[2] // max(key.shape[2], 1)
    query, key, value = (_wide(x).swapaxes(1, 2) for x in (query, key.repeat(group, 2), value.repeat(group, 2)))
    if op.splits is not None:
        return _attention_runs(*_attention_scores(op, query, key, terms), value, op.splits.value).swapaxes(1, 2)
    weights, is_open = _attention_weights(op, query, key, terms)
    return _over_open_keys(weights, value, is_open).swapaxes(1, 2)


def _attention_runs(scores: Array, is_open: Array, value: Array, splits: int) -> Array:
    """Where the keys are cut is up to the kernel."""
    runs = []
    for keys in np.array_split(np.arange(value.shape[2]), splits):
        top = scores[..., keys].max(-1, keepdims=True, initial=-np.inf)
        shifted = scores[..., keys] - top
        weights = _unless_all_masked(top, np.exp(shifted))
        sums = _over_open_keys(weights, value[:, :, keys], np.broadcast_to(is_open, scores.shape)[..., keys])
        runs.append(np.concatenate([sums, _row_sums(weights), top], -1))
    return np.stack(runs, -1)


def _attention_gradient(op: placed.AttentionGradientOp, shape: Shape, *operands: Array) -> Array:
    gradient, query, key, value = (_wide(x).swapaxes(1, 2) for x in operands[:4])
    weights, is_open = _attention_weights(op, query, key, operands[4 + len(op.saved) :])
    of_weights = np.where(is_open, gradient @ value.mT, 0)
    of_scores = weights * (of_weights - _row_sums(weights * of_weights)) * op.scale.value
    results = {
        "query": _over_open_keys(of_scores, key, is_open),
        "key": of_scores.mT @ query,
        "value": weights.mT @ gradient,
    }
    return results[op.of.value].swapaxes(1, 2)


def _attention_statistics(
    op: placed.AttentionStatisticsOp, shape: Shape, query: Array, key: Array, *rest: Array
) -> Array:
    query, key = (_wide(x).swapaxes(1, 2) for x in (query, key.repeat(query.shape[2] // key.shape[2], 2)))
    scores, _ = _attention_scores(op, query, key, rest[1:])
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    logarithm = np.log(_row_sums(weights))
    found = np.concatenate([top, logarithm], -1)
    return _unless_all_masked(top, found).swapaxes(1, 2)


def _attention_scores(op: Masked, query: Array, key: Array, terms: Sequence[Array]) -> tuple[Array, Array]:
    """With where the mask is open."""
    mask = np.array(True)
    if terms:
        mask = evaluate_mask(op, terms[: len(op.terms)], lambda step, operands: evaluate(step, operands, ()))
    bias = (np.where(mask, 0, -np.inf) if mask.dtype == dtypes.BOOL else mask).astype(query.dtype)
    is_open = bias != -np.inf
    scores = query @ key.mT * op.scale.value + bias
    return np.where(is_open, scores, -np.inf), is_open


def _attention_weights(op: Masked, query: Array, key: Array, terms: Sequence[Array]) -> tuple[Array, Array]:
    scores, is_open = _attention_scores(op, query, key, terms)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - top)
    return _unless_all_masked(top, weights / _row_sums(weights)), is_open


def _row_sums(x: Array) -> Array:
    return x.sum(-1, keepdims=True)


def _unless_all_masked(top: Array, x: Array) -> Array:
    """Zeros in the rows whose largest score is minus infinity."""
    return np.where(top == -np.inf, 0, x)


def _over_open_keys(weights: Array, rows: Array, is_open: Array) -> Array:
    """weights @ rows, to which a masked row adds nothing, whatever it holds."""
    if np.isfinite(rows).all():
        return weights @ rows
    terms = weights[..., None] * rows[:, :, None]
    terms = np.where(is_open[..., None], terms, 0)
    return terms.sum(-2)


def _picks(x: Array, indices: Sequence[Array], batch: int) -> tuple[Array, tuple[Array, ...]]:
    """Which picks are in range, and the NumPy index of those."""
    inside = np.logical_and.reduce([(i >= 0) & (i < size) for i, size in zip(indices, x.shape[batch:], strict=False)])
    return inside, tuple(index[inside] for index in (*np.indices(indices[0].shape)[:batch], *indices))


def _gather(op: placed.GatherOp, shape: Shape, x: Array, *indices: Array) -> Array:
    inside, index = _picks(x, indices, op.batch.value)
    result = np.zeros(shape, x.dtype)
    result[inside] = x[index]
    return result


def _scatter(op: placed.ScatterOp, shape: Shape, x: Array, updates: Array, *indices: Array) -> Array:
    inside, index = _picks(x, indices, op.batch.value)
    result = x.copy()
    if op.combiner.value == "set":
        result[index] = updates[inside]
    else:
        COMBINE[op.combiner.value].at(result, index, updates[inside])
    return result


def _broadcast(op: placed.BroadcastOp, shape: Shape, x: Array) -> Array:
    return np.broadcast_to(np.expand_dims(x, [dim for dim in range(len(shape)) if dim not in list(op.dims)]), shape)


def _slice(op: placed.SliceOp, shape: Shape, sizes: Mapping[str, int], x: Array) -> Array:
    start = size_in(size_from(op.start), sizes)
    return x.take(start + op.step.value * np.arange(shape[op.dim.value]), op.dim.value)


def _windows(op: placed.WindowsOp, shape: Shape, x: Array) -> Array:
    dim = op.dim.value
    window, tap = np.indices(shape[dim : dim + 2])
    return x.take(window * op.stride.value + tap * op.dilation.value, dim)


def _from_local(op: placed.FromLocalOp, shape: Shape, sizes: Mapping[str, int], *shards: Array) -> Array:
    layout = layout_from(op.layout).at(sizes)
    return join_shards(dict(zip(layout.placement.ranks, shards, strict=True)), layout, shape)


_SEMANTICS: dict[type, Callable[..., Any]] = {
    placed.ConstantOp: lambda op, shape: op.value.value,
    placed.SizeOp: lambda op, shape, sizes: size_in(size_from(op.extent), sizes),
    placed.IotaOp: lambda op, shape: np.arange(shape[0]),
    placed.ElementwiseOp: _elementwise,
    placed.ReduceOp: _reduce,
    placed.ScanOp: lambda op, shape, x: COMBINE[op.combiner.value].accumulate(_wide(x), -1),
    placed.SortOp: _sort,
    placed.MatmulOp: _matmul,
    placed.GroupedOuterOp: _grouped_outer,
    placed.DequantizeOp: lambda op, shape, words: format_from(op.format).dequantize(words, op.dim.value),
    placed.MaskedSumOp: _masked_sum,
    placed.AttentionOp: _attention,
    placed.AttentionStatisticsOp: _attention_statistics,
    placed.AttentionGradientOp: _attention_gradient,
    placed.GatherOp: _gather,
    placed.ScatterOp: _scatter,
    placed.ReshapeOp: lambda op, shape, x: x.reshape(shape),
    placed.TransposeOp: lambda op, shape, x: x.transpose(list(op.order)),
    placed.BroadcastOp: _broadcast,
    placed.SliceOp: _slice,
    placed.WindowsOp: _windows,
    placed.ConcatOp: lambda op, shape, *parts: np.concatenate(parts, op.dim.value),
    placed.CarryOp: lambda op, shape, x: x,
    placed.CarryNextOp: lambda op, shape, x, after: True,
    placed.CarriedOp: lambda op, shape, x, after: x,
    placed.AliasOp: lambda op, shape, x: x.ravel()[op.start.value :][: math.prod(shape)].reshape(shape),
    placed.BarrierOp: lambda op, shape, x: x,
    placed.PinOp: lambda op, shape, x: x,
    placed.ToGlobalOp: lambda op, shape, x: x,
    placed.BoxingOp: lambda op, shape, x: x,
    placed.ToLocalOp: lambda op, shape, sizes, x: take_shard(x, layout_from(op.layout).at(sizes), op.rank.value),
    placed.FromLocalOp: _from_local,
}
