"""NCCL's transfers between processes, as files in a folder that the unique id names."""

import ctypes
import itertools
import os
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from standin.driver import put
from standin.streams import require

PATIENCE_SECONDS = 60


class Nccl:
    def __init__(self, driver):
        self.driver, self._group = driver, None
        self.error = 0  # that a transfer under way has met
        self._counts = defaultdict(itertools.count)

    def ncclGetUniqueId(self, unique):
        ctypes.memmove(unique, tempfile.mkdtemp().encode().ljust(128, b"\0"), 128)

    def ncclCommInitRank(self, communicator, size, unique, rank):
        """It blocks until all have joined."""
        require(0 <= rank < size, "a bad rank")
        folder = Path(os.fsdecode(bytes(unique).rstrip(b"\0")))
        (folder / f"joined-{rank}").touch()
        for peer in range(size):
            _wait_for(folder / f"joined-{peer}")
        self.driver.make(communicator, (folder, size, rank, self.driver.gpu))

    def ncclCommGetAsyncError(self, communicator, status):
        put(status, self.error, ctypes.c_int)

    def ncclCommDestroy(self, communicator):
        """The last to leave clears up."""
        folder, size, rank, _ = self.driver.objects.pop(communicator)
        (folder / f"left-{rank}").touch()
        if len(list(folder.glob("left-*"))) == size:
            shutil.rmtree(folder, ignore_errors=True)

    ncclCommAbort = ncclCommDestroy

    def ncclGroupStart(self):
        self._group = [], []

    def ncclGroupEnd(self):
        """Sends cannot be put off: another process may need them while this one waits for something else."""
        (sends, receives), self._group = self._group, None
        for stream, send in sends:
            stream.add(send, is_urgent=True)
        for stream, receive in receives:
            stream.add(receive)

    def ncclSend(self, *arguments):
        self._add(True, *arguments)

    def ncclRecv(self, *arguments):
        self._add(False, *arguments)

    def ncclAllGather(self, source, target, size, dtype, communicator, stream):
        for root in range(self.driver.objects[communicator][1]):
            self._broadcast("all-gather", source, target + root * size, size, dtype, root, communicator, stream)

    def ncclBroadcast(self, *arguments):
        self._broadcast("broadcast", *arguments)

    def _broadcast(self, kind, source, target, size, dtype, root, communicator, stream):
        _, count, rank, _ = self.driver.objects[communicator]
        if rank != root:
            self._add(False, target, size, dtype, root, communicator, stream, kind)
            return
        for peer in set(range(count)) - {rank}:
            self._add(True, source, size, dtype, peer, communicator, stream, kind)
        self._group[1].append((self.driver.stream(stream), lambda: ctypes.memmove(target, source, size)))

    def _add(self, is_send, address, size, dtype, peer, communicator, handle, kind="message"):
        """Both ends must make the same kind of call, and either both or neither in a graph."""
        (folder, count, rank, gpu), stream = self.driver.objects[communicator], self.driver.stream(handle)
        require(self._group is not None and dtype == 1 and peer != rank and 0 <= peer < count, "a bad message")
        self.driver.require_on(gpu, address, size)
        route = f"{rank}-{peer}" if is_send else f"{peer}-{rank}"
        label = f"{kind} of {size} bytes{' in a graph' * bool(stream.capture)}\n".encode()

        def send():
            path = folder / f"{route}-{next(self._counts[communicator, route])}"
            path.with_suffix(".partial").write_bytes(label + ctypes.string_at(address, size))
            path.with_suffix(".partial").rename(path)

        def receive():
            sent = _wait_for(folder / f"{route}-{next(self._counts[communicator, route])}").read_bytes()
            require(sent.startswith(label), f"{label} meets {sent.splitlines()[0]}")
            ctypes.memmove(address, sent.removeprefix(label), size)

        self._group[not is_send].append((stream, send if is_send else receive))


def _wait_for(path):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not path.exists():
        require(time.monotonic() < deadline, "a peer did not come")
        time.sleep(0.001)
    return path
