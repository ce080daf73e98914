"""A checkpoint folder: an index, and a safetensors file for each rank. See docs/plan-format.md.

Each save writes rank files under new names, and then replaces the index. That one rename is the commit.
"""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from placedc.errors import PlanError
from placedc.layout.shards import join_shards
from placedc.plan.atomic import replacing
from placedc.plan.consistency import tensor_problems
from placedc.plan.manifest import PlacedTensor
from placedc.plan.version import require_version
from placedc.runtime.safetensors_file import SafetensorsFile

INDEX, VERSION = "checkpoint.json", 1
_STAGING = ".staging"  # safetensors leaves temporary files of its own when it is killed
_RANK_FILE = re.compile(r"rank-\d+\.([0-9a-f]{16})\.safetensors")


class _Versioned(msgspec.Struct):
    version: int


class Index(_Versioned):
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]  # in the names of this save's rank files
    tensors: list[PlacedTensor]
    aliases: dict[str, str]  # the other names of tied weights, and the name under which each is stored
    has_weights: bool


def writers(tensor: PlacedTensor) -> list[int]:
    """The ranks whose files have a shard of the tensor: of those that hold the same values, the first."""
    return [ranks[0] for ranks in tensor.layout.replicas(tensor.shape)]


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
    staged.chmod(staged.parent.stat().st_mode & 0o666)  # safetensors ignores the umask, and lets only its owner read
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
        require_version(folder, "checkpoint", msgspec.json.decode(text, type=_Versioned).version, VERSION)
        index = msgspec.json.decode(text, type=Index)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise PlanError(f"{folder / INDEX} is malformed: {error}") from None
    for tensor in index.tensors:
        if problem := next(tensor_problems(tensor), None):
            raise PlanError(f"{folder / INDEX} is malformed: {tensor.name} {problem}")
    return index


def read_tensor(folder: Path, index: Index, tensor: PlacedTensor) -> np.ndarray:
    """The whole value, verified."""
    shapes = {rank: tensor.local_shape(rank) for rank in writers(tensor)}
    shards = {}
    for rank, shape in shapes.items():
        file = SafetensorsFile(path := _rank_path(folder, index, rank), PlanError)
        shard, checksum = file.get(tensor.name), file.metadata.get(tensor.name)
        if shard is None or (shard.shape, shard.dtype, _checksum(shard)) != (shape, tensor.dtype, checksum):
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
