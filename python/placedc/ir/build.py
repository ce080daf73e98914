"""Builders of `placed` ops that work out the result's type, and skip ops that would do nothing.

They add to the current insertion point, at the current location. Dimensions are never negative.
"""

import math
from collections.abc import Sequence
from typing import TypeGuard

from mlir import ir

from placedc import dtypes
from placedc.dtypes import DType
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.types import dtype_of, integer, sbp_from, shape_of, size_attribute, tensor_type, where_of
from placedc.layout import Layout, Sbp, Shape
from placedc.sizes import Extent, Positions, Size, ceil_div, length, maximum, size_text, span, static

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The scalar function of each combiner.
COMBINERS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _like(x: ir.Value, shape: Sequence[Size]) -> ir.Type:
    return tensor_type(shape, dtype_of(x))


def resized(shape: Sequence[Size], dim: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in the place of dimension `dim`."""
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def producer(x: ir.Value) -> ir.OpView | None:
    """The op that gives `x`, or None for an argument."""
    return x.owner.opview if isinstance(x, ir.OpResult) else None


def defining_op(x: ir.Value) -> ir.OpView:
    """The op that gives `x`, which is known to be no argument."""
    return downcast(x, ir.OpResult).owner.opview


def constant_value(op: placed.ConstantOp) -> float:
    """An int, unless the constant is of a floating type."""
    number = op.value
    return number.value if isinstance(number, ir.FloatAttr) else downcast(number, ir.IntegerAttr).value


def anchor_of(op: ir.OpView) -> ir.Value:
    """The value that says where an op runs: its result, or its operand if it has none."""
    return [*op.results, *op.operands][0]


def changes_placement(op: ir.OpView) -> bool:
    return isinstance(op, placed.ToGlobalOp) and where_of(op.input) != where_of(op.result)


def asked_sbp(op: ir.OpView) -> tuple[Sbp, ...] | None:
    """What the user asked for, of a weight or with `pc.to_global`."""
    return sbp_from(op.sbp) if isinstance(op, placed.ParameterOp | placed.ToGlobalOp) and op.sbp is not None else None


def is_cast(op: ir.OpView | None) -> TypeGuard[placed.ElementwiseOp]:
    return isinstance(op, placed.ElementwiseOp) and op.fn.value == "cast"


def widens(op: ir.OpView) -> TypeGuard[placed.ElementwiseOp]:
    """Whether the op is a cast to f32 or f64 that changes no value."""
    if not is_cast(op) or dtype_of(op.result) not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return False
    source = dtype_of(op.inputs[0])
    return (dtypes.is_float(source) or source == dtypes.INT8) and source.itemsize < dtype_of(op.result).itemsize


def parameter(key: str, shape: Sequence[Size], dtype: DType) -> ir.Value:
    return placed.ParameterOp(tensor_type(shape, dtype), key).result


def constant(value: float | Extent, dtype: DType) -> ir.Value:
    if isinstance(value, Extent):
        return cast(placed.SizeOp(tensor_type((), dtypes.INT64), size_text(value)).result, dtype)
    attribute: ir.Attribute
    if dtypes.is_float(dtype):
        attribute = ir.FloatAttr.get(ir.F64Type.get(), float(value))
    else:
        attribute = integer(int(bool(value) if dtype == dtypes.BOOL else value))
    return placed.ConstantOp(tensor_type((), dtype), attribute).result


def full(shape: Sequence[Size], value: float | Extent, dtype: DType) -> ir.Value:
    return broadcast(constant(value, dtype), shape, ())


def iota(size: Size) -> ir.Value:
    return placed.IotaOp(tensor_type((size,), dtypes.INT64)).result


def elementwise(fn: str, *inputs: ir.Value) -> ir.Value:
    """Any function but the conversions, on operands of one shape."""
    dtype = dtypes.BOOL if fn in COMPARISONS else dtype_of(inputs[-1])
    return placed.ElementwiseOp(tensor_type(shape_of(inputs[0]), dtype), ir.StringAttr.get(fn), inputs).result


def cast(x: ir.Value, dtype: DType, fn: str = "cast") -> ir.Value:
    if dtype_of(x) == dtype:
        return x
    return placed.ElementwiseOp(tensor_type(shape_of(x), dtype), ir.StringAttr.get(fn), [x]).result


def is_finite(x: ir.Value) -> ir.Value:
    return elementwise("lt", elementwise("abs", x), full(shape_of(x), math.inf, dtype_of(x)))


def retyped(like: ir.Value, dtype: DType) -> ir.Type:
    """With the shape and the layout of `like`."""
    return tensor_type(shape_of(like), dtype, where_of(like))


def placed_cast(x: ir.Value, dtype: DType) -> ir.Value:
    """A cast that keeps the layout, for use once layouts are settled."""
    return placed.ElementwiseOp(retyped(x, dtype), ir.StringAttr.get("cast"), [x]).result


def boxing(x: ir.Value, layout: Layout) -> ir.Value:
    return x if where_of(x) == layout else placed.BoxingOp(tensor_type(shape_of(x), dtype_of(x), layout), x).result


def reduce(combiner: str, x: ir.Value, dims: Sequence[int]) -> ir.Value:
    if not dims:
        return x
    kept = [size for dim, size in enumerate(shape_of(x)) if dim not in dims]
    return placed.ReduceOp(_like(x, kept), ir.StringAttr.get(combiner), x, sorted(dims)).result


def scan(combiner: str, x: ir.Value) -> ir.Value:
    return placed.ScanOp(_like(x, shape_of(x)), ir.StringAttr.get(combiner), x).result


def sort(x: ir.Value, descending: bool = False) -> ir.Value:
    return placed.SortOp(tensor_type(shape_of(x), dtypes.INT64), x, descending=descending).result


def matmul(lhs: ir.Value, rhs: ir.Value, groups: ir.Value | None = None) -> ir.Value:
    result = _like(lhs, (*shape_of(lhs)[:-1], shape_of(rhs)[-1]))
    count = None if groups is None else static(shape_of(rhs)[0])
    return placed.MatmulOp(result, lhs, rhs, groups=groups, group_count=count).result


def grouped_outer(lhs: ir.Value, rhs: ir.Value, groups: ir.Value, like: ir.Value) -> ir.Value:
    return placed.GroupedOuterOp(_like(lhs, shape_of(like)), lhs, rhs, groups, like, static(shape_of(like)[0])).result


def masked_sum(mask: ir.Value, x: ir.Value, enabled: ir.Value) -> ir.Value:
    return placed.MaskedSumOp(_like(x, (*shape_of(mask)[:-1], shape_of(x)[-1])), mask, x, enabled).result


def attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    terms: Sequence[ir.Value],
    scale: float,
    ranges: ir.Value | None = None,
) -> placed.AttentionOp:
    """With more than one term, the caller writes the mask region."""
    result = _like(query, (*shape_of(query)[:-1], shape_of(value)[-1]))
    return placed.AttentionOp(result, query, key, value, terms, scale, key_ranges=ranges)


def attention_statistics(
    query: ir.Value, key: ir.Value, value: ir.Value, terms: Sequence[ir.Value], scale: float, ranges: ir.Value | None
) -> placed.AttentionStatisticsOp:
    result = tensor_type((*shape_of(query)[:-1], 2), dtypes.accumulator(dtype_of(query)))
    return placed.AttentionStatisticsOp(result, query, key, value, terms, scale, key_ranges=ranges)


def attention_gradient(
    of: str,
    gradient: ir.Value,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    terms: Sequence[ir.Value],
    scale: float,
    ranges: ir.Value | None = None,
    saved: Sequence[ir.Value] = (),
) -> placed.AttentionGradientOp:
    result = _like(query, shape_of({"query": query, "key": key, "value": value}[of]))
    operands = gradient, query, key, value
    return placed.AttentionGradientOp(result, ir.StringAttr.get(of), *operands, saved, terms, scale, key_ranges=ranges)


def gather(x: ir.Value, indices: Sequence[ir.Value], batch: int = 0) -> ir.Value:
    shape = (*shape_of(indices[0]), *shape_of(x)[batch + len(indices) :])
    return placed.GatherOp(_like(x, shape), x, indices, batch).result


def scatter(combiner: str, x: ir.Value, indices: Sequence[ir.Value], updates: ir.Value, batch: int = 0) -> ir.Value:
    return placed.ScatterOp(_like(x, shape_of(x)), ir.StringAttr.get(combiner), x, updates, indices, batch).result


def check(condition: ir.Value, message: str) -> None:
    placed.CheckOp(condition, message)


def set_size(symbol: Extent, value: ir.Value) -> None:
    placed.SetSizeOp(value, size_text(symbol))


def reshape(x: ir.Value, shape: Sequence[Size]) -> ir.Value:
    if isinstance(op := producer(x), placed.ReshapeOp):
        x = op.input
    return x if shape_of(x) == tuple(shape) else placed.ReshapeOp(_like(x, shape), x).result


def transpose(x: ir.Value, order: Sequence[int]) -> ir.Value:
    if isinstance(op := producer(x), placed.TransposeOp):
        x, order = op.input, [op.order[dim] for dim in order]
    if list(order) == sorted(order):
        return x
    return placed.TransposeOp(_like(x, [shape_of(x)[dim] for dim in order]), x, list(order)).result


def broadcast(x: ir.Value, shape: Sequence[Size], dims: Sequence[int]) -> ir.Value:
    if isinstance(op := producer(x), placed.BroadcastOp):
        x, dims = op.input, [dims[dim] for dim in op.dims]
    return x if len(dims) == len(shape) else placed.BroadcastOp(_like(x, shape), x, list(dims)).result


def expand(x: ir.Value, shape: Sequence[Size]) -> ir.Value:
    """Broadcasts as NumPy does."""
    sizes = dict(enumerate(shape_of(x), start=len(shape) - len(shape_of(x))))
    dims = [dim for dim, size in sizes.items() if size == shape[dim]]
    return broadcast(reshape(x, [shape[dim] for dim in dims]), shape, dims)


def slice_(x: ir.Value, dim: int, picked: Positions) -> ir.Value:
    if picked == span(0, shape_of(x)[dim]):
        return x
    count = length(picked)
    start, step = size_attribute(picked.start if count else 0), 1 if count in (0, 1) else picked.step
    return placed.SliceOp(_like(x, resized(shape_of(x), dim, count)), x, dim, start, step).result


def respelt(x: ir.Value, shape: Sequence[Size]) -> ir.Value:
    """For a shape that equals that of `x` in every call, though it may not look so: shares add up to the whole."""
    for dim, size in enumerate(shape):
        x = slice_(x, dim, span(0, size))
    return x


def dynamic_slice(x: ir.Value, dim: int, start: ir.Value, size: Size) -> ir.Value:
    return placed.DynamicSliceOp(_like(x, resized(shape_of(x), dim, size)), x, start, dim).result


def windows(x: ir.Value, dim: int, taps: Size, stride: int = 1, dilation: int = 1) -> ir.Value:
    """Every window that fits."""
    count = maximum(ceil_div(shape_of(x)[dim] - (taps - 1) * dilation, stride), 0)
    return placed.WindowsOp(_like(x, resized(shape_of(x), dim, count, taps)), x, dim, stride, dilation).result


def concat(inputs: Sequence[ir.Value], dim: int) -> ir.Value:
    parts = [x for x in inputs if shape_of(x)[dim]] or inputs[:1]
    if len(parts) == 1:
        return parts[0]
    shape = resized(shape_of(parts[0]), dim, sum(shape_of(x)[dim] for x in parts))
    return placed.ConcatOp(_like(parts[0], shape), parts, dim).result


def pad(x: ir.Value, dim: int, before: Size, after: Size, value: float = 0) -> ir.Value:
    def filler(size: Size) -> list[ir.Value]:
        return [full(resized(shape_of(x), dim, size), value, dtype_of(x))] if size else []

    return concat([*filler(before), x, *filler(after)], dim)
