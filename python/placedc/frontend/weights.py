"""The tensors that a model holds, each under one key however many names it has."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from placedc.arrays import torch_to_numpy
from placedc.dtypes import DType
from placedc.errors import CompileError
from placedc.frontend.tensors import element_of, memory_of, overlap


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: DType
    value: np.ndarray | None  # None on the meta device; may be a view of the model's memory
    names: tuple[str, ...]  # in the module's state_dict: several if it is tied, none if it is not saved there


class WeightTable:
    def __init__(self, registered: Mapping[str, torch.Tensor], saved: Iterable[str]) -> None:
        """Starts with the model's parameters and buffers. `saved` are the names in its state_dict."""
        self.tensors: dict[str, torch.Tensor] = {}
        self.keys: dict[str, str] = {}  # by every name that a glob can match
        self._saved = list(saved)
        self._by_memory: dict[Hashable, str] = {}
        self._read: set[str] = set()
        for name, tensor in registered.items():
            self.add(name, tensor)
        self._read.clear()

    def add(self, name: str, tensor: torch.Tensor) -> str:
        """A tensor that the plan reads. Gives its key."""
        element_of(tensor, name)
        memory = memory_of(tensor)
        if memory not in self._by_memory:
            # Tensors that the model does not name all have one name.
            candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(len(self.tensors))))
            key = self._by_memory[memory] = next(key for key in candidates if key not in self.tensors)
            self.tensors[key] = tensor
        self.keys.setdefault(name, self._by_memory[memory])
        self._read.add(self._by_memory[memory])
        return self._by_memory[memory]

    def names_of(self, key: str) -> list[str]:
        return [name for name, its_key in self.keys.items() if its_key == key]

    def require_own_memory(self, key: str) -> None:
        """A state gets memory of its own, so a write to it could not show through another weight."""
        for other, tensor in self.tensors.items():
            if other != key and overlap(tensor, self.tensors[key]):
                raise CompileError(
                    f"the model writes to `{key}`, which shares memory with `{other}`. "
                    "Keep one buffer, and take the view inside forward."
                )

    def weights(self) -> dict[str, Weight]:
        names: dict[str, list[str]] = {key: [] for key in self.tensors}
        for name in self._saved:
            names[self.keys[name]].append(name)
        return {key: self._weight(key, tuple(names[key])) for key in self.tensors}

    def _weight(self, key: str, names: tuple[str, ...]) -> Weight:
        tensor = self.tensors[key]
        shape, dtype = tuple(tensor.shape), element_of(tensor, key)
        if not tensor.is_meta:
            return Weight(shape, dtype, torch_to_numpy(tensor), names)
        if names or key in self._read:  # even outside the state_dict, its values can come only with the weights
            return Weight(shape, dtype, None, names or (key,))
        return Weight(shape, dtype, np.broadcast_to(np.zeros((), dtype), shape), ())
