"""One call of an op or a module."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Sample:
    """Its first tensor is split along `dim`, if that is not None."""

    callee: Callable[..., Any]
    leaves: list[Any]
    structure: pytree.TreeSpec
    dim: int | None = None

    @staticmethod
    def of(callee: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Sample":
        return Sample(callee, *pytree.tree_flatten((args, kwargs)))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def copies(self) -> list[torch.Tensor]:
        return [x.detach().clone(memory_format=torch.contiguous_format) for x in self.tensors]

    def arguments(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)

    def rounded(self) -> "Sample":
        """With whole numbers, which tie with each other and fall on the kinks of functions."""
        return replace(self, leaves=[x.round() if _is_float(x) else x for x in self.leaves])

    def in_float64(self) -> "Sample":
        callee = copy.deepcopy(self.callee).double() if isinstance(self.callee, torch.nn.Module) else self.callee
        return replace(self, callee=callee, leaves=[x.double() if _is_float(x) else x for x in self.leaves])

    def __str__(self) -> str:
        shapes = [f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in self.tensors]
        module = f"{self.callee} of " * isinstance(self.callee, torch.nn.Module)
        return f"{module}{self.arguments(shapes)}, split along {self.dim}"


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
