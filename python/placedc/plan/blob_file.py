"""Checksummed spans of a file, read into memory of our own so that nothing done to the file later can reach them."""

import functools
import itertools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from placedc.arrays import prefer_huge_pages, reserve
from placedc.errors import PlanError
from placedc.plan.huge_pages import Filling
from placedc.plan.paths import explained

CHUNK_BYTES = 512 << 10  # hashed as soon as it is read, while it is still in the core's cache
# A reader's share is worth a thread from this size on, and a few readers use up the memory's bandwidth.
SHARE_BYTES, MAX_READERS = 4 << 20, 8


class Span(NamedTuple):
    offset: int
    size: int
    checksum: int


class BlobFile:
    def __init__(self, path: Path) -> None:
        self._path, self._action = path, f"read the plan {path}"
        with explained(self._action, PlanError):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
            weakref.finalize(self, os.close, self._descriptor)
            self.size = os.fstat(self._descriptor).st_size

    def start(self, size: int) -> bytes:
        """The first bytes, or as many as there are."""
        with explained(self._action, PlanError):
            return os.pread(self._descriptor, size, 0)

    def require_bytes(self, size: int) -> None:
        if size > self.size:
            raise PlanError(f"{self._path} is cut short: it has {self.size} bytes, and needs at least {size}")

    def read(self, spans: Sequence[Span]) -> list[np.ndarray]:
        """One after another in a single block. Each byte is copied once, straight to where it stays."""
        self.require_bytes(max((span.offset + span.size for span in spans), default=0))
        *starts, total = itertools.accumulate((span.size for span in spans), initial=0)
        readers = max(1, min(len(os.sched_getaffinity(0)), MAX_READERS, total // SHARE_BYTES))
        with explained(self._action, PlanError):
            block = reserve(total)
            parts = [block[start : start + span.size] for start, span in zip(starts, spans, strict=True)]
            # Each reader has one stretch of the block, so that no two wait for the same fresh page.
            shares: list[list[tuple[Span, np.ndarray]]] = [[] for _ in range(readers)]
            for span, part, start in zip(spans, parts, starts, strict=True):
                shares[(start + span.size // 2) * readers // (total + 1)].append((span, part))
            filling = Filling(block)
            _in_threads(functools.partial(self._fill, filling), shares)
            filling.finish()
        for part in parts:
            part.flags.writeable = False
        return parts

    def map(self, spans: Sequence[Span]) -> list[np.ndarray]:
        """Views of the file's own pages, which change if the file does."""
        with explained(self._action, PlanError):
            whole = prefer_huge_pages(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
        parts = [whole[span.offset : span.offset + span.size] for span in spans]
        for span, part in zip(spans, parts, strict=True):
            self._verify(span, xxhash.xxh3_64_intdigest(part.data))
        return parts

    def _fill(self, filling: Filling, span: Span, memory: np.ndarray) -> None:
        digest, done = xxhash.xxh3_64(), 0
        while done < span.size:
            chunk = memory[done : done + CHUNK_BYTES]
            with filling.write(chunk):
                count = os.preadv(self._descriptor, [chunk.data], span.offset + done)
            if not count:
                raise PlanError(f"{self._path} was cut short while it was being read: load it again")
            digest.update(chunk.data[:count])
            done += count
        self._verify(span, digest.intdigest())

    def _verify(self, span: Span, checksum: int) -> None:
        if checksum != span.checksum:
            where = f"bytes {span.offset} to {span.offset + span.size}"
            raise PlanError(f"{self._path} is damaged: the checksum of {where} does not match")


def _in_threads(work: Callable[[Span, np.ndarray], None], shares: list[list[tuple[Span, np.ndarray]]]) -> None:
    """Not a ThreadPoolExecutor, whose import would take a twentieth of a cold start."""
    failures: list[BaseException] = []

    def do(share: list[tuple[Span, np.ndarray]]) -> None:
        try:
            for span, memory in itertools.takewhile(lambda _: not failures, share):
                work(span, memory)
        except BaseException as failure:
            failures.append(failure)

    helpers = []
    with suppress(RuntimeError):  # the system has no more threads, and this one takes their shares
        for share in shares[1:]:
            (helper := threading.Thread(target=do, args=(share,))).start()
            helpers.append(helper)
    do([*shares[0], *itertools.chain.from_iterable(shares[1 + len(helpers) :])])
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
