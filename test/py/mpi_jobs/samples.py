"""Runs a stored plan and continues from a stored checkpoint: `samples.py PLAN CHECKPOINT`, alone or in a job of two."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import placedc as pc

plan, checkpoint = map(Path, sys.argv[1:])
calls = np.load(plan.with_name("calls.npz"))
ids, eager, half = calls["ids"], calls["eager"], len(calls["ids"]) // 2
with pc.load(plan, comm=MPI.COMM_WORLD if MPI.COMM_WORLD.size > 1 else None) as run:
    np.testing.assert_allclose([run(batch) for batch in ids], eager, rtol=1e-4, atol=1e-4)
    run.load_state_dict({name: np.zeros_like(value) for name, value in run.state_dict().items()})
    run.load_state(checkpoint)
    try:
        run(ids[0] + 11)
    except pc.InputError as error:
        print(error)
    run.load_state(checkpoint)
    np.testing.assert_allclose(list(run.stream(zip(ids[half:]))), eager[half:], rtol=1e-4, atol=1e-4)
