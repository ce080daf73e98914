"""`pc.load`."""

import numbers
import operator
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from placedc.compiled import Plan
from placedc.errors import InputError
from placedc.plan.file import PathLike
from placedc.runtime.capacity import default_threads
from placedc.runtime.runner import Runner
from placedc.runtime.state.weights import Weights
from placedc.runtime.world import World

TIMEOUT = 600.0  # seconds


def load(
    plan: Plan | PathLike,
    *,
    weights: Weights | None = None,
    threads: int | None = None,
    seed: int | None = None,
    devices: Mapping[int, int] | Sequence[int] | None = None,
    comm: object = None,
    timeout: float = TIMEOUT,
) -> Runner:
    """Makes a plan ready to be called.

    `weights` is a state_dict or a safetensors file to use in place of the plan's own. `threads` counts all ranks in
    this process; by default there is one for each core that it may use. `seed` makes random values repeat.
    `devices` maps cuda ranks to GPUs, which they may share; by default they take the machine's GPUs in turn.

    With an mpi4py communicator as `comm`, each process runs one rank, and all must make the same calls. One that keeps
    the others waiting for `timeout` seconds ends the job with a RankError.
    """
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, not {timeout!r}")
    if comm is None:
        world = World()
    else:
        from placedc.runtime.mpi.world import MpiWorld

        world = MpiWorld(comm, float(timeout))
    try:
        with world.operation():
            world.together(f"loads with seed={seed}", lambda: _require_counts(threads, seed))
            opened, default = world.open(plan), default_threads(world.default_threads())
            most_threads = min(operator.index(threads or default), sys.maxsize)
            return Runner(opened, weights, most_threads, seed, devices, world)
    except BaseException as error:
        world.leave(error)
        raise


def _require_counts(threads: object, seed: object) -> None:
    for name, value, least in (("threads", threads, 1), ("seed", seed, 0)):
        if value is not None and (not isinstance(value, int | np.integer) or value < least):
            raise InputError(f"`{name}` must be a whole number of {least} or more, not {value!r}")
