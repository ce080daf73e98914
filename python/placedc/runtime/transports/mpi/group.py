"""What the processes of a job say to each other outside the schedules. No wait here outlasts the timeout."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import numpy as np
import xxhash
from mpi4py import MPI

from placedc.layout.redistribute import Bytes
from placedc.runtime.executor import Executor
from placedc.runtime.transports.mpi.watchdog import Watchdog

SCHEDULE_TAG, SPREAD_TAG = 0, 1
MESSAGE_BYTES = 1 << 30  # MPI counts in ints
# A wait spins for the first of these, and then naps. It consults the watchdog once in the second.
EAGER_SECONDS, WATCH_SECONDS = 0.02, 0.1


def message_spans(size: int) -> Iterator[range]:
    """The bytes of each message of a piece."""
    return (range(start, min(size, start + MESSAGE_BYTES)) for start in range(0, size, MESSAGE_BYTES))


class Group:
    def __init__(self, comm: MPI.Intracomm, timeout: float) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.watchdog = Watchdog(comm, timeout)
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._digests, self._extremes = np.empty(2, np.int64), np.empty(2, np.int64)
        self.executor: Executor | None = None  # whose queued calls go on during every wait
        # Our own, so that neither the user's messages nor another runner's can meet ours.
        self.comm, request = comm.Idup()
        self._wait([request], self._peers)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.watchdog.comm = self.comm

    def is_unanimous(self, text: str) -> bool:
        """Whether all processes gave the same text. This is much quicker than gathering it."""
        digest = xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1
        self._digests[:] = digest, -digest
        self._wait([self.comm.Iallreduce(self._digests, self._extremes, MPI.MAX)], self._peers)
        highest, lowest = self._extremes.tolist()
        return highest == -lowest

    def gather[T](self, value: T, kind: type[T]) -> list[T]:
        """Every process's value, by rank."""
        mine, sizes = msgspec.json.encode(value), np.empty(self.size, np.int64)
        size = np.array([len(mine)], np.int64)
        self._wait([self.comm.Iallgather(size, sizes)], self._peers)
        texts = bytearray(int(sizes.sum()))
        self._wait([self.comm.Iallgatherv(mine, (texts, sizes.tolist()))], self._peers)
        spans = itertools.pairwise(itertools.accumulate(sizes.tolist(), initial=0))
        return [msgspec.json.decode(texts[start:stop], type=kind) for start, stop in spans]

    def spread(self, parts: Iterable[tuple[Sequence[int], np.ndarray]]) -> None:
        """Each part is a dense array, and the ranks that have its values. Afterwards all have them."""
        sent, received = [], []
        for holders, array in parts:
            data = array.reshape(-1).view(np.uint8)
            if self.rank in holders:
                lacking = (rank for rank in self._peers if rank not in holders)
                sent += [(rank, data) for rank in lacking if holders[rank % len(holders)] == self.rank]
            else:
                received.append((holders[self.rank % len(holders)], data))
        self.swap(sent, received, SPREAD_TAG)

    def swap(self, sent: Sequence[Bytes], received: Sequence[Bytes], tag: int = SCHEDULE_TAG) -> None:
        """Between two ranks, the bytes of one tag arrive in order."""
        requests = [
            start(data[span.start : span.stop], peer, tag)
            for start, messages in ((self.comm.Irecv, received), (self.comm.Isend, sent))
            for peer, data in messages
            for span in message_spans(data.size)
        ]
        self._wait(requests, {peer for peer, _ in (*sent, *received)})

    def wait_until(self, is_done: Callable[[], bool], peers: Iterable[int] | None = None) -> None:
        began = watched = time.monotonic()
        while True:
            for _ in range(32):
                if is_done():
                    return
            now = time.monotonic()
            if now - watched > WATCH_SECONDS:
                watched = now
                self.watchdog.watch(now - began, self._peers if peers is None else peers)
            if self.executor and self.executor.library.placed_work(self.executor.pool):
                continue
            if now - began < EAGER_SECONDS:
                os.sched_yield()
            else:
                time.sleep(1e-4)

    def _wait(self, requests: list[MPI.Request], peers: Iterable[int]) -> None:
        try:
            self.wait_until(lambda: MPI.Request.Testall(requests), peers)
        except BaseException as error:
            self.watchdog.keep(self, requests)  # which keep their buffers
            if isinstance(error, MPI.Exception):
                self.watchdog.watch(np.inf, peers)
            raise
