"""The plan file: a header, a JSON index that holds the manifest, and aligned blobs. See docs/plan-format.md."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from placedc.arrays import HUGE_PAGE, round_up
from placedc.errors import PlanError
from placedc.layout.limits import Count
from placedc.plan.atomic import replacing
from placedc.plan.blob_file import BlobFile, Span
from placedc.plan.consistency import inconsistency
from placedc.plan.manifest import Manifest
from placedc.plan.migration import migrate
from placedc.plan.paths import PathLike, as_path, explained
from placedc.plan.version import require_version
from placedc.plan.weights import storage_order

MAGIC = b"PLACEDC\0"
VERSION = 3
MAX_INDEX_BYTES = 1 << 30
_HEADER = struct.Struct("<8sQQQ")  # magic, version, size of the index, checksum of the index


class _Blob(NamedTuple):
    size: Count
    checksum: int  # of the bytes and the zeros that pad them


class _Index(msgspec.Struct):
    manifest: Manifest
    blobs: list[_Blob | None]


def write_plan(path: PathLike, manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> None:
    path = as_path(path, "a plan file", PlanError)
    _require_small(path, len(index := _index(manifest, blobs)))
    with explained(f"write the plan {path}", PlanError), replacing(path) as file:
        head = _HEADER.pack(MAGIC, VERSION, len(index), xxhash.xxh3_64_intdigest(index)) + index
        parts = (part for blob in blobs if blob is not None for part in (blob.data, _padding(blob)))
        file.writelines(_in_huge_pages(itertools.chain([head], parts)))


def fingerprint(manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> str:
    """What `PlanFile.fingerprint` would be if these were written."""
    return xxhash.xxh3_64_hexdigest(_index(manifest, blobs))


class PlanFile:
    """An open file with a sound index. A blob is not read until it is asked for."""

    def __init__(self, path: PathLike) -> None:
        self._source = source = BlobFile(path := as_path(path, "a plan file", PlanError))
        header = source.start(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(MAGIC):
            raise PlanError(f"{path} is not a placedc plan: make one with `placedc compile` or `Plan.save`")
        _, version, size, checksum = _HEADER.unpack(header)
        require_version(path, "format", version, VERSION)
        _require_small(path, size)
        (text,) = source.read([Span(_HEADER.size, size, checksum)])
        try:
            index = msgspec.json.decode(migrate(text.tobytes()) if version == 1 else text.data, type=_Index)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise PlanError(f"{path} has a malformed manifest: {error}") from None
        if problem := inconsistency(index.manifest) or _blob_problem(index):
            raise PlanError(f"{path} has a malformed manifest: {problem}")
        self.manifest, self._blobs = index.manifest, index.blobs
        # The index has the checksums of all the rest. That of an old plan is taken as it would be written now.
        self.fingerprint = f"{checksum:016x}" if version == VERSION else xxhash.xxh3_64_hexdigest(_encoded(index))
        sizes = (round_up(blob.size) if blob else 0 for blob in index.blobs)
        *self._offsets, end = itertools.accumulate(sizes, initial=_HEADER.size + size)
        source.require_bytes(end)
        if end != source.size:
            raise PlanError(f"{path} is damaged: it has {source.size - end} bytes after its end")

    def blobs(self, numbers: Iterable[int], mapped: bool = False) -> dict[int, np.ndarray]:
        """By number, those of these blobs that the file has: verified, read-only, and together in memory."""
        blobs = {number: blob for number in numbers if (blob := self._blobs[number])}
        spans = [Span(self._offsets[number], round_up(blob.size), blob.checksum) for number, blob in blobs.items()]
        padded = self._source.map(spans) if mapped else self._source.read(spans)
        return {number: memory[: blobs[number].size] for number, memory in zip(blobs, padded, strict=True)}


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


def _index(manifest: Manifest, blobs: Sequence[np.ndarray | None]) -> bytes:
    return _encoded(_Index(manifest, [None if blob is None else _describe(blob) for blob in blobs]))


def _encoded(index: _Index) -> bytes:
    text = msgspec.json.encode(index)
    return text.ljust(round_up(_HEADER.size + len(text)) - _HEADER.size)


def _in_huge_pages(parts: Iterable[bytes | memoryview]) -> Iterator[bytearray]:
    """Linux caches a file in pages as large as the writes that made it. Mapped, huge ones decode 5 to 9% faster."""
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
