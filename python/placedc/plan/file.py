"""The plan file: a header, a JSON index that holds the manifest, and aligned blobs. See docs/plan-format.md."""

import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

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


class Stream(NamedTuple):
    """Blobs that are too large to hold. The pieces of each are in order, but those of several may alternate."""

    sizes: Mapping[int, int]  # by the blob's number
    pieces: Iterable[tuple[int, np.ndarray]]


class _Index(msgspec.Struct):
    manifest: Manifest
    blobs: list[_Blob | None]


def write_plan(
    path: PathLike, manifest: Manifest, blobs: Sequence[np.ndarray | None], stream: Stream | None = None
) -> None:
    """`stream` brings blobs that are None in `blobs`."""
    path = as_path(path, "a plan file", PlanError)
    described = [None if blob is None else _describe(blob) for blob in blobs]
    for number, size in stream.sizes.items() if stream else ():
        described[number] = _Blob(size, 2**64 - 1)  # which keeps room for the digits of any checksum
    _require_small(path, len(text := _encoded(_Index(manifest, described))))
    with explained(f"write the plan {path}", PlanError), replacing(path) as file:
        if stream:
            with _seekable(file) as seekable:
                _write_blobs(seekable, _HEADER.size + len(text), blobs, described, stream)
                seekable.seek(0)
                seekable.write(_head(_encoded(_Index(manifest, described)).ljust(len(text))))
        else:
            parts = (part for blob in blobs if blob is not None for part in (blob.data, _padding(blob.nbytes)))
            file.writelines(_in_huge_pages(itertools.chain([_head(text)], parts)))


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
        usual = _padded(text.tobytes().rstrip()) if version == VERSION else _encoded(index)
        self.fingerprint = xxhash.xxh3_64_hexdigest(usual)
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
    return _padded(msgspec.json.encode(index))


def _padded(text: bytes) -> bytes:
    return text.ljust(round_up(_HEADER.size + len(text)) - _HEADER.size)


def _head(index: bytes) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, len(index), xxhash.xxh3_64_intdigest(index)) + index


def _write_blobs(
    file: BinaryIO, start: int, blobs: Sequence[np.ndarray | None], described: list[_Blob | None], stream: Stream
) -> None:
    """Each piece at its place. Puts the checksums in `described`."""
    sizes = {number: blob.size for number, blob in enumerate(described) if blob}
    ends = dict(zip(sizes, itertools.accumulate(map(round_up, sizes.values()), initial=start), strict=False))
    digests = {number: xxhash.xxh3_64() for number in sizes}
    whole = ((number, blob) for number, blob in enumerate(blobs) if blob is not None)
    paddings = ((number, np.frombuffer(_padding(size), np.uint8)) for number, size in sizes.items())
    for number, piece in itertools.chain(whole, stream.pieces, paddings):
        file.seek(ends[number])
        ends[number] += file.write(piece.data)
        digests[number].update(piece.data)
    for number, digest in digests.items():
        described[number] = _Blob(sizes[number], digest.intdigest())


@contextmanager
def _seekable(file: BinaryIO) -> Iterator[BinaryIO]:
    """A pipe is written by way of a temporary file."""
    if file.seekable():
        yield file
        return
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as temporary:
        yield temporary
        temporary.seek(0)
        shutil.copyfileobj(temporary, file)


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


def _padding(size: int) -> bytes:
    return bytes(round_up(size) - size)


def _describe(blob: np.ndarray) -> _Blob:
    digest = xxhash.xxh3_64(blob.data)
    digest.update(_padding(blob.nbytes))
    return _Blob(blob.nbytes, digest.intdigest())
