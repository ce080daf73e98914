"""Sorting, and what follows from it."""

import math

import torch

from placedc import dtypes
from placedc.frontend.aten.indexing import checked
from placedc.frontend.aten.reductions import first_extreme
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.conditions import require
from placedc.frontend.value import Operand, Value, as_value, full, positions, where
from placedc.sizes import Size, lower, upper


def _ranked(x: Value, dim: int, descending: bool, start: Size = 0, stop: Size | None = None) -> list[Value]:
    """The elements of these ranks along `dim`, and their positions."""
    rows = x.at_least_1d().move(dim, -1)
    stop = rows.shape[-1] if stop is None else stop
    require(rows.shape[-1] - stop, ">=", "k is out of range")
    order = rows.argsort(descending).narrow(-1, start, stop - start)
    return [result.move(-1, dim) for result in (rows.gather(order, batch=rows.ndim - 1), order)]


@lowers(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: Value, dim: int, descending: bool, stable: bool | None = None) -> list[Value]:
    return _ranked(x, dim, descending)


@lowers(aten.topk)
def topk(call: Call, x: Value, k: int, dim: int, largest: bool, is_sorted: bool) -> list[Value]:
    return _ranked(x, dim, largest, 0, k)


@lowers(aten.kthvalue)
def kthvalue(call: Call, x: Value, k: int, dim: int, keepdim: bool) -> list[Value]:
    return _ranked(x, dim, False, k - 1, k)


def _median(skips_nan: bool, op: torch._ops.OpOverloadPacket) -> None:
    @lowers(op.dim)
    def along(call: Call, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
        ranked = _ranked(x.at_least_1d().move(dim, -1), -1, False)
        # NaNs sort last, so the first of them follows the numbers.
        numbers = (~ranked[0].is_nan()).cast(dtypes.INT64).reduce("sum", [-1])
        middle = (numbers - 1) / 2
        rank = middle.max(0) if skips_nan else where(numbers < ranked[0].shape[-1], numbers, middle)
        return [result.gather(rank, batch=rank.ndim) for result in ranked]

    @lowers(op.default)
    def whole(call: Call, x: Value) -> Value:
        if not x.size:
            return as_value(math.nan, x.dtype)
        middle = along(call, x.flatten(), 0)[0]
        return (
            where(as_value(x.size, dtypes.INT64) > 0, middle, math.nan) if x.is_float and not lower(x.size) else middle
        )


_median(False, aten.median)
_median(True, aten.nanmedian)


@lowers(aten.mode)
def mode(call: Call, x: Value, dim: int, keepdim: bool) -> list[Value]:
    values, order = _ranked(x.at_least_1d().move(dim, -1), -1, False)
    place = positions(values.shape, -1)
    run_starts = where(values.ne(values.pad(-1, 1, -1)), place, 0).scan("max")
    _, longest_end = first_extreme("max", place - run_starts, [-1], place)
    return [result.gather(longest_end, batch=values.ndim - 1) for result in (values, order)]


@lowers(aten.searchsorted)
def searchsorted(
    call: Call, sequence: Value, keys: Operand, out_int32: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    dtype = call.common_dtype()
    sequence, keys = sequence.cast(dtype), as_value(keys, dtype)
    if sorter is not None:
        sequence = sequence.gather(checked(call, sorter, sequence.shape[-1]), batch=sequence.ndim - 1)
    return insertion_points(sequence, keys, right or side == "right")


def insertion_points(sequence: Value, keys: Value, right: bool) -> Value:
    """A binary search along the last dimension, which settles one bit of every answer at a time."""
    batch, size = sequence.ndim - 1, sequence.shape[-1]
    found = full(keys.shape, 0, dtypes.INT64)
    for bit in reversed(range(upper(size).bit_length())):
        further = found + 2**bit
        probe = sequence.gather(further - 1, batch=batch)
        overshoots = probe > keys if right else probe >= keys
        found = where(overshoots | (further > size), found, further)
    return found


@lowers(aten.bucketize)
def bucketize(call: Call, keys: Operand, boundaries: Value, out_int32: bool, right: bool) -> Value:
    return searchsorted(call, boundaries, keys, out_int32, right, None, None)
