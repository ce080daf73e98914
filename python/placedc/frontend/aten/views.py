"""Ops that rearrange, cut and join."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from placedc import dtypes
from placedc.frontend.aten.indexing import checked
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers, prims
from placedc.frontend.value import Value, concat, full, iota, positions, where

# A loop of strided writes with a smaller step than this makes few copies of the whole.
_MANY_COLUMNS = 12


@lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh_copy, prims.convert_element_type, prims.view_of)
def same(call: Call, x: Value) -> Value:
    return x


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
@lowers(prims.collapse_view, prims.split_dim, prims.squeeze)
def reshape(call: Call, x: Value, *_: object) -> Value:
    return x.reshape(call.shape)


@lowers(aten.view.dtype)
def bitcast(call: Call, x: Value) -> Value:
    if x.dtype.itemsize != call.dtype.itemsize:
        raise Unsupported("a view as a dtype of another size")
    return x.cast(call.dtype) if dtypes.BOOL in (x.dtype, call.dtype) else x.bitcast(call.dtype)


@lowers(aten.permute, prims.transpose)
def permute(call: Call, x: Value, order: list[int]) -> Value:
    return x.transpose(order)


@lowers(aten.transpose.int)
def transpose(call: Call, x: Value, a: int, b: int) -> Value:
    swapped = {x.dim(a): b, x.dim(b): a}
    return x.transpose(swapped.get(dim, dim) for dim in range(x.ndim))


@lowers(aten.expand)
def expand(call: Call, x: Value, size: list[int]) -> Value:
    return x.expand(call.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(call: Call, x: Value, shape: list[int], dims: list[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


@lowers(aten.copy.default)
def copy(call: Call, x: Value, source: Value) -> Value:
    return source.cast(x.dtype).reshape(source.shape[max(source.ndim - x.ndim, 0) :]).expand(x.shape)


@lowers(aten.repeat)
def repeat(call: Call, x: Value, repeats: list[int]) -> Value:
    sizes = [1] * (len(repeats) - x.ndim) + list(x.shape)
    shape: list[int] = []
    dims = []
    for times, size in zip(repeats, sizes, strict=True):
        shape += [times] * (times != 1) + [size]
        dims.append(len(shape) - 1)
    return x.reshape(sizes).broadcast(shape, dims).reshape(call.shape)


@lowers(aten.resize)
def resize(call: Call, x: Value, size: list[int]) -> Value:
    if not call.example(0).is_contiguous():
        raise Unsupported("resizing a tensor that is not contiguous")
    return x.flatten().pad(0, 0, math.prod(size) - x.size).reshape(size)


def _sliced(size: int, start: Value, count: int, step: int) -> Value:
    """The positions of a slice whose start is data. Export has asserted that it fits, or its length would vary."""
    return iota(count) * step + where(start < 0, start + size, start)


@lowers(aten.slice.Tensor, takes_numbers=True)
def slice_(call: Call, x: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    if isinstance(start, Value):
        return x.move(dim, 0).gather(_sliced(x.shape[dim], start, call.shape[dim], step)).move(0, dim)
    picked = range(x.shape[dim])[start::step][: call.shape[dim]]
    if _is_column(picked, x.shape[dim]):
        return x.reshape_dim(dim, len(picked), step).select(x.dim(dim) + 1, picked.start)
    return x.slice(dim, start, None, step).slice(dim, 0, call.shape[dim])


def _is_column(picked: range, size: int) -> bool:
    """Whether a slice is one of many columns of a dimension that is folded into rows. So seen, it has no gaps."""
    return picked.step >= _MANY_COLUMNS and len(picked) > 1 and len(picked) * picked.step == size


@lowers(aten.split_with_sizes, aten.split.Tensor)
def split(call: Call, x: Value, sizes: object, dim: int) -> list[Value]:
    ends = itertools.accumulate((shape[dim] for shape, _ in call.types), initial=0)
    return [x.slice(dim, start, stop) for start, stop in itertools.pairwise(ends)]


@lowers(aten.flip, prims.rev)
def flip(call: Call, x: Value, dims: list[int]) -> Value:
    for dim in x.dims(dims):
        x = x.slice(dim, None, None, -1)
    return x


@lowers(aten.unfold)
def unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    if not size:
        return full(call.shape, 0, x.dtype)
    return x.at_least_1d().windows(dim, size, step).move(x.dim(dim) + 1, -1)


@lowers(aten.cat)
def cat(call: Call, parts: list[Value], dim: int) -> Value:
    # An empty vector may stand among tensors of any shape.
    filled = [part.cast(call.dtype) for part in parts if part.size]
    return concat(filled, dim) if filled else full(call.shape, 0, call.dtype)


@lowers(aten.constant_pad_nd)
def constant_pad(call: Call, x: Value, amounts: list[int], fill: float) -> Value:
    for dim, before, after in _sides(amounts):
        x = x.pad(dim, before, after, fill)
    return x


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(call: Call, x: Value, amounts: list[int]) -> Value:
    for dim, before, after in _sides(amounts):
        ends = x.slice(dim, max(before, 0), 0, -1), x.slice(dim, -2, -2 - max(after, 0), -1)
        x = concat([ends[0], x, ends[1]], dim).pad(dim, min(before, 0), min(after, 0))
    return x


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(call: Call, x: Value, amounts: list[int]) -> Value:
    for dim, before, after in _sides(amounts):
        ends = _repeated(x, dim, 0, max(before, 0)), _repeated(x, dim, -1, max(after, 0))
        x = concat([ends[0], x, ends[1]], dim).pad(dim, min(before, 0), min(after, 0))
    return x


def _repeated(x: Value, dim: int, index: int, times: int) -> Value:
    shape = list(x.shape)
    shape[dim] = times
    return x.select(dim, index).broadcast(shape, x.others([dim]))


def _sides(amounts: Sequence[int]) -> list[tuple[int, int, int]]:
    """PyTorch lists padding from the last dimension on."""
    return [(-1 - pair, amounts[2 * pair], amounts[2 * pair + 1]) for pair in range(len(amounts) // 2)]


def interleaved(x: Value, dim: int, step: int) -> Value:
    """With `step - 1` zeros after each element."""
    dim = x.dim(dim)
    spaced = x.reshape_dim(dim, x.shape[dim], 1).pad(dim + 1, 0, step - 1)
    return spaced.reshape([*x.shape[:dim], x.shape[dim] * step, *x.shape[dim + 1 :]])


@lowers(aten.slice_scatter, takes_numbers=True)
def slice_scatter(call: Call, x: Value, part: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    if isinstance(start, Value):
        index = _sliced(x.shape[dim], start, part.shape[dim], step)
        return x.move(dim, 0).scatter("set", [index], part.move(dim, 0)).move(0, dim)
    written, part = range(x.shape[dim])[start::step][: part.shape[dim]], part.cast(x.dtype)
    if not written:
        return x
    if _is_column(written, x.shape[dim]):
        folded = x.reshape_dim(dim, len(written), step)
        return select_scatter(call, folded, part, x.dim(dim) + 1, written.start).reshape(x.shape)
    first, stop = written[0], written[-1] + 1
    if step > 1 and len(written) > 1:
        part = interleaved(part, dim, step).slice(dim, 0, stop - first)
        is_written = (iota(stop - first) % step).eq(0).broadcast(part.shape, [dim])
        part = where(is_written, part, x.slice(dim, first, stop))
    return concat([x.slice(dim, 0, first), part, x.slice(dim, stop, None)], dim)


@lowers(aten.select_scatter, takes_numbers=True)
def select_scatter(call: Call, x: Value, part: Value, dim: int, index: Value | int) -> Value:
    if isinstance(index, Value):
        return x.move(dim, 0).scatter("set", [checked(call, index, x.shape[dim], wraps=True)], part).move(0, dim)
    dim = x.dim(dim)
    row = part.reshape([*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    return slice_scatter(call, x, row, dim, index, None, 1)


def _diagonal_indices(count: int, offset: int) -> list[Value]:
    return [iota(count) + max(-offset, 0), iota(count) + max(offset, 0)]


@lowers(aten.diagonal.default)
def diagonal(call: Call, x: Value, offset: int, rows: int, columns: int) -> Value:
    matrices = x.transpose([rows, columns, *x.others([rows, columns])])
    return matrices.gather(*_diagonal_indices(call.shape[-1], offset)).move(0, -1)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(call: Call, x: Value, part: Value, offset: int, rows: int, columns: int) -> Value:
    order = [rows, columns, *x.others([rows, columns])]
    indices = _diagonal_indices(part.shape[-1], offset)
    return x.transpose(order).scatter("set", indices, part.move(-1, 0)).untranspose(order)


def _box(call: Call, size: list[int], stride: list[int], offset: int | None) -> tuple[list[range], list[int]] | None:
    """If a strided view is a span of each dimension of its input: those, and the order in which it has them.

    Autograd describes every write to a slice by strides. As a slice again, it copies nothing else.
    """
    example = call.example(0)
    dims = sorted((dim for dim in range(example.ndim) if example.shape[dim] > 1), key=lambda dim: -example.stride(dim))
    by_stride = {example.stride(dim): dim for dim in dims}
    long = [(by_stride.get(step), count) for count, step in zip(size, stride, strict=True) if count != 1]
    counts = {dim: count for dim, count in long if dim is not None}
    if len(counts) < len(long) or len(by_stride) < len(dims) or 0 in by_stride or 0 in (*size, *example.shape):
        return None
    spans, rest = [range(1)] * example.ndim, 0 if offset is None else offset - example.storage_offset()
    for dim in dims:
        start, rest = divmod(rest, example.stride(dim))
        spans[dim] = range(start, start + counts.get(dim, 1))
    if rest or any(span.start < 0 or span.stop > limit for span, limit in zip(spans, example.shape, strict=True)):
        return None
    in_view = iter(counts)
    return spans, [next(in_view) if dim in counts else dim for dim in range(example.ndim)]


def _with_box(call: Call, x: Value, part: Value, spans: list[range], dim: int = 0) -> Value:
    if dim == x.ndim:
        return part
    start, stop = spans[dim].start, spans[dim].stop
    inner = _with_box(call, x.slice(dim, start, stop), part, spans, dim + 1)
    return slice_scatter(call, x, inner, dim, start, stop, 1)


def _storage(call: Call, x: Value, size: list[int], stride: list[int], offset: int | None) -> tuple[list[int], Value]:
    """The order in which the dimensions of `x` lie in memory, and where there the elements of a strided view are."""
    example = call.example(0)
    order = sorted(range(x.ndim), key=lambda dim: -example.stride(dim))
    start = 0 if offset is None else offset - example.storage_offset()
    end = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if 0 not in size and not (example.permute(order).is_contiguous() and start >= 0 and end < x.size):
        raise Unsupported("a strided view that reaches memory outside its input")
    index = full(size, start, dtypes.INT64)
    for dim, step in enumerate(stride):
        index += positions(size, dim) * step
    return order, index


@lowers(aten.as_strided)
def as_strided(call: Call, x: Value, size: list[int], stride: list[int], offset: int | None) -> Value:
    if box := _box(call, size, stride, offset):
        for dim, span in enumerate(box[0]):
            x = x.slice(dim, span.start, span.stop)
        return x.transpose(box[1]).reshape(size)
    order, index = _storage(call, x, size, stride, offset)
    return x.transpose(order).flatten().gather(index)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    call: Call, x: Value, part: Value, size: list[int], stride: list[int], offset: int | None
) -> Value:
    if box := _box(call, size, stride, offset):
        spans, order = box
        return _with_box(
            call, x, part.cast(x.dtype).reshape([len(spans[dim]) for dim in order]).untranspose(order), spans
        )
    order, index = _storage(call, x, size, stride, offset)
    stored = x.transpose(order)
    return stored.flatten().scatter("set", [index], part).reshape(stored.shape).untranspose(order)
