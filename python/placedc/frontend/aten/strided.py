"""Views that are given by strides, and writes through them."""

from typing import NamedTuple

from placedc import dtypes
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.aten.views import slice_scatter
from placedc.frontend.capture.symbols import traced_size
from placedc.frontend.conditions import require
from placedc.frontend.value import Value, full, positions
from placedc.sizes import Size, estimate, lower, surely_at_most, upper
from placedc.sizes.extent import long_division

_OUTSIDE = "a strided view that reaches memory outside its input"


class _Box(NamedTuple):
    """A run of positions along each dimension of the input, and the order in which the view has those."""

    starts: list[Size]
    counts: list[Size]
    order: list[int]


def _start(call: Call, offset: Size | None) -> Size:
    return 0 if offset is None else offset - traced_size(call.example(0).storage_offset())


def _order_in_memory(call: Call) -> list[int]:
    strides = call.strides(0)
    return sorted(range(len(strides)), key=lambda dim: -estimate(strides[dim]))


def _box(call: Call, x: Value, size: list[Size], stride: list[Size], offset: Size | None) -> _Box | None:
    """Autograd describes every write to a slice by strides. As a slice again, it copies nothing else."""
    strides, dims = call.strides(0), [dim for dim in _order_in_memory(call) if x.shape[dim] != 1]
    by_stride = {strides[dim]: dim for dim in dims}
    long = [(by_stride.get(step), count) for count, step in zip(size, stride, strict=True) if count != 1]
    counts = {dim: count for dim, count in long if dim is not None}
    if len(counts) < len(long) or len(by_stride) < len(dims) or 0 in by_stride or 0 in (*size, *x.shape):
        return None
    starts, rest = list[Size]([0] * x.ndim), _start(call, offset)
    for dim in dims:
        starts[dim], rest = long_division(rest, strides[dim])
    in_view, every = iter(counts), range(x.ndim)
    box = _Box(
        starts, [counts.get(dim, 1) for dim in every], [next(in_view) if dim in counts else dim for dim in every]
    )
    spans = zip(box.starts, box.counts, x.shape, strict=True)
    fits = all(lower(start) >= 0 and surely_at_most(start + count, limit) for start, count, limit in spans)
    return box if fits and not rest else None


def _with_box(call: Call, x: Value, part: Value, box: _Box, dim: int = 0) -> Value:
    if dim == x.ndim:
        return part
    inner = _with_box(call, x.narrow(dim, box.starts[dim], box.counts[dim]), part, box, dim + 1)
    return slice_scatter(call, x, inner, dim, box.starts[dim], None, 1)


def _storage(
    call: Call, x: Value, size: list[Size], stride: list[Size], offset: Size | None
) -> tuple[list[int], Value]:
    """The order in which the dimensions of `x` lie in memory, and where there the elements of a strided view are."""
    order, start = _order_in_memory(call), _start(call, offset)
    end = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
    if 0 not in size:
        rooms = start, x.size - 1 - end
        if not call.is_dense(0, order) or min(map(upper, rooms)) < 0:
            raise Unsupported(_OUTSIDE)
        for room in rooms:
            require(room, ">=", _OUTSIDE)
    index = full(size, start, dtypes.INT64)
    for dim, step in enumerate(stride):
        index += positions(size, dim) * step
    return order, index


@lowers(aten.as_strided)
def as_strided(call: Call, x: Value, size: list[Size], stride: list[Size], offset: Size | None) -> Value:
    if box := _box(call, x, size, stride, offset):
        for dim in range(x.ndim):
            x = x.narrow(dim, box.starts[dim], box.counts[dim])
        return x.transpose(box.order).reshape(size)
    order, index = _storage(call, x, size, stride, offset)
    return x.transpose(order).flatten().gather(index)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    call: Call, x: Value, part: Value, size: list[Size], stride: list[Size], offset: Size | None
) -> Value:
    if box := _box(call, x, size, stride, offset):
        part = part.cast(x.dtype).reshape([box.counts[dim] for dim in box.order]).untranspose(box.order)
        return _with_box(call, x, part, box)
    order, index = _storage(call, x, size, stride, offset)
    stored = x.transpose(order)
    return stored.flatten().scatter("set", [index], part).reshape(stored.shape).untranspose(order)
