"""A loaded plan: its public methods, which take turns."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from placedc.compiled import Plan
from placedc.errors import InputError, PlanError, RankError
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.file import PathLike
from placedc.plan.manifest import Manifest
from placedc.plan.signature import RANDOM_STATE
from placedc.runtime import forks
from placedc.runtime.admission import admit, fitting_call
from placedc.runtime.ceilings import Ceilings
from placedc.runtime.direct import DECLINED, DirectCall
from placedc.runtime.entry import LoadedEntry
from placedc.runtime.machine import Machine
from placedc.runtime.state.variables import Variables
from placedc.runtime.state.weights import Weights
from placedc.runtime.stream import Stream, as_arguments, calls_in_flight
from placedc.runtime.timeline import Event
from placedc.runtime.world import World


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
            self._variables.start(seed)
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
        self._variables = Variables(self._machine, plan.stored, weights)
        self._entries = [load_entry(entry, self._machine, self._variables.states) for entry in self._manifest.entries]
        # By entry; under None, the one that needs no choosing.
        self._direct: dict[str | None, DirectCall | None] = {entry.name: entry.direct for entry in self._entries}
        self._direct[None] = self._entries[0].direct if len(self._entries) == 1 else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Whole values in the module's structure: torch tensors if the call had any, and else NumPy arrays."""
        return self._call_entry(None, args, kwargs)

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
        """Everything in the plan but its code and the values of its weights."""
        return self._manifest

    @property
    def entries(self) -> dict[str, Callable[..., Any]]:
        """Each entry by name, to be called as the runner is."""
        return {entry.name: self._named(entry.name) for entry in self._entries}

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
            chosen, leaves, values = fitting_call([x for x in self._entries if x.name == entry], args, kwargs)
            return chosen.record(leaves, values)

    def ceilings(self, threads: int) -> Ceilings:
        """Measures how fast this many threads can multiply, and read as many bytes as the weights have."""
        with self._turn():
            return self._machine.ceilings(threads)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the whole weights and buffers, under the module's own names."""
        with self._turn():
            return self._variables.state_dict()

    def load_state_dict(self, weights: Weights) -> None:
        """Replaces all the weights and buffers. If they do not fit, nothing changes."""
        with self._turn():
            self._variables.load_state_dict(weights)

    def reset_state(self) -> None:
        """Gives all that calls change the values that it was loaded with. Random values go on, and do not repeat."""
        with self._turn():
            self._variables.reset()

    def set_learning_rate(self, rate: float | Sequence[float]) -> None:
        """For the steps from now on: one for all of the optimizer's groups, or one for each."""
        with self._turn():
            self._variables.set_learning_rate(rate)

    def save_state(self, folder: PathLike, weights: bool = True) -> None:
        """Writes a checkpoint, atomically. Without `weights`, it has only what calls change."""
        with self._turn():
            self._variables.save(folder, weights)

    def load_state(self, folder: PathLike) -> None:
        """Continues from a checkpoint, whatever layout it was saved under. If it does not fit, nothing changes."""
        with self._turn():
            self._variables.load(folder)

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
                    self._entries, self._direct = [], {}
                    self._variables.close()
                    self._world.leave(error)

    def _named(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call_entry(name, args, kwargs)

    def _call_entry(self, name: str | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not kwargs and forks.generation == self._machine.generation:
            with self._lock:
                if (direct := self._direct.get(name)) and (result := direct(args)) is not DECLINED:
                    return result
        return self._call([entry for entry in self._entries if name in (None, entry.name)], args, kwargs, False)

    def _call(self, entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any], sharded: bool) -> Any:
        with self._own_lock():
            self._require_open()
            if self._world.has_peers:
                with self._world.operation():
                    purpose = "makes a sharded call of" if sharded else "calls"
                    entry, leaves, values = admit(self._world, entries, args, kwargs, purpose)
                    return entry.call(leaves, values, sharded)
            if len(entries) == 1:
                return entries[0].call(*entries[0].accept(args, kwargs), sharded)
            entry, leaves, values = fitting_call(entries, args, kwargs)
            return entry.call(leaves, values, sharded)

    def _overlapped(self, batches: Iterable[Sequence[Any]]) -> Iterator[Any]:
        turn = functools.partial(self._turn, settle=False)
        stream = Stream(
            self._machine,
            self._variables.states,
            turn,
            lambda args: admit(self._world, self._entries, args, {}, "streams"),
        )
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
        elif RANDOM_STATE in self._variables.states:  # its replicas must all advance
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
