"""The weights and the states of a loaded plan: reading, replacing, saving and restoring them."""

import functools
import numbers
from collections.abc import Iterable

import numpy as np

from placedc.errors import InputError
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.lazy_array import LazyArray, read_whole
from placedc.plan.paths import PathLike
from placedc.plan.signature import LEARNING_RATES, RANDOM_STATE
from placedc.plan.weights import Decoded, Weights, stored_keys, stored_weight
from placedc.runtime.machine import Machine
from placedc.runtime.state.checkpoints import own_shards, read_checkpoint, save_checkpoint
from placedc.runtime.state.weights import Shards, shards_from


class Variables:
    """For one turn with the runner. All processes call each public method in step."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._manifest, self._world = machine, machine.manifest, machine.world
        self._states = machine.states
        if machine.executor:  # a stream has left calls in flight, or a signal's handler has interrupted one
            machine.executor.settle()

    def start(self, seed: int | None) -> None:
        self._restore(self._states)
        if RANDOM_STATE in self._states:
            start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)
            self._states[RANDOM_STATE].write(np.array(self._world.first(start.item()), np.int64))

    def state_dict(self) -> dict[str, np.ndarray]:
        self._world.together("reads the state_dict", lambda: None)
        values = {key: self._whole_value(key) for key, names in self._manifest.weights.items() if names}
        return {name: value for key, value in values.items() for name in self._manifest.weights[key]}

    def load_state_dict(self, weights: Weights) -> None:
        self._replace_shards(self._world.together("loads a state_dict", lambda: self._shards_from(weights)))
        self._machine.initial = {}
        self._restore(key for key in self._states if self._manifest.weights[key])

    def reset(self) -> None:
        self._world.together("resets the state", lambda: None)
        self._restore(key for key in self._states if key != RANDOM_STATE)

    def set_learning_rate(self, rate: object) -> None:
        rates = self._world.together(f"sets the learning rate {rate}", lambda: self._learning_rates(rate))
        self._states[LEARNING_RATES].write(rates)

    def save(self, folder: PathLike, has_weights: bool) -> None:
        rates = self._states[LEARNING_RATES].read if LEARNING_RATES in self._states else None
        save_checkpoint(folder, self._manifest, self._world, self._saved_value, rates, has_weights)

    def load(self, folder: PathLike) -> None:
        read = functools.partial(read_checkpoint, folder, self._manifest, self._world, self._machine.shards)
        saved = self._world.together("loads the checkpoint", read, lambda found: found.id)
        if saved.shards is not None:
            self._replace_shards(self._machine.shards | saved.shards)
        for key, value in saved.states.items():
            self._states[key].write(own_shards(value, self._states[key].tensor, self._world))

    def _learning_rates(self, rate: object) -> np.ndarray:
        if LEARNING_RATES not in self._states:
            raise InputError("only a plan from pc.compile_training has a learning rate")
        (groups,) = self._manifest.states[LEARNING_RATES].shape
        rates = list(rate) if isinstance(rate, tuple | list) else [rate] * groups
        if len(rates) != groups or not all(isinstance(x, numbers.Real) and 0 <= float(x) < np.inf for x in rates):
            raise InputError(f"a learning rate is a number of 0 or more, or a list of {groups} of them, not {rate!r}")
        return np.array(rates, np.float64)

    def _restore(self, keys: Iterable[str]) -> None:
        """Gives these states the values that the weights have for them."""
        for key in keys:
            if (state := self._states[key]).of_rank and key in self._manifest.zeroed:
                state.write(np.broadcast_to(np.zeros((), state.dtype), state.shape))
            elif state.of_rank:
                first = self._machine.initial.get(key) or stored_weight(key, self._manifest, self._machine.shards)
                state.write(own_shards(first, state.tensor, self._world))

    def _shards_from(self, weights: Weights) -> Shards:
        current = self._machine.shards
        return current | shards_from(weights, self._manifest, self._world.held_shards(self._manifest), current)

    def _replace_shards(self, shards: Shards) -> None:
        before = self._machine.shards
        try:
            self._machine.use_shards(shards)
        except BaseException as error:
            # Other processes can only go back with us from a failure that they have seen too.
            if isinstance(error, InputError) or not self._world.job:
                self._machine.use_shards(before)
            raise

    def _saved_value(self, key: str) -> LazyArray | GlobalTensor:
        if key in self._states:
            return self._states[key].held_shards()
        if key in self._manifest.encodings:  # no rank need hold whole channels, or the scales of its own codes
            return self._decoded(key)
        return stored_weight(key, self._manifest, self._machine.shards)

    def _whole_value(self, key: str) -> np.ndarray:
        if key in self._states:
            return self._states[key].read()
        return read_whole(self._decoded(key)) if key in self._manifest.encodings else self._as_stored(key)

    def _decoded(self, key: str) -> LazyArray:
        stored = {part: self._as_stored(part) for part in stored_keys(self._manifest, key)}
        return Decoded(key, self._manifest.encodings[key], self._manifest.model_shape(key), stored)

    def _as_stored(self, key: str) -> np.ndarray:
        job, shards = self._world.job, self._machine.shards
        shards = job.whole_weight(key, self._manifest, shards) if job else shards
        return read_whole(stored_weight(key, self._manifest, shards))
