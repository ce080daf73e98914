"""The tensors of a GGUF file as transformers' model has them. Each is read when a piece of it is asked for."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from placedc.plan.encoding import NarrowForm
from placedc.plan.gguf.blocks import KINDS, format_of, to_words
from placedc.plan.gguf.file import GgufFile, TensorEntry
from placedc.plan.lazy_array import Box
from placedc.sizes import ceil_div

_HALVES: dict[GGMLQuantizationType, NarrowForm] = {GGMLQuantizationType.F16: "f16", GGMLQuantizationType.BF16: "bf16"}
_TYPES = (GGMLQuantizationType.F32, *_HALVES, *KINDS)


class Changes(NamedTuple):
    """What llama.cpp's converter does to an architecture's weights."""

    interleaves: bool = False  # the halves of each head of its queries and keys, since llama.cpp rotates neighbours
    norm_offset: float = 0  # is added to the weights of norms


# Files of Mistral and SmolLM name the architecture "llama".
_CHANGES = {
    "llama": Changes(interleaves=True),
    **dict.fromkeys(("qwen2", "qwen3", "phi3"), Changes()),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), Changes(norm_offset=1)),
}


class GgufTensors(Mapping[str, "GgufTensor"]):
    """By a tensor's name in transformers, or in the file."""

    def __init__(self, file: GgufFile) -> None:
        if file.architecture not in _CHANGES:
            remedy = f"use one of {', '.join(_CHANGES)}, or compile the model that it was made from"
            raise file.unsupported(f"the architecture {file.architecture!r}", remedy)
        if file.own_setting("expert_count", int, 0):
            raise file.unsupported("a mixture of experts")
        for name, entry in file.tensors.items():
            if entry.kind not in _TYPES:
                remedy = f"use a file with only {', '.join(kind.name for kind in _TYPES)}"
                raise file.unsupported(f"the tensor {name} of the type {entry.kind.name}", remedy)
        if (layers := file.count("block_count")) > len(file.tensors):
            raise file.damaged(f"it has too few tensors for its {layers} layers")
        (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._file, self._changes, self._names = (
            file,
            _CHANGES[file.architecture],
            gguf.get_tensor_name_map(kind, layers),
        )

    def name_in_file(self, name: str) -> str:
        return self._names.get_name(name, (".weight", ".bias")) or name

    def __getitem__(self, name: str) -> "GgufTensor":
        if (own := self.name_in_file(name)) not in self._file.tensors:
            raise KeyError(name)
        is_rotated = self._changes.interleaves and (".attn_q." in own or ".attn_k." in own)
        offset = self._changes.norm_offset if own.endswith("norm.weight") else 0
        return GgufTensor(self._file, own, self._file.head_size if is_rotated else 0, offset)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.tensors)

    def __len__(self) -> int:
        return len(self._file.tensors)


@dataclass(frozen=True)
class GgufTensor:
    file: GgufFile
    name: str
    interleaved: int = 0  # the size of a head, if the file has the rows of its two halves in turn
    offset: float = 0  # what the file has added to each value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.shape

    @property
    def narrow_form(self) -> NarrowForm | None:
        kind = self._entry.kind
        if len(self.shape) != 2 or kind == GGMLQuantizationType.F32:
            return None
        return _HALVES[kind] if kind in _HALVES else format_of(kind, self.shape[1])

    def __getitem__(self, index: Box) -> np.ndarray:
        if len(self.shape) == 1:
            return (self._in_halves(self._floats(self.file.read_rows(self.name, range(1)))[0]) - self.offset)[index]
        return self._floats(self._rows(index[0]))[:, index[1]]

    def words(self, rows: slice) -> np.ndarray:
        return to_words(self._entry.kind, self._rows(rows))

    @property
    def _entry(self) -> TensorEntry:
        return self.file.tensors[self.name]

    def _floats(self, rows: np.ndarray) -> np.ndarray:
        return gguf.dequantize(rows, self._entry.kind)

    def _rows(self, rows: slice) -> np.ndarray:
        """Their bytes."""
        (start, stop, _), head = rows.indices(self.shape[0]), self.interleaved or 1
        heads = range(start // head * head, ceil_div(stop, head) * head)
        return self._in_halves(self.file.read_rows(self.name, heads))[start - heads.start : stop - heads.start]

    def _in_halves(self, x: np.ndarray) -> np.ndarray:
        if not self.interleaved:
            return x
        return x.reshape(-1, self.interleaved // 2, 2, math.prod(x.shape[1:])).swapaxes(1, 2).reshape(x.shape)
