"""Runs a plan with one process for each rank. This module leaves importing mpi4py, which starts MPI, to the user."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from placedc.errors import InputError
from placedc.signals import Postponed

if TYPE_CHECKING:
    from placedc.runtime.transports.mpi.world import MpiWorld

TIMEOUT = 600.0  # seconds

open_worlds: "list[MpiWorld]" = []  # the oldest first


@dataclass(frozen=True)
class Communicator:
    """The user's. A GlobalTensor keeps it, since it may outlive its runner, or never have one."""

    comm: Any
    timeout: float = TIMEOUT

    def __post_init__(self) -> None:
        mpi = sys.modules.get("mpi4py.MPI")  # whoever has a communicator has imported it
        if not mpi or not isinstance(self.comm, mpi.Intracomm) or self.comm == mpi.COMM_NULL:
            raise InputError(f"`comm` must be an mpi4py communicator such as MPI.COMM_WORLD, not {self.comm!r}")

    @staticmethod
    def default() -> "Communicator | None":
        """None unless this process is one of several."""
        if loaded := [world for world in open_worlds if world.has_runner]:
            return loaded[-1].communicator
        mpi = sys.modules.get("mpi4py.MPI")
        is_running = mpi and mpi.Is_initialized() and not mpi.Is_finalized()
        return Communicator(mpi.COMM_WORLD) if mpi and is_running and mpi.COMM_WORLD.size > 1 else None

    @property
    def rank(self) -> int:
        return self.comm.rank

    def join(self, has_runner: bool = True) -> "MpiWorld":
        from placedc.runtime.transports.mpi.world import MpiWorld

        return MpiWorld(self.comm, self.timeout, has_runner)

    @contextmanager
    def meeting(self) -> Iterator["MpiWorld"]:
        """In an open runner's world if there is one, so that a process that calls it instead is found out at once."""
        if not self.comm or sys.modules["mpi4py.MPI"].Is_finalized():
            raise InputError("the communicator of this GlobalTensor has been freed, or MPI has been finalized")
        with Postponed():
            worlds = [world for world in open_worlds if world.communicator.comm == self.comm]
            world = worlds[-1] if worlds else self.join(has_runner=False)
            with world.operation():
                yield world
