"""The weights and the states of a loaded plan: reading, replacing, saving and restoring them."""

import numbers
from collections.abc import Collection, Iterable

import numpy as np

from placedc.errors import InputError, PlanError
from placedc.plan.file import PathLike
from placedc.plan.signature import LEARNING_RATES, RANDOM_STATE
from placedc.plan.weights import Stored, restore_weight, store_shards
from placedc.runtime.machine import Machine
from placedc.runtime.state.checkpoints import Checkpoint, read_checkpoint, save_checkpoint
from placedc.runtime.state.weights import Weights, read_weights


class Variables:
    """All processes call each public method in step, while no call is running."""

    def __init__(self, machine: Machine, stored: Stored, weights: Weights | None) -> None:
        """Involves no other process. `start` does."""
        self._machine, self._manifest, self._world = machine, machine.manifest, machine.world
        self._stored = self._with_weights(stored, weights)
        self.states = {key: machine.port(tensor, is_written=True) for key, tensor in self._manifest.states.items()}

    def start(self, seed: int | None) -> None:
        self._machine.set_weights(self._stored)
        self._restore_states(self.states)
        if RANDOM_STATE in self.states:
            start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64)
            self._machine.write_state(self.states[RANDOM_STATE], np.array(self._world.first(start.item()), np.int64))

    def close(self) -> None:
        self.states, self._stored = {}, []

    def state_dict(self) -> dict[str, np.ndarray]:
        self._world.together("reads the state_dict", lambda: None)
        named = {key: names for key, names in self._manifest.weights.items() if names}
        values = {key: self._whole_value(key) for key in named}
        return {name: values[key] for key, names in named.items() for name in names}

    def load_state_dict(self, weights: Weights) -> None:
        given = {} if weights is None else weights
        self._set_weights(self._world.together("loads a state_dict", lambda: self._with_weights(self._stored, given)))
        self._restore_states(key for key in self.states if self._manifest.weights[key])

    def reset(self) -> None:
        self._world.together("resets the state", lambda: None)
        self._restore_states(key for key in self.states if key != RANDOM_STATE)

    def set_learning_rate(self, rate: object) -> None:
        rates = self._world.together(f"sets the learning rate {rate}", lambda: self._learning_rates(rate))
        self._machine.write_state(self.states[LEARNING_RATES], rates)

    def save(self, folder: PathLike, has_weights: bool) -> None:
        save_checkpoint(folder, self._manifest, self._world, self._whole_value, has_weights)

    def load(self, folder: PathLike) -> None:
        def read() -> tuple[Checkpoint, Stored]:
            held = {self._manifest.shards[number].tensor.name for number in self._machine.held_shards}
            held.update(key for key, port in self.states.items() if port.cells)
            saved = read_checkpoint(folder, self._manifest, held)
            return saved, self._with_weights(self._stored, saved.weights, kept=self.states)

        saved, stored = self._world.together("loads the checkpoint", read, lambda found: found[0].id)
        if saved.weights is not None:
            self._set_weights(stored)
        for key, value in saved.states.items():
            self._machine.write_state(self.states[key], value)

    def _learning_rates(self, rate: object) -> np.ndarray:
        if LEARNING_RATES not in self.states:
            raise InputError("only a plan from pc.compile_training has a learning rate")
        (groups,) = self._manifest.states[LEARNING_RATES].shape
        rates = list(rate) if isinstance(rate, tuple | list) else [rate] * groups
        if len(rates) != groups or not all(isinstance(x, numbers.Real) and 0 <= float(x) < np.inf for x in rates):
            raise InputError(f"a learning rate is a number of 0 or more, or a list of {groups} of them, not {rate!r}")
        return np.array(rates, np.float64)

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
        if key in self.states:
            return self._machine.read_state(self.states[key])
        encoding = self._manifest.encodings.get(key)
        return encoding.decode(key, self._as_stored) if encoding else self._as_stored(key)

    def _as_stored(self, key: str) -> np.ndarray:
        return restore_weight(key, self._manifest, self._world.whole_weight(key, self._manifest, self._stored))

    def _restore_states(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (port := self.states[key]).cells and key in self._manifest.zeroed:
                self._machine.write_state(port, np.broadcast_to(np.zeros((), port.dtype), port.shape))
            elif port.cells:
                self._machine.write_state(port, restore_weight(key, self._manifest, self._stored))
