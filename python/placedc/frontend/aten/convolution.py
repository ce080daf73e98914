"""Convolutions, as matrix products over a view of windows. Channels go last, so that a patch is a few dense runs."""

import math
from collections.abc import Sequence

from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.aten.views import flip, interleaved
from placedc.frontend.value import Value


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
    axes, taps = x.ndim - 2, weight.shape[2:]
    stride, padding, dilation = (per_axis(option, axes) for option in (stride, padding, dilation))
    x = x.move(1, -1)
    # The weight becomes [group, taps..., inputs, outputs].
    weight = weight.reshape_dim(0, groups, weight.shape[0] // groups)
    weight = weight.transpose([0, *range(3, 3 + axes), *((1, 2) if transposed else (2, 1))])
    for axis in range(axes):
        dim, reach = 1 + axis, (taps[axis] - 1) * dilation[axis]
        if transposed:
            # It equals an ordinary convolution of the input, spaced out by the stride, with the taps reversed.
            x, before = interleaved(x, dim, stride[axis]), reach - padding[axis]
            x = x.pad(dim, before, call.shape[2 + axis] + reach - before - x.shape[dim])
            weight, stride[axis] = flip(call, weight, [dim]), 1
        else:
            x = x.pad(dim, padding[axis], padding[axis])
    patches = patches_of(x, taps, stride, dilation)
    if groups == 1:
        depth = weight.size // max(weight.shape[-1], 1)
        result = patches.reshape((*patches.shape[: 1 + axes], depth)) @ weight.reshape((depth, weight.shape[-1]))
    elif weight.shape[-2] == 1:
        result = _depthwise(patches, weight, axes)
    else:
        result = _grouped(patches, weight, axes)
    return (result if bias is None else result + bias.cast(result.dtype)).move(-1, 1)


def patches_of(x: Value, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Value:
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
