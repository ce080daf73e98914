"""Gradients for which PyTorch has no decomposition, or one that moves far more memory than it must."""

import math
from dataclasses import replace

import placedc.frontend.differentiable  # noqa: F401 (defines the ops)
from placedc import dtypes
from placedc.frontend.aten import linear, pooling
from placedc.frontend.aten.convolution import convolution, patches_of, per_axis
from placedc.frontend.aten.layouts import annotation
from placedc.frontend.aten.losses import MEAN
from placedc.frontend.aten.table import Call, aten, lowers
from placedc.frontend.value import Value, apply, concat, full, iota, linear_positions, positions, where
from placedc.sizes import lower

lowers(annotation.product)(linear.matmul)


@lowers(annotation.attend)
def attend(call: Call, query: Value, key: Value, value: Value, mask: Value | None, scale: float) -> Value:
    return linear.attention(call, query, key, value, mask, 0.0, False, scale, False)


lowers(annotation.attend_backward)(linear.attention_gradients)


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    call: Call,
    gradient: Value,
    scores: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    total_weight: Value,
) -> Value:
    """A comparison, where a scatter would have to store a tensor of zeros first."""
    classes = min(scores.ndim - 1, 1)
    labels = labels.cast(dtypes.INT64).reshape([scores.shape[dim] for dim in scores.others([classes])])
    slopes = -(gradient.wide() / total_weight.wide() if reduction == MEAN else gradient.wide()).expand(labels.shape)
    if weight is not None:
        slopes *= weight.gather(labels).wide()
    slopes = where(labels.ne(ignore_index), slopes, 0).spread(scores, [classes])
    return where(positions(scores.shape, classes).eq(labels.spread(scores, [classes])), slopes, 0)


@lowers(aten.convolution_backward)
def convolution_backward(
    call: Call,
    gradient: Value,
    x: Value,
    weight: Value,
    bias_sizes: object,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> list[Value | None]:
    stride, padding, dilation = (per_axis(option, x.ndim - 2) for option in (stride, padding, dilation))
    like_x = replace(call, types=[(x.shape, x.dtype)])
    # A transposed convolution is an ordinary one's gradient, so the two tensors swap roles.
    of_x = convolution(like_x, gradient, weight, None, stride, padding, dilation, not transposed, [], groups)
    source, result = (gradient, x) if transposed else (x, gradient)
    source, pixels = source.move(1, -1), (result.shape[0], *result.shape[2:])
    for dim in range(1, source.ndim - 1):
        source = source.pad(dim, padding[dim - 1], padding[dim - 1])
    patches = patches_of(source, weight.shape[2:], stride, dilation)
    for dim, size in enumerate(pixels):
        patches = patches.narrow(dim, 0, size)
    count, taps = math.prod(pixels), math.prod(weight.shape[2:])
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    patches = patches.reshape((count, taps, groups, inputs)).move(2, 0).reshape((groups, count, taps * inputs))
    rows = result.move(1, -1).reshape((count, groups, outputs)).move(0, -1)
    of_weight = rows.select(0, 0) @ patches.select(0, 0) if groups == 1 else rows @ patches
    of_weight = of_weight.reshape((weight.shape[0], *weight.shape[2:], inputs)).move(-1, 1)
    channels_last = gradient.wide().move(1, -1)
    results = of_x, of_weight, channels_last.reduce("sum", channels_last.others([-1]))
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]


@lowers(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def max_pool_backward(
    call: Call,
    gradient: Value,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    winners: Value,
) -> Value:
    """Each element looks at the few windows that cover it. Unlike a scatter, that can be done for all at once."""
    axes = pooling.regular(replace(call, types=[(gradient.shape, x.dtype)]), x, kernel, stride, padding, dilation)
    batch = x.ndim - len(axes) - 1
    shares, windows = pooling.windows_over(gradient.wide().move(batch, -1), axes, 0)
    winners, _ = pooling.windows_over(winners.spelt(gradient.shape).move(batch, -1), axes, -1)
    own = linear_positions(x.shape[batch + 1 :]).broadcast(winners.shape, range(batch, windows[0]))
    return where(winners.eq(own), shares, 0).reduce("sum", windows).move(-1, batch)


@lowers(aten.adaptive_max_pool2d_backward, aten.adaptive_max_pool3d_backward)
def adaptive_max_pool_backward(call: Call, gradient: Value, x: Value, winners: Value) -> Value:
    batch = x.ndim - pooling.axis_count(call)
    planes = full((*x.shape[:batch], math.prod(x.shape[batch:])), 0, gradient.wide().dtype)
    return planes.scatter("sum", [winners], gradient.wide(), batch).reshape(x.shape)


@lowers(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
def average_pool_backward(
    call: Call,
    gradient: Value,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Value:
    axes = pooling.regular(replace(call, types=[(gradient.shape, x.dtype)]), x, kernel, stride, padding)
    batch, divisors = x.ndim - len(axes) - 1, pooling.divisors(axes, gradient.wide().dtype, count_include_pad, divisor)
    shares, windows = pooling.windows_over(gradient.wide().move(batch, -1) / divisors, axes, 0)
    for number, axis in enumerate(axes):
        shares = where(axis.is_covered().broadcast(shares.shape, [batch + number, windows[number]]), shares, 0)
    return shares.reduce("sum", windows).move(-1, batch)


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def adaptive_average_pool_backward(call: Call, gradient: Value, x: Value) -> Value:
    """Adds each window's share to the elements that it covers."""
    axes = pooling.adaptive(replace(call, types=[(gradient.shape, x.dtype)]), x)
    batch, plane = x.ndim - len(axes) - 1, x.shape[-len(axes) :]
    places, taps = pooling.windows_of(linear_positions((1, *plane)), axes, -1)
    places = places.select(-1, 0).expand((*x.shape[:batch], *places.shape[:-1]))
    shares = gradient.wide().move(batch, -1) / pooling.divisors(axes, gradient.wide().dtype)
    shares = shares.broadcast((*places.shape, x.shape[batch]), [*range(batch + taps[0]), -1])
    zeros = full((*x.shape[:batch], math.prod(plane), x.shape[batch]), 0, shares.dtype)
    return zeros.scatter("sum", [places], shares, batch).move(-1, batch).reshape(x.shape)


@lowers(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(call: Call, gradient: Value, x: Value, limit: float) -> Value:
    return where(apply("abs", x) <= limit, 0, gradient)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(call: Call, gradient: Value, mask: Value, sizes: list[int]) -> Value:
    mask = mask.expand(gradient.shape).flatten()
    places = where(mask, mask.cast(dtypes.INT64).scan("sum") - 1, -1)
    return full([math.prod(sizes)], 0, gradient.dtype).scatter("set", [places], gradient.flatten()).reshape(sizes)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(call: Call, gradient: Value, x: Value, amounts: list[int]) -> Value:
    """Each end also gets what its copies got."""
    gradient = gradient.wide()
    for pair, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim, size = x.ndim - 1 - pair, x.shape[-1 - pair]
        gradient = gradient.pad(dim, max(-before, 0), max(-after, 0))
        start = max(before, 0)
        if size == 1:
            gradient = _summed(gradient, dim)
        elif lower(size) < 2:  # its two ends may be one
            sources = (iota(gradient.shape[dim]) - start).max(0).min(size - 1)
            rows = gradient.move(dim, 0)
            gradient = full((size, *rows.shape[1:]), 0, rows.dtype).scatter("sum", [sources], rows).move(0, dim)
        else:
            first, last = gradient.slice(dim, 0, start + 1), gradient.slice(dim, start + size - 1, None)
            middle = gradient.slice(dim, start + 1, start + size - 1)
            gradient = concat([_summed(first, dim), middle, _summed(last, dim)], dim)
    return gradient


def _summed(x: Value, dim: int) -> Value:
    return x.reduce("sum", [dim]).reshape((*x.shape[:dim], 1, *x.shape[dim + 1 :]))


@lowers(aten._weight_norm_interface_backward)
def weight_norm_backward(
    call: Call, gradient: Value, direction: Value, length: Value, norms: Value, dim: int
) -> tuple[Value, Value]:
    gradient, direction, others = gradient.wide(), direction.wide(), direction.others([dim])
    length, norms = (x.wide().flatten() for x in (length, norms))
    of_length = (gradient * direction).reduce("sum", others) / norms
    across = gradient - direction * (of_length / norms).spread(direction, others)
    return across * (length / norms).spread(direction, others), of_length
