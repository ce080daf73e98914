"""`pc.load`, and the runner that it gives."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from placedc.errors import InputError, PlanError
from placedc.plan.file import PathLike
from placedc.plan.plan import Plan
from placedc.plan.signature import RANDOM_STATE
from placedc.plan.weights import Stored, restore_weight, store_shards
from placedc.runtime.entry import LoadedEntry, Value
from placedc.runtime.given_weights import Weights, read_weights
from placedc.runtime.machine import Machine
from placedc.runtime.native import available_cores
from placedc.runtime.ports import Port


def load(
    plan: Plan | PathLike, *, weights: Weights | None = None, threads: int | None = None, seed: int | None = None
) -> "Runner":
    """Makes a plan ready to be called.

    `weights` is a state_dict or a safetensors file to use in place of the plan's own. `threads` counts all ranks; by
    default there is one for each core that the process may use. `seed` makes random values repeat.
    """
    for name, value, least in (("threads", threads, 1), ("seed", seed, 0)):
        if value is not None and (not isinstance(value, int | np.integer) or value < least):
            raise InputError(f"`{name}` must be a whole number of {least} or more, not {value!r}")
    opened = plan if isinstance(plan, Plan) else Plan.open(plan)
    return Runner(opened, weights, operator.index(threads or available_cores()), seed)


class Runner:
    """A loaded plan. Calls from several threads take turns."""

    def __init__(self, plan: Plan, weights: Weights | None, threads: int, seed: int | None) -> None:
        self._manifest = manifest = plan.manifest
        self._lock = threading.Lock()
        self._machine = Machine(plan, threads)
        # Threads may still be at work when the interpreter exits, and the process is about to end anyway.
        self._close = weakref.finalize(self, self._machine.executor.close)
        self._close.atexit = False
        try:
            self._stored = self._with_weights(plan.stored, weights)
            self._states = {key: Port(tensor, is_written=True) for key, tensor in manifest.states.items()}
            self._entries = [LoadedEntry(entry, self._machine, self._states) for entry in manifest.entries]
            self._machine.set_weights(self._stored)
            self._restore_states(self._states)
        except BaseException:
            self._close()
            raise
        if RANDOM_STATE in self._states:
            start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)
            self._states[RANDOM_STATE].write(start.reshape(()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Whole values in the module's structure: torch tensors if the call had any, and else NumPy arrays."""
        return self._call(self._entries, args, kwargs, False)

    def sharded(self, *args: Any, **kwargs: Any) -> Any:
        """The same call, giving GlobalTensors in the plan's output layouts."""
        return self._call(self._entries, args, kwargs, True)

    @property
    def entries(self) -> dict[str, Callable[..., Any]]:
        return {entry.name: functools.partial(self._call_entry, entry.name) for entry in self._entries}

    def stream(self, batches: Iterable[Sequence[Any]]) -> Iterator[Any]:
        """The result for each tuple of arguments, in order."""
        return (self(*batch) if isinstance(batch, tuple | list) else self(batch) for batch in batches)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the whole weights and buffers, under the module's own names."""
        with self._own_lock():
            self._require_open()
            named = {key: names for key, names in self._manifest.weights.items() if names}
            values = {
                key: self._states[key].read() if key in self._states else self._stored_value(key) for key in named
            }
        return {name: values[key] for key, names in named.items() for name in names}

    def load_state_dict(self, weights: Weights) -> None:
        """Replaces all the weights and buffers. If they do not fit, nothing changes."""
        with self._own_lock():
            self._require_open()
            stored = self._with_weights(self._stored, weights)
            try:
                self._machine.set_weights(stored)
            except BaseException:
                self._machine.set_weights(self._stored)
                raise
            self._stored = stored
            self._restore_states(key for key in self._states if self._manifest.weights[key])

    def close(self) -> None:
        """Ends the threads and frees the memory."""
        if self._close.alive and not self._machine.executor.is_inherited:
            with self._lock:
                if self._close.alive:
                    self._close()
                    self._entries, self._states, self._stored = [], {}, []
                    self._machine.free()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call_entry(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call([entry for entry in self._entries if entry.name == name], args, kwargs, False)

    def _call(self, entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any], sharded: bool) -> Any:
        with self._own_lock():
            self._require_open()
            if len(entries) == 1:
                return entries[0].call(*entries[0].accept(args, kwargs), sharded)
            entry, leaves, values = _fitting(entries, args, kwargs)
            return entry.call(leaves, values, sharded)

    def _own_lock(self) -> threading.Lock:
        """Asked before locking, because a forked child may have inherited the lock while it was held."""
        if self._machine.executor.is_inherited:
            raise PlanError("this runner was loaded before a fork, and its threads stayed behind: load the plan again")
        return self._lock

    def _require_open(self) -> None:
        if not self._entries:
            raise PlanError("this runner is closed")

    def _with_weights(self, stored: Stored, weights: Weights | None) -> Stored:
        shards = self._manifest.shards
        if weights is not None:
            given = store_shards(shards, read_weights(weights, self._manifest))
            stored = [old if new is None else new for old, new in zip(stored, given, strict=True)]
        if lacking := [shard.tensor.name for shard, memory in zip(shards, stored, strict=True) if memory is None]:
            raise PlanError(f"the plan has no values for its weights, such as {lacking[0]}: give them as `weights`")
        return stored

    def _stored_value(self, key: str) -> np.ndarray:
        return restore_weight(key, self._manifest.shards, self._stored)

    def _restore_states(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._states[key].write(self._stored_value(key))


def _fitting(
    entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[LoadedEntry, list[Any], list[Value]]:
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
