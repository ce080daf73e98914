"""`pc.load`, and the runner that it gives."""

import functools
import numbers
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from placedc.errors import InputError, PlanError, RankError
from placedc.plan.file import PathLike
from placedc.plan.manifest import Manifest
from placedc.plan.plan import Plan
from placedc.plan.signature import LEARNING_RATES, RANDOM_STATE
from placedc.plan.weights import Stored, restore_weight, store_shards
from placedc.runtime.ceilings import Ceilings
from placedc.runtime.checkpoint import Checkpoint, read_checkpoint, save_checkpoint
from placedc.runtime.entry import LoadedEntry, Value
from placedc.runtime.given_weights import Weights, read_weights
from placedc.runtime.global_tensor import GlobalTensor
from placedc.runtime.machine import Machine
from placedc.runtime.stream import Stream, as_arguments, calls_in_flight
from placedc.runtime.timeline import Event
from placedc.runtime.world import World

TIMEOUT = 600.0  # seconds
Call = tuple[LoadedEntry, list[Any], list[Value]]  # with its tensors as they were given, and as accepted


def load(
    plan: Plan | PathLike,
    *,
    weights: Weights | None = None,
    threads: int | None = None,
    seed: int | None = None,
    devices: Mapping[int, int] | Sequence[int] | None = None,
    comm: object = None,
    timeout: float = TIMEOUT,
) -> "Runner":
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
            opened, default_threads = world.open(plan), world.default_threads()
            return Runner(opened, weights, operator.index(threads or default_threads), seed, devices, world)
    except BaseException as error:
        world.leave(error)
        raise


def _require_counts(threads: object, seed: object) -> None:
    for name, value, least in (("threads", threads, 1), ("seed", seed, 0)):
        if value is not None and (not isinstance(value, int | np.integer) or value < least):
            raise InputError(f"`{name}` must be a whole number of {least} or more, not {value!r}")


class Runner:
    """A loaded plan. Calls from several threads take turns."""

    def __init__(
        self, plan: Plan, weights: Weights | None, threads: int, seed: int | None, devices: object, world: World
    ) -> None:
        self._manifest, self._world = plan.manifest, world
        self._lock = threading.Lock()
        self._close: weakref.finalize[Any, Any] | None = None
        try:
            world.together("loads", lambda: self._link(plan, weights, threads, devices))
            self._machine.set_weights(self._stored)
            self._restore_states(self._states)
            if RANDOM_STATE in self._states:
                start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)
                self._machine.write_state(self._states[RANDOM_STATE], np.array(world.first(start.item()), np.int64))
        except BaseException:
            if self._close:
                self._close()
            raise

    def _link(self, plan: Plan, weights: Weights | None, threads: int, devices: object) -> None:
        load_entry: Callable[..., LoadedEntry] = LoadedEntry
        if plan.manifest.cuda:
            from placedc.runtime.cuda.entry import CudaEntry
            from placedc.runtime.cuda.machine import CudaMachine

            self._machine: Machine = CudaMachine(plan, threads, self._world, devices)
            load_entry = CudaEntry
        else:
            self._machine = Machine(plan, threads, self._world)
        # Threads may still be at work when the interpreter exits, and the process is about to end anyway.
        self._close = weakref.finalize(self, self._machine.close)
        self._close.atexit = False
        self._stored = self._with_weights(plan.stored, weights)
        self._states = {
            key: self._machine.port(tensor, is_written=True) for key, tensor in self._manifest.states.items()
        }
        self._entries = [load_entry(entry, self._machine, self._states) for entry in self._manifest.entries]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Whole values in the module's structure: torch tensors if the call had any, and else NumPy arrays."""
        return self._call(self._entries, args, kwargs, False)

    def sharded(self, *args: Any, **kwargs: Any) -> Any:
        """The same call, giving GlobalTensors in the plan's output layouts."""
        return self._call(self._entries, args, kwargs, True)

    def gather(self, tensor: GlobalTensor) -> np.ndarray:
        """The tensor's whole value, also where its shards are in other processes."""
        if not isinstance(tensor, GlobalTensor):
            raise InputError(f"only a GlobalTensor can be gathered, not a {type(tensor).__name__}")
        with self._turn():
            return self._world.complete(tensor).numpy()

    def agreed(self, value: int) -> int:
        """Under MPI, the value that the first process gives: a seed for all, say."""
        with self._turn():
            self._world.together("agrees on a value", lambda: None)
            return self._world.first(value)

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def entries(self) -> dict[str, Callable[..., Any]]:
        return {entry.name: functools.partial(self._call_entry, entry.name) for entry in self._entries}

    def stream(self, batches: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """The result for each tuple of arguments, in order. A pipeline reads one batch ahead for each stage."""
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise InputError(f"`batches` must be an iterable of argument tuples, not a {type(batches).__name__}")
        if calls_in_flight(self._manifest) == 1:
            return (self(*as_arguments(batch)) for batch in batches)
        return self._overlapped(batches)

    def record(self, entry: str, /, *args: Any, **kwargs: Any) -> list[Event]:
        """Calls an entry, and gives the times at which each thread ran each kernel."""
        with self._turn():
            chosen, leaves, values = _fitting([x for x in self._entries if x.name == entry], args, kwargs)
            return chosen.record(leaves, values)

    def ceilings(self, threads: int) -> Ceilings:
        """Measures how fast this many threads can multiply, and read as many bytes as the weights have."""
        with self._turn():
            return self._machine.ceilings(threads)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the whole weights and buffers, under the module's own names."""
        with self._turn():
            self._world.together("reads the state_dict", lambda: None)
            named = {key: names for key, names in self._manifest.weights.items() if names}
            values = {key: self._whole_value(key) for key in named}
        return {name: values[key] for key, names in named.items() for name in names}

    def load_state_dict(self, weights: Weights) -> None:
        """Replaces all the weights and buffers. If they do not fit, nothing changes."""
        with self._turn():
            stored = self._world.together("loads a state_dict", lambda: self._with_weights(self._stored, weights))
            self._set_weights(stored)
            self._restore_states(key for key in self._states if self._manifest.weights[key])

    def reset_state(self) -> None:
        """Gives all that calls change the values that it was loaded with. Random values go on, and do not repeat."""
        with self._turn():
            self._world.together("resets the state", lambda: None)
            self._restore_states(key for key in self._states if key != RANDOM_STATE)

    def set_learning_rate(self, rate: float | Sequence[float]) -> None:
        """For the steps from now on: one for all of the optimizer's groups, or one for each."""
        with self._turn():
            rates = self._world.together(f"sets the learning rate {rate}", lambda: self._learning_rates(rate))
            self._machine.write_state(self._states[LEARNING_RATES], rates)

    def _learning_rates(self, rate: object) -> np.ndarray:
        if LEARNING_RATES not in self._states:
            raise InputError("only a plan from pc.compile_training has a learning rate")
        (groups,) = self._manifest.states[LEARNING_RATES].shape
        rates = list(rate) if isinstance(rate, tuple | list) else [rate] * groups
        if len(rates) != groups or not all(isinstance(x, numbers.Real) and 0 <= float(x) < np.inf for x in rates):
            raise InputError(f"a learning rate is a number of 0 or more, or a list of {groups} of them, not {rate!r}")
        return np.array(rates, np.float64)

    def save_state(self, folder: PathLike, weights: bool = True) -> None:
        """Writes a checkpoint, atomically. Without `weights`, it has only what calls change."""
        with self._turn():
            save_checkpoint(folder, self._manifest, self._world, self._whole_value, weights)

    def load_state(self, folder: PathLike) -> None:
        """Continues from a checkpoint, whatever layout it was saved under. If it does not fit, nothing changes."""

        def read() -> tuple[Checkpoint, Stored]:
            held = {self._manifest.shards[number].tensor.name for number in self._machine.held_shards}
            held.update(key for key, port in self._states.items() if port.cells)
            saved = read_checkpoint(folder, self._manifest, held)
            return saved, self._with_weights(self._stored, saved.weights, kept=self._states)

        with self._turn():
            saved, stored = self._world.together("loads the checkpoint", read, lambda found: found[0].id)
            if saved.weights is not None:
                self._set_weights(stored)
            for key, value in saved.states.items():
                self._machine.write_state(self._states[key], value)

    def close(self) -> None:
        """Ends the threads and frees the memory."""
        self._shut_down(None)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._shut_down(error)

    def _shut_down(self, error: BaseException | None) -> None:
        if not self._machine.is_inherited:
            with self._lock:
                if self._close and self._close.alive:
                    self._settle_with_peers()
                    self._close()
                    self._entries, self._states, self._stored = [], {}, []
                    self._world.leave(error)

    def _call_entry(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call([entry for entry in self._entries if entry.name == name], args, kwargs, False)

    def _call(self, entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any], sharded: bool) -> Any:
        with self._own_lock():
            self._require_open()
            if self._world.has_peers:
                with self._world.operation():
                    purpose = "makes a sharded call of" if sharded else "calls"
                    entry, leaves, values = self._admit(entries, args, kwargs, purpose)
                    return entry.call(leaves, values, sharded)
            if len(entries) == 1:
                return entries[0].call(*entries[0].accept(args, kwargs), sharded)
            entry, leaves, values = _fitting(entries, args, kwargs)
            return entry.call(leaves, values, sharded)

    def _admit(self, entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any], purpose: str) -> Call:
        """No process starts before all have accepted their arguments, and mean to make the same call."""

        def describe(call: Call) -> str:
            entry, _, values = call
            layouts = (f"`{entry.inputs[n].name}` in {x.layout}" for n, x in entry.misplaced(values).items())
            return ", ".join([entry.name, *layouts])

        entry, leaves, values = self._world.together(purpose, lambda: _fitting(entries, args, kwargs), describe)
        for position, tensor in entry.misplaced(values).items():
            values[position] = self._world.complete(tensor)
        return entry, leaves, values

    def _overlapped(self, batches: Iterable[Sequence[Any]]) -> Iterator[Any]:
        turn = functools.partial(self._turn, settle=False)
        stream = Stream(self._machine, self._states, turn, lambda args: self._admit(self._entries, args, {}, "streams"))
        try:
            yield from stream.results(batches)
        finally:
            # The collector can run this in any thread, at any time. Whoever holds the lock settles the calls instead.
            if not self._machine.is_inherited and self._lock.acquire(blocking=False):
                try:
                    if self._entries:
                        self._abandon(stream)
                finally:
                    self._lock.release()

    def _abandon(self, stream: Stream) -> None:
        if self._world.has_peers:
            self._settle_with_peers()
        elif RANDOM_STATE in self._states:  # its replicas must all advance
            self._machine.settle()
        else:
            self._machine.cancel(stream.series)

    def _settle_with_peers(self) -> None:
        """Other processes count on our part of the calls that a stream has started, unless the job has failed."""
        if self._world.has_peers:
            with suppress(RankError), self._world.operation():
                self._machine.settle()

    @contextmanager
    def _turn(self, settle: bool = True) -> Iterator[None]:
        with self._own_lock():
            self._require_open()
            with self._world.operation():
                if settle:
                    self._machine.settle()
                yield

    def _own_lock(self) -> threading.Lock:
        """Asked before locking, because a forked child may have inherited the lock while it was held."""
        if self._machine.is_inherited:
            raise PlanError("this runner was loaded before a fork, and its threads stayed behind: load the plan again")
        return self._lock

    def _require_open(self) -> None:
        if not self._entries:
            raise PlanError("this runner is closed")

    def _set_weights(self, stored: Stored) -> None:
        try:
            self._machine.set_weights(stored)
        except BaseException as error:
            # Other processes can only go back with us from a failure that they have seen too.
            if isinstance(error, InputError) or not self._world.has_peers:
                self._machine.set_weights(self._stored)
            raise
        self._stored = stored

    def _with_weights(self, stored: Stored, weights: Weights | None, kept: Collection[str] = ()) -> Stored:
        shards = {number: self._manifest.shards[number] for number in self._machine.held_shards}
        if weights is not None:
            keys = {shard.tensor.name for shard in shards.values()}.difference(kept)
            values = read_weights(weights, self._manifest, keys)
            given = dict(zip(shards, store_shards(list(shards.values()), values), strict=True))
            stored = [old if given.get(number) is None else given[number] for number, old in enumerate(stored)]
        if lacking := [shard.tensor.name for number, shard in shards.items() if stored[number] is None]:
            raise PlanError(f"the plan has no values for its weights, such as {lacking[0]}: give them as `weights`")
        return stored

    def _whole_value(self, key: str) -> np.ndarray:
        if key in self._states:
            return self._machine.read_state(self._states[key])
        encoding = self._manifest.encodings.get(key)
        return encoding.decode(key, self._as_stored) if encoding else self._as_stored(key)

    def _as_stored(self, key: str) -> np.ndarray:
        return restore_weight(key, self._manifest.shards, self._world.whole_weight(key, self._manifest, self._stored))

    def _restore_states(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (port := self._states[key]).cells and key in self._manifest.zeroed:
                self._machine.write_state(port, np.broadcast_to(np.zeros((), port.dtype), port.shape))
            elif port.cells:
                self._machine.write_state(port, restore_weight(key, self._manifest.shards, self._stored))


def _fitting(entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    if len(entries) == 1:
        return entries[0], *entries[0].accept(args, kwargs)
    fitting, refusals = [], []
    for entry in entries:
        try:
            fitting.append((entry, *entry.accept(args, kwargs)))
        except InputError as error:
            refusals.append(f"  {entry}: {error}")
    if not fitting:
        raise InputError("\n".join(["the arguments fit none of the plan's entries:", *refusals]))
    if len(fitting) > 1:
        names = " and ".join(entry.name for entry, _, _ in fitting)
        raise InputError(f"the arguments fit the entries {names}: choose one with run.entries[name]")
    return fitting[0]
