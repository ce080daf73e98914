"""The tensors of a model as transformers saves them: one safetensors file, or several and an index."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from placedc.errors import PlacedError
from placedc.plan.lazy_array import LazyArray
from placedc.plan.paths import PathLike, as_path, explained, is_gguf
from placedc.plan.safetensors_file import FileTensor, SafetensorsFile

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_ID = re.compile(r"(?:hf:)?(\w[\w.-]*(?:/\w[\w.-]*)?)")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".npz", ".gguf", ".plan")

Finder = Callable[[str], Path | None]  # gives one of a model's files, if it has one of that name


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Shards(Mapping[str, FileTensor]):
    """A file is opened, and downloaded, only once a tensor in it is needed."""

    def __init__(self, index: Path, find: Finder, error: type[PlacedError]) -> None:
        self._index, self._find, self._error = index, find, error
        self._files: dict[str, SafetensorsFile] = {}
        try:
            with explained(f"read {index}", error):
                self._homes = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
        except (msgspec.DecodeError, UnicodeError, RecursionError) as cause:
            raise error(f"{index} is not an index of safetensors files, such as {INDEX}: {cause}") from None

    def __getitem__(self, name: str) -> FileTensor:
        if (home := self._homes[name]) not in self._files:
            if (path := self._find(home)) is None:
                raise self._error(f"the shard {home} is missing, in which {self._index} says that {name} is")
            self._files[home] = SafetensorsFile(path, self._error)
        if name not in self._files[home]:
            raise self._error(f"the shard {home} lacks {name}, which {self._index} says that it has")
        return self._files[home][name]

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def open_tensors(given: PathLike, error: type[PlacedError]) -> Mapping[str, LazyArray]:
    """From a safetensors or GGUF file, an index, a folder or a hub id."""
    if is_gguf(given):
        try:
            from placedc.plan.gguf.file import GgufFile
            from placedc.plan.gguf.tensors import GgufTensors
        except ImportError:
            raise error(f"reading {given} needs `pip install gguf`") from None
        return GgufTensors(GgufFile(given, error))
    if (tensors := find_tensors(given, error)) is None:
        raise error(f"{given} has neither {SINGLE} nor {INDEX}: name the safetensors file, or save the model as one")
    return tensors


def find_tensors(given: PathLike, error: type[PlacedError]) -> Mapping[str, FileTensor] | None:
    """None for a folder or a hub id that has its weights in another format."""
    path, find = as_path(given, "a safetensors file or a model's folder", error), finder(given, error)
    if find is None:
        is_index = path.suffix == ".json"
        return _Shards(path, functools.partial(_in, path.parent), error) if is_index else SafetensorsFile(path, error)
    if single := find(SINGLE):
        return SafetensorsFile(single, error)
    return _Shards(index, find, error) if (index := find(INDEX)) else None


def is_from_transformers(given: PathLike) -> bool:
    return not os.path.isfile(given) or (os.path.isfile(Path(given).with_name("config.json")) and not is_gguf(given))


def finder(given: PathLike, error: type[PlacedError]) -> Finder | None:
    """For a folder or a hub id."""
    if os.path.isdir(given):
        return functools.partial(_in, Path(given))
    if not isinstance(given, str) or os.path.lexists(given) or given.endswith(_FILE_SUFFIXES):
        return None
    return functools.partial(_from_hub, match[1], error) if (match := _HUB_ID.fullmatch(given)) else None


def _in(folder: Path, name: str) -> Path | None:
    return folder / name if os.path.isfile(folder / name) else None


def _from_hub(repository: str, error: type[PlacedError], name: str) -> Path | None:
    neither = f"{repository} is no file or folder, and as a hub id it"
    try:
        import huggingface_hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise error(f"{neither} needs `pip install huggingface_hub`") from None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except EntryNotFoundError:
        return None
    except Exception as cause:
        raise error(f"{neither} gives: {str(cause).strip().partition(chr(10))[0]}") from None
