"""The plan file: a header, a JSON index that holds the manifest, and aligned blobs. See docs/plan-format.md."""

import itertools
import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from placedc.arrays import round_up
from placedc.errors import PlanError
from placedc.plan.atomic import PathLike, replacing
from placedc.plan.manifest import Manifest

MAGIC = b"PLACEDC\0"
VERSION = 1
_HEADER = struct.Struct("<8sQQQ")  # magic, version, size of the index, checksum of the index


class _Blob(NamedTuple):
    size: int
    checksum: int  # of the bytes and the zeros that pad them


class _Index(msgspec.Struct):
    manifest: Manifest
    blobs: list[_Blob | None]


def write_plan(path: PathLike, manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> None:
    index = _index(manifest, blobs)
    try:
        with replacing(path) as file:
            file.write(_HEADER.pack(MAGIC, VERSION, len(index), xxhash.xxh3_64_intdigest(index)) + index)
            for blob in blobs:
                if blob is not None:
                    file.write(blob.data)
                    file.write(_padding(blob))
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
        if version != VERSION:
            raise PlanError(f"{path} has format version {version}, but this placedc reads only {VERSION}: upgrade it")
        try:
            index = msgspec.json.decode(self._verified(_HEADER.size, size, checksum).data, type=_Index)
        except msgspec.DecodeError as error:
            raise PlanError(f"{path} has a malformed manifest: {error}") from None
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


def _index(manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> bytes:
    index = msgspec.json.encode(_Index(manifest, [None if blob is None else _describe(blob) for blob in blobs]))
    return index.ljust(round_up(_HEADER.size + len(index)) - _HEADER.size)


def _padding(blob: np.ndarray) -> bytes:
    return bytes(round_up(blob.nbytes) - blob.nbytes)


def _describe(blob: np.ndarray) -> _Blob:
    digest = xxhash.xxh3_64(blob.data)
    digest.update(_padding(blob))
    return _Blob(blob.nbytes, digest.intdigest())


def _map(path: PathLike) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                raise PlanError(f"{path} is not a placedc plan")
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise PlanError(f"cannot read the plan {path}: {error.strerror}") from error
