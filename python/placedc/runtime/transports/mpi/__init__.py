"""Runs a plan with one process for each rank. Only `pc.load(..., comm=...)` imports this, and with it mpi4py."""

import sys

from placedc.errors import InputError
from placedc.runtime.world import World


def join(comm: object, timeout: float) -> World:
    mpi = sys.modules.get("mpi4py.MPI")  # whoever has a communicator has imported it
    if not mpi or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InputError(f"`comm` must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}")
    from placedc.runtime.transports.mpi.world import MpiWorld

    return MpiWorld(comm, timeout)
