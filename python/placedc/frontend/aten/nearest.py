"""Nearest resizing, and its gradient.

PyTorch's CPU kernels round the source position in several ways, and its decomposition in yet another. One rounding
apart is one pixel apart, so each way is followed here.
"""

from collections.abc import Sequence

from placedc import dtypes
from placedc.dtypes import DType
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.shapes import has_known_sign
from placedc.frontend.value import Value, as_value, full, iota, where
from placedc.sizes import Size, is_static, maximum

Scales = Sequence[float | None]

# PyTorch has a kernel of its own for 2-d results whose height and width add up to no more than this,
_SMALL_IMAGE = 128
# and uses it too for inputs that are stored channels-last and have this many channels.
_MANY_CHANNELS = 4


def _step(old: Size, size: Size, scale: float | None, dtype: DType) -> Value:
    """From one output to the next, in inputs. It is rounded to `dtype`, and given in f64."""
    step = as_value(1 / scale, dtype) if scale and scale > 0 else as_value(old, dtype) / size
    return step.cast(dtypes.FLOAT64)


def _floored(source: Value, old: Size) -> Value:
    return source.cast(dtypes.FLOAT32).cast(dtypes.INT64).min(old - 1)


def _channels_last_sources(old: Size, size: Size, scale: float | None, is_centred: bool) -> Value:
    """Which input each output copies, in the kernel for channels-last images and in every gradient."""
    if not is_centred and size in (old, 2 * old):  # whatever the scale
        return iota(size) / (size // old)
    target = iota(size).cast(dtypes.FLOAT64)
    sources = _floored((target + 0.5 if is_centred else target) * _step(old, size, scale, dtypes.FLOAT32), old)
    if is_centred or is_static(old, size):
        return sources
    new = as_value(size, dtypes.INT64)
    return where(new.eq(old) | new.eq(2 * old), iota(size) * old / size, sources)


def _general_sources(old: Size, size: Size, scale: float | None, is_centred: bool, dtype: DType) -> Value:
    target, step = iota(size).cast(dtypes.FLOAT64), _step(old, size, scale, dtype)
    if not is_centred:
        return _floored(target * step, old)
    return _floored(((target + 0.5) * step - 0.5).cast(dtype).max(0).cast(dtypes.FLOAT64) + 0.5, old)


def _preference(call: Call, x: Value) -> Size:
    """At least 0 where PyTorch takes its kernel for channels-last images."""
    for_size = _SMALL_IMAGE - sum(call.shape[2:]) if x.ndim == 4 else -1
    is_channels_last = x.ndim > 3 and call.is_dense(0, [0, *range(2, x.ndim), 1])
    return maximum(for_size, x.shape[1] - _MANY_CHANNELS if is_channels_last else -1)


def _resized(call: Call, x: Value, scales: Scales, is_centred: bool) -> Value:
    preference, dtype = _preference(call, x), dtypes.FLOAT64 if x.dtype == dtypes.FLOAT64 else dtypes.FLOAT32

    def along(old: Size, size: Size, scale: float | None) -> Value:
        special = _channels_last_sources(old, size, scale, is_centred)
        general = _general_sources(old, size, scale, is_centred, dtype)
        if has_known_sign(preference):
            return general if preference < 0 else special
        return where(as_value(preference, dtypes.INT64) < 0, general, special)

    sources = list(map(along, x.shape[2:], call.shape[2:], scales))
    order = [*range(2, x.ndim), 0, 1]
    return x.transpose(order).gather(*_as_grid(sources)).untranspose(order)


def _gradient(call: Call, gradient: Value, scales: Scales, is_centred: bool) -> Value:
    axes = zip(call.shape[2:], gradient.shape[2:], scales, strict=True)
    sources = [_channels_last_sources(*axis, is_centred) for axis in axes]
    order = [*range(2, gradient.ndim), 0, 1]
    zeros = full([call.shape[dim] for dim in order], 0, gradient.dtype)
    return zeros.scatter("sum", _as_grid(sources), gradient.transpose(order)).untranspose(order)


def _as_grid(sources: Sequence[Value]) -> list[Value]:
    shape = [source.size for source in sources]
    return [source.broadcast(shape, [axis]) for axis, source in enumerate(sources)]


def _enter(name: str, is_centred: bool) -> None:
    op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    lowers(op.vec)(lambda call, x, sizes, scales: _resized(call, x, scales or [None] * (x.ndim - 2), is_centred))
    lowers(op.default)(lambda call, x, sizes, *scales: _resized(call, x, scales, is_centred))
    lowers(backward.default)(
        lambda call, gradient, sizes, shape, *scales: _gradient(call, gradient, scales, is_centred)
    )


for _axes in (1, 2, 3):
    _enter(f"upsample_nearest{_axes}d", is_centred=False)
    _enter(f"_upsample_nearest_exact{_axes}d", is_centred=True)
