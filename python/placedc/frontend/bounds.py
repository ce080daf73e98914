"""The range of an integer tensor, as far as the ops that make it show. It spares checks that cannot fail."""

import itertools
import operator
from collections.abc import Callable

import numpy as np
from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.build import constant_value
from placedc.ir.dialect import placed
from placedc.ir.types import dtype_of, shape_of, size_from
from placedc.sizes import Size, lower, maximum, minimum, surely_at_most, upper

# Index arithmetic is shallow, and the walk does not remember what it has seen.
_DEPTH = 10
_VIEWS = (placed.ReshapeOp, placed.TransposeOp, placed.BroadcastOp, placed.SliceOp, placed.WindowsOp)
# Each of these takes its extremes where its operands take theirs.
_MONOTONIC: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
    "cast": lambda size: size,
}


def bounds(x: ir.Value, depth: int = _DEPTH) -> tuple[Size, Size]:
    """No element is below the first or above the second."""
    if dtype_of(x) == dtypes.BOOL:
        return 0, 1
    limits, op = np.iinfo(dtype_of(x)), build.producer(x)
    extremes = _extremes(op, depth) if op is not None and depth else []
    if extremes and limits.min <= min(map(lower, extremes)) and max(map(upper, extremes)) <= limits.max:
        return -_greatest([-size for size in extremes]), _greatest(extremes)
    return limits.min, limits.max


def _greatest(sizes: list[Size]) -> Size:
    """One of them where that can be shown, and otherwise a constant."""
    return next((x for x in sizes if all(surely_at_most(other, x) for other in sizes)), max(map(upper, sizes)))


def _extremes(op: ir.OpView, depth: int) -> list[Size]:
    if isinstance(op, placed.ConstantOp):
        return [int(constant_value(op))]
    if isinstance(op, placed.SizeOp):
        return [size_from(op.extent)]
    if isinstance(op, placed.IotaOp | placed.SortOp):
        return [0, maximum(shape_of(op.result)[-1] - 1, 0)]
    if isinstance(op, _VIEWS):
        return list(bounds(op.input, depth))
    if not isinstance(op, placed.ElementwiseOp) or dtypes.is_float(dtype_of(op.operands[-1])):
        return []
    if op.fn.value == "select":
        return [bound for x in list(op.operands)[1:] for bound in bounds(x, depth - 1)]
    if op.fn.value not in _MONOTONIC:
        return []
    corners = itertools.product(*(bounds(x, depth - 1) for x in op.operands))
    return [_MONOTONIC[op.fn.value](*corner) for corner in corners]
