"""A signal's handler can save or close a runner, wherever in the runner's own work the signal finds it."""

import contextlib
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from test_mpi import JOBS, MPIEXEC, launch

ONE = np.ones(1, np.float32)


class Counters(nn.Module):
    """In a whole state, `first` and `second` are equal."""

    def __init__(self, size=1, rounds=0):
        super().__init__()
        self.rounds = rounds
        self.register_buffer("first", torch.zeros(size, size))
        self.register_buffer("second", torch.zeros(size, size))

    def forward(self, x):
        self.first += x
        slow = self.first / self.first.sum(0)
        for _ in range(self.rounds):
            slow = slow @ slow
        self.second += pc.to_global(x, self.where, "B") + (slow * 0).sum()
        return self.second[0, :1] * 1


def counters(device, **options):
    model = Counters(**options)
    model.where = f"{device}:0,1"
    return pc.compile(model, (ONE,), placement=model.where, sbp={"first": "S0"})


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, lambda number, frame: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def signalled_at(line, action):
    """Gives whether `action` got to its line of this number in the runtime, where the signal is raised."""
    lines, before = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if event == "line" and frame.f_globals["__name__"].startswith("placedc.runtime") and next(lines) == line:
            signal.raise_signal(signal.SIGUSR1)
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return next(lines) > line


def assert_whole(state):
    np.testing.assert_equal(state["first"], state["second"])


def test_a_handler_finds_a_whole_state_at_any_line_of_a_call_a_save_or_a_load(device, tmp_path):
    seen = []
    with pc.load(counters(device, size=2)) as run, handling(lambda: seen.append(run.state_dict())):
        run.save_state(tmp_path)
        for line in itertools.count(0, 1 if device == "cpu" else 11):
            before = run.state_dict()["first"][0, 0]
            if not signalled_at(line, lambda: np.testing.assert_equal(run(ONE), before + 1)):  # noqa: B023
                break
            assert_whole(seen.pop())
        assert line > 20
        with handling(lambda: (run.save_state(tmp_path / "late"), seen.append(run.state_dict()))):
            for action in (run.load_state, run.save_state):
                for line in itertools.count(0, 97):
                    run(ONE)
                    if not signalled_at(line, lambda: action(tmp_path)):  # noqa: B023
                        break
                    assert_whole(seen.pop())


def test_a_handler_closes_at_any_line_of_a_call(device):
    plan, outcomes = counters(device, size=2), set()
    for line in itertools.count(0, 1 if device == "cpu" else 37):
        run, results = pc.load(plan), []
        with handling(run.close):
            try:
                if not signalled_at(line, lambda: results.append(run(ONE))):  # noqa: B023
                    break
                outcomes.add(results[0].item())
            except pc.PlanError as error:
                outcomes.add(str(error))
        with pytest.raises(pc.PlanError, match="closed"):
            run(ONE)
    run.close()
    assert outcomes == {1.0, "this runner is closed"}


def test_a_handler_finishes_the_long_call_that_it_interrupts_and_starts_no_other(tmp_path):
    def save():
        run.save_state(tmp_path)
        with pytest.raises(pc.PlanError, match="cannot start a call inside another"):
            run(ONE)

    def signal_inside_native_code():
        while sys._current_frames()[threading.main_thread().ident].f_code.co_qualname != "Schedule.run":
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    with pc.load(counters("cpu", size=1024, rounds=12), threads=2) as run, handling(save):
        (sender := threading.Thread(target=signal_inside_native_code)).start()
        assert run(ONE) == 1
        sender.join()
        run.reset_state()
        run.load_state(tmp_path)
        assert_whole(state := run.state_dict())
        assert state["second"].min() == 1


def test_processes_save_together_though_the_signal_finds_them_apart(tmp_path):
    counters("cpu", size=2).save(tmp_path / "counters.plan")
    layers = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    plan = pc.compile(layers, (torch.ones(1),), stages=["cpu:0", "cpu:1"], stage_of={"0": 0, "1": 1})
    plan.save(tmp_path / "stages.plan")
    for level in ("funneled", "single"):
        job = launch(MPIEXEC, "-n", 2, sys.executable, JOBS / "signals_and_threads.py", tmp_path, level)
        assert job.returncode == 0 and job.stdout.count("passed") == 2, job.stdout + job.stderr
