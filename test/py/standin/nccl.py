"""NCCL's sends and receives between processes, as files in a folder that the unique id names."""

import ctypes
import itertools
import os
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from standin.driver import require

PATIENCE_SECONDS = 60


class Nccl:
    def __init__(self, driver):
        self.driver, self._group = driver, None
        self._counts = defaultdict(itertools.count)

    def ncclGetUniqueId(self, unique):
        ctypes.memmove(unique, tempfile.mkdtemp().encode().ljust(128, b"\0"), 128)

    def ncclCommInitRank(self, communicator, size, unique, rank):
        require(0 <= rank < size, "a bad rank")
        self.driver.make(communicator, (Path(os.fsdecode(bytes(unique).rstrip(b"\0"))), size, rank, self.driver.gpu))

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
            stream.add(send)
            stream.mark()()
        for stream, receive in receives:
            stream.add(receive)

    def ncclSend(self, *arguments):
        self._add(True, *arguments)

    def ncclRecv(self, *arguments):
        self._add(False, *arguments)

    def _add(self, is_send, address, size, dtype, peer, communicator, stream):
        folder, count, rank, gpu = self.driver.objects[communicator]
        require(self._group is not None and dtype == 1 and peer != rank and 0 <= peer < count, "a bad message")
        self.driver.require_on(gpu, address, size)
        route = f"{rank}-{peer}" if is_send else f"{peer}-{rank}"
        path = folder / f"{route}-{next(self._counts[communicator, route])}"

        def send():
            path.with_suffix(".partial").write_bytes(ctypes.string_at(address, size))
            path.with_suffix(".partial").rename(path)

        def receive():
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not path.exists():
                require(time.monotonic() < deadline, "no matching send came")
                time.sleep(0.001)
            require(path.stat().st_size == size, "a send and its receive differ in size")
            ctypes.memmove(address, path.read_bytes(), size)

        self._group[not is_send].append((self.driver.stream(stream), send if is_send else receive))
