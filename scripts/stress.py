"""Uses a plan from stress_plans.py in every way, well and badly, and checks each answer. It needs no torch."""

import itertools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import placedc as pc

CALLERS = 3


class Case:
    def __init__(self, path: Path) -> None:
        self.path = path
        with np.load(path.with_suffix(".npz")) as saved:
            self.ids, self.eager = saved["ids"], saved["eager"]

    def check(self, result: object) -> None:
        np.testing.assert_allclose(np.asarray(result), self.eager, rtol=0, atol=1e-4 * np.abs(self.eager).max())

    def call(self, run: pc.Runner) -> None:
        """Good and bad calls, and streams that end, fail or are left."""
        self.check(run(self.ids))
        for bad in (self.ids[1:], self.ids.astype(np.float32), self.ids + 1000, None):
            expect(pc.InputError, run, bad)
        self.check(run.gather(run.sharded(np.asfortranarray(self.ids))))
        for result in run.stream([self.ids] * 5):
            self.check(result)
        expect(pc.InputError, list, run.stream([self.ids, self.ids + 1000, self.ids]))
        self.check(next(run.stream(itertools.repeat(self.ids))))

    def call_from_threads(self, run: pc.Runner) -> None:
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(self.call, [run] * CALLERS))

    def live(self, threads: int, closes: bool) -> None:
        """A runner's whole life. One that is not closed is left to the collector."""
        run = pc.load(self.path, threads=threads)
        self.call_from_threads(run)
        run.load_state_dict(run.state_dict())
        expect(pc.PlanError, run.load_state_dict, {})
        expect(pc.PlanError, pc.load, self.path, weights={})
        with tempfile.TemporaryDirectory() as folder:
            expect(pc.PlanError, run.load_state, folder)
            run.save_state(folder)
            run.load_state(folder)
            (cut := Path(folder, "cut.plan")).write_bytes(self.path.read_bytes()[:-1])
            expect(pc.PlanError, pc.load, cut)
        unfinished = run.stream(itertools.repeat(self.ids))
        self.check(next(unfinished))
        if closes:
            run.close()
            expect(pc.PlanError, run, self.ids)


def cases_in(folder: Path) -> list[Case]:
    return [Case(path) for path in sorted(folder.glob("*.plan"))]


def expect(error: type[Exception], function: Callable[..., object], *args: object, **kwargs: object) -> None:
    try:
        function(*args, **kwargs)
    except error:
        return
    raise AssertionError(f"{function} did not raise {error.__name__}")
