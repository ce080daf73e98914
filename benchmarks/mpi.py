"""Compares ranks that are threads with ranks that are MPI processes: `mpiexec -n 2 python benchmarks/mpi.py`.

The contenders take turns in rounds, and a ratio is the median of the rounds' ratios. While the first process runs a
plan on two threads, the second sleeps.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from mpi4py import MPI
from workloads import WORKLOADS

import placedc as pc

COMM, MESH = MPI.COMM_WORLD, "cpu:0,1"
IS_FIRST = COMM.rank == 0
TURN_SECONDS = 0.3
# By size in bytes, how many all-reduces one call makes: enough that the call itself counts for little.
CHAINS = {4 << 10: 256, 256 << 10: 64, 16 << 20: 64}

Call = Callable[[], object]


class AllReduces(torch.nn.Module):
    """Each rank halves its vector, and the halves are summed. MPI is not asked to do the halving."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x):
        halve = pc.local_map(lambda shard: shard * 0.5, MESH, "B", "P")
        for _ in range(self.count):
            x = pc.to_global(halve(x), MESH, "B")
        return x


def sleep_until_all_arrive() -> None:
    request = COMM.Ibarrier()
    while not request.Test():
        time.sleep(0.005)


def median_seconds(call: Call, count: int) -> float:
    call()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def take_turns(contenders: dict[str, Call | None], rounds: int) -> dict[str, list[float]]:
    """The seconds of a call in each round, as the first process saw them. A process with None sits a turn out."""

    def turn(call: Call | None, count: int) -> float:
        COMM.Barrier()
        seconds = median_seconds(call, count) if call else 0.0
        sleep_until_all_arrive()
        return COMM.bcast(seconds)

    counts = {name: max(3, round(TURN_SECONDS / turn(call, 3))) for name, call in contenders.items()}
    results = [{name: turn(call, counts[name]) for name, call in contenders.items()} for _ in range(rounds)]
    return {name: [result[name] for result in results] for name in contenders}


def ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


@contextmanager
def both_ways(build: Callable[[], pc.Plan], inputs: list[np.ndarray]) -> Iterator[dict[str, Call | None]]:
    """Calls of one plan file on threads and on processes, which give the same bits."""
    with tempfile.TemporaryDirectory() as folder:
        path = COMM.bcast(Path(folder, "benchmark.plan"))
        if IS_FIRST:
            build().save(path)
        sleep_until_all_arrive()
        with pc.load(path, comm=COMM, threads=1) as processes, pc.load(path, threads=2) as threads:
            np.testing.assert_array_equal(processes(*inputs), threads(*inputs))
            yield {
                "threads": functools.partial(threads, *inputs) if IS_FIRST else None,
                "processes": functools.partial(processes, *inputs),
            }


def all_reduce(size: int, count: int, rounds: int) -> str:
    x = np.random.default_rng(0).random(size // 4, np.float32)
    zeros, result = np.zeros_like(x), np.empty_like(x)

    def build() -> pc.Plan:
        plan = pc.compile(AllReduces(count), (torch.from_numpy(x),), placement=MESH, sbp={"x": "B"})
        assert [(boxing.kind, boxing.bytes) for boxing in plan.boxings] == [("all-reduce", 2 * size)] * count
        return plan

    def library(comm: MPI.Comm, source: object, target: np.ndarray) -> None:
        for _ in range(count):
            comm.Allreduce(source, target)

    with both_ways(build, [x]) as ours:
        np.testing.assert_array_equal(ours["processes"](), x)
        theirs = {
            "copying": functools.partial(library, COMM, x, result),
            "in place": functools.partial(library, COMM, MPI.IN_PLACE, zeros),
            # Nothing to move or add, so this is what Python and mpi4py cost.
            "overhead": functools.partial(library, MPI.COMM_SELF, MPI.IN_PLACE, zeros),
        }
        times = take_turns(ours | theirs, rounds)
    net = [min(a, b) - overhead for a, b, overhead in zip(*(times[name] for name in theirs), strict=True)]
    cells = (f"{1e6 * statistics.median(each) / count:.2f}" for each in (times["threads"], times["processes"], net))
    return f"| {size >> 10} KiB | {' | '.join(cells)} | {ratio(net, times['threads']):.2f} |"


def tensor_parallel(name: str, rounds: int) -> str:
    workload = WORKLOADS[name]

    def build() -> pc.Plan:
        return pc.compile(workload.model(), workload.inputs(), placement=MESH, sbp=workload.splits)

    with both_ways(build, [x.numpy() for x in workload.inputs()]) as calls:
        times = take_turns(calls, rounds)
    cells = (f"{1e3 * statistics.median(each):.2f}" for each in times.values())
    return f"| {name} | {' | '.join(cells)} | {ratio(times['processes'], times['threads']):.2f} |"


def report(line: str) -> None:
    if IS_FIRST:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["bert-1x128", "bert-8x128"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if COMM.size != 2 or len(os.sched_getaffinity(0)) < 2:
        sys.exit("run two processes that are not bound to one core each: mpiexec -n 2 --bind-to none python ...")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    library = MPI.get_vendor()[0]
    report(f"| all-reduce | threads, µs | processes, µs | {library}, µs | {library} / threads |\n{'| --- ' * 5}|")
    for size, count in CHAINS.items():
        report(all_reduce(size, count, arguments.rounds))
    report(f"\n| tensor-parallel | threads, ms | processes, ms | processes / threads |\n{'| --- ' * 4}|")
    for name in arguments.workloads:
        report(tensor_parallel(name, arguments.rounds))


if __name__ == "__main__":
    main()
