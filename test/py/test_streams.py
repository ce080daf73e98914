"""`run.stream` on a pipeline gives what a loop of calls gives, with several calls in flight."""

import gc
import itertools
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from compare import assert_matches
from placedc.runtime.schedule import Schedule

WIDTH = 128


class Chain(nn.Module):
    """The first stage feeds the second and the last."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.table, self.noise = nn.Embedding(50, WIDTH), noise
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, ids):
        x = first = self.table(ids)
        for layer in self.layers:
            x = layer(x).tanh()
        return x + first + torch.rand_like(x) * self.noise if self.noise else x + first


def chain(stages=("cpu:0", "cpu:1", "cpu:2", "cpu:3"), noise=0.0, **options):
    stage_of = {"table": 0, **{f"layers.{i}": i + 1 for i in range(3)}}
    example = () if "entries" in options else (torch.randint(50, (96,)),)
    return pc.compile(Chain(noise), example, stages=list(stages), stage_of=stage_of, **options)


@pytest.fixture(scope="module")
def plan():
    return chain()


def batches(count, rows=96):
    return [(ids,) for ids in np.random.default_rng(0).integers(50, size=(count, rows))]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_two_stages_take_500_batches_in_flat_memory():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    x = torch.randn(128, WIDTH)
    plan = pc.compile(model, (x,), stages=["cpu:0", "cpu:1"], stage_of={"[01]": 0, "[23]": 1})
    with pc.load(plan) as run, torch.no_grad():
        for number, result in enumerate(run.stream((x + n,) for n in range(500))):
            assert_matches(result, model(x + number))
            if number == 50:
                early = resident_bytes()
            late = resident_bytes()
    assert number == 499 and late - early < 50 * x.nbytes


@pytest.mark.parametrize(
    "options",
    [
        {"microbatches": 3},
        {"stages": ["cpu:3", "cpu:2", "cpu:1", "cpu:0"]},
        {"stages": ["cpu:0,1", "cpu:2", "cpu:1,2", "cpu:0"], "sbp": {"ids": "S(0)", "layers.1.weight": "S(1)"}},
        {"noise": 1.0},
    ],
)
def test_a_stream_equals_a_loop_of_calls(options):
    plan, given = chain(**options), batches(40)
    for threads in (1, 8):
        with pc.load(plan, threads=threads, seed=1) as run, pc.load(plan, seed=1) as loop:
            np.testing.assert_equal(list(run.stream(given)), [loop(*batch) for batch in given])
            np.testing.assert_equal(run(*given[0]), loop(*given[0]))


def test_every_stage_has_a_call_and_the_caller_may_reuse_its_arrays(plan, monkeypatch):
    given, changes, start, finish = batches(12), [], Schedule.start, Schedule.finish
    monkeypatch.setattr(Schedule, "start", lambda *args: changes.append(1) or start(*args))
    monkeypatch.setattr(Schedule, "finish", lambda *args: changes.append(-1) or finish(*args))
    ids = np.empty(96, np.int64)
    with pc.load(plan) as run:
        results = list(run.stream((np.copyto(ids, x) or ids,) for (x,) in given))
        queued = [count for change, count in zip(changes, itertools.accumulate(changes), strict=True) if change > 0]
        np.testing.assert_equal(results, [run(*batch) for batch in given])
    assert queued == [1, 2, 3, 4, *[5] * 8]


def test_batches_go_to_the_entry_that_they_fit():
    plan = chain(entries={f"rows{n}": ((torch.randint(50, (n,)),), None) for n in (2, 96)})
    given = [batches(30, 2 if n % 5 < 2 else 96)[n] for n in range(30)]
    with pc.load(plan, threads=8) as run:
        np.testing.assert_equal(list(run.stream(given)), [run(*batch) for batch in given])


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda ids: ids[1:], pc.InputError, "wrong shape"),
        (lambda ids: ids + 50, pc.InputError, "out of range"),
        (lambda ids: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_bad_batch_raises_after_the_results_before_it(plan, spoil, kind, message):
    given, results = batches(20), []
    with pc.load(plan) as run:
        with pytest.raises(kind, match=message):
            results.extend(run.stream(spoil(ids) if n == 7 else ids for n, (ids,) in enumerate(given)))
        np.testing.assert_equal(results, [run(*batch) for batch in given[:7]])
        with pytest.raises(pc.InputError, match="must be an iterable"):
            run.stream(3)


def test_the_runner_is_free_between_results(plan):
    given = batches(12)
    with pc.load(plan) as run:
        expected, weights = [run(*batch) for batch in given], run.state_dict()
        for n, (a, b) in enumerate(zip(run.stream(given), run.stream(given[::-1]), strict=True)):
            np.testing.assert_equal([a, b, run(*given[0])], [expected[n], expected[-1 - n], expected[0]])

        # The batches that were taken before new weights came are computed with the old ones.
        stream = run.stream(given)
        next(stream)
        run.load_state_dict({name: value * 2 for name, value in weights.items()})
        np.testing.assert_equal(list(stream), expected[1:5] + [run(*batch) for batch in given[5:]])


def test_a_stream_can_be_left_or_outlive_its_runner(plan):
    given = batches(12)
    with pc.load(plan) as run:
        expected = next(run.stream(given))
        np.testing.assert_equal(run(*given[0]), expected)
        kept = run.stream(given)
        next(kept)
    with pytest.raises(pc.PlanError, match="closed"):
        next(kept)

    threads = len(list(Path("/proc/self/task").iterdir()))
    next(pc.load(plan).stream(given))
    gc.collect()
    assert len(list(Path("/proc/self/task").iterdir())) <= threads


def test_ctrl_c_ends_a_stream_and_leaves_the_runner_usable(plan):
    (batch,) = batches(1)
    with pc.load(plan) as run:
        expected = run(*batch)
        for delay in np.linspace(0.002, 0.02, 10):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(delay, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
                sum(1 for _ in run.stream(itertools.repeat(batch)))
            np.testing.assert_equal(run(*batch), expected)


def test_state_has_seen_only_the_batches_whose_results_were_taken():
    class Totals(nn.Sequential):
        def forward(self, x):
            return self.total.add_(super().forward(x)) * 1

    model, x = Totals(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4)
    model.register_buffer("total", torch.zeros(4))
    with pc.load(pc.compile(model, (x,), stages=["cpu:0", "cpu:1"])) as run, torch.no_grad():
        assert_matches(list(itertools.islice(run.stream([x] * 9), 3)), [model(x) for _ in range(3)])
        assert_matches(run.state_dict()["total"], model.total)
