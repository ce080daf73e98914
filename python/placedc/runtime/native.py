"""A plan's shared object: its kernels, and the executor that lib/Runtime/executor.c declares these tables for."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_int64, c_void_p
from typing import Any

from placedc.arrays import reserve, round_up
from placedc.errors import PlanError
from placedc.plan.cpu_features import host_architecture, host_features
from placedc.plan.manifest import CpuCode

RUN, WAIT, CHECK, TRANSFER = range(4)
DONE, PENDING = -1, -2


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
    _fields_ = (("programs", POINTER(Program)), ("worker_count", c_int64), ("span", c_int64), ("mailbox", c_void_p))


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
        library.placed_open.argtypes, library.placed_open.restype = (c_int64, c_bool, c_void_p, c_int64), c_void_p
        library.placed_close.argtypes, library.placed_close.restype = (c_void_p,), None
        self._run, self._resume = library.placed_run, library.placed_resume
        self._run.argtypes, self._run.restype = (c_void_p, c_void_p), c_int64
        self._resume.argtypes, self._resume.restype = (c_void_p, c_bool), c_int64
        self.kernels = [ctypes.cast(library[kernel.symbol], c_void_p).value for kernel in needs.kernels]

        scratch = round_up(max((kernel.scratch for kernel in needs.kernels), default=0), 4096)
        self._scratch = reserve(threads * scratch)
        self._process = os.getpid()
        self._pool = library.placed_open(threads, threads <= available_cores(), self._scratch.ctypes.data, scratch)
        if not self._pool:
            self.close()
            raise PlanError(f"the system would not start {threads} threads")

    def run(self, schedule: int, may_cancel: bool, watch: Callable[[], None] | None = None) -> int:
        """Runs the Schedule at this address. Returns DONE, or the number of the check that failed.

        `watch` is called about ten times a second during a long run, and can end it by raising.
        """
        try:
            status = self._run(self._pool, schedule)
            while status == PENDING:
                if watch:
                    watch()
                status = self._resume(self._pool, False)
        except BaseException:
            self._finish(may_cancel)
            raise
        return status

    def probe(self, symbol: str, buffer: c_void_p, passes: int, rounds: int) -> None:
        self._library[symbol](ctypes.byref(buffer), c_int64(passes), c_int64(rounds))

    def _finish(self, cancel: bool) -> None:
        """After Ctrl-C. The threads are using memory that may be about to go, so not even a second one ends this."""
        while True:
            try:
                if self._resume(self._pool, cancel) != PENDING:
                    return
            except KeyboardInterrupt:
                continue

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which has none of the threads."""
        return os.getpid() != self._process

    def close(self) -> None:
        if self._pool and not self.is_inherited:
            self._library.placed_close(self._pool)
        ctypes.CDLL(None).dlclose(c_void_p(self._library._handle))
        os.close(self._descriptor)


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


def _require_cpu(needs: CpuCode) -> None:
    if needs.architecture != host_architecture():
        raise PlanError(f"the plan is for {needs.architecture}, and this machine is {host_architecture()}")
    if missing := sorted(set(needs.features) - set(host_features())):
        raise PlanError(
            f"the plan needs CPU features that this machine lacks: {', '.join(missing)}. "
            "Compile it here, or with a `cpu` such as 'x86-64-v3'"
        )
