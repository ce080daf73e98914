"""A checkpoint folder: an index, and a safetensors file for each rank. See docs/generation.md.

Each save writes rank files under new names, and then replaces the index. That one rename is the commit.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from placedc.errors import PlacedError, PlanError
from placedc.layout.shards import join_shards
from placedc.plan.atomic import replacing
from placedc.plan.manifest import PlacedTensor

INDEX, VERSION = "checkpoint.json", 1
_STAGING = ".staging"  # safetensors leaves temporary files of its own when it is killed
_RANK_FILE = re.compile(r"rank-\d+\.([0-9a-f]{16})\.safetensors")


class _Versioned(msgspec.Struct):
    version: int


class Index(_Versioned):
    id: str  # in the names of this save's rank files
    tensors: list[PlacedTensor]
    aliases: dict[str, str]  # the other names of tied weights, and the name under which each is stored
    has_weights: bool


def writers(tensor: PlacedTensor) -> list[int]:
    """The ranks whose files have a shard of the tensor: of those that hold the same values, the first."""
    layout, first = tensor.layout, dict[object, int]()
    for rank in layout.placement.ranks:
        first.setdefault((layout.term(rank), layout.runs(tensor.shape, rank)), rank)
    return list(first.values())


@contextmanager
def reported(action: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise PlanError(f"cannot {action} the checkpoint {folder}: {error}") from None


@contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """A save removes files that the index does not name, so it must not overlap another save or a load."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


def write_rank(folder: Path, index: Index, rank: int, shards: dict[str, np.ndarray]) -> None:
    """The shards must be dense."""
    path = _rank_path(folder, index, rank)
    staged = folder / _STAGING / path.name
    staged.parent.mkdir(exist_ok=True)
    safetensors.numpy.save_file(shards, staged, {name: _checksum(shard) for name, shard in shards.items()})
    _sync(staged)
    staged.replace(path)


def commit(folder: Path, index: Index) -> None:
    _sync(folder)
    with replacing(folder / INDEX) as file:
        file.write(msgspec.json.encode(index))
    _sync(folder)


def remove_unnamed(folder: Path) -> None:
    """Removes the rank files of earlier saves, and of those that failed."""
    shutil.rmtree(folder / _STAGING, ignore_errors=True)
    with suppress(OSError, PlanError):  # the next save tries again
        current = read_index(folder).id if (folder / INDEX).exists() else None
        for path in folder.iterdir():
            if (match := _RANK_FILE.fullmatch(path.name)) and match[1] != current:
                path.unlink()


def read_index(folder: Path) -> Index:
    with reported("read", folder):
        text = (folder / INDEX).read_bytes()
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise PlanError(f"{folder} has checkpoint version {version}, but this placedc reads only {VERSION}")
        return msgspec.json.decode(text, type=Index)
    except msgspec.DecodeError as error:
        raise PlanError(f"{folder / INDEX} is malformed: {error}") from None


def read_tensor(folder: Path, index: Index, tensor: PlacedTensor) -> np.ndarray:
    """The whole value, verified."""
    try:
        shapes = {rank: tensor.local_shape(rank) for rank in writers(tensor)}
    except (PlacedError, ValueError, IndexError):
        raise PlanError(f"{folder / INDEX} is malformed: {tensor.name} has an impossible layout") from None
    shards, dtype = {}, tensor.dtype  # which teaches NumPy the name bfloat16, before safetensors asks for it
    for rank, shape in shapes.items():
        path = _rank_path(folder, index, rank)
        with reported("read", folder), safetensors.safe_open(path, "numpy") as file:
            shard, checksums = file.get_tensor(tensor.name), file.metadata() or {}
        if (shard.shape, shard.dtype, _checksum(shard)) != (shape, dtype, checksums.get(tensor.name)):
            raise PlanError(f"{path} is damaged: {tensor.name} is not what was saved")
        shards[rank] = shard
    return join_shards(shards, tensor.layout, tensor.shape)


def _rank_path(folder: Path, index: Index, rank: int) -> Path:
    return folder / f"rank-{rank}.{index.id}.safetensors"


def _checksum(array: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(array.reshape(-1).view(np.uint8).data)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
