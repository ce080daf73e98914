"""A tensor of a GGUF file as transformers' model has it, read when a piece of it is asked for."""

import math
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from placedc import dtypes
from placedc.frontend.gguf.blocks import KINDS, format_of, to_words
from placedc.frontend.gguf.file import GgufFile, TensorEntry
from placedc.plan.block_format import BlockFormat, Quantized
from placedc.sizes import ceil_div

FLOATS = {
    GGMLQuantizationType.F32: dtypes.FLOAT32,
    GGMLQuantizationType.F16: dtypes.FLOAT16,
    GGMLQuantizationType.BF16: dtypes.BFLOAT16,
}


def require_known_types(file: GgufFile) -> None:
    for name, entry in file.tensors.items():
        if entry.kind not in FLOATS and entry.kind not in KINDS:
            known = ", ".join(kind.name for kind in (*FLOATS, *KINDS))
            raise file.unsupported(f"the tensor {name} of the type {entry.kind.name}", f"use a file with only {known}")


@dataclass(frozen=True)
class GgufTensor:
    file: GgufFile
    name: str
    interleaved: int = 0  # the size of a head, if the file has the rows of its two halves in turn
    offset: float = 0  # what the file has added to each value
    dtype = dtypes.FLOAT32

    @property
    def shape(self) -> tuple[int, ...]:
        return self._entry.shape

    @property
    def narrow_form(self) -> BlockFormat | dtypes.DType | None:
        """How a matrix is stored, unless that is as f32."""
        kind = self._entry.kind
        if len(self.shape) != 2 or kind == GGMLQuantizationType.F32:
            return None
        return FLOATS[kind] if kind in FLOATS else format_of(kind, self.shape[1])

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if len(self.shape) == 1:
            return (self._in_halves(self._floats(self.file.read_rows(self.name, range(1)))[0]) - self.offset)[index]
        return self._floats(self._rows(index[0]))[:, index[1]]

    def quantized(self, rows: slice) -> Quantized:
        kind = self._entry.kind
        return Quantized(format_of(kind, self.shape[1]), to_words(kind, self._rows(rows)))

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
