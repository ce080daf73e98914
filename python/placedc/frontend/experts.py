"""Mixtures of experts, as matmuls in which each row picks its matrix. Nothing is sorted until layouts are settled."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from placedc.errors import CompileError


def _routed_product(rows: Tensor, matrices: Tensor, groups: Tensor) -> Tensor:
    """Only the shape: [rows..., k] x [groups, k, n], with a group for each row."""
    return rows.new_empty((*rows.shape[:-1], matrices.shape[-1]))


def _grouped_outer(lhs: Tensor, rhs: Tensor, groups: Tensor, like: Tensor) -> Tensor:
    return lhs.new_empty(like.shape)


routed_product = torch.library.custom_op("placedc::routed_product", _routed_product, mutates_args=())
grouped_outer = torch.library.custom_op("placedc::grouped_outer", _grouped_outer, mutates_args=())
routed_product.register_fake(_routed_product)
grouped_outer.register_fake(_grouped_outer)


class _RoutedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, groups: Tensor) -> Tensor:
        ctx.save_for_backward(rows, matrices, groups)
        return routed_product(rows, matrices, groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, matrices, groups = ctx.saved_tensors
        return routed_product(gradient, matrices.mT, groups), grouped_outer(rows, gradient, groups, matrices), None


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None) -> Tensor:
    """PyTorch's op, whose rows are sorted by group. It leaves those past the last group unset, and here they are 0."""
    if bias is not None or out_dtype not in (None, a.dtype):
        raise CompileError("grouped_mm takes no bias, and gives the dtype of its operands")
    if offs is None:
        return a @ b

    def groups(count: int) -> Tensor:
        return (torch.arange(count, device=offs.device)[:, None] >= offs).sum(1)

    if a.ndim == 3:
        return _RoutedProduct.apply(b.mT, a.mT, groups(b.shape[1])).mT
    if b.ndim == 3:
        return _RoutedProduct.apply(a, b, groups(a.shape[0]))
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        raise CompileError("grouped_mm of two matrices, in groups along their depth, has no gradient")
    return grouped_outer(a.mT, b, groups(a.shape[1]), a.new_zeros(()).expand(offs.shape[0], a.shape[0], b.shape[1]))


def experts_replacements() -> Iterator[tuple[object, str, Callable[..., Any]]]:
    """Whichever way transformers is set to run its experts, they are traced as `_experts_forward`."""
    if moe := sys.modules.get("transformers.integrations.moe"):
        original = moe.ExpertsInterface.get_interface

        def get_interface(self: Any, name: str | None, default: Callable[..., Tensor]) -> Any:
            is_standard = type(self) is moe.ExpertsInterface and name in (None, "eager", *_STANDARD_WAYS)
            return _experts_forward if is_standard else original(self, name, default)

        yield moe.ExpertsInterface, "get_interface", get_interface


_STANDARD_WAYS = ("auto", "batched_mm", "grouped_mm")


def _experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def linear(x: Tensor, name: str) -> Tensor:
        weight = getattr(self, name)
        product = _RoutedProduct.apply(x.to(weight.dtype), weight if self.is_transposed else weight.mT, top_k_index)
        return product + getattr(self, f"{name}_bias")[top_k_index] if self.has_bias else product

    def by_rows(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """A model's own functions expect a matrix."""
        return function(*(x.flatten(0, 1) for x in arguments)).unflatten(0, top_k_index.shape)

    x = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1)
    x = by_rows(self._apply_gate, linear(x, "gate_up_proj")) if self.has_gate else self.act_fn(linear(x, "up_proj"))
    x = linear(x, "down_proj")
    if self.has_post_expert_norm:
        x = by_rows(self._apply_post_expert_norm, x, top_k_index)
    return (x * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
