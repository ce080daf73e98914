"""Weights are read 5 to 9% faster from huge pages, but a start should not have to wait for those.

A fresh one usually takes 0.2 ms, a fifth of the time for as many small pages. It takes 4 ms in a virtual machine that
has given its free memory back to its host, and a kernel that must first compact memory is slow too.
"""

import ctypes
import mmap
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from placedc.arrays import HUGE_PAGE

MADV_POPULATE_WRITE = 23  # from Linux 5.14. Before that it fails, and each page faults by itself
MADV_COLLAPSE = 25  # from Linux 6.1. Before that it fails, and khugepaged does the same in its own time
SLOW_SECONDS = 0.002
LEAST_BYTES = 16 << 20  # a smaller block does not hold up a start
DELAY_SECONDS = 1.0  # a process that wants only one result never pays


class Filling:
    """The first writes to a block from `reserve`. If huge pages prove slow, it gets small ones, and huge ones later."""

    def __init__(self, block: np.ndarray) -> None:
        self._block, self._has_small_pages = block, False

    @contextmanager
    def write(self, chunk: np.ndarray) -> Iterator[None]:
        """Encloses a write of less than a huge page. Only CPU time counts, so a slow disk does not."""
        if self._has_small_pages:
            skipped = chunk.ctypes.data % mmap.PAGESIZE
            _advise(chunk.ctypes.data - skipped, chunk.size + skipped, MADV_POPULATE_WRITE)
        start = time.thread_time()
        yield
        if time.thread_time() - start > SLOW_SECONDS and self._block.size >= LEAST_BYTES:
            self._has_small_pages = True
            _advise(self._block.ctypes.data, self._block.size, mmap.MADV_NOHUGEPAGE)

    def finish(self) -> None:
        if self._has_small_pages:
            address, size = self._block.ctypes.data, self._block.size
            _advise(address, size, mmap.MADV_HUGEPAGE)
            timer = threading.Timer(DELAY_SECONDS, _collapse, (weakref.ref(self._block.base), address, size))
            timer.daemon = True
            with suppress(RuntimeError):  # the system has no more threads
                timer.start()


def _collapse(memory: weakref.ref[object], address: int, size: int) -> None:
    for page in range(address, address + size - HUGE_PAGE + 1, HUGE_PAGE):
        if (owner := memory()) is None:  # it has been freed; otherwise this keeps it
            return
        _advise(page, HUGE_PAGE, MADV_COLLAPSE)
        del owner


def _advise(address: int, size: int, advice: int) -> None:
    """Unlike `mmap.madvise`, this lets other Python threads run meanwhile."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)
