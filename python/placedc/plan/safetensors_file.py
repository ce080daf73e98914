"""A .safetensors file as a mapping of tensors, of which only the boxes that are asked for are read.

They are read with pread, since the pages of a mapped file would count as this process's memory.
"""

import math
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec
import numpy as np

from placedc import dtypes
from placedc.errors import PlacedError
from placedc.layout.limits import Count
from placedc.plan.lazy_array import Box, box_shape, whole_box
from placedc.plan.paths import PathLike, as_path, explained

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}}
_DTYPES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_LENGTH_BYTES, _MAX_HEADER_BYTES = 8, 100_000_000
_SHORTEST_READ = 128  # bytes: for less, it is quicker to read whole rows and drop the rest


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


@dataclass(frozen=True)
class FileTensor:
    file: "SafetensorsFile"
    offset: int
    shape: tuple[int, ...]
    dtype: dtypes.DType

    def __getitem__(self, box: Box) -> np.ndarray:
        shape, strides = box_shape(box), [math.prod(self.shape[dim + 1 :]) for dim in range(len(box))]
        # The box is made of runs of the file, which start at the last dimension that it cuts.
        cut = max((dim for dim, size in enumerate(shape) if size != self.shape[dim]), default=0)
        if cut and shape[cut] * strides[cut] * self.dtype.itemsize < _SHORTEST_READ:
            return self[box[:cut] + whole_box(self.shape[cut:])][whole_box(shape[:cut]) + box[cut:]]
        starts = np.array(box[cut].start * strides[cut] if box else 0)
        for part, stride in zip(box[:cut], strides, strict=False):
            starts = starts[..., None] + np.arange(part.start, part.stop) * stride
        values = np.empty(shape, self.dtype)
        if values.size:
            offsets = self.offset + starts.ravel() * self.dtype.itemsize
            self.file.read(offsets.tolist(), values.reshape(starts.size, -1).view(np.uint8))
        return values


class SafetensorsFile(Mapping[str, FileTensor]):
    """It stays open, so the file may be deleted or replaced. Writing to it makes later reads fail."""

    def __init__(self, path: PathLike, error: type[PlacedError]) -> None:
        self._path, self._error = as_path(path, "a safetensors file", error), error
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
            weakref.finalize(self, os.close, self._descriptor)
            self._version = self._present_version()
            self._read_header()
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as cause:
            why = _what_it_is(path) or (cause.strerror if isinstance(cause, OSError) else cause)
            advice = "Name a file such as safetensors.torch.save_file writes"
            raise error(f"cannot read {path} as safetensors: {why}. {advice}") from None

    def __getitem__(self, name: str) -> FileTensor:
        entry = self._entries[name]
        if (kind := _DTYPES.get(entry.dtype)) is None:
            raise self._error(f"{self._path} has `{name}` as {entry.dtype}, which placedc does not read")
        dtype, (start, stop) = dtypes.BFLOAT16 if kind == "bfloat16" else np.dtype(kind), entry.data_offsets
        if stop - start != math.prod(entry.shape) * dtype.itemsize:
            raise self._error(f"cannot read `{name}` from {self._path}: its size is not that of its shape")
        try:
            np.broadcast_to(np.empty((), dtype), entry.shape)
        except ValueError as cause:
            raise self._error(f"cannot read `{name}` from {self._path}: {cause}") from None
        return FileTensor(self, self._start + start, entry.shape, dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def read(self, offsets: list[int], rows: np.ndarray) -> None:
        """Fills each row of bytes from its offset."""
        with explained(f"read {self._path}", self._error):
            for offset, row in zip(offsets, rows, strict=True):
                done = 0
                while done < row.size and (count := os.preadv(self._descriptor, [row.data[done:]], offset + done)):
                    done += count
            if self._present_version() != self._version:
                raise self._error(f"{self._path} was written to before all its tensors had been read")

    def _present_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _read_header(self) -> None:
        size, length = self._version[0], int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
        self._start = _LENGTH_BYTES + length
        if length > _MAX_HEADER_BYTES or self._start > size:
            raise ValueError("it does not start with a whole header")
        header = msgspec.json.decode(os.pread(self._descriptor, length, _LENGTH_BYTES), type=dict[str, object])
        self.metadata: dict[str, str] = msgspec.convert(header.pop("__metadata__", None) or {}, dict[str, str])
        self._entries = msgspec.convert(dict(sorted(header.items())), dict[str, _Entry])
        if size != (end := self._start + max((x.data_offsets[1] for x in self._entries.values()), default=0)):
            raise ValueError(f"it has {size} bytes, and its header says {end}")


def _what_it_is(path: PathLike) -> str | None:
    import zipfile  # only a mistake pays for it

    if os.path.isdir(path):
        return "it is a folder"
    if os.path.isfile(path) and zipfile.is_zipfile(path):
        return "it is a zip file, as torch.save and np.savez write"
    return None
