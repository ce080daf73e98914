"""GlobalTensors among the examples and in the model. Each is traced as a torch tensor, and its layout is noted."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from placedc.arrays import numpy_to_torch
from placedc.errors import CompileError
from placedc.frontend.annotations import to_global
from placedc.frontend.capture.recorder import untraced
from placedc.frontend.capture.snapshot import Snapshot
from placedc.frontend.tensors import memory_of
from placedc.layout import Layout
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.signature import Signature


def global_tensors_in(arguments: object) -> list[GlobalTensor]:
    return [x for x in pytree.tree_leaves(arguments) if isinstance(x, GlobalTensor)]


def as_examples(arguments: Any) -> Any:
    """An example needs no values, so no shard is read."""

    def example(x: GlobalTensor) -> torch.Tensor:
        if not isinstance(dtype := getattr(torch, x.dtype.name, None), torch.dtype):
            raise CompileError(f"an example is a GlobalTensor of {x.dtype}, which torch has no dtype for")
        return torch.empty(x.shape, dtype=dtype, device="meta")

    return pytree.tree_map_only(GlobalTensor, example, arguments) if global_tensors_in(arguments) else arguments


def input_layouts(signature: Signature, args: Any, kwargs: Any) -> dict[str, Layout]:
    """By name, those of the examples that are GlobalTensors."""
    if not global_tensors_in((args, kwargs)):
        return {}
    examples = zip(signature.input_names, signature.flatten(args, kwargs), strict=True)
    return {name: x.layout for name, x in examples if isinstance(x, GlobalTensor)}


class GlobalConstants:
    """The GlobalTensors that a model reads. A plan holds all ranks' shards, so under MPI they are gathered."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[GlobalTensor, torch.Tensor]] = {}  # by the former's id
        self.layouts: dict[Hashable, Layout] = {}  # by the memory of the stand-in

    def stand_in(self, constant: GlobalTensor) -> torch.Tensor:
        if id(constant) not in self._stand_ins:
            with untraced(), torch.inference_mode(False):
                tensor = numpy_to_torch(constant.gather()).clone()
                self.layouts[memory_of(tensor)] = constant.layout
            vars(tensor).update(placement=constant.placement, sbp=constant.sbp, to_global=partial(to_global, tensor))
            self._stand_ins[id(constant)] = constant, tensor
        return self._stand_ins[id(constant)][1]

    @contextmanager
    def standing_in(self, model: object) -> Iterator[Snapshot]:
        """Wherever the model holds one, so that it has all of a tensor's methods. Gives the model's state with them."""
        original = Snapshot(model)
        try:
            for name, constant in original.global_tensors.items():
                if (place := original.places.get(name)) and place.set:
                    place.set(self.stand_in(constant))
            yield Snapshot(model) if original.global_tensors else original
        finally:
            original.restore()
