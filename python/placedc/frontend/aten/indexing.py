"""Reads and writes at indices that come from data, with PyTorch's range checks."""

from collections.abc import Sequence

from placedc import dtypes
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.bounds import bounds
from placedc.frontend.shapes import has_known_sign
from placedc.frontend.value import Operand, Value, as_value, common_shape, concat, full, positions, where
from placedc.ir import build
from placedc.sizes import Size, lower, surely_at_most, surely_less

_COMBINERS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min", "mean": "sum"}


def checked(call: Call, index: Value, size: Size, wraps: bool = False) -> Value:
    """An index into `size` elements, as i64. If it `wraps`, a negative one counts from the end."""
    index = index.cast(dtypes.INT64)
    low, high = bounds(index.ir)
    if wraps and lower(low) < 0:
        index = where(index < 0, index + size, index)
    if not (surely_at_most(-size * wraps, low) and surely_less(high, size)):
        call.check((index >= 0) & (index < size), f"an index is out of range for a dimension of size {size}")
    return index


def combined(x: Value, how: str, index: Value, updates: Value, batch: int, include_self: bool = True) -> Value:
    """A scatter under one of PyTorch's names for a reduction."""
    combiner = _COMBINERS.get(how, how)
    if not include_self:
        x = x.scatter("set", [index], dtypes.identity(combiner, x.dtype), batch)
    if how != "mean":
        return x.scatter(combiner, [index], updates, batch)
    total = x.wide().scatter("sum", [index], updates, batch)
    counts = full(x.shape, int(include_self), total.dtype).scatter("sum", [index], 1, batch).max(1)
    return total / counts if x.is_float else total / counts - (total % counts < 0).cast(x.dtype)


# ---- Whole slices, picked along one dimension


@lowers(aten.select.int, takes_numbers=True)
def select(call: Call, x: Value, dim: int, index: Value | Size) -> Value:
    if has_known_sign(index):
        return x.select(dim, index)
    return x.move(dim, 0).gather(checked(call, as_value(index, dtypes.INT64), x.shape[dim], wraps=True))


@lowers(aten.index_select)
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x = x.at_least_1d()
    return x.move(dim, 0).gather(checked(call, index.flatten(), x.shape[dim])).move(0, dim)


@lowers(aten.index_reduce)
def index_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool = True
) -> Value:
    x = x.at_least_1d()
    index = checked(call, index.flatten(), x.shape[dim])
    source = source.reshape(build.resized(x.shape, x.dim(dim), index.size))
    return combined(x.move(dim, 0), how, index, source.move(dim, 0), 0, include_self).move(0, dim)


@lowers(aten.index_copy)
def index_copy(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_reduce(call, x, dim, index, source, "set")


@lowers(aten.index_add)
def index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: float) -> Value:
    return index_reduce(call, x, dim, index, source if alpha == 1 else source.wide() * alpha, "sum")


@lowers(aten.index_fill)
def index_fill(call: Call, x: Value, dim: int, index: Value, fill: Operand) -> Value:
    x = x.at_least_1d()
    return x.move(dim, 0).scatter("set", [checked(call, index.flatten(), x.shape[dim], wraps=True)], fill).move(0, dim)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(call: Call, repeats: Value, output_size: Size | None) -> Value:
    repeats = repeats.cast(dtypes.INT64)
    call.check(repeats >= 0, "a number of repeats is negative")
    total = repeats.reduce("sum", [0])
    if output_size is None:
        call.sizes.settle(call.shape[0], total)
    else:
        call.check(total.eq(output_size), f"the repeats must add up to output_size ({output_size})")
    return runs_ended(repeats.scan("sum"), call.shape[0])


def runs_ended(ends: Value, size: Size) -> Value:
    """For each of `size` positions, how many of `ends` are at or before it."""
    return full([size], 0, dtypes.INT64).scatter("sum", [ends], 1).scan("sum")


# ---- Single elements, picked along one dimension


def _cropped(x: Value, shape: Sequence[Size], dims: Sequence[int]) -> Value:
    for dim in dims:
        x = x.narrow(dim, 0, shape[dim])
    return x


@lowers(aten.gather)
def gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if not index.size:
        return full(call.shape, 0, x.dtype)
    x, index = x.at_least_1d(), index.at_least_1d()
    rows = _cropped(x, index.shape, x.others([dim])).move(dim, -1)
    return rows.gather(checked(call, index, x.shape[dim]).move(dim, -1), batch=x.ndim - 1).move(-1, dim)


@lowers(aten.scatter, aten.scatter_reduce)
def scatter(
    call: Call, x: Value, dim: int, index: Value, source: Operand, reduce: str = "set", include_self: bool = True
) -> Value:
    if not index.size:
        return x
    x, source = x.at_least_1d(), as_value(source, x.dtype)
    index = checked(call, index.at_least_1d(), x.shape[dim])
    source = _cropped(source, index.shape, range(source.ndim)).expand(index.shape)
    # The index may cover only a corner of `x`. Elsewhere it gets -1, which writes nothing.
    for other in x.others([dim]):
        missing = x.shape[other] - index.shape[other]
        index, source = index.pad(other, 0, missing, -1), source.pad(other, 0, missing)
    x, index, source = (operand.move(dim, -1) for operand in (x, index, source))
    return combined(x, reduce, index, source, x.ndim - 1, include_self).move(-1, dim)


@lowers(aten.scatter_add)
def scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(call, x, dim, index, source, "sum")


@lowers(aten.put)
def put(call: Call, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    return index_put(call, x.flatten(), [index.flatten()], source.flatten(), accumulate).reshape(x.shape)


# ---- NumPy's advanced indexing


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (dtypes.BOOL, dtypes.UINT8)


def _advanced(call: Call, x: Value, indices: list[Value | None]) -> tuple[list[int], list[Value], list[int]]:
    """The order that brings the indexed dimensions to the front; their indices, in one shape; and the order that takes
    what those pick to PyTorch's arrangement."""
    if any(map(_is_mask, indices)):
        raise Unsupported("a write through a boolean mask together with other indices")
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    shape, dims = common_shape(given.values()), list(given)
    # Nothing is checked where nothing is picked.
    picks = [
        (index.cast(dtypes.INT64) if 0 in shape else checked(call, index, x.shape[dim], wraps=True)).expand(shape)
        for dim, index in given.items()
    ]
    rest = range(len(shape), len(shape) + x.ndim - len(dims))
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return [*dims, *x.others(dims)], picks, [*rest[:place], *range(len(shape)), *rest[place:]]


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(call: Call, x: Value, indices: list[Value | None]) -> Value:
    order, picks, arrangement = _advanced(call, x, indices)
    return x.transpose(order).gather(*picks).transpose(arrangement)


@lowers(aten.take)
def take(call: Call, x: Value, places: Value) -> Value:
    return index(call, x.flatten(), [places])


def _with_rank(x: Value, rank: int) -> Value:
    """Adds or drops leading dimensions of size 1."""
    return x.reshape(((1,) * rank + x.shape)[x.ndim :])


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(call: Call, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(given[0][1]):
        return _masked_put(call, x, *given[0], values.cast(x.dtype), accumulate)
    order, picks, arrangement = _advanced(call, x, indices)
    updates = _with_rank(values, len(arrangement)).untranspose(arrangement)
    return x.transpose(order).scatter("sum" if accumulate else "set", picks, updates).untranspose(order)


def _masked_put(call: Call, x: Value, dim: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[:, ..., mask] = values`, where `dim` is the first dimension that the mask covers."""
    mask, values = mask.cast(dtypes.BOOL), _with_rank(values, x.ndim - mask.ndim + 1)
    count = values.shape[dim]
    if count != 1:
        mask = mask.spelt(x.shape[dim:])
        call.check(count_true(mask).eq(count), f"a mask must pick as many elements as there are values ({count})")
        values = values.move(dim, 0).gather(ranks_of(mask)).move(0, dim)
    values = values.reshape_dim(dim, *([1] * mask.ndim if count == 1 else mask.shape))
    return where(mask.broadcast(x.shape, range(dim, dim + mask.ndim)), x + values if accumulate else values, x)


def count_true(mask: Value) -> Value:
    return mask.cast(dtypes.INT64).reduce("sum", range(mask.ndim))


def ranks_of(mask: Value) -> Value:
    """For each true element of the flattened mask, how many come before it."""
    return mask.flatten().cast(dtypes.INT64).scan("sum") - 1


@lowers(aten.masked_scatter)
def masked_scatter(call: Call, x: Value, mask: Value, source: Value) -> Value:
    mask = mask.expand(call.shape)
    call.check(count_true(mask) <= source.size, f"a mask picks more elements than the source has ({source.size})")
    return where(mask, source.flatten().gather(ranks_of(mask)).reshape(call.shape), x)


@lowers(aten.nonzero_static)
def nonzero_static(call: Call, x: Value, size: Size, fill_value: int) -> Value:
    result, mask = full(call.shape, fill_value, dtypes.INT64), x.cast(dtypes.BOOL)
    if not x.ndim:
        return result
    coordinates = concat([positions(x.shape, dim).reshape((x.size, 1)) for dim in range(x.ndim)], 1)
    return result.scatter("set", [where(mask.flatten(), ranks_of(mask), -1)], coordinates)
