"""`pc.load`."""

import numbers
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from placedc.compiled import Plan
from placedc.errors import InputError, PlanError
from placedc.formatting import size_text
from placedc.plan.file import PlanFile
from placedc.plan.footprint import host_bytes
from placedc.plan.paths import PathLike
from placedc.plan.weights import Stored, Weights
from placedc.runtime.capacity import available_cores, default_threads, memory_capacity
from placedc.runtime.machine import Machine
from placedc.runtime.runner import Runner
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
    this process; by default there is one for each core that it may use, within its CPU quota and OMP_NUM_THREADS.
    `seed` makes random values repeat.
    `devices` maps cuda ranks to GPUs, which they may share; by default they take the machine's GPUs in turn.

    With an mpi4py communicator as `comm`, each process runs one rank, and all must make the same calls. One that keeps
    the others waiting for `timeout` seconds ends the job with a RankError.
    """
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, not {timeout!r}")
    world = World()
    if comm is not None:
        from placedc.runtime.transports.mpi import join

        world = join(comm, float(timeout))

    def link() -> tuple[Machine, Runner]:
        opened, stored = _read(source, weights, world)
        if opened.manifest.cuda:
            from placedc.runtime.transports.cuda.machine import CudaMachine

            machine: Machine = CudaMachine(opened, stored, count, world, devices)
        else:
            machine = Machine(opened, stored, count, world)
        on_failure.callback(machine.close)
        return machine, Runner(machine)

    with ExitStack() as on_failure:
        on_failure.push(lambda kind, error, traceback: world.leave(error))
        with world.operation():
            world.together(f"loads with seed={seed}", lambda: _require_counts(threads=(threads, 1), seed=(seed, 0)))
            source = world.together("opens a plan", lambda: plan if isinstance(plan, Plan) else PlanFile(plan))
            cores = world.job.admit(source) if world.job else available_cores()
            count = min(int(threads or default_threads(cores)), sys.maxsize)
            machine, runner = world.together("loads", link)
            machine.start(seed)
        on_failure.pop_all()
    return runner


def _require_counts(**counts: tuple[object, int]) -> None:
    for name, (value, least) in counts.items():
        if value is not None and (not isinstance(value, numbers.Integral) or int(value) < least):
            raise InputError(f"`{name}` must be a whole number of {least} or more, not {value!r}")


def _read(source: Plan | PlanFile, weights: Weights | None, world: World) -> tuple[Plan, Stored]:
    """The plan, and the shards that this process holds. It reads no others, nor any that `weights` replace."""
    manifest = source.manifest
    held = world.job.held_shards(manifest) if world.job else range(len(manifest.shards))
    needed, there_is = host_bytes(manifest, held, world.job.rank if world.job else None), memory_capacity()
    if needed > there_is.size:
        limit = f"{there_is.source} is {size_text(there_is.size)}"
        raise PlanError(f"the plan needs {size_text(needed)} of memory, and {limit}")
    if isinstance(source, PlanFile):
        kept = (n for n in held if weights is None or not manifest.weights[manifest.shards[n].tensor.name])
        source = Plan.read(source, kept)
    stored = source.stored
    if weights is not None:
        from placedc.runtime.state.weights import with_weights

        stored = with_weights(stored, weights, manifest, held)
    if lacking := [manifest.shards[number].tensor.name for number in held if stored[number] is None]:
        raise PlanError(f"the plan has no values for its weights, such as {lacking[0]}: give them as `weights`")
    return source, stored
