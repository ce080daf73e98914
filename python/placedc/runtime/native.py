"""A plan's shared object: its kernels, and the executor that lib/Runtime/executor.c declares these tables for."""

import ctypes
import os
from collections import deque
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_int64, c_void_p
from typing import Any, Protocol

from placedc.arrays import reserve, round_up
from placedc.errors import PlanError
from placedc.plan.cpu_features import host_architecture, host_features
from placedc.plan.manifest import CpuCode
from placedc.runtime import forks
from placedc.runtime.capacity import available_cores

RUN, WAIT, CHECK, TRANSFER = range(4)
DONE, PENDING = -1, -2
QUEUE = 64  # the most calls that may be unfinished


class Operand(ctypes.Structure):
    _fields_ = (("base", c_void_p), ("offset", c_int64))


class Step(ctypes.Structure):
    _fields_ = (
        ("action", c_int64),
        ("worker", c_int64),
        ("after", c_int64),
        ("kernel", c_void_p),
        ("tasks", c_int64),
        ("threads", c_int64),
        ("operands", POINTER(Operand)),
        ("operand_count", c_int64),
        ("number", c_int64),
        ("times", c_void_p),
    )


class Program(ctypes.Structure):
    _fields_ = (
        ("steps", POINTER(Step)),
        ("step_count", c_int64),
        ("kernel_count", c_int64),
        ("first_thread", c_int64),
        ("thread_count", c_int64),
    )


class Schedule(ctypes.Structure):
    _fields_ = (
        ("programs", POINTER(Program)),
        ("worker_count", c_int64),
        ("span", c_int64),
        ("mailbox", c_void_p),
        ("base", c_int64),
        ("failed_check", c_int64),
        ("cancelled", c_bool),
        ("follows", c_bool),
    )


class Call(Protocol):
    """The owner of a Schedule, and of the memory that it points to."""

    address: int

    def watch(self) -> None:
        """Called at least ten times a second during a long run, which it can end by raising."""


def array(element: Any, items: Sequence[Any]) -> Any:
    """ctypes keeps alive whatever a structure that it has built points to."""
    return (element * len(items))(*items)


class Executor:
    """The loaded code, and a pool of threads."""

    def __init__(self, code: bytes, needs: CpuCode, threads: int) -> None:
        _require_cpu(needs)
        # The loader knows a library by its path, so the descriptor stays open, and its number taken, until `close`.
        self._descriptor = os.memfd_create("placedc-plan")
        try:
            with open(self._descriptor, "wb", closefd=False) as file:
                file.write(code)
            self._library = library = ctypes.CDLL(f"/proc/self/fd/{self._descriptor}")
        except OSError as error:
            os.close(self._descriptor)
            raise PlanError(f"cannot load the plan's code: {error}") from None
        if not hasattr(library, "placed_open"):
            self._pool = None
            self.close()
            raise PlanError("cannot load the plan's code: it has no executor")
        library.placed_open.argtypes, library.placed_open.restype = (c_int64, c_bool, c_void_p, c_int64), c_void_p
        library.placed_close.argtypes, library.placed_close.restype = (c_void_p,), None
        library.placed_start.argtypes, library.placed_start.restype = (c_void_p, c_void_p, c_bool), None
        library.placed_cancel.argtypes, library.placed_cancel.restype = (c_void_p,), None
        library.placed_work.argtypes, library.placed_work.restype = (c_void_p,), c_bool
        self._run, self._finish = library.placed_run, library.placed_finish
        for function in (self._run, self._finish):
            function.argtypes, function.restype = (c_void_p, c_void_p), c_int64
        self._queued: deque[Call] = deque()
        self._series: object = None  # to which the queued calls belong
        self.kernels = [ctypes.cast(library[kernel.symbol], c_void_p).value for kernel in needs.kernels]

        scratch = round_up(max((kernel.scratch for kernel in needs.kernels), default=0), 4096)
        self._scratch = reserve(threads * scratch)
        self._generation = forks.generation
        self._pool = library.placed_open(threads, threads <= available_cores(), self._scratch.ctypes.data, scratch)
        if not self._pool:
            self.close()
            raise PlanError(f"the system would not start {threads} threads")

    def run(self, call: Call, may_cancel: bool) -> int:
        """Returns DONE, or the number of the check that failed."""
        if self._queued:
            self.settle()
        try:
            status = self._run(self._pool, call.address)
            while status == PENDING:
                call.watch()
                status = self._finish(self._pool, call.address)
        except BaseException:
            self._wind_up([call], may_cancel)
            raise
        return status

    def start(self, call: Call, series: object) -> None:
        """Queues a call. Those of one series, which must have the same programs, overlap."""
        if series is not self._series:
            self.settle()
        follows, self._series = bool(self._queued), series
        self._queued.append(call)
        self._library.placed_start(self._pool, call.address, follows)

    def work(self) -> bool:
        """Does a little of this thread's part of the queued calls, if there is any."""
        return bool(self._queued) and self._library.placed_work(self._pool)

    def settle(self, until: Call | None = None) -> None:
        """Finishes the queued calls, or only as many as it takes to finish this one."""
        while self._queued if until is None else until in self._queued:
            oldest = self._queued[0]
            while self._finish(self._pool, oldest.address) == PENDING:
                oldest.watch()
            self._queued.popleft()

    def cancel(self, series: object) -> None:
        """Ends the queued calls of this series early."""
        if series is self._series:
            self._wind_up(self._queued, cancel=True)
            self._queued.clear()

    def probe(self, symbol: str, buffer: c_void_p, passes: int, rounds: int) -> None:
        self._library[symbol](ctypes.byref(buffer), c_int64(passes), c_int64(rounds))

    def _wind_up(self, calls: Sequence[Call], cancel: bool) -> None:
        """The threads are using memory that may be about to go, so not even Ctrl-C ends this."""
        while True:
            try:
                for call in calls if cancel else ():
                    self._library.placed_cancel(call.address)
                if all(self._finish(self._pool, call.address) != PENDING for call in calls):
                    return
            except KeyboardInterrupt:
                continue

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the threads."""
        return forks.generation != self._generation

    def close(self) -> None:
        if self._pool and not self.is_inherited:
            self._wind_up(self._queued, cancel=True)  # they stay queued: MPI may still be using their memory
            self._library.placed_close(self._pool)
        ctypes.CDLL(None).dlclose(c_void_p(self._library._handle))
        os.close(self._descriptor)


def _require_cpu(needs: CpuCode) -> None:
    if needs.architecture != host_architecture():
        raise PlanError(f"the plan is for {needs.architecture}, and this machine is {host_architecture()}")
    if missing := sorted(set(needs.features) - set(host_features())):
        raise PlanError(
            f"the plan needs CPU features that this machine lacks: {', '.join(missing)}. "
            "Compile it here, or with a `cpu` such as 'x86-64-v3'"
        )
