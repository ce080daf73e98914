"""Runs jobs in processes of their own, several at a time, within a budget. A CUDA fault then spoils only one job."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import deque
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

SETTLING_SECONDS = 0.2  # for the kernels that stopped jobs have already issued
_ALONE, _TOGETHER = "alone", "together"


class Reporter:
    """What a job has of the process that started it."""

    def __init__(self, pipe):
        self._pipe = pipe

    def say(self, text, passed=True):
        print(text, flush=True)
        self._pipe.send((text, passed))

    @contextmanager
    def alone(self):
        """Meanwhile all other jobs are stopped, so that this one has the GPU and the cores."""
        self._pipe.send(_ALONE)
        self._pipe.recv()
        try:
            yield
        finally:
            self._pipe.send(_TOGETHER)


def run_jobs(jobs, folder, width, seconds):
    """Yields each line that a job says, and whether it is good news. `jobs` has by name a function of a Reporter.

    They start in their order. This process must not have used CUDA, because they are forked from it.
    """
    waiting, running, deadline = deque(jobs), {}, time.monotonic() + seconds
    context, alone = multiprocessing.get_context("fork"), None
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < width and not alone:
                (pipe, theirs), name = context.Pipe(), waiting.popleft()
                running[pipe] = context.Process(None, _run, name, (jobs[name], theirs, folder / f"{name}.log"))
                running[pipe].start()
                os.setpgid(running[pipe].pid, 0)
                theirs.close()
            for pipe in wait([alone] if alone else list(running), left)[:1]:
                try:
                    message, name = pipe.recv(), running[pipe].name
                except EOFError:
                    (process := running.pop(pipe)).join()
                    _signal([process], signal.SIGKILL)  # whatever it has left behind
                    if process.exitcode:
                        yield f"{process.name}: FAILED with status {process.exitcode}", False
                    message = _TOGETHER
                if message == _ALONE:
                    _signal((process for other, process in running.items() if other is not pipe), signal.SIGSTOP)
                    time.sleep(SETTLING_SECONDS)
                    (alone := pipe).send(None)
                elif message == _TOGETHER:
                    _signal(running.values(), signal.SIGCONT)
                    alone = None
                else:
                    yield f"{name}: {message[0]}", message[1]
        for name in (*(process.name for process in running.values()), *waiting):
            yield f"{name}: NOT FINISHED in {seconds:g} s", False
    finally:
        _signal(running.values(), signal.SIGKILL)


def _run(job, pipe, log):
    with log.open("w", buffering=1) as sys.stdout:
        sys.stderr = sys.stdout
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        try:
            job(reporter := Reporter(pipe))
        except Exception as error:
            traceback.print_exc()
            reporter.say(f"FAILED: {error!r}"[:400], passed=False)
    os._exit(0)  # without waiting for what libraries have left running


def _signal(processes, number):
    """Each job leads a group, which has the processes that it started."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
