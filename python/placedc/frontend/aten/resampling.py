"""Resizing with antialiasing, which PyTorch cannot decompose. Along each axis it is a product with a fixed matrix."""

from collections.abc import Callable

from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.value import Value, apply, positions, where


def _triangle(distance: Value) -> Value:
    return (1 - distance).max(0)


def _cubic(distance: Value) -> Value:
    """Keys' kernel, with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return where(distance < 1, near, where(distance < 2, far, 0))


def _antialiased(kernel: Callable[[Value], Value], op: object) -> None:
    @lowers(op)
    def resize(call: Call, image: Value, sizes: list[int], align_corners: bool, *scales: float | None) -> Value:
        if not image.is_float:
            raise Unsupported("antialiased resizing of integers")
        x = image.wide()
        for dim, size, scale in zip((2, 3), sizes, scales, strict=True):
            old = x.shape[dim]
            if size == old:
                continue
            step = 1 / scale if scale else old / size
            if align_corners:
                step = (old - 1) / (size - 1) if size > 1 else 0
            source, target = (positions((old, size), axis).cast(x.dtype) + 0.5 for axis in (0, 1))
            # When shrinking, the kernel widens to cover every input.
            weights = kernel(apply("abs", source - target * step) / max(step, 1))
            x = (x.move(dim, -1) @ (weights / weights.reduce("sum", [0]))).move(-1, dim)
        return x


_antialiased(_triangle, aten._upsample_bilinear2d_aa.default)
_antialiased(_cubic, aten._upsample_bicubic2d_aa.default)
