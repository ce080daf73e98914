"""A plan whose values move between the hosts and the GPUs of two processes, each with a stand-in device."""

import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import placedc as pc
from standin import StandIn

folder, standin = Path(sys.argv[1]), StandIn().install()
ids, x, *expected = np.load(folder / "values.npz").values()
with pc.load(folder / "roaming.plan", comm=MPI.COMM_WORLD, timeout=60) as run:
    for _ in range(3):
        np.testing.assert_allclose(run(ids, x), expected, atol=1e-5)
    with pytest.raises(pc.InputError, match="ind"):
        run(ids + 2, x)
    np.testing.assert_allclose(run(ids, standin.arrays.asarray(x))[0].memory, expected[0], atol=1e-5)
assert standin.calls["ncclSend"] and standin.calls["ncclRecv"] and not standin.driver.objects
print("done")
