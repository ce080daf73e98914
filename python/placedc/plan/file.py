"""The plan file: a header, a JSON index that holds the manifest, and aligned blobs. See docs/plan-format.md."""

import itertools
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from placedc.arrays import HUGE_PAGE, prefer_huge_pages, round_up
from placedc.errors import PlanError
from placedc.layout.limits import Size
from placedc.plan.atomic import PathLike, replacing
from placedc.plan.consistency import inconsistency
from placedc.plan.manifest import Manifest
from placedc.plan.version import require_version
from placedc.plan.weights import storage_order

MAGIC = b"PLACEDC\0"
VERSION = 1
MAX_INDEX_BYTES = 1 << 30
_HEADER = struct.Struct("<8sQQQ")  # magic, version, size of the index, checksum of the index


class _Blob(NamedTuple):
    size: Size
    checksum: int  # of the bytes and the zeros that pad them


class _Index(msgspec.Struct):
    manifest: Manifest
    blobs: list[_Blob | None]


def write_plan(path: PathLike, manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> None:
    _require_path(path)
    _require_small(path, len(index := _index(manifest, blobs)))
    try:
        with replacing(path) as file:
            head = _HEADER.pack(MAGIC, VERSION, len(index), xxhash.xxh3_64_intdigest(index)) + index
            parts = (part for blob in blobs if blob is not None for part in (blob.data, _padding(blob)))
            file.writelines(_in_huge_pages(itertools.chain([head], parts)))
    except OSError as error:
        raise PlanError(f"cannot write the plan {path}: {error.strerror}") from error


def fingerprint(manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> str:
    """What `PlanFile.fingerprint` would be if these were written."""
    return xxhash.xxh3_64_hexdigest(_index(manifest, blobs))


class PlanFile:
    """A mapped file with a sound index. No page of a blob is touched until the blob is asked for."""

    def __init__(self, path: PathLike) -> None:
        self._path, self._data = path, _map(path)
        _, version, size, checksum = _HEADER.unpack_from(self._data.data)
        require_version(path, "format", version, VERSION)
        _require_small(path, size)
        try:
            index = msgspec.json.decode(self._verified(_HEADER.size, size, checksum).data, type=_Index)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PlanError(f"{path} has a malformed manifest: {error}") from None
        if problem := inconsistency(index.manifest) or _blob_problem(index):
            raise PlanError(f"{path} has a malformed manifest: {problem}")
        self.manifest, self._blobs = index.manifest, index.blobs
        self.fingerprint = f"{checksum:016x}"  # the index has the checksums of all the rest
        sizes = (round_up(blob.size) if blob else 0 for blob in index.blobs)
        *self._offsets, end = itertools.accumulate(sizes, initial=_HEADER.size + size)
        self._require_bytes(end)
        if end != len(self._data):
            raise PlanError(f"{path} is damaged: it has {len(self._data) - end} bytes after its end")

    def blob(self, number: int) -> np.ndarray | None:
        """A verified, read-only view of the file."""
        blob = self._blobs[number]
        return blob and self._verified(self._offsets[number], round_up(blob.size), blob.checksum)[: blob.size]

    def _require_bytes(self, size: int) -> None:
        if size > len(self._data):
            raise PlanError(f"{self._path} is cut short: it has {len(self._data)} bytes, and needs at least {size}")

    def _verified(self, offset: int, size: int, checksum: int) -> np.ndarray:
        self._require_bytes(end := offset + size)
        part = self._data[offset:end]
        if xxhash.xxh3_64_intdigest(part.data) != checksum:
            raise PlanError(f"{self._path} is damaged: the checksum of bytes {offset} to {end} does not match")
        return part


def _blob_problem(index: _Index) -> str | None:
    shards, cuda = index.manifest.shards, index.manifest.cuda
    if len(index.blobs) != 1 + len(shards) + (cuda.images if cuda else 0):
        return "it does not list a blob for the code, each shard and each image"
    for number, blob in zip(storage_order(shards), index.blobs[1:], strict=False):
        if blob and blob.size != shards[number].stored_bytes:
            return f"a shard of `{shards[number].tensor.name}` is stored with another size than it has"
    return None


def _require_small(path: PathLike, size: int) -> None:
    if size > MAX_INDEX_BYTES:
        raise PlanError(f"the manifest of {path} has {size} bytes, and the limit is {MAX_INDEX_BYTES}")


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise PlanError(f"expected the path of a plan file, not a {type(path).__name__}")


def _index(manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> bytes:
    index = msgspec.json.encode(_Index(manifest, [None if blob is None else _describe(blob) for blob in blobs]))
    return index.ljust(round_up(_HEADER.size + len(index)) - _HEADER.size)


def _in_huge_pages(parts: Iterable[bytes | memoryview]) -> Iterator[bytearray]:
    """Linux caches a file in pages as large as the writes that made it. On huge ones, decoding is 5 to 9% faster."""
    page = bytearray()
    for part in (memoryview(whole) for whole in parts):
        while len(page) + len(part) >= HUGE_PAGE:
            room = HUGE_PAGE - len(page)
            page += part[:room]
            yield page
            page, part = bytearray(), part[room:]
        page += part
    yield page


def _padding(blob: np.ndarray) -> bytes:
    return bytes(round_up(blob.nbytes) - blob.nbytes)


def _describe(blob: np.ndarray) -> _Blob:
    digest = xxhash.xxh3_64(blob.data)
    digest.update(_padding(blob))
    return _Blob(blob.nbytes, digest.intdigest())


def _map(path: PathLike) -> np.ndarray:
    _require_path(path)
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                raise PlanError(f"{path} is not a placedc plan")
            return prefer_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise PlanError(f"cannot read the plan {path}: {error.strerror}") from error
