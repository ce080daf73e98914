"""What sanitize.py runs under a sanitizer: `sanitized_job.py MODE PLAN`."""

import ctypes
import sys
import weakref
from pathlib import Path

import numpy as np
from stress import Case

import placedc as pc
from placedc import arrays
from placedc.plan.program import Await
from placedc.runtime import executor

LIBC = ctypes.CDLL(None)


def exactly(raw: np.ndarray, size: int, alignment: int) -> np.ndarray:
    """In place of a view into a larger block, where an access just outside would go unseen."""
    address = ctypes.c_void_p()
    if LIBC.posix_memalign(ctypes.byref(address), ctypes.c_size_t(arrays.ALIGNMENT), ctypes.c_size_t(size)):
        raise MemoryError
    memory = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(memory, LIBC.free, address).atexit = False
    ctypes.memset(memory, 0, size)
    return np.frombuffer(memory, np.uint8)


def main(mode: str, case: Case) -> None:
    arrays._aligned = exactly
    # The sanitized build, which also has symbols that the plan's kernels need.
    library = ctypes.CDLL(str(case.path.with_name("runtime.so")), ctypes.RTLD_GLOBAL)
    executor.runtime_library = lambda: library
    if mode == "threads":
        for threads, cores in ((2, 2), (8, 1), (8, 8)):  # threads spin only if each has a core
            executor.available_cores = lambda cores=cores: cores
            case.live(threads, closes=True)
    elif mode == "processes":
        from mpi4py import MPI

        with pc.load(case.path, comm=MPI.COMM_WORLD, threads=2) as run:
            case.call(run)
    else:
        plan = pc.Plan.open(case.path)
        for program in plan.manifest.entries[0].programs:
            if mode == "spoilt-address":
                program.arena -= arrays.ALIGNMENT
            else:  # no rank waits for another
                program.steps = [step for step in program.steps if not isinstance(step, Await)]
        with pc.load(plan) as run:
            for _ in range(20):  # a race shows only in some orders of events
                run(case.ids)


if __name__ == "__main__":
    main(sys.argv[1], Case(Path(sys.argv[2])))
