"""The gradients of `cdist` and `pdist`."""

import math

from placedc.frontend.aten.pointwise import power
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, apply, full, positions, where


@lowers(aten._cdist_backward)
def cdist_backward(call: Call, gradient: Value, a: Value, b: Value, order: float, distances: Value) -> Value:
    """Of `a`. Where the norm has a kink, PyTorch's slope is 0."""
    if order == 0 or not gradient.size:
        return full(call.shape, 0, a.dtype)
    gradient, distances = gradient.wide(), distances.wide()
    differences = a.wide().reshape_dim(-1, 1, a.shape[-1]) - b.wide().reshape_dim(-2, 1, b.shape[-2])
    magnitudes = apply("abs", differences)
    if order == math.inf:
        slopes = magnitudes.eq(distances.spread(differences, [-1])).cast(magnitudes.dtype)
    else:
        slopes = power(magnitudes, order - 1)
        gradient = where(distances.eq(0), 0, gradient / power(distances, order - 1))
    slopes = where(differences.eq(0), 0, where(differences < 0, -slopes, slopes))
    return (slopes * gradient.spread(slopes, [-1])).reduce("sum", [-2])


@lowers(aten._pdist_backward)
def pdist_backward(call: Call, gradient: Value, x: Value, order: float, distances: Value) -> Value:
    if not distances.size:
        return full(call.shape, 0, x.dtype)
    rows = x.shape[0]
    row, column = positions((rows, rows), 0), positions((rows, rows), 1)
    first, second = row.min(column), row.max(column)
    # The pairs above the diagonal are listed in row-major order. Those below it are the same pairs.
    place = first * (-first + (2 * rows - 3)) / 2 + second - 1
    gradient, distances = (where(row.eq(column), 0, pairs.gather(place)) for pairs in (gradient, distances))
    return cdist_backward(call, gradient, x, x, order, distances)
