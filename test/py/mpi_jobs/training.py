"""`training.py FOLDER`: trains FOLDER/step.plan on FOLDER/batches.npz, and writes the losses and the last weights."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import placedc as pc

COMM, FOLDER = MPI.COMM_WORLD, Path(sys.argv[1])

if pc.Plan.open(FOLDER / "step.plan").manifest.cuda:
    sys.path.append(str(Path(__file__).parents[1]))
    from standin import StandIn

    StandIn().install()

with pc.load(FOLDER / "step.plan", comm=COMM, timeout=60) as run:
    losses = [run(*batch) for batch in zip(*np.load(FOLDER / "batches.npz").values(), strict=True)]
    weights = run.state_dict()
if COMM.rank == 0:
    np.save(FOLDER / "losses.npy", losses)
    np.savez(FOLDER / "weights.npz", **weights)
