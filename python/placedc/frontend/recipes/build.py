"""Builders of recipes, which simplify as they go."""

import math
from collections.abc import Sequence

import numpy as np

from placedc import dtypes
from placedc.plan.lazy_array import replaced
from placedc.plan.recipe import Apply, Concat, Constant, Permute, Recipe, Reshape, Saved, Slice

Shape = tuple[int, ...]


class _Unset(Saved, frozen=True):
    """It is never in a plan. Its `name` is that of the op that has no recipe, if it is the result of one."""


def unset(shape: Sequence[int], op: str = "") -> Recipe:
    """What torch.empty gives. The builders drop it wherever it is overwritten."""
    return _Unset(tuple(shape), op)


def gaps(x: Recipe) -> list[str]:
    """For each part of it that has no values, the op that is to blame, or an empty string."""
    return [leaf.name for leaf in x.leaves(_Unset)] if math.prod(x.shape) else []


def scalar(value: float) -> Recipe:
    return Constant.of(np.array(value))


def apply(function: str, shape: Shape, dtype: dtypes.DType, *arguments: Recipe | float) -> Recipe:
    return Apply(shape, function, dtype.name, tuple(scalar(x) if isinstance(x, int | float) else x for x in arguments))


def reshape(x: Recipe, shape: Shape) -> Recipe:
    x = x.input if isinstance(x, Reshape) else x
    return x if x.shape == shape else unset(shape, x.name) if isinstance(x, _Unset) else Reshape(shape, x)


def permute(x: Recipe, order: Sequence[int]) -> Recipe:
    if isinstance(x, Permute):
        order = [x.order[dim] for dim in order]
        x = x.input
    shape = tuple(x.shape[dim] for dim in order)
    if isinstance(x, _Unset):
        return unset(shape, x.name)
    return x if sorted(order) == list(order) else Permute(shape, x, tuple(order))


def slice_(x: Recipe, dim: int, start: int, stop: int) -> Recipe:
    shape = replaced(x.shape, dim, stop - start)
    if shape == x.shape:
        return x
    if isinstance(x, _Unset) or start == stop:
        return unset(shape, *gaps(x)[:1])
    if isinstance(x, Concat) and x.dim == dim:
        return concat([slice_(part, dim, own.start, own.stop) for part, own in x.overlaps(slice(start, stop))], dim)
    if isinstance(x, Slice) and x.dim == dim:
        return Slice(shape, x.input, dim, x.start + start)
    return Slice(shape, x, dim, start)


def concat(parts: Sequence[Recipe], dim: int) -> Recipe:
    nested = (x.parts if isinstance(x, Concat) and x.dim == dim else [x] for x in parts)
    flat = tuple(x for group in nested for x in group if math.prod(x.shape))
    if len(flat) < 2:
        return flat[0] if flat else parts[0]
    return Concat(replaced(flat[0].shape, dim, sum(x.shape[dim] for x in flat)), dim, flat)
