"""A .safetensors file as a mapping, which reads each tensor when it is asked for."""

import os
from collections.abc import Iterator, Mapping

import numpy as np
import safetensors

from placedc import dtypes
from placedc.errors import PlacedError
from placedc.plan.paths import PathLike, as_path

_NUMPY_HAS = {"BOOL", "F16", "F32", "F64", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))}


class SafetensorsFile(Mapping[str, np.ndarray]):
    def __init__(self, path: PathLike, error: type[PlacedError]) -> None:
        self._path, self._error = as_path(path, "a safetensors file", error), error
        try:
            self._file = safetensors.safe_open(self._path, "numpy")
        except (OSError, UnicodeError, safetensors.SafetensorError) as cause:
            advice = "Name a file such as safetensors.torch.save_file writes"
            raise error(f"cannot read {path} as safetensors: {_what_it_is(path) or cause}. {advice}") from None
        self._names = dict.fromkeys(self._file.keys())
        self.metadata = self._file.metadata() or {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        if (kind := self._file.get_slice(name).get_dtype()) == "BF16":
            dtypes.named("bfloat16")  # safetensors asks NumPy for it by name
        elif kind not in _NUMPY_HAS:
            raise self._error(f"{self._path} has `{name}` as {kind}, which placedc does not read")
        try:
            return self._file.get_tensor(name)
        except (ValueError, safetensors.SafetensorError) as cause:
            raise self._error(f"cannot read `{name}` from {self._path}: {cause}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _what_it_is(path: PathLike) -> str | None:
    import zipfile  # only a mistake pays for it

    if os.path.isdir(path):
        return "it is a folder"
    if os.path.isfile(path) and zipfile.is_zipfile(path):
        return "it is a zip file, as torch.save and np.savez write"
    return None
