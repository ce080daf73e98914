"""`pc.load`."""

import numbers
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import numpy as np

from placedc.compiled import Plan
from placedc.errors import InputError, PlanError
from placedc.plan.file import PlanFile
from placedc.plan.footprint import host_bytes
from placedc.plan.lazy_array import LazyArray
from placedc.plan.manifest import Manifest
from placedc.plan.paths import PathLike
from placedc.plan.storing import shards_filled_by, store
from placedc.plan.weights import INIT, UNASKED_INIT, Weights
from placedc.runtime.affinity import UNBOUND, Cpus, Threads, bound_to, dealt_affinities, given_affinities
from placedc.runtime.capacity import available_cores, default_threads, require_memory
from placedc.runtime.machine import Machine
from placedc.runtime.runner import Runner
from placedc.runtime.transports.mpi import TIMEOUT, Communicator
from placedc.runtime.world import World


def load(
    plan: Plan | PathLike,
    *,
    weights: Weights | None = None,
    threads: int | None = None,
    cpus: Cpus | None = None,
    seed: int | None = None,
    devices: Mapping[int, int] | Sequence[int] | None = None,
    comm: object = None,
    timeout: float = TIMEOUT,
) -> Runner:
    """Makes a plan ready to be called.

    `weights` are used in place of the plan's own: a state_dict, a safetensors file, or an index, a folder or a hub id
    with the names that transformers saves. `threads` counts all ranks in this process; by default there is one for
    each core that it may use, within its CPU quota and OMP_NUM_THREADS.
    `cpus` has the cores of each cpu rank, as a list, a dict by rank, or text such as "0-7/8-15". By default ranks are
    dealt over the NUMA nodes, if there are several; "any" binds nothing. A rank's memory is on the node of its cores.
    `seed` makes random values repeat, and the weights that `init` makes.
    `devices` maps cuda ranks to GPUs, which they may share; by default they take the machine's GPUs in turn.

    With an mpi4py communicator as `comm`, each process runs one rank, and all must make the same calls. One that keeps
    the others waiting for `timeout` seconds ends the job with a RankError.
    """
    if not isinstance(timeout, numbers.Real) or not timeout > 0:
        raise InputError(f"`timeout` must be a positive number of seconds, not {timeout!r}")
    world = World()
    if comm is not None:
        world = Communicator(comm, float(timeout)).join()

    def link() -> tuple[Machine, Runner]:
        make: Callable[..., Machine] = Machine
        if source.manifest.cuda:
            from placedc.runtime.transports.cuda.machine import CudaMachine, Driver

            make = partial(CudaMachine, driver=Driver(), wanted=devices)  # without a GPU, no weight is read
        team = _threads(source.manifest, threads, cpus, cores, world)
        initial = _initial(source.manifest, first_seed) if weights is None else {}
        with _on_their_node(team):
            read = _read(source, weights, initial, world)
        machine = make(*read, team, world)
        on_failure.callback(machine.close)
        machine.initial = initial
        runner = Runner(machine)
        machine.place_weights()
        return machine, runner

    with ExitStack() as on_failure:
        on_failure.push(lambda kind, error, traceback: world.leave(error))
        with world.operation():
            world.together(f"loads with seed={seed}", lambda: _require_counts(threads, seed))
            source = world.together("opens a plan", lambda: plan if isinstance(plan, Plan) else PlanFile(plan))
            cores = world.job.admit(source) if world.job else available_cores()
            # Without a seed, the processes must still make the same weights.
            first_seed = world.first(int.from_bytes(os.urandom(7))) if seed is None else int(seed)
            machine, runner = world.together("loads", link)
            machine.fold_constants()
            if machine.states:
                from placedc.runtime.state.variables import Variables

                Variables(machine).start(seed)
        on_failure.pop_all()
    return runner


def _require_counts(threads: object, seed: object) -> None:
    for name, value, least in (("threads", threads, 1), ("seed", seed, 0)):
        if value is not None and (not isinstance(value, numbers.Integral) or int(value) < least):
            raise InputError(f"`{name}` must be a whole number of {least} or more, not {value!r}")


def _threads(manifest: Manifest, count: int | None, cpus: Cpus | None, cores: int, world: World) -> Threads:
    """`cores` is this process's share of them, unless `cpus` says otherwise."""
    ranks, job = sorted(worker.rank for worker in manifest.workers if worker.device == "cpu"), world.job
    own, affinities = list(filter(world.holds, ranks)), {}
    if cpus is None:
        dealt = dealt_affinities(job.core_sharers if job else ranks)
        affinities = {rank: dealt[rank] for rank in own if dealt}
    elif not (isinstance(cpus, str) and cpus.strip().lower() == UNBOUND):
        affinities = given_affinities(cpus, ranks, [x for x in ranks if not job or x in job.neighbours], own)
        cores = available_cores(len(job.neighbours) if job else 1)
    cores = min(cores, sum(affinity.share for affinity in affinities.values()) or cores)
    return Threads(min(int(count or default_threads(cores)), sys.maxsize), affinities)


def _on_their_node(threads: Threads) -> AbstractContextManager[None]:
    """If all ranks here are on one node, what is read meanwhile lands there, and need not be moved."""
    nodes = {affinity.node for affinity in threads.affinities.values()}
    cores = {core for affinity in threads.affinities.values() for core in affinity.cores}
    return bound_to(cores) if len(nodes) == 1 and None not in nodes else nullcontext()


def _initial(manifest: Manifest, seed: int) -> dict[str, LazyArray]:
    if INIT not in manifest.attachments:
        return {}
    from placedc.runtime.state.weights import initial_weights

    if UNASKED_INIT in manifest.attachments:
        warnings.warn(
            "the plan's model was on the meta device, so its weights are random: give the trained ones as `weights`",
            skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)),),
        )
    return initial_weights(manifest, seed)


def _read(
    source: Plan | PlanFile, weights: Weights | None, initial: Mapping[str, LazyArray], world: World
) -> tuple[Plan, dict[int, np.ndarray]]:
    """The plan, and the shards that this process holds. It reads no others, nor any that `weights` replace."""
    manifest = source.manifest
    remade = shards_filled_by(manifest, initial.keys() & manifest.states.keys())  # a reset needs no copy of these
    held = [number for number in world.held_shards(manifest) if number not in remade]
    require_memory(host_bytes(manifest, held, world.job.rank if world.job else None))
    keys = {number: manifest.shards[number].tensor.name for number in held}
    if isinstance(source, PlanFile):
        source = Plan.read(source, (number for number in held if weights is None or not manifest.weights[keys[number]]))
    shards = {number: shard for number in held if (shard := source.stored[number]) is not None}
    if weights is not None:
        from placedc.runtime.state.weights import shards_from

        shards |= shards_from(weights, manifest, held, {})
    elif source.unread:
        shards |= store(manifest, source.unread.weights, held, PlanError, source.unread.watch)
    elif initial:
        shards |= store(manifest, initial, held, PlanError)
    if lacking := [key for number, key in keys.items() if number not in shards]:
        raise PlanError(f"the plan has no values for its weights, such as {lacking[0]}: give them as `weights`")
    return source, shards
