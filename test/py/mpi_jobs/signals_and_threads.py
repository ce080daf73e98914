"""A job of two whose MPI has a low thread level, and whose handlers save: `signals_and_threads.py FOLDER LEVEL`."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mpi4py
import numpy as np
import pytest

import placedc as pc
from placedc.runtime.schedule import Schedule

FOLDER, mpi4py.rc.thread_level = Path(sys.argv[1]), sys.argv[2]
from mpi4py import MPI  # noqa: E402

COMM, ONE = MPI.COMM_WORLD, np.ones(1, np.float32)


def signal_one_between_calls_and_the_other_inside_the_next(handler):
    signal.signal(signal.SIGALRM, lambda number, frame: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.2) if COMM.rank else signal.raise_signal(signal.SIGALRM)


def save_and_close():
    run.save_state(FOLDER / "last")
    run.close()


with pc.load(FOLDER / "counters.plan", comm=COMM, threads=1, timeout=30) as run:
    with ThreadPoolExecutor() as pool, pytest.raises(pc.InputError, match="only the main thread"):
        pool.submit(run, ONE).result()
    assert run(ONE) == 1
    signal_one_between_calls_and_the_other_inside_the_next(lambda: run.save_state(FOLDER / "first"))
    assert run(ONE) == 2 and run(ONE) == 3
    run.load_state(FOLDER / "first")
    assert run(ONE) == 2
    signal_one_between_calls_and_the_other_inside_the_next(save_and_close)
    with pytest.raises(pc.PlanError, match="closed"):
        run(ONE)
with pc.load(FOLDER / "counters.plan") as alone:
    alone.load_state(FOLDER / "last")
    assert alone(ONE) == 3
if MPI.Query_thread() != MPI.THREAD_SINGLE:
    with pc.load(FOLDER / "stages.plan", comm=COMM, threads=1, timeout=30) as run:
        signal.signal(signal.SIGALRM, lambda number, frame: run.save_state(FOLDER / "streaming"))
        stream = run.stream([(ONE,)] * 6)
        next(stream)
        # One process is signalled as it starts a call. The other goes on to take a result.
        start = Schedule.start

        def start_and_signal(*arguments):
            Schedule.start = start
            start(*arguments)
            signal.setitimer(signal.ITIMER_REAL, 0.2) if COMM.rank else signal.raise_signal(signal.SIGALRM)

        Schedule.start = start_and_signal
        assert len(list(stream)) == 5 and (FOLDER / "streaming" / "checkpoint.json").exists()
else:
    plan = pc.Plan.open(FOLDER / "counters.plan")
    plan.manifest.cpu.kernels = [kernel._replace(threads=2) for kernel in plan.manifest.cpu.kernels]
    with pytest.raises(pc.InputError, match="MPI_THREAD_SINGLE: give threads=1"):
        pc.load(plan, comm=COMM, threads=2)
print("passed")
