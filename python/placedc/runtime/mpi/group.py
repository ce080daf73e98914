"""What the processes of a job say to each other outside the schedules. No wait here outlasts the timeout."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np
import xxhash
from mpi4py import MPI

from placedc.runtime.mpi.watchdog import Watchdog
from placedc.runtime.native import Executor

T = TypeVar("T")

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
        self._executor: Executor | None = None
        # Our own, so that neither the user's messages nor another runner's can meet ours.
        self.comm, request = comm.Idup()
        self._wait([request], self._peers, self.comm)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.watchdog.comm = self.comm

    def is_unanimous(self, text: str) -> bool:
        """Whether all processes gave the same text. This is much quicker than gathering it."""
        digest = xxhash.xxh3_64_intdigest(text.encode(errors="replace")) >> 1
        self._digests[:] = digest, -digest
        self._wait([self.comm.Iallreduce(self._digests, self._extremes, MPI.MAX)], self._peers, self)
        highest, lowest = self._extremes.tolist()
        return highest == -lowest

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """Every process's value, by rank."""
        mine, sizes = msgspec.json.encode(value), np.empty(self.size, np.int64)
        size = np.array([len(mine)], np.int64)
        self._wait([self.comm.Iallgather(size, sizes)], self._peers, (size, sizes))
        texts = bytearray(int(sizes.sum()))
        self._wait([self.comm.Iallgatherv(mine, (texts, sizes.tolist()))], self._peers, (mine, texts))
        spans = itertools.pairwise(itertools.accumulate(sizes.tolist(), initial=0))
        return [msgspec.json.decode(texts[start:stop], type=kind) for start, stop in spans]

    def spread(self, parts: Iterable[tuple[Sequence[int], np.ndarray]]) -> None:
        """Each part is a dense array, and the ranks that have its values. Afterwards all have them."""
        requests, peers, buffers = [], set(), []
        for holders, array in parts:
            data = array.reshape(-1).view(np.uint8)
            buffers.append(data)
            for rank in (rank for rank in range(self.size) if rank not in holders):
                source = holders[rank % len(holders)]
                if self.rank in (rank, source):
                    start, peer = (self.comm.Irecv, source) if self.rank == rank else (self.comm.Isend, rank)
                    requests += [start(data[x.start : x.stop], peer, SPREAD_TAG) for x in message_spans(data.size)]
                    peers.add(peer)
        self._wait(requests, peers, buffers)

    def swap(self, sent: Sequence[tuple[int, np.ndarray]], received: Sequence[tuple[int, np.ndarray]]) -> None:
        """Each is a peer and some bytes."""
        requests = [
            start(data[span.start : span.stop], peer, SCHEDULE_TAG)
            for start, messages in ((self.comm.Irecv, received), (self.comm.Isend, sent))
            for peer, data in messages
            for span in message_spans(data.size)
        ]
        self._wait(requests, {peer for peer, _ in (*sent, *received)}, (sent, received))

    def work_while_waiting(self, executor: Executor) -> None:
        """From now on its queued calls go on during every wait, so that no agreement holds up a pipeline."""
        if self._executor is None:
            self._executor = executor
            self.watchdog.keep(executor)

    def settle(self) -> None:
        if self._executor:
            self._executor.settle()

    def free(self) -> None:
        self.watchdog.dismiss()
        self.comm.Free()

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
            if self._executor and self._executor.work():
                continue
            if now - began < EAGER_SECONDS:
                os.sched_yield()
            else:
                time.sleep(1e-4)

    def _wait(self, requests: list[MPI.Request], peers: Iterable[int], buffers: object) -> None:
        try:
            self.wait_until(lambda: MPI.Request.Testall(requests), peers)
        except BaseException as error:
            self.watchdog.keep(requests, buffers)
            if isinstance(error, MPI.Exception):
                self.watchdog.watch(np.inf, peers)
            raise
