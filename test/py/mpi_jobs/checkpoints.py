"""`checkpoints.py FOLDER` in three processes: loads what one process saved, makes a call, and saves again."""

import resource
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import placedc as pc

COMM, FOLDER = MPI.COMM_WORLD, Path(sys.argv[1])

with pc.load(FOLDER / "three.plan", comm=COMM, timeout=60) as run:
    with pytest.raises(pc.PlanError, match="cannot read the checkpoint"):
        run.load_state(FOLDER / "absent")
    run.load_state(FOLDER / "before")
    run(np.load(FOLDER / "x.npy"))
    run.save_state(FOLDER / "after")

    # One process's disk is full. All hear of it, and the checkpoint stays as it was.
    run.reset_state()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if COMM.rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    with pytest.raises(pc.PlanError, match="on rank 2: cannot write the checkpoint"):
        run.save_state(FOLDER / "after")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
