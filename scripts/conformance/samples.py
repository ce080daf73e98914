"""One call of an op or a module."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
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
    varying: tuple[tuple[int, int, int], ...] = ()  # a tensor's position, a dimension, and its size in PyTorch's sample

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

    def with_varying(self, sizes: Collection[int]) -> "Sample":
        """All dimensions that have one of these sizes vary, and those of one size together."""
        dims = ((i, dim, size) for i, x in enumerate(self.tensors) for dim, size in enumerate(x.shape))
        return replace(self, varying=tuple(each for each in dims if each[2] in sizes))

    def resized(self, sizes: Mapping[int, int]) -> "Sample":
        """Elements are repeated or dropped, so they stay valid. Repeated numbers shrink a little, so as not to tie."""
        tensors = self.copies()
        for position, dim, old in self.varying:
            x, sources = tensors[position].movedim(dim, -1), torch.arange(sizes[old]) * old // sizes[old]
            is_repeated = torch.arange(sizes[old]) > torch.searchsorted(sources, sources)
            x = x[..., sources]
            if _is_float(x) and not _is_labels(self.tensors[position]):
                noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(dim))
                is_sorted = torch.equal(x, x.sort().values)
                x = x * (1 - is_repeated * noise / 8).to(x.dtype)
                x = x.sort().values if is_sorted else x
            tensors[position] = x.movedim(-1, dim)
        return replace(self, leaves=pytree.tree_leaves(self.arguments(tensors)))

    def in_float64(self) -> "Sample":
        callee = copy.deepcopy(self.callee).double() if isinstance(self.callee, torch.nn.Module) else self.callee
        return replace(self, callee=callee, leaves=[x.double() if _is_float(x) else x for x in self.leaves])

    def __str__(self) -> str:
        shapes = [f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in self.tensors]
        module = f"{self.callee} of " * isinstance(self.callee, torch.nn.Module)
        return f"{module}{self.arguments(shapes)}, split along {self.dim}"


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def _is_labels(x: torch.Tensor) -> bool:
    return torch.equal(x, x.round()) and len(x.unique()) < x.numel()
