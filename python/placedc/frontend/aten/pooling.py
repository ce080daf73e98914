"""Pooling, as a reduction over a view of windows, with channels last."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from placedc import dtypes
from placedc.frontend.aten.convolution import per_axis
from placedc.frontend.aten.reductions import first_extreme
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Operand, Value, as_value, iota, linear_positions, positions, where
from placedc.ir.build import resized
from placedc.sizes import Size, ceil_div, is_static, surely_at_most


@dataclass(frozen=True)
class _Regular:
    """`count` evenly spaced windows along an axis of `size`."""

    size: Size
    count: Size
    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> Size:
        return (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def padded(self, x: Value, dim: int, fill: float) -> Value:
        return x.pad(dim, self.padding, self.span - self.padding - self.size, fill)

    def windows(self, x: Value, dim: int, fill: float) -> Value:
        return x.windows(dim, self.taps, self.stride, self.dilation)

    @property
    def overlap(self) -> int:
        """The most windows that reach one element."""
        return (self.taps - 1) * self.dilation // self.stride + 1

    def covering(self, x: Value, dim: int, fill: float) -> Value:
        """From a value for each window along `dim`: for each element, those of the `overlap` last to start by it."""
        starts = (self.padding + self.size - 1) // self.stride + 1
        x = x.pad(dim, self.overlap - 1, starts - self.count, fill).windows(dim, self.overlap)
        repeated = x.broadcast(resized(x.shape, dim, starts, self.stride), [n + (n > dim) for n in range(x.ndim)])
        return repeated.reshape(resized(x.shape, dim, starts * self.stride)).narrow(dim, self.padding, self.size)

    def is_covered(self) -> Value:
        """Whether each of those windows, if it has no gaps, is long enough to reach the element."""
        element, window = (positions((self.size, self.overlap), dim) for dim in range(2))
        return (element + self.padding) % self.stride + (self.overlap - 1 - window) * self.stride < self.taps

    def lengths(self, with_padding: bool) -> Value | int:
        """How many elements each window averages."""
        low, high = (-self.padding, self.size + self.padding) if with_padding else (0, self.size)
        if low <= -self.padding and surely_at_most(self.span - self.padding, high):
            return self.taps
        starts = iota(self.count) * self.stride - self.padding
        return (starts + self.taps).min(high) - starts.max(low)


@dataclass(frozen=True)
class _Adaptive:
    """`count` windows that cover an axis of `size`, which it need not divide."""

    size: Size
    count: Size

    def _starts(self) -> Value:
        return iota(self.count) * self.size / self.count

    def _longest(self) -> Size:
        size, count = self.size, self.count
        if not is_static(size, count):
            return ceil_div(size, count) + (count != 1)
        return max(ceil_div((i + 1) * size, count) - i * size // count for i in range(count))

    def lengths(self, with_padding: bool = False) -> Value:
        return ((iota(self.count) + 1) * self.size + self.count - 1) / self.count - self._starts()

    def windows(self, x: Value, dim: int, fill: float) -> Value:
        tap = positions((self.count, self._longest()), 1)
        picked = x.move(dim, 0).gather(self._starts().spread(tap, [1]) + tap)
        inside = tap < self.lengths().spread(tap, [1])
        return where(inside.broadcast(picked.shape, [0, 1]), picked, fill).move(1, dim + 1).move(0, dim)


_Axis = _Regular | _Adaptive
Axes = Sequence[_Axis]


def regular(
    call: Call, x: Value, kernel: list[int], stride: list[int], padding: list[int], dilation: Sequence[int] = (1,)
) -> list[_Regular]:
    axes = axis_count(call)
    options = (per_axis(option, axes) for option in (kernel, stride or kernel, padding, dilation))
    return list(map(_Regular, x.shape[-axes:], call.shape[-axes:], *options))


def adaptive(call: Call, x: Value) -> list[_Axis]:
    axes = axis_count(call)
    return [
        _Regular(size, count, taps, taps)
        if isinstance(taps := size // count, int) and taps * count == size
        else _Adaptive(size, count)
        for size, count in zip(x.shape[-axes:], call.shape[-axes:], strict=True)
    ]


def axis_count(call: Call) -> int:
    return 3 if "3d" in call.node.target.name() else 2


def windows_of(x: Value, axes: Axes, fill: float) -> tuple[Value, list[int]]:
    """[..., channels, positions...] as [..., windows..., taps..., channels], and the dimensions of the taps."""
    first = x.ndim - len(axes) - 1
    x = x.move(first, -1)
    # All padding comes first, where the tensor is smallest.
    for position, axis in enumerate(axes):
        x = axis.padded(x, first + position, fill) if isinstance(axis, _Regular) else x
    for position, axis in enumerate(axes):
        x = axis.windows(x, first + 2 * position, fill)
    return _taps_last(x, first)


def windows_over(x: Value, axes: Sequence[_Regular], fill: float) -> tuple[Value, list[int]]:
    """[..., windows..., channels] as [..., positions..., windows that may cover them..., channels], and the latter."""
    first = x.ndim - len(axes) - 1
    for position, axis in enumerate(axes):
        x = axis.covering(x, first + 2 * position, fill)
    return _taps_last(x, first)


def _taps_last(x: Value, first: int) -> tuple[Value, list[int]]:
    """From dimension `first` on, positions and taps alternate."""
    taps = range(first + 1, x.ndim - 1, 2)
    return x.transpose([*x.others(taps)[:-1], *taps, -1]), list(range(first + len(taps), x.ndim - 1))


def _max_pool(x: Value, axes: Axes) -> list[Value]:
    windows, taps = windows_of(x, axes, dtypes.identity("max", x.dtype))
    places, _ = windows_of(linear_positions((1, *x.shape[-len(axes) :])), axes, dtypes.identity("min", dtypes.INT64))
    return [result.move(-1, -1 - len(axes)) for result in first_extreme("max", windows, taps, places)]


def _average_pool(x: Value, axes: Axes, with_padding: bool = False, divisor: int | None = None) -> Value:
    windows, taps = windows_of(x.wide(), axes, 0)
    total = windows.reduce("sum", taps)
    return (total / divisors(axes, total.dtype, with_padding, divisor)).move(-1, -1 - len(axes))


def divisors(axes: Axes, dtype: dtypes.DType, with_padding: bool = False, divisor: int | None = None) -> Value:
    """What divides each window's sum, with channels last."""
    lengths = [divisor] if divisor else [axis.lengths(with_padding) for axis in axes]
    # The length of each window along each axis multiplies to a divisor for each position.
    factors: list[Operand] = [
        length.reshape([length.size] + [1] * (len(axes) - position)) if isinstance(length, Value) else length
        for position, length in enumerate(lengths)
    ]
    return as_value(functools.reduce(operator.mul, factors), dtype)


@lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(
    call: Call, x: Value, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil_mode: bool
) -> list[Value]:
    return _max_pool(x, regular(call, x, kernel, stride, padding, dilation))


@lowers(aten.avg_pool2d, aten.avg_pool3d)
def average_pool(
    call: Call,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Value:
    return _average_pool(x, regular(call, x, kernel, stride, padding), count_include_pad, divisor)


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(call: Call, x: Value, size: list[int]) -> list[Value]:
    return _max_pool(x, adaptive(call, x))


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_average_pool(call: Call, x: Value, size: list[int]) -> Value:
    return _average_pool(x, adaptive(call, x))
