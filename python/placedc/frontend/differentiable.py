"""What stands in for an op while autograd traces it, where PyTorch's own route would serve a placed program badly.

Under autograd, attention and batched products would decompose into ops that merge the batch with the heads, after which
only one of the two could be split. Cross entropy would keep a second copy of the logits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import placedc.frontend.annotations  # noqa: F401 (defines the ops)
from placedc.errors import CompileError
from placedc.layout import Layout, Sbp, Split, broadcast, partial_sum, sbp_text

aten, ours = torch.ops.aten, torch.ops.placedc
_NONE, _MEAN = map(torch.nn._reduction.get_enum, ("none", "mean"))


def _kept_whole(name: str, definition: Callable[..., Tensor]) -> Any:
    op = torch.library.custom_op(f"placedc::{name}", definition, mutates_args=())
    op.register_fake(lambda *arguments: definition(*arguments).contiguous())
    return op


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return aten.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _attend_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> list[Tensor]:
    """Only the shapes: the three gradients, before any sum over the dimensions that were broadcast."""
    return [gradient.new_empty((*gradient.shape[:-2], *x.shape[-2:])) for x in (query, key, value)]


product, attend = _kept_whole("product", _product), _kept_whole("attend", _attend)
attend_backward = torch.library.custom_op("placedc::attend_backward", _attend_backward, mutates_args=())
attend_backward.register_fake(_attend_backward)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return product(gradient, b.mT).sum_to_size(a.shape), product(a.mT, gradient).sum_to_size(b.shape)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return _Product.apply(a, b) if min(a.ndim, b.ndim) > 2 else a @ b


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = _matmul(query, key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    # A query that may look nowhere has weights of zero.
    largest = scores.detach().amax(-1, keepdim=True)
    powers = (scores - largest.masked_fill(largest == -math.inf, 0)).exp()
    total = powers.sum(-1, keepdim=True)
    return (powers * total.masked_fill(total == 0, 1).reciprocal()).to(query.dtype)


class _Attention(torch.autograd.Function):
    """Keeps no weights: the gradient computes them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        return attend(query, key, value, mask, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        gradients = attend_backward(gradient, query, key, value, mask, ctx.scale)
        return *(x.sum_to_size(of.shape) for x, of in zip(gradients, (query, key, value), strict=True)), None, None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if scale is None and isinstance(query.shape[-1], torch.SymInt):
        query, scale = query * query.shape[-1] ** -0.5, 1.0
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if is_causal:
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (query, key))
        attn_mask = queries[:, None] >= keys
    if dropout_p or (attn_mask is not None and attn_mask.requires_grad):
        return _matmul(torch.dropout(_weights(query, key, attn_mask, scale), dropout_p, True), value)
    return _Attention.apply(query, key, value, attn_mask, scale)


class _LogSumExp(torch.autograd.Function):
    """Of rows whose largest value is 0. Keeps no exponentials: the gradient computes them again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.exp().sum(-1).log()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, total = ctx.saved_tensors
        return gradient[:, None] * (x - total[:, None]).exp()


def _cross_entropy(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if scores.ndim != 2 or target.is_floating_point() or weight is not None or label_smoothing:
        return aten.cross_entropy_loss(scores, target, weight, reduction, ignore_index, label_smoothing)
    wide, counted = scores.to(torch.promote_types(scores.dtype, torch.float32)), target != ignore_index
    # The largest score is taken from both terms before they are added, or a large shift would cancel the loss.
    largest = wide.detach().amax(-1)
    picked = aten.nll_loss(wide, target, None, _NONE, ignore_index) + largest
    losses = torch.where(counted, _LogSumExp.apply(wide - largest[:, None]) + picked, 0)
    if reduction != _NONE:
        losses = losses.sum() / counted.sum() if reduction == _MEAN else losses.sum()
    return losses.to(scores.dtype)


def _linear_resizing(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch's kernels copy an axis that keeps its size, whatever its scale. Its decomposition does not."""

    def resize(image: Tensor, sizes: list[int] | None, align_corners: bool, scales: list[float] | None) -> Tensor:
        if scales:
            scales = [
                1.0 if torch.sym_int(old * x) == old else x for old, x in zip(image.shape[2:], scales, strict=True)
            ]
        return op(image, sizes, align_corners, scales)

    return resize


class _NearestResizing(torch.autograd.Function):
    """At some scales, PyTorch's decomposition picks other pixels than its kernels do."""

    @staticmethod
    def forward(ctx: Any, name: str, image: Tensor, sizes: list[int] | None, scales: list[float] | None) -> Tensor:
        ctx.arguments = name, image.shape, scales or ()
        return getattr(aten, name).vec(image, sizes, scales)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        name, shape, scales = ctx.arguments
        return None, getattr(aten, f"{name}_backward")(gradient, gradient.shape[2:], shape, *scales), None, None


class _ToGlobal(torch.autograd.Function):
    """A layout changes no value. The gradient goes back to wherever the ops that made `x` are."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, placement: str | None, sbp: str | None) -> Tensor:
        return ours.to_global(x, placement, sbp)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def _summed_layout(placement: str, sbp: str, shape: torch.Size) -> Layout:
    layout = Layout.of(placement, sbp, tuple(shape))
    if layout.combiner not in (None, "sum"):
        raise CompileError(f"local_map has no gradient for the layout {layout}: only partial sums have one")
    return layout


class _ToLocal(torch.autograd.Function):
    """Each rank's use of its shard adds a term to the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, placement: str, sbp: str, rank: int) -> Tensor:
        ctx.arguments = placement, sbp, x.shape, rank
        return ours.to_local(x, placement, sbp, rank)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        placement, sbp, shape, rank = ctx.arguments
        layout = _summed_layout(placement, sbp, shape)
        is_counted = not any(layout.term(rank))  # the other terms of a partial are zeros, whatever `x` is
        shards = [
            gradient if other == rank and is_counted else gradient.new_zeros(layout.local_shape(tuple(shape), other))
            for other in layout.placement.ranks
        ]
        terms = tuple(axis if isinstance(axis, Split) else partial_sum for axis in layout.sbp)
        return ours.from_local(shards, placement, sbp_text(terms)), None, None, None


class _FromLocal(torch.autograd.Function):
    """Every term of a sum gets the whole gradient. Of several replicas, the first is the one that counts."""

    @staticmethod
    def forward(ctx: Any, placement: str, sbp: str, *shards: Tensor) -> Tensor:
        ctx.arguments = placement, sbp
        return ours.from_local(list(shards), placement, sbp)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        placement, sbp = ctx.arguments
        layout = _summed_layout(placement, sbp, gradient.shape)
        duals: dict[Sbp, Sbp] = {broadcast: partial_sum, partial_sum: broadcast}
        dual = sbp_text(tuple(duals.get(axis, axis) for axis in layout.sbp))
        return None, None, *(ours.to_local(gradient, placement, dual, rank) for rank in layout.placement.ranks)


STAND_INS: dict[object, Callable[..., Tensor]] = {
    aten.matmul.default: _matmul,
    aten.scaled_dot_product_attention.default: _attention,
    aten.cross_entropy_loss.default: _cross_entropy,
    **{
        op: _linear_resizing(op)
        for op in (aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)
    },
    **{
        getattr(aten, name).vec: functools.partial(_NearestResizing.apply, name)
        for axes in (1, 2, 3)
        for name in (f"upsample_nearest{axes}d", f"_upsample_nearest_exact{axes}d")
    },
    ours.to_global.default: _ToGlobal.apply,
    ours.to_local.default: _ToLocal.apply,
    ours.from_local.default: lambda shards, placement, sbp: _FromLocal.apply(placement, sbp, *shards),
}
