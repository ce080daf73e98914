"""A loaded plan: its public methods, which take turns."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from placedc.errors import InputError, PlanError
from placedc.layout.global_tensor import GlobalTensor, gathered
from placedc.plan.manifest import Manifest
from placedc.plan.paths import PathLike
from placedc.plan.weights import Weights
from placedc.runtime.call import Call, new_call
from placedc.runtime.machine import Machine
from placedc.signals import Postponed

if TYPE_CHECKING:  # what a plain call does not need is imported at its first use, which keeps a cold start short
    from placedc.report.roofline import Roofline
    from placedc.runtime.profile import Event
    from placedc.runtime.state.variables import Variables


class Runner:
    """A loaded plan. Calls from several threads take turns."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._world = machine, machine.world
        calls = [new_call(entry, machine) for entry in machine.manifest.entries]
        # The candidates for each name of an entry, and for none. It is empty when the runner is of no more use.
        self._calls: dict[str | None, list[Call]] = {None: calls, **{call.entry.name: [call] for call in calls}}
        self._lock, self._is_calling, self._refusal = threading.RLock(), False, "this runner is closed"
        # Such a call is one piece of native code, which a signal's handler can finish. Others make the handler wait.
        self._is_native = not (self._world.job or machine.manifest.cuda)
        # Another thread may still be in a call when the interpreter exits, and the process is about to end anyway.
        weakref.finalize(self, machine.close).atexit = False
        _runners.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Whole values in the module's structure: torch tensors if the call had any, and else NumPy arrays."""
        return self._call(None, args, kwargs, False)

    def sharded(self, *args: Any, **kwargs: Any) -> Any:
        """The same call, giving GlobalTensors in the plan's output layouts."""
        return self._call(None, args, kwargs, True)

    def gather(self, tensor: GlobalTensor) -> np.ndarray:
        """The tensor's whole value, also where its shards are in other processes."""
        if not isinstance(tensor, GlobalTensor):
            raise InputError(f"only a GlobalTensor can be gathered, not a {type(tensor).__name__}")
        with self._turn():
            return gathered(tensor, self._world.job)

    def agreed(self, value: int) -> int:
        """Under MPI, the value that the first process gives: a seed for all, say."""
        with self._turn():
            return self._world.first(self._world.together("agrees on a value", lambda: value))

    @property
    def manifest(self) -> Manifest:
        """Everything in the plan but its code and the values of its weights."""
        return self._machine.manifest

    @property
    def entries(self) -> dict[str, Callable[..., Any]]:
        """Each entry by name, to be called as the runner is."""
        return {entry.name: self._named(entry.name) for entry in self.manifest.entries}

    def stream(self, batches: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """The result for each tuple of arguments, in order. A pipeline reads one batch ahead for each stage."""
        from placedc.runtime.stream import stream

        return stream(batches, self, self._machine, self._turn, lambda: self._calls[None])

    def record(self, entry: str, /, *args: Any, **kwargs: Any) -> "list[Event]":
        """Calls an entry, and gives the times at which each thread ran each kernel."""
        from placedc.runtime.profile import recording

        with self._turn(), recording(self._calls, entry) as events:
            self._call(entry, args, kwargs, False)
        return events

    def ceilings(self, threads: int) -> "Roofline":
        """Measures how fast this many threads can multiply, and read as many bytes as the weights have."""
        from placedc.runtime.profile import roofline

        with self._turn():
            return roofline(self._machine, threads)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the whole weights and buffers, under the module's own names."""
        with self._turn():
            return self._variables().state_dict()

    def load_state_dict(self, weights: Weights) -> None:
        """Replaces all the weights and buffers. If they do not fit, nothing changes."""
        with self._turn():
            self._variables().load_state_dict(weights)

    def reset_state(self) -> None:
        """Gives all that calls change the values that it was loaded with. Random values go on, and do not repeat."""
        with self._turn():
            self._variables().reset()

    def set_learning_rate(self, rate: float | Sequence[float]) -> None:
        """For the steps from now on: one for all of the optimizer's groups, or one for each."""
        with self._turn():
            self._variables().set_learning_rate(rate)

    def save_state(self, folder: PathLike, weights: bool = True) -> None:
        """Writes a checkpoint, atomically. Without `weights`, it has only what calls change."""
        with self._turn():
            self._variables().save(folder, weights)

    def load_state(self, folder: PathLike) -> None:
        """Continues from a checkpoint, whatever layout it was saved under. If it does not fit, nothing changes."""
        with self._turn():
            self._variables().load(folder)

    def close(self) -> None:
        """Ends the threads and frees the memory."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with Postponed(), self._lock:
            if self._calls:
                self._calls = {}
                try:
                    self._world.leave(error)
                finally:
                    self._machine.close()

    def _named(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call(name, args, kwargs, False)

    def _call(self, name: str | None, args: Sequence[Any], kwargs: Mapping[str, Any], sharded: bool) -> Any:
        with self._lock if self._is_native else self._turn():
            if not (calls := self._calls.get(name)) or self._is_calling:
                raise PlanError("a signal's handler cannot start a call inside another" if calls else self._refusal)
            try:
                self._is_calling = True
                if len(calls) == 1 and not self._world.job:
                    call = calls[0]
                    given, values = call.accept(args, kwargs)
                else:
                    from placedc.runtime.dispatch import dispatch

                    purpose = "makes a sharded call of" if sharded else "calls"
                    call, given, values = dispatch(self._world, purpose, calls, args, kwargs)
                call.feed(values, sharded)
                return call.results(call.schedule.run(call.may_cancel), given, values, sharded)
            finally:
                self._is_calling = False

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with Postponed(), self._lock:
            if not self._calls:
                raise PlanError(self._refusal)
            with self._world.operation():
                yield

    def _variables(self) -> "Variables":
        from placedc.runtime.state.variables import Variables

        return Variables(self._machine)


def _after_fork() -> None:
    for runner in _runners:
        runner._lock, runner._calls = threading.RLock(), {}  # a thread that stayed behind may hold the old lock
        runner._refusal = "this runner was loaded before a fork, and its threads stayed behind: load the plan again"


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
