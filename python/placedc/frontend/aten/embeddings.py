"""Lookups in tables of embeddings."""

from placedc.frontend.aten.indexing import checked, combined, runs_ended
from placedc.frontend.aten.reductions import norm_of
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, full, where

_BAG_MODES = ("sum", "mean", "max")


@lowers(aten.embedding)
def embedding(call: Call, table: Value, index: Value, *_: object) -> Value:
    return table.gather(checked(call, index, table.shape[0]))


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
) -> list[Value | None]:
    offsets = checked(call, offsets, index.size + 1)
    call.check(offsets.slice(0, 0, 1).eq(0), "the first offset of a bag must be 0")
    call.check(offsets.slice(0, 0, -1) <= offsets.slice(0, 1, None), "the offsets of bags must not decrease")
    # An index belongs to the last bag that starts at or before it. Padding belongs to none.
    bags = where(index.eq(padding), -1, runs_ended(offsets, index.size) - 1)
    rows = embedding(call, table, index).wide()
    if weights is not None:
        rows *= weights.wide().spread(rows, [1])
    result = combined(full(call.shape, 0, rows.dtype), _BAG_MODES[mode], bags, rows, 0, include_self=False)
    # The other results serve the gradient.
    return [result, None, None, None]
