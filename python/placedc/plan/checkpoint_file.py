"""A checkpoint folder: an index, and a safetensors file for each rank. See docs/plan-format.md.

Each save writes rank files under new names, and then replaces the index. That one rename is the commit.
"""

import fcntl
import functools
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import safetensors.numpy
import xxhash

from placedc.errors import InputError, PlanError
from placedc.layout import Layout, placement
from placedc.plan.atomic import replacing, sync
from placedc.plan.consistency import tensor_problems
from placedc.plan.lazy_array import LazyArray, slabs
from placedc.plan.manifest import Manifest, PlacedTensor
from placedc.plan.paths import PathLike, as_path, explained
from placedc.plan.safetensors_file import SafetensorsFile
from placedc.plan.version import require_version
from placedc.plan.weights import Holding, Joined, model_tensor

INDEX, VERSION = "checkpoint.json", 1
_STAGING = ".staging"  # safetensors leaves temporary files of its own when it is killed
_RANK_FILE = re.compile(r"rank-\d+\.([0-9a-f]{16})\.safetensors")
_locks: set[int] = set()  # the descriptors of the folders that this process has locked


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


def saved_weights(manifest: Manifest) -> dict[str, PlacedTensor]:
    """Those that no call changes, as a checkpoint has them: as the model does, and laid out on ranks that run."""
    ranks, tensors = {worker.rank for worker in manifest.workers}, {}
    for key in manifest.fixed_weights:
        tensor = model_tensor(manifest, key)
        layout = tensor.layout if ranks.issuperset(tensor.layout.placement.ranks) else on_first_rank(manifest)
        tensors[key] = PlacedTensor.of(key, tensor.shape, tensor.dtype, layout)
    return tensors


def on_first_rank(manifest: Manifest) -> Layout:
    return Layout.replicated(placement(manifest.worker_names[0]))


class Folder:
    """For one save or one load. A save removes the files that the index does not name, so it overlaps no other."""

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path, "a folder", InputError)
        self._files: dict[int, SafetensorsFile] = {}  # by rank

    @contextmanager
    def reading(self) -> Iterator[Index]:
        with explained(f"read the checkpoint {self._path}", PlanError), self._locked(fcntl.LOCK_SH):
            yield self.read_index()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._explained_write():
            self._path.mkdir(parents=True, exist_ok=True)
        with self._explained_write(), self._locked(fcntl.LOCK_EX):
            try:
                yield
            finally:
                self._remove_unnamed()

    def write_ranks(self, index: Index, shards: Mapping[int, dict[str, np.ndarray]]) -> None:
        """The shards must be dense."""
        for rank, held in shards.items():
            path = self._rank_path(index, rank)
            staged = self._path / _STAGING / path.name
            with self._explained_write():
                staged.parent.mkdir(exist_ok=True)
                safetensors.numpy.save_file(held, staged, {name: _checksum(shard) for name, shard in held.items()})
                staged.chmod(staged.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
                sync(staged)
                staged.replace(path)

    def commit(self, index: Index) -> None:
        with self._explained_write():
            sync(self._path)
            with replacing(self._path / INDEX) as file:
                file.write(msgspec.json.encode(index))
            sync(self._path)

    def read_index(self) -> Index:
        if not (path := self._path / INDEX).is_file():
            raise PlanError(f"cannot read the checkpoint {self._path}: it has no {INDEX}. Name a folder of save_state")
        try:
            text = path.read_bytes()
            require_version(self._path, "checkpoint", msgspec.json.decode(text, type=_Versioned).version, VERSION)
            index = msgspec.json.decode(text, type=Index)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PlanError(f"{path} is malformed: {error}") from None
        for tensor in index.tensors:
            if problem := next(tensor_problems(tensor), None):
                raise PlanError(f"{path} is malformed: {tensor.name} {problem}")
        return index

    def tensor(self, index: Index, tensor: PlacedTensor) -> Joined:
        """A box of it reads only the ranks' files that have a part of that box."""
        opener = functools.cache(functools.partial(self._shard, index, tensor))
        return Joined([Holding(tensor, rank, functools.partial(opener, rank)) for rank in writers(tensor)])

    def _shard(self, index: Index, tensor: PlacedTensor, rank: int) -> LazyArray:
        """Verified."""
        if rank not in self._files:
            self._files[rank] = SafetensorsFile(self._rank_path(index, rank), PlanError)
        shard = self._files[rank].get(tensor.name)
        expected = tensor.local_shape(rank), tensor.dtype, self._files[rank].metadata.get(tensor.name)
        if shard is None or (shard.shape, shard.dtype, _checksum(shard)) != expected:
            raise PlanError(f"{self._rank_path(index, rank)} is damaged: {tensor.name} is not what was saved")
        return shard

    def _rank_path(self, index: Index, rank: int) -> Path:
        return self._path / f"rank-{rank}.{index.id}.safetensors"

    def _remove_unnamed(self) -> None:
        """Removes the rank files of earlier saves, and of those that failed."""
        shutil.rmtree(self._path / _STAGING, ignore_errors=True)
        with suppress(OSError, PlanError):  # the next save tries again
            current = self.read_index().id if (self._path / INDEX).exists() else None
            for path in self._path.iterdir():
                if (match := _RANK_FILE.fullmatch(path.name)) and match[1] != current:
                    path.unlink()

    @contextmanager
    def _explained_write(self) -> Iterator[None]:
        with explained(f"write the checkpoint {self._path}", PlanError):
            try:
                yield
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from None

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        _locks.add(descriptor := os.open(self._path, os.O_RDONLY | os.O_DIRECTORY))
        try:
            fcntl.flock(descriptor, kind)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough after a fork that Python was not told of
            _locks.remove(descriptor)
            os.close(descriptor)


def _drop_locks() -> None:
    """A forked child shares its parent's locks, and would hold them even after the parent was killed."""
    while _locks:
        os.close(_locks.pop())


def _checksum(array: LazyArray) -> str:
    digest = xxhash.xxh3_64()
    for slab in slabs(array.shape):
        digest.update(np.asarray(array[slab]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


os.register_at_fork(after_in_child=_drop_locks)
