"""Ops whose result has a size that comes from data. Each fills as many elements as it has counted."""

from placedc import dtypes
from placedc.frontend.aten.indexing import count_true, nonzero_static, ranks_of
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, full, iota, where


@lowers(aten.nonzero.default)
def nonzero(call: Call, x: Value) -> Value:
    call.sizes.settle(call.shape[0], count_true(x.cast(dtypes.BOOL)))
    return nonzero_static(call, x, call.shape[0], 0)


def _runs(call: Call, rows: Value, order: Value | None, dim: int) -> list[Value]:
    """The first of each run of equal rows, the run that each row is in, and the runs' lengths.

    `rows` were taken from the input in this `order`.
    """
    count, place = call.shape[dim], iota(rows.shape[0])
    differs = rows.ne(rows.gather(place - 1)).reduce("max", rows.others([0]))
    starts = differs | place.eq(0)
    call.sizes.settle(count, count_true(starts))
    run, zeros = ranks_of(starts), full([count], 0, dtypes.INT64)
    firsts = zeros.scatter("set", [where(starts, run, -1)], place)
    inverse = run if order is None else run.scatter("set", [order], run)
    results = rows.gather(firsts).move(0, dim), inverse, zeros.scatter("sum", [run], 1)
    # PyTorch gives an empty tensor for what was not asked for.
    return [
        full(shape, 0, x.dtype) if 0 in shape else x.reshape(shape)
        for x, (shape, _) in zip(results, call.types, strict=False)
    ]


@lowers(aten._unique2.default, aten._unique.default)
def unique(call: Call, x: Value, *_: bool) -> list[Value]:
    order = x.flatten().argsort()
    return _runs(call, x.flatten().gather(order), order, 0)


@lowers(aten.unique_dim.default)
def unique_rows(call: Call, x: Value, dim: int, *_: bool) -> list[Value]:
    rows = x.move(dim, 0)
    keys, order = rows.reshape((rows.shape[0], rows.count(rows.others([0])))), iota(rows.shape[0])
    for column in reversed(range(keys.shape[1])):  # the sort is stable
        order = order.gather(keys.select(1, column).gather(order).argsort())
    return _runs(call, rows.gather(order), order, dim)


@lowers(aten.unique_consecutive.default)
def unique_consecutive(call: Call, x: Value, inverse: bool, counts: bool, dim: int | None) -> list[Value]:
    return _runs(call, x.flatten() if dim is None else x.move(dim, 0), None, dim or 0)
