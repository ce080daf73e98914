"""Runs each plan in FOLDER on as many of the job's processes as it needs: `stages.py FOLDER`."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import placedc as pc

FOLDER = Path(sys.argv[1])
same = np.testing.assert_equal


def saved(name, kind):
    return list(np.load(FOLDER / f"{name}.{kind}.npz").values())


def rolled(name, count):
    inputs = saved(name, "inputs")
    return ([np.roll(x, number, 0) for x in inputs] for number in range(count))


def calls_match_eager_and_streams_match_calls(name, run, comm):
    result = run(*saved(name, "inputs"))
    outputs = result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else [result]
    for actual, expected in zip(outputs, saved(name, "outputs"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    same(list(run.stream(rolled(name, 8))), [run(*batch) for batch in rolled(name, 8)])


def memory_stays_flat(name, run, comm):
    expected, resident = [run(*batch) for batch in rolled(name, 10)], []
    for number, result in enumerate(run.stream(itertools.islice(itertools.cycle(rolled(name, 10)), 500))):
        same(result, expected[number % 10])
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)
    assert len(resident) == 500 and resident[-1] - resident[50] < 50 * result.nbytes


def streams_end_in_step(name, run, comm):
    given = list(rolled(name, 12))
    expected = [run(*batch) for batch in given]

    def fails_at_seventh(spoil, culprit, kind, message):
        results = []
        with pytest.raises(kind, match=message):
            batches = (spoil(x) if (n, comm.rank) == (7, culprit) else x for n, (x,) in enumerate(given))
            results.extend(run.stream(itertools.takewhile(lambda x: x is not None, batches)))
        same(results, expected[:7])

    fails_at_seventh(lambda ids: ids[1:], 2, pc.InputError, "on rank 2: `ids` has the wrong shape")
    fails_at_seventh(lambda ids: ids + 50, 0, pc.InputError, "out of range")
    fails_at_seventh(lambda ids: None, 1, pc.InputError, "rank 1: ends a stream")
    fails_at_seventh(lambda ids: 1 / 0, 3, ZeroDivisionError if comm.rank == 3 else pc.InputError, "zero|rank 3: ends")
    for number, result in enumerate(run.stream(given)):
        comm.Barrier()
        same([result, run(*given[0]) if number % 4 == 0 else expected[0]], [expected[number], expected[0]])
    same(next(run.stream(given)), expected[0])
    unfinished = run.stream(given)
    same(next(unfinished), expected[0])
    run.close()


EXTRA = {"two-by-two": [memory_stays_flat], "chain": [streams_end_in_step]}

for path in sorted(FOLDER.glob("*.plan")):
    ranks = max(pc.Plan.open(path).peak_bytes) + 1
    comm = MPI.COMM_WORLD.Split(0 if MPI.COMM_WORLD.rank < ranks else MPI.UNDEFINED)
    if comm != MPI.COMM_NULL:
        with pc.load(path, comm=comm, timeout=30) as run:
            for case in (calls_match_eager_and_streams_match_calls, *EXTRA.get(path.stem, ())):
                case(path.stem, run, comm)
        if comm.rank == 0:
            print(f"{path.stem} passed")
