"""Made-up weights for a model on the meta device, with which it can be run in little time and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from placedc.frontend.recipes.initial import replaced_tensors, tensors_of
from placedc.frontend.tensors import storage_of

aten = torch.ops.aten
_DEPTH = 64  # the terms that are kept of each sum in a product with a weight


@contextmanager
def trial_weights(model: torch.nn.Module) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    made = {id(x): _made_up(x, generator) for x in tensors_of(model).values() if x.is_meta}
    with replaced_tensors(model, made), torch.device("cpu"), _ShallowProducts(set(map(storage_of, made.values()))):
        yield


def _made_up(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each row is the one before it, moved along by one, so a matrix takes the memory of a row and a column."""
    values = torch.randn(sum(like.shape) + 1, generator=generator, device="cpu") * (
        _DEPTH**-0.5 if like.ndim > 1 else 1
    )
    return (values * like.is_floating_point()).to(like.dtype).as_strided(like.shape, [1] * like.ndim)


class _ShallowProducts(TorchDispatchMode):
    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self._weights = weights

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.addmm.default, aten.bmm.default) and storage_of(args[-1]) in self._weights:
            args = *args[:-2], args[-2][..., :_DEPTH], args[-1][..., :_DEPTH, :]
        return op(*args, **kwargs or {})
