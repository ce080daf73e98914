"""Convolutions, as matrix products over a view of windows. Channels go last, so that a patch is a few dense runs."""

import math
from collections.abc import Sequence

from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.aten.views import flip, interleaved
from placedc.frontend.value import Value, concat
from placedc.sizes import Size, ceil_div, is_static, static


def per_axis(option: Sequence[int], axes: int) -> list[int]:
    """PyTorch lets one number stand for all spatial axes."""
    return list(option) * axes if len(option) == 1 else list(option)


@lowers(aten.convolution)
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    axes = x.ndim - 2
    stride, padding, dilation = (per_axis(option, axes) for option in (stride, padding, dilation))
    x = x.move(1, -1)
    # The weight becomes [group, taps..., inputs, outputs].
    weight = weight.reshape_dim(0, groups, weight.shape[0] // groups)
    weight = weight.transpose([0, *range(3, 3 + axes), *((1, 2) if transposed else (2, 1))])
    if transposed:
        result = _transposed(call, x, weight, stride, padding, dilation)
    else:
        for dim, size in enumerate(padding, 1):
            x = x.pad(dim, size, size)
        result = _correlate(x, weight, stride, dilation)
    return (result if bias is None else result + bias.cast(result.dtype)).move(-1, 1)


def _correlate(x: Value, weight: Value, stride: Sequence[int], dilation: Sequence[int]) -> Value:
    axes, patches = x.ndim - 2, patches_of(x, weight.shape[1:-2], stride, dilation)
    if weight.shape[0] == 1:
        depth = math.prod(weight.shape[:-1])
        return patches.reshape((*patches.shape[: 1 + axes], depth)) @ weight.reshape((depth, weight.shape[-1]))
    return (_depthwise if weight.shape[-2] == 1 else _grouped)(patches, weight, axes)


def _transposed(
    call: Call, x: Value, weight: Value, stride: list[int], padding: list[int], dilation: list[int]
) -> Value:
    """Output j * stride + r is an ordinary convolution, at j, with the taps r, r + stride, ... in reverse.

    So along each axis in turn, the phases r become more output channels, and then go between the positions.
    """

    def along(dim: int, x: Value, weight: Value) -> Value:
        if dim == x.ndim - 1:
            return _correlate(x, weight, [1] * len(stride), dilation)
        step, spacing, skipped, size = stride[dim - 1], dilation[dim - 1], padding[dim - 1], call.shape[dim + 1]
        if step > 1 and (spacing > 1 or not is_static(weight.shape[dim])):
            x, step = interleaved(x, dim, step), 1
        count = ceil_div(skipped + size, step)
        fewest, longer = weight.shape[dim] // step, static(weight.shape[dim] % step)
        groups, outputs = weight.shape[0], weight.shape[-1]
        by_phase = weight.pad(dim, 0, -weight.shape[dim] % step).reshape_dim(dim, fewest + bool(longer), step)
        parts: list[Value] = []
        # Some phases may have a tap more than the others.
        for taps, phases in ((fewest + 1, range(longer)), (fewest, range(longer, step))):
            if phases and taps:
                picked = flip(call, by_phase.slice(dim, 0, taps), [dim]).slice(dim + 1, phases.start, phases.stop)
                picked = picked.move(dim + 1, -2)
                padded = x.pad(dim, (taps - 1) * spacing, count - x.shape[dim])
                part = along(dim + 1, padded, picked.reshape((*picked.shape[:-2], len(phases) * outputs)))
                part = part.reshape_dim(-1, groups, len(phases), outputs).move(-2, dim + 1)
                parts.append(part.reshape((*part.shape[:-2], groups * outputs)))
        whole = concat(parts, dim + 1)
        whole = whole.pad(dim + 1, 0, step - whole.shape[dim + 1])
        whole = whole.reshape((*whole.shape[:dim], count * step, *whole.shape[dim + 2 :]))
        return whole.narrow(dim, skipped, size)

    return along(1, x, weight)


def patches_of(x: Value, taps: Sequence[Size], stride: Sequence[int], dilation: Sequence[int]) -> Value:
    """[batch, positions..., channels] as [batch, windows..., taps..., channels], less taps of size 1."""
    tap_dims: list[int] = []
    for axis, count in enumerate(taps):
        dim = 1 + axis + len(tap_dims)
        if count == 1:
            x = x.slice(dim, 0, None, stride[axis])
        else:
            x = x.windows(dim, count, stride[axis], dilation[axis])
            tap_dims.append(dim + 1)
    return x.transpose([*x.others(tap_dims)[:-1], *tap_dims, -1])


def _depthwise(patches: Value, weight: Value, axes: int) -> Value:
    """Each output reads one channel: too little for a matrix product."""
    groups, multiplier = weight.shape[0], weight.shape[-1]
    if multiplier != 1:
        repeated = patches.broadcast((*patches.shape, multiplier), range(patches.ndim))
        patches = repeated.reshape((*patches.shape[:-1], groups * multiplier))
    weight = weight.move(0, -2).reshape(patches.shape[1 + axes :])
    return (patches.wide() * weight.wide()).reduce("sum", range(1 + axes, patches.ndim - 1))


def _grouped(patches: Value, weight: Value, axes: int) -> Value:
    groups, depth, outputs = weight.shape[0], math.prod(weight.shape[1:-1]), weight.shape[-1]
    pixels = patches.shape[: 1 + axes]
    rows = patches.reshape_dim(-1, groups, weight.shape[-2]).move(-2, 0).reshape((groups, *pixels, depth))
    return (rows @ weight.reshape((groups, depth, outputs))).move(0, -2).reshape((*pixels, groups * outputs))
