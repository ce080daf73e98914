"""The header of a GGUF file: its settings, and where each tensor is.

The `gguf` package's own reader makes two arrays for each token of the vocabulary, which takes seconds and hundreds of
megabytes, and it trusts the counts in a damaged file.
"""

import math
import os
import struct
import weakref
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from placedc.arrays import round_up
from placedc.errors import CompileError, PlacedError
from placedc.plan.paths import GGUF_MAGIC, PathLike, explained

_VERSIONS = (2, 3)
_MAX_RANK = 4
_REQUIRED = object()


class TensorEntry(NamedTuple):
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order
    offset: int  # into the file's data

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // weights * size

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


class GgufFile:
    """It stays open, so its tensors can be read later even if another file has taken its name."""

    def __init__(self, path: PathLike, error: type[PlacedError] = CompileError) -> None:
        self.path, self.error = os.fspath(path), error
        self.settings: dict[str, Any] = {}
        self.tensors: dict[str, TensorEntry] = {}
        with explained(f"read {self.path}", error):
            self._stream: BinaryIO = open(path, "rb")  # noqa: SIM115
        weakref.finalize(self, self._stream.close)
        self._size = os.fstat(self._stream.fileno()).st_size
        self._read_header()
        alignment = self.setting("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
        if alignment < 1:
            raise self.damaged(f"its alignment is {alignment}")
        self._data_start = round_up(self._stream.tell(), alignment)
        self._require_whole()

    def setting(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self.settings:
            if default is _REQUIRED:
                raise self.damaged(f"it lacks the setting {key}")
            return default
        value = self.settings[key]
        if not isinstance(value, (int, float) if kind is float else kind):
            raise self.unsupported(f"a {type(value).__name__} for the setting {key}")
        return value

    def own_setting(self, key: str, kind: type, *default: object) -> Any:
        """One under the architecture's name."""
        return self.setting(f"{self.architecture}.{key}", kind, *default)

    def count(self, key: str, *default: int) -> int:
        if (value := self.own_setting(key, int, *default)) < 1:
            raise self.damaged(f"{self.architecture}.{key} is {value}")
        return value

    @property
    def architecture(self) -> str:
        return self.setting("general.architecture", str)

    @property
    def head_size(self) -> int:
        return self.count("attention.key_length", self.count("embedding_length") // self.count("attention.head_count"))

    def read_rows(self, name: str, rows: range) -> np.ndarray:
        """The bytes of a run of a tensor's rows, as [rows, bytes]."""
        entry = self.tensors[name]
        result = np.empty((len(rows), entry.row_bytes), np.uint8)
        rest, start = result.reshape(-1), self._data_start + entry.offset + rows.start * entry.row_bytes
        while rest.size:
            if not (count := os.preadv(self._stream.fileno(), [rest.data], start)):
                raise self.damaged(f"it has been cut short within the tensor {name}")
            rest, start = rest[count:], start + count
        return result

    def damaged(self, fault: str) -> PlacedError:
        return self.error(f"the GGUF file {self.path} is damaged: {fault}. Download or convert it again")

    def unsupported(self, what: str, remedy: str = "compile the model that it was made from") -> PlacedError:
        return self.error(f"the GGUF file {self.path} has {what}, which is not supported: {remedy}")

    def _read_header(self) -> None:
        if self._stream.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise self.error(f"{self.path} is not a GGUF file, or is damaged: it does not start with 'GGUF'")
        version, tensors, settings = self._numbers("<IQQ")
        if version not in _VERSIONS:
            raise self.unsupported(f"version {version}" if version & 0xFFFF else "big-endian numbers")
        for _ in range(settings):
            key = self._string()
            self.settings[key] = self._value(key, *self._numbers("<I"))
        for _ in range(tensors):
            name, (rank,) = self._string(), self._numbers("<I")
            if not 1 <= rank <= _MAX_RANK or name in self.tensors:
                raise self.damaged(f"its entry for the tensor {name[:64]!r} makes no sense")
            *sizes, kind, offset = self._numbers(f"<{rank}QIQ")
            if kind not in GGML_QUANT_SIZES:
                raise self.unsupported(f"the tensor {name} of the unknown type {kind}")
            self.tensors[name] = TensorEntry(GGMLQuantizationType(kind), tuple(reversed(sizes)), offset)

    def _require_whole(self) -> None:
        if (count := self.setting("split.count", int, 1)) > 1:
            raise self.error(
                f"{self.path} is one of the {count} parts of a split GGUF file: "
                "join them with `llama-gguf-split --merge`"
            )
        end = 0
        for name, entry in sorted(self.tensors.items(), key=lambda item: item[1].offset):
            if entry.offset < end or entry.shape[-1] % GGML_QUANT_SIZES[entry.kind][0]:
                raise self.damaged(f"the tensor {name} overlaps another, or is not whole blocks")
            end = entry.offset + entry.rows * entry.row_bytes
            if self._data_start + end > self._size:
                raise self.damaged(f"it is truncated, and ends before the tensor {name} does")

    def _bytes(self, count: int) -> bytes:
        if count > self._size or len(data := self._stream.read(count)) < count:
            raise self.damaged("it is truncated, or a length in its header is wrong")
        return data

    def _numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(form, self._bytes(struct.calcsize(form)))

    def _string(self) -> str:
        return self._bytes(*self._numbers("<Q")).decode(errors="replace")

    def _value(self, key: str, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        return self._values(key, *self._numbers("<IQ"))

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise self.damaged(f"the setting {key[:64]!r} has the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist()
