"""Ops whose gradient, as autograd would trace it, cannot be compiled, is quadratic, or is not eager PyTorch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from placedc.frontend.aten.losses import MEAN, NONE
from placedc.frontend.aten.table import aten
from placedc.frontend.capture.selections import picked_by_positions
from placedc.frontend.differentiable import STAND_INS


def _stands_in_for[Function: Callable[..., Any]](op: object) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        STAND_INS[op] = function
        return function

    return enter


def _in_place(op: object, function: Callable[..., Tensor]) -> None:
    STAND_INS[op] = lambda x, *args, **kwargs: x.copy_(function(x.clone(), *args, **kwargs))


# ---- A sparse gradient has the values of the dense one


@_stands_in_for(aten.embedding.default)
def _embedding(table: Tensor, index: Tensor, *options: Any) -> Tensor:
    return aten.embedding.default(table, index, *options[:2])


@_stands_in_for(aten._embedding_bag.default)
def _embedding_bag(
    table: Tensor, index: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0, *options: Any
) -> tuple[Tensor, ...]:
    return aten._embedding_bag.default(table, index, offsets, by_frequency, mode, False, *options[1:])


@_stands_in_for(aten.gather.default)
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return aten.gather.default(x, dim, index)


# ---- PyTorch's gradients pass through tensors whose shapes depend on the data


@_stands_in_for(aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, fill: Tensor) -> Tensor:
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    return torch.where(x.new_zeros(shape, dtype=torch.bool).index_fill(dim, index, True), fill.to(x), x)


STAND_INS[aten.masked_select.default] = functools.partial(picked_by_positions, aten.masked_select.default)


class _MaskedPut(torch.autograd.Function):
    """`x[:, ..., mask] = values`, where `dim` is the first dimension that the mask covers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, dim: int, mask: Tensor, accumulate: bool) -> Tensor:
        ctx.save_for_backward(mask)
        ctx.arguments = values.shape, dim, accumulate
        return aten.index_put.default(x, [*[None] * dim, mask], values, accumulate)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (mask,), (shape, dim, accumulate) = ctx.saved_tensors, ctx.arguments
        rows = gradient.flatten(dim, dim + mask.ndim - 1)
        is_picked = mask.reshape(-1, *[1] * (rows.ndim - dim - 1))
        full_shape = ((1,) * rows.ndim + shape)[-rows.ndim :]
        if full_shape[dim] == 1:
            picked = torch.where(is_picked, rows, 0)
        else:
            picked = rows.index_select(dim, mask.flatten().nonzero_static(size=full_shape[dim], fill_value=0)[:, 0])
        of_x = gradient if accumulate else rows.masked_fill(is_picked, 0).reshape(gradient.shape)
        return of_x, picked.sum_to_size(full_shape).reshape(shape), None, None, None


def _lone_mask(indices: list[Tensor | None]) -> tuple[int, Tensor] | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].dtype in (torch.bool, torch.uint8) else None


@_stands_in_for(aten.index_put.default)
def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if (masked := _lone_mask(indices)) is None or not values.requires_grad:
        return aten.index_put.default(x, indices, values, accumulate)
    return _MaskedPut.apply(x, values, masked[0], masked[1].bool(), accumulate)


@_stands_in_for(aten.index_put_.default)
def _index_put_(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if _lone_mask(indices) is None or not values.requires_grad:
        return aten.index_put_.default(x, indices, values, accumulate)
    return x.copy_(_index_put(x, indices, values, accumulate))


# ---- PyTorch's gradient takes only constant sizes

STAND_INS[aten.sgn.default] = torch.sign


# ---- PyTorch's gradients do far more work than they must


class _RunningProduct(torch.autograd.Function):
    """Unable to look for zeros while it is traced, PyTorch's gradient would take a product for each element."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        products = aten.cumprod.default(x, dim)
        ctx.save_for_backward(x, products)
        ctx.dim = dim
        return products

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x, products), dim = ctx.saved_tensors, ctx.dim
        zeros_so_far = (x == 0).cumsum(dim)
        is_first_zero = (x == 0) & (zeros_so_far == 1)

        def sums_from_here_on(terms: Tensor) -> Tensor:
            return terms.flip(dim).cumsum(dim).flip(dim)

        # Before the first zero, an element can be divided out. Whatever comes after that zero has no effect.
        before = sums_from_here_on(gradient * products) / x
        at_zero = sums_from_here_on(gradient * x.masked_fill(is_first_zero, 1).cumprod(dim))
        return torch.where(zeros_so_far == 0, before, torch.where(is_first_zero, at_zero, 0)), None


@_stands_in_for(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _RunningProduct.apply(x.to(dtype or x.dtype), dim)


@_stands_in_for(aten.bilinear.default)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As matrix products, where PyTorch has sums of triple products."""
    outputs, _, columns = weight.shape
    partial = (a @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (outputs, columns))
    result = (partial * b.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


_in_place(aten.index_fill_.int_Tensor, _index_fill)
_in_place(aten.cumprod_.default, _cumprod)


# ---- Their gradients have no decomposition, so autograd goes through that of the op itself

STAND_INS.update(
    {op: decomposition_table[op] for op in (aten.upsample_linear1d.default, aten.upsample_trilinear3d.default)}
)


# ---- At a margin that is met exactly, PyTorch's kernels have a slope of 0, and its decompositions do not


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@_stands_in_for(aten.multi_margin_loss.default)
def _multi_margin_loss(
    scores: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    rows, labels = torch.atleast_2d(scores), target.reshape(-1, 1)
    shortfalls = (margin - rows.gather(1, labels) + rows).relu() ** p
    losses = shortfalls.masked_fill(torch.arange(rows.shape[1], device=rows.device) == labels, 0).mean(1)
    losses = losses if weight is None else losses * weight[labels[:, 0]]
    return _reduced(losses.reshape(target.shape), reduction)


@_stands_in_for(aten.multilabel_margin_loss.default)
def _multilabel_margin_loss(scores: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    rows, labels = torch.atleast_2d(scores, target)
    is_listed = (labels < 0).cumsum(1) == 0  # a row's labels end at its first -1
    labels = labels.masked_fill(~is_listed, 0)
    is_other = torch.zeros_like(labels).scatter_add(1, labels, is_listed.long()) == 0
    shortfalls = (1 - rows.gather(1, labels)[:, :, None] + rows[:, None]).relu()
    losses = torch.where(is_listed[:, :, None] & is_other[:, None], shortfalls, 0).sum(1).mean(1)
    return _reduced(losses.reshape(scores.shape[:-1]), reduction)
