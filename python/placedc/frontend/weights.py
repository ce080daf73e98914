"""The tensors that a model holds, each under one key however many names it has."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from placedc.arrays import torch_to_numpy
from placedc.dtypes import DType
from placedc.errors import CompileError
from placedc.frontend.tensors import element_of, memory_of, storage_of


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    dtype: DType
    value: np.ndarray | None  # None on the meta device; may be a view of the model's memory
    names: tuple[str, ...]  # in the module's state_dict: several if it is tied, none if it is not saved there


class WeightTable:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.keys: dict[str, str] = {}  # by every name that a glob can match
        self._saved: dict[str, None] = {}
        self._by_memory: dict[Hashable, str] = {}

    def add_program(self, program: ExportedProgram) -> dict[str, str]:
        """Adds the program's tensors, and gives the key of each placeholder that stands for one."""
        specs = [spec for spec in program.graph_signature.input_specs if spec.target is not None]
        unsaved = {spec.target for spec in specs if spec.kind == InputKind.BUFFER and not spec.persistent}
        held = {**program.state_dict, **program.constants}
        keys = {name: self._add(name, tensor) for name, tensor in held.items() if isinstance(tensor, torch.Tensor)}
        self._saved.update(dict.fromkeys(name for name in program.state_dict if name not in unsaved))
        for spec in specs:
            if spec.target not in keys:
                raise CompileError(
                    f"the model holds a {type(held[spec.target]).__name__}, and a plan can hold only tensors"
                )
        return {spec.arg.name: keys[spec.target] for spec in specs}

    def _add(self, name: str, tensor: torch.Tensor) -> str:
        element_of(tensor, name)
        memory = memory_of(tensor)
        if memory not in self._by_memory:
            # Each program numbers its captured tensors afresh, so one name may stand for several.
            candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(1)))
            key = self._by_memory[memory] = next(key for key in candidates if key not in self.tensors)
            self.tensors[key] = tensor
        self.keys.setdefault(name, self._by_memory[memory])
        return self._by_memory[memory]

    def names_of(self, key: str) -> list[str]:
        return [name for name, its_key in self.keys.items() if its_key == key]

    def require_own_memory(self, key: str) -> None:
        """A state gets memory of its own, so a write to it could not show through another weight."""
        for other, tensor in self.tensors.items():
            if other != key and _overlap(tensor, self.tensors[key]):
                raise CompileError(
                    f"the model writes to `{key}`, which shares memory with `{other}`. "
                    "Keep one buffer, and take the view inside forward."
                )

    def weights(self) -> dict[str, Weight]:
        names: dict[str, list[str]] = {key: [] for key in self.tensors}
        for name in self._saved:
            names[self.keys[name]].append(name)
        return {
            key: Weight(tuple(x.shape), element_of(x, key), None if x.is_meta else torch_to_numpy(x), tuple(names[key]))
            for key, x in self.tensors.items()
        }


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if storage_of(a) != storage_of(b):
        return False
    return not a.is_cpu or np.shares_memory(torch_to_numpy(a), torch_to_numpy(b))
