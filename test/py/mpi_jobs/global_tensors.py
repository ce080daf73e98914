"""GlobalTensors in a job of four: `global_tensors.py PLAN`, whose model adds 1 to `x` in place and doubles `y`."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import placedc as pc
from placedc.layout import redistribute

sys.path.append(str(Path(__file__).parents[1]))
from slicing_cases import check_case

COMM, ALL = MPI.COMM_WORLD, "cpu:0,1,2,3"
RANK, WHOLE = COMM.rank, np.arange(48, dtype=np.float32).reshape(8, 6)

redistribute.CHUNK_BYTES = 64
for seed in range(40):
    check_case(seed, COMM)

# A step takes little more memory than its result.
redistribute.CHUNK_BYTES = 1 << 15
share = np.full((256, 1024), RANK, np.float32)
rows = pc.from_local({RANK: share}, ALL, "S0")
tracemalloc.start()
columns = rows.to_global("cpu:3,2,1,0", "S1")
assert tracemalloc.get_traced_memory()[1] < 1.3 * share.nbytes
tracemalloc.stop()
rows[1:] = columns[:-1]
assert rows[255:258, 0].gather().tolist() == [0, 0, 1]

# A process that has the only shard works alone, unless it gives what its peers have to.
assert pc.from_local({0: WHOLE}, "cpu:0", "B")[RANK].numpy()[0] == WHOLE[RANK, 0]

with pc.load(sys.argv[1], comm=COMM, timeout=60) as run:
    x, y = pc.global_tensor(WHOLE, "cpu:2,1", "S1", comm=COMM), pc.global_tensor(WHOLE, "cpu:3", "B", comm=COMM)
    doubled = run.sharded(x, y)
    np.testing.assert_equal(x.gather(), WHOLE + 1)
    with pytest.raises(pc.InputError, match=r"must do the same.*rank 0: takes.*ranks 1, 2, 3: calls"):
        doubled[0] if RANK == 0 else run(x, y)
    with pytest.raises(pc.InputError, match="the job has no rank 4"):
        doubled.to_global("cpu:4", "B")
np.testing.assert_equal(doubled[::-3, 1].gather(), 2 * WHOLE[::-3, 1])

pair = COMM.Split(RANK % 2)
np.testing.assert_equal(
    pc.global_tensor(WHOLE * (RANK % 2), "cpu:0,1", "S0", comm=pair)[5].gather(), WHOLE[5] * (RANK % 2)
)
print(f"rank {RANK} passed")
