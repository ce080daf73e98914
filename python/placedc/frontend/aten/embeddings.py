"""Lookups in tables of embeddings, and their gradients."""

from placedc import dtypes
from placedc.frontend.aten.indexing import checked, combined, runs_ended
from placedc.frontend.aten.reductions import norm_of
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, full, positions, where

_BAG_MODES = ("sum", "mean", "max")  # by PyTorch's number


@lowers(aten.embedding)
def embedding(call: Call, table: Value, index: Value, *_: object) -> Value:
    return table.gather(checked(call, index, table.shape[0]))


@lowers(aten.embedding_dense_backward)
def embedding_backward(call: Call, gradient: Value, index: Value, rows: int, padding: int, by_frequency: bool) -> Value:
    gradient, index = gradient.wide(), index.cast(dtypes.INT64)
    if by_frequency:
        counts = full([rows], 0, gradient.dtype).scatter("sum", [index], 1)
        gradient /= counts.gather(index).spread(gradient, [-1])
    if padding >= 0:
        index = where(index.eq(padding), -1, index)
    return full(call.shape, 0, gradient.dtype).scatter("sum", [index], gradient)


@lowers(aten.embedding_renorm)
def embedding_renorm(call: Call, table: Value, index: Value, max_norm: float, order: float) -> Value:
    index = checked(call, index, table.shape[0], wraps=True)
    rows = table.gather(index).wide()
    norms = norm_of(rows, order)
    return table.scatter(
        "set", [index], rows * where(norms > max_norm, max_norm / (norms + 1e-7), 1).spread(rows, [-1])
    )


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    call: Call,
    table: Value,
    index: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    include_last_offset: bool,
    padding: int,
) -> list[Value]:
    offsets = checked(call, offsets, index.size + 1)
    call.check(offsets.slice(0, 0, 1).eq(0), "the first offset of a bag must be 0")
    call.check(offsets.slice(0, 0, -1) <= offsets.slice(0, 1, None), "the offsets of bags must not decrease")
    how, bags = _BAG_MODES[mode], _bags_of(index, offsets, padding)
    rows = embedding(call, table, index).wide()
    if weights is not None:
        rows *= weights.wide().spread(rows, [1])
    result = combined(full(call.shape, 0, rows.dtype), how, bags, rows, 0, include_self=False)
    # The other results serve the gradient. PyTorch leaves empty or unset those that a mode does not need.
    bags_shape, sizes_shape, winners_shape = (shape for shape, _ in call.types[1:])
    owners = (runs_ended(offsets, index.size) - 1).slice(0, 0, bags_shape[0])
    sizes = full(sizes_shape, 0, dtypes.INT64).scatter("sum", [bags], int(how != "sum"))
    winners = _winners(index, bags, rows, result) if how == "max" else full(winners_shape, 0, dtypes.INT64)
    return [result, owners, sizes, winners]


def _bags_of(index: Value, offsets: Value, padding: int) -> Value:
    """An index belongs to the last bag that starts at or before it. Padding belongs to none, which is -1."""
    return where(index.eq(padding), -1, runs_ended(offsets.cast(dtypes.INT64), index.size) - 1)


def _winners(index: Value, bags: Value, rows: Value, largest: Value) -> Value:
    """For each bag and column, the first of the bag's rows that holds the largest value."""
    if not rows.size or not largest.size:
        return full(largest.shape, 0, dtypes.INT64)
    places = where(rows.eq(largest.gather(bags)) | rows.is_nan(), positions(rows.shape, 0), index.size)
    first = full(largest.shape, index.size, dtypes.INT64).scatter("min", [bags], places)
    return where(first < index.size, index.cast(dtypes.INT64).gather(first), 0)


def _for_members(of_bags: Value, bags: Value) -> Value:
    """The row of each index's bag, or zeros if it is in none."""
    if not of_bags.size:
        return full((bags.size, of_bags.shape[1]), 0, of_bags.dtype)
    rows = of_bags.gather(bags)
    return where(((bags >= 0) & (bags < of_bags.shape[0])).spread(rows, [1]), rows, 0)


@lowers(aten._embedding_bag_backward)
def embedding_bag_backward(
    call: Call,
    gradient: Value,
    index: Value,
    offsets: Value,
    owners: Value,
    sizes: Value,
    winners: Value,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: int,
) -> Value:
    how, gradient = _BAG_MODES[mode], gradient.wide()
    sizes = sizes.slice(0, 0, gradient.shape[0]).spread(gradient, [1])
    if how == "max":
        winners = where(sizes > 0, winners.cast(dtypes.INT64), -1)
        return full(call.shape, 0, gradient.dtype).scatter("sum", [winners, positions(winners.shape, 1)], gradient)
    if how == "mean":
        gradient /= sizes.max(1).cast(gradient.dtype)
    gradient = _for_members(gradient, _bags_of(index, offsets, padding))
    if weights is not None:
        gradient *= weights.wide().spread(gradient, [1])
    return embedding_backward(call, gradient, index, rows, padding, by_frequency)


@lowers(aten._embedding_bag_per_sample_weights_backward)
def bag_weights_backward(
    call: Call, gradient: Value, table: Value, index: Value, offsets: Value, owners: Value, mode: int, padding: int
) -> Value:
    members = _for_members(gradient.wide(), _bags_of(index, offsets, padding))
    return (members * table.gather(index.cast(dtypes.INT64)).wide()).reduce("sum", [1])
