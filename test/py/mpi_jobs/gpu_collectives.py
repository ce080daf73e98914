"""Three processes with stand-in GPUs, of which the first has a host to itself."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import placedc as pc
from standin import StandIn

folder, rank, random = Path(sys.argv[1]), MPI.COMM_WORLD.rank, np.random.default_rng(0)
MPI.Get_processor_name = lambda: "second" if rank else "first"


def calls_of(name, counts=(6, 6, 6), refuses=()):
    """All of them, and those of the last call of the plan."""
    standin = StandIn().install()
    standin.driver.refuses = set(refuses)
    with pc.load(folder / f"{name}.plan", comm=MPI.COMM_WORLD, timeout=200) as run:
        assert standin.driver.retained == ([0, 0] if (name, rank) == ("two", 0) else [rank != 2, rank == 2])
        for rows in counts:
            x, before = random.standard_normal((rows, 16), np.float32), standin.calls.copy()
            results = [y.memory for y in run(standin.arrays.asarray(x, max(rank - 1, 0)))]
            np.testing.assert_allclose(results, [x * 2, np.cos(np.sin(x))], atol=1e-5)
        last = standin.calls - before
    assert not standin.driver.objects
    return standin.calls, last


calls, last = calls_of("fixed")
assert calls["ncclAllGather"] and calls["ncclBroadcast"] and calls["ncclSend"]
assert last["cuGraphLaunch"] == 1 and not (last["ncclGroupStart"] or calls["cuMemcpyDtoHAsync_v2"])
assert calls_of("fixed", refuses=["graphs"] if rank == 1 else [])[1]["ncclGroupStart"]
assert not calls_of("sized", (9, 1, 5, 7))[1]["ncclGroupStart"]
assert calls_of("two")[1]["cuGraphLaunch"] == bool(rank)
print("done")
