"""`grid_sample` and its gradients: a weighted sum over the taps around each point, with channels last."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from placedc import dtypes
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.value import Value, apply, as_value, concat, full, positions, where
from placedc.sizes import Size, maximum

# PyTorch's numbers for `mode` and for `padding_mode`.
_LINEAR, _NEAREST, _CUBIC = 0, 1, 2
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}
_CUBIC_A = -0.75


@dataclass(frozen=True)
class _Taps:
    """Along one axis of the image. Each broadcasts to [batch, points..., taps of every axis...]."""

    position: Value  # a whole number, which may lie outside the image
    weight: Value
    slope: Value  # of the weight, by the grid's coordinate


def _padded(position: Value, size: Size, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """Where in the image a position reads, and the derivative of that."""
    slope = full((), 1, position.dtype)
    if padding == _ZEROS:
        return position, slope
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == _REFLECTION and span:
        folded = apply("abs", position - low) % maximum(2 * span, 1)
        is_returning = folded >= span
        slope = where(is_returning.ne(position < low), -slope, slope)
        position = where(is_returning, -folded + 2 * span, folded) + low
    return position.max(0).min(size - 1), where((position > 0) & (position < size - 1), slope, 0)


def _cubic(offset: Value, is_near: Value) -> tuple[Value, Value]:
    """Keys' kernel at an offset from its centre, and its derivative."""
    a, d = _CUBIC_A, apply("abs", offset)
    weight = where(is_near, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)
    slope = where(is_near, (3 * (a + 2) * d - 2 * (a + 3)) * d, ((3 * d - 10) * d + 8) * a)
    return weight, where(offset < 0, -slope, slope)


def _taps_along(coordinate: Value, tap: Value, size: Size, mode: int, padding: int, align_corners: bool) -> _Taps:
    scale = as_value(size - 1 if align_corners else size, coordinate.dtype) / 2
    # As in PyTorch, a point is found in the grid's own type, although 16 bits place it only roughly.
    point = (coordinate + 1) * scale if align_corners else (coordinate + 1) * scale - 0.5
    if mode == _CUBIC:  # pads each tap, where the other modes pad the point
        below, step = apply("floor", point), (tap - 1).cast(point.dtype)
        weight, slope = _cubic(point - below - step, tap.eq(1) | tap.eq(2))
        position = _padded(below + step, size, padding, align_corners)[0]
        return _Taps(position.wide(), weight.wide(), slope.wide() * scale.wide())
    point, slope = (x.wide() for x in _padded(point, size, padding, align_corners))
    if mode == _NEAREST:
        return _Taps(apply("round", point), full((), 1, point.dtype), full((), 0, point.dtype))
    below = apply("floor", point)
    share = point - below
    return _Taps(below + tap, where(tap.eq(0), 1 - share, share), where(tap.eq(0), -slope, slope) * scale.wide())


def _product(factors: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, factors)


class _Samples:
    """The taps of every point of a grid, and what they read."""

    def __init__(self, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> None:
        self.image, sizes = x.wide().move(1, -1), x.shape[2:]
        if mode == _CUBIC and len(sizes) != 2:
            raise Unsupported("bicubic sampling of a volume")
        tap_shape = (_TAPS[mode],) * len(sizes)
        self.shape = (*grid.shape[:-1], *tap_shape)
        self.tap_dims = range(grid.ndim - 1, len(self.shape))
        self.axes = []
        for axis, size in enumerate(sizes):
            # A grid lists its coordinates from the last axis on.
            coordinate = grid.select(-1, -1 - axis).reshape((*grid.shape[:-1], *[1] * len(sizes)))
            tap = positions(tap_shape, axis).cast(self.image.dtype)
            self.axes.append(_taps_along(coordinate, tap, size, mode, padding, align_corners))
        within = [(taps.position >= 0) & (taps.position < size) for taps, size in zip(self.axes, sizes, strict=True)]
        self.is_inside = functools.reduce(operator.and_, within)
        self.indices = [
            where(is_within, taps.position, -1).cast(dtypes.INT64).expand(self.shape)
            for taps, is_within in zip(self.axes, within, strict=True)
        ]

    def for_channels(self, x: Value) -> Value:
        return x.expand(self.shape).broadcast((*self.shape, self.image.shape[-1]), range(len(self.shape)))

    def values(self) -> Value:
        return where(self.for_channels(self.is_inside), self.image.gather(*self.indices, batch=1), 0)

    def weights(self) -> Value:
        return self.for_channels(_product(taps.weight for taps in self.axes))

    def slopes(self, along: _Taps) -> Value:
        return self.for_channels(_product(taps.slope if taps is along else taps.weight for taps in self.axes))


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    samples = _Samples(x, grid, mode, padding, align_corners)
    return (samples.values() * samples.weights()).reduce("sum", samples.tap_dims).move(-1, 1)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(
    call: Call, gradient: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, wanted: object
) -> tuple[Value, Value]:
    samples = _Samples(x, grid, mode, padding, align_corners)
    values = samples.values()
    gradient = gradient.wide().move(1, -1).spread(values, samples.tap_dims)
    zeros = full(samples.image.shape, 0, gradient.dtype)
    of_image = zeros.scatter("sum", samples.indices, gradient * samples.weights(), 1).move(-1, 1)
    of_coordinates = [
        (gradient * values * samples.slopes(taps)).reduce("sum", [*samples.tap_dims, -1]) for taps in samples.axes
    ]
    return of_image, concat([part.reshape((*part.shape, 1)) for part in reversed(of_coordinates)], -1)
