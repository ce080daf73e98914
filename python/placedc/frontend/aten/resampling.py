"""Resizing, one axis at a time.

PyTorch's decomposition of the linear kind looks up every corner of every output, and it has none with antialiasing.
"""

from collections.abc import Callable

from placedc import dtypes
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.value import Value, apply, as_value, iota, positions, where
from placedc.sizes import Size


def _step(old: Size, size: Size, scale: float | None, align_corners: bool, dtype: dtypes.DType) -> Value:
    """From one output to the next, in inputs. PyTorch copies an axis that keeps its size, whatever its scale."""
    before, after = (as_value(x, dtypes.FLOAT64) for x in (old, size))
    if align_corners:
        return where(after > 1, (before - 1) / (after - 1), 0).cast(dtype)
    return (where(before.eq(after), 1, as_value(1 / scale, before.dtype)) if scale else before / after).cast(dtype)


@lowers(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)
def linear(call: Call, image: Value, sizes: object, align_corners: bool, scales: list[float] | None) -> Value:
    x = image.wide() if image.is_float else image.cast(dtypes.FLOAT32)
    for dim in reversed(range(2, x.ndim)):  # the lookups within rows are the slow ones, so they go before rows multiply
        old, size = x.shape[dim], call.shape[dim]
        if size == old:
            continue
        step = _step(old, size, scales[dim - 2] if scales else None, align_corners, x.dtype)
        target = iota(size).cast(x.dtype)
        source = target * step if align_corners else ((target + 0.5) * step - 0.5).max(0)
        low = source.cast(dtypes.INT64).min(old - 1)
        below, above = (x.move(dim, 0).gather(index).move(0, dim) for index in (low, (low + 1).min(old - 1)))
        share = (source - low.cast(x.dtype)).min(1)
        x = below * (1 - share).broadcast(below.shape, [dim]) + above * share.broadcast(above.shape, [dim])
    return x if image.is_float else apply("round", x)


def _triangle(distance: Value) -> Value:
    return (1 - distance).max(0)


def _cubic(distance: Value) -> Value:
    """Keys' kernel, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return where(distance < 1, near, where(distance < 2, far, 0))


def _antialiased(kernel: Callable[[Value], Value], op: object, backward: object) -> None:
    """Along an axis it is a product with a fixed matrix."""

    def matrix(old: Size, size: Size, scale: float | None, align_corners: bool, dtype: dtypes.DType) -> Value:
        step = _step(old, size, scale, align_corners, dtype)
        source, target = (positions((old, size), axis).cast(dtype) + 0.5 for axis in (0, 1))
        # When shrinking, the kernel widens to cover every input.
        weights = kernel(apply("abs", source - target * step) / step.max(1))
        return weights / weights.reduce("sum", [0])

    @lowers(op)
    def resize(call: Call, image: Value, sizes: list[int], align_corners: bool, *scales: float | None) -> Value:
        if not image.is_float:
            raise Unsupported("antialiased resizing of integers")
        x = image.wide()
        for dim, size, scale in zip((2, 3), sizes, scales, strict=True):
            if size != x.shape[dim]:
                x = (x.move(dim, -1) @ matrix(x.shape[dim], size, scale, align_corners, x.dtype)).move(-1, dim)
        return x

    @lowers(backward)
    def resize_backward(
        call: Call, gradient: Value, sizes: list[int], shape: list[int], align_corners: bool, *scales: float | None
    ) -> Value:
        x = gradient.wide()
        for dim, size, scale in zip((2, 3), sizes, scales, strict=True):
            if size != shape[dim]:
                x = (x.move(dim, -1) @ matrix(shape[dim], size, scale, align_corners, x.dtype).move(0, 1)).move(-1, dim)
        return x


_antialiased(_triangle, aten._upsample_bilinear2d_aa.default, aten._upsample_bilinear2d_aa_backward.default)
_antialiased(_cubic, aten._upsample_bicubic2d_aa.default, aten._upsample_bicubic2d_aa_backward.default)
