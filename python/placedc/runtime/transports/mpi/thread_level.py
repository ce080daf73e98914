"""Which of a process's threads may call MPI, which was settled when MPI was initialised."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mpi4py import MPI

from placedc.errors import InputError

_ADVICE = 'set mpi4py.rc.thread_level = "multiple" before importing MPI'
_in_use = threading.RLock()


def require_threads_allowed(count: int) -> None:
    if count > 1 and MPI.Query_thread() == MPI.THREAD_SINGLE:
        raise InputError(f"MPI was initialised with MPI_THREAD_SINGLE: give threads=1, or {_ADVICE}")


@contextmanager
def using_mpi() -> Iterator[None]:
    level = MPI.Query_thread()
    if level < MPI.THREAD_SERIALIZED and not MPI.Is_thread_main():
        raise InputError(f"MPI's thread level lets only the main thread use a runner: use that thread, or {_ADVICE}")
    if level < MPI.THREAD_MULTIPLE and not _in_use.acquire(blocking=False):
        raise InputError(f"MPI's thread level lets only one thread at a time use the runners: take turns, or {_ADVICE}")
    try:
        yield
    finally:
        if level < MPI.THREAD_MULTIPLE:
            _in_use.release()
