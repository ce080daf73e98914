"""Ops that rearrange, cut and join."""

import itertools
from collections.abc import Sequence
from typing import Any

from placedc import dtypes
from placedc.frontend.aten.indexing import checked
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers, prims
from placedc.frontend.conditions import require
from placedc.frontend.shapes import has_known_sign, sliced
from placedc.frontend.value import Value, as_value, concat, full, iota, where
from placedc.sizes import Size, is_static, lower, maximum, minimum, product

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
    shape: list[Size] = []
    dims = []
    for times, size in zip(repeats, sizes, strict=True):
        shape += [times] * (times != 1) + [size]
        dims.append(len(shape) - 1)
    return x.reshape(sizes).broadcast(shape, dims).reshape(call.shape)


@lowers(aten.resize)
def resize(call: Call, x: Value, size: list[int]) -> Value:
    if not call.is_dense(0, range(x.ndim)):
        raise Unsupported("resizing a tensor that is not contiguous")
    return x.flatten().pad(0, 0, product(size) - x.size).reshape(size)


def _position(end: Value | Size, size: Size) -> Value:
    end = as_value(end, dtypes.INT64)
    return where(end < 0, end + size, end).max(0).min(size)


@lowers(aten.slice.Tensor, takes_numbers=True)
def slice_(call: Call, x: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    size, count = x.shape[dim], call.shape[dim]
    if isinstance(step, Value) or not is_static(step):
        raise Unsupported("a step that is no constant")
    start, end = start or 0, size if end is None else end
    if not (has_known_sign(start) and has_known_sign(end)):
        begin, stop = _position(start, size), _position(end, size)
        call.sizes.settle(count, ((stop - begin).max(0) + (step - 1)) / step)
        if not has_known_sign(start):
            return x.move(dim, 0).gather(iota(count) * step + begin).move(0, dim)
    first, _ = sliced(size, start, None, step)
    if _is_column(size, count, step):
        return x.reshape_dim(dim, count, step).select(x.dim(dim) + 1, first)
    return x.narrow(dim, first, count, step)


def _is_column(size: Size, count: Size, step: int) -> bool:
    """Whether a slice is one of many columns of a dimension that is folded into rows. So seen, it has no gaps."""
    return step >= _MANY_COLUMNS and count not in (0, 1) and count * step == size


@lowers(aten.split_with_sizes, aten.split.Tensor)
def split(call: Call, x: Value, sizes: object, dim: int) -> list[Value]:
    ends = itertools.accumulate((shape[dim] for shape, _ in call.types), initial=0)
    return [x.narrow(dim, start, stop - start) for start, stop in itertools.pairwise(ends)]


@lowers(aten.flip, prims.rev)
def flip(call: Call, x: Value, dims: list[int]) -> Value:
    for dim in x.dims(dims):
        x = x.slice(dim, None, None, -1)
    return x


@lowers(aten.unfold)
def unfold(call: Call, x: Value, dim: int, size: Size, step: int) -> Value:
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
        size, left, right = x.shape[dim], maximum(before, 0), maximum(after, 0)
        for added in (left, right):
            require(size - 1 - added if added else 0, ">=", "a reflection must be shorter than its dimension")
        ends = x.narrow(dim, left, left, -1), x.narrow(dim, size - 2, right, -1)
        x = concat([ends[0], x, ends[1]], dim).pad(dim, before - left, after - right)
    return x


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(call: Call, x: Value, amounts: list[int]) -> Value:
    for dim, before, after in _sides(amounts):
        ends = _repeated(x, dim, 0, maximum(before, 0)), _repeated(x, dim, -1, maximum(after, 0))
        x = concat([ends[0], x, ends[1]], dim).pad(dim, minimum(before, 0), minimum(after, 0))
    return x


def _repeated(x: Value, dim: int, index: int, times: Size) -> Value:
    shape = list(x.shape)
    shape[dim] = times
    return x.select(dim, index).broadcast(shape, x.others([dim]))


def _sides(amounts: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """PyTorch lists padding from the last dimension on."""
    return [(-1 - pair, amounts[2 * pair], amounts[2 * pair + 1]) for pair in range(len(amounts) // 2)]


def interleaved(x: Value, dim: int, step: int) -> Value:
    """With `step - 1` zeros after each element."""
    dim = x.dim(dim)
    spaced = x.reshape_dim(dim, x.shape[dim], 1).pad(dim + 1, 0, step - 1)
    return spaced.reshape([*x.shape[:dim], x.shape[dim] * step, *x.shape[dim + 1 :]])


@lowers(aten.slice_scatter, takes_numbers=True)
def slice_scatter(call: Call, x: Value, part: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    size, count, part = x.shape[dim], part.shape[dim], part.cast(x.dtype)
    if not count:
        return x
    if not has_known_sign(start := start or 0) or (step > 1 and lower(count) == 0):
        index = iota(count) * step + _position(start, size)
        return x.move(dim, 0).scatter("set", [index], part.move(dim, 0)).move(0, dim)
    first, _ = sliced(size, start, None, step)
    if _is_column(size, count, step):
        return select_scatter(call, x.reshape_dim(dim, count, step), part, x.dim(dim) + 1, first).reshape(x.shape)
    covered = (count - 1) * step + 1
    if step > 1 and count != 1:
        part = interleaved(part, dim, step).narrow(dim, 0, covered)
        is_written = (iota(covered) % step).eq(0).broadcast(part.shape, [dim])
        part = where(is_written, part, x.narrow(dim, first, covered))
    after = x.narrow(dim, first + covered, maximum(size - first - covered, 0))
    return concat([x.narrow(dim, 0, first), part, after], dim).spelt(x.shape)


@lowers(aten.select_scatter, takes_numbers=True)
def select_scatter(call: Call, x: Value, part: Value, dim: int, index: Value | Size) -> Value:
    if not has_known_sign(index):
        index = as_value(index, dtypes.INT64)
        return x.move(dim, 0).scatter("set", [checked(call, index, x.shape[dim], wraps=True)], part).move(0, dim)
    dim = x.dim(dim)
    require(x.shape[dim] + index if index < 0 else x.shape[dim] - 1 - index, ">=", "an index is out of range")
    row = part.reshape([*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    return slice_scatter(call, x, row, dim, index, None, 1)


def _diagonal_indices(count: Size, offset: int) -> list[Value]:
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
