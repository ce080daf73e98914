"""A job of three in which rank 1 goes wrong: `faults.py FOLDER FAULT`. Each process prints its id and its RankError."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import placedc as pc

COMM, FOLDER, FAULT = MPI.COMM_WORLD, Path(sys.argv[1]), sys.argv[2].removesuffix("-in-a-stream")
IS_STREAMED = sys.argv[2].endswith("-in-a-stream")
SIGNALS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP, "interrupted": signal.SIGINT}


def say(text):
    os.write(1, f"{text}\n".encode())


def signal_inside_a_schedule(number):
    """The main thread is in native code whenever this thread sees one of these on top of its stack."""
    native = ("Schedule.run", "Executor.finish", "Group.wait_until")
    while sys._current_frames()[threading.main_thread().ident].f_code.co_qualname not in native:
        time.sleep(0.0003)
    os.kill(os.getpid(), number)


def go_wrong():
    if FAULT in SIGNALS:
        threading.Thread(target=signal_inside_a_schedule, args=(SIGNALS[FAULT],), daemon=True).start()
    elif FAULT in ("sleeps", "never-loads"):
        time.sleep(600)
    elif FAULT == "exits":
        sys.exit()
    else:
        raise ValueError("no such data set")


say(f"process {os.getpid()}")
inputs = list(np.load(FOLDER / "relay.inputs.npz").values())
COMM.Barrier()
try:
    if COMM.rank == 1 and FAULT == "never-loads":
        go_wrong()
    run = pc.load(FOLDER / "relay.plan", comm=COMM, timeout=2 if FAULT in ("sleeps", "never-loads", "stopped") else 600)
    with contextlib.nullcontext() if FAULT in ("raises-outside-with", "exits") else run:
        results = run.stream(itertools.repeat(inputs)) if IS_STREAMED else (run(*inputs) for _ in itertools.count())
        next(results)
        if COMM.rank == 1:
            go_wrong()
        if FAULT == "raises-before-barrier":
            COMM.Barrier()
        for _ in results:
            pass
except pc.RankError as error:
    say(f"rank {COMM.rank} saw: {error}")
    raise
