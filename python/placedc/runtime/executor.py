"""A plan's CPU kernels, and the pool of threads in lib/Runtime/executor.c that runs them."""

import ctypes
import os
from collections.abc import Callable, Collection
from contextlib import ExitStack
from ctypes import c_int64, c_void_p

from placedc.arrays import reserve, round_up
from placedc.errors import PlanError
from placedc.native import c_array, loaded, runtime_library
from placedc.plan.cpu_features import require_cpu
from placedc.plan.manifest import CpuCode
from placedc.runtime.affinity import UNBOUND
from placedc.runtime.capacity import available_cores

PENDING, CLOSED = -1, -2  # how a call can stand, besides 0 for done and the number of a check that has failed


class Executor:
    def __init__(self, code: bytes, needs: CpuCode, threads: int) -> None:
        self._resources, self._process = ExitStack(), os.getpid()
        self.watch: Callable[[], None] = lambda: None  # called ten times a second in a long call, which it may end
        self.pool = c_void_p()
        self.series: object = None  # the owner of the calls that a stream has started, and of their memory
        require_cpu(needs.architecture, needs.features)
        self.needs, self.library = needs, runtime_library()
        try:
            self.code = self._resources.enter_context(loaded(code))
            self.kernels = [ctypes.cast(self.code[kernel.symbol], c_void_p).value for kernel in needs.kernels]
        except (OSError, AttributeError) as error:
            raise PlanError(f"cannot load the plan's code: {error}") from None
        scratch = round_up(max((kernel.scratch for kernel in needs.kernels), default=0), 4096)
        self._scratch, spins = reserve(threads * scratch), threads <= available_cores()
        open_pool = self.library.placed_open
        open_pool.argtypes, open_pool.restype = (c_int64, ctypes.c_bool, c_void_p, c_int64), c_void_p
        self.pool.value = open_pool(threads, spins, self._scratch.ctypes.data, scratch)
        if not self.pool:
            raise PlanError(f"the system would not start {threads} threads: give fewer as `threads`")
        self._resources.callback(self.library.placed_close, ctypes.byref(self.pool))

    def bind(self, threads: range, cores: Collection[int]) -> None:
        """Thread 0 is whichever calls, and gets its own cores back whenever it returns to Python."""
        numbers = c_array(c_int64, list(cores))
        for thread in threads:
            if error := self.library.placed_bind(self.pool, c_int64(thread), numbers, c_int64(len(numbers))):
                raise PlanError(f"cannot bind a thread to its cores ({os.strerror(error)}): give cpus={UNBOUND!r}")

    def finish(self, call: object) -> int:
        """Works until this call has ended, or with None all calls. Gives the number of the check that failed, or 0."""
        while (status := self.library.placed_finish(self.pool, call)) == PENDING:
            self.watch()
        if status == CLOSED:
            raise PlanError("this runner is closed")
        return status

    def settle(self) -> None:
        self.finish(None)
        self.series = None

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child has none of the threads
            self.pool.value = None
        self._resources.close()
        self.series = None

    __del__ = close  # at the interpreter's exit too, the threads must end before the memory that they use goes
