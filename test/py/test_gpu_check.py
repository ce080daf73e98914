"""The check that is run on a real GPU can fail, and survives a case that crashes or hangs."""

import os
import time

import pytest
import torch
from gpu_jobs import run_jobs
from gpu_kinds import Case
from torch import nn

from standin import StandIn
from standin.driver import Driver


def test_graphs_that_do_nothing_fail_it(monkeypatch):
    monkeypatch.setattr(Driver, "cuGraphLaunch", lambda *arguments: None)
    StandIn().install(monkeypatch.setattr)
    case = Case(lambda: (nn.Tanh(), (torch.randn(8),)))
    assert case.check(case.compile()) > 100


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_jobs_are_kept_apart_and_within_the_budget(tmp_path):
    def tick(reporter):
        while True:
            print(flush=True)
            time.sleep(0.001)

    def measure(reporter):
        while not (tmp_path / "ticks.log").exists():
            time.sleep(0.001)
        with reporter.alone():
            before = (tmp_path / "ticks.log").stat().st_size
            time.sleep(0.05)
            reporter.say(f"{(tmp_path / 'ticks.log').stat().st_size - before} ticks")

    ending = {"raises": lambda reporter: 1 / 0, "crashes": lambda reporter: os._exit(3)}
    assert list(run_jobs(ending, tmp_path, 1, 60)) == [
        ("raises: FAILED: ZeroDivisionError('division by zero')", False),
        ("crashes: FAILED with status 3", False),
    ]
    assert "Traceback" in (tmp_path / "raises.log").read_text()
    assert next(run_jobs({"ticks": tick, "measures": measure}, tmp_path, 2, 60)) == ("measures: 0 ticks", True)
    assert [line for line, _ in run_jobs({"a": tick, "b": tick}, tmp_path, 1, 0.1)] == [
        "a: NOT FINISHED in 0.1 s",
        "b: NOT FINISHED in 0.1 s",
    ]
