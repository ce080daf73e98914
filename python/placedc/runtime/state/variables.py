"""The weights and the states of a loaded plan: reading, replacing, saving and restoring them."""

import numbers
from collections.abc import Collection, Iterable

import numpy as np

from placedc.errors import InputError
from placedc.plan.paths import PathLike
from placedc.plan.signature import LEARNING_RATES, RANDOM_STATE
from placedc.plan.weights import Weights, restore_weight
from placedc.runtime.machine import Machine
from placedc.runtime.state.checkpoints import Checkpoint, read_checkpoint, save_checkpoint
from placedc.runtime.state.weights import shards_from

Shards = dict[int, np.ndarray]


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
        self._restore(key for key in self._states if self._manifest.weights[key])

    def reset(self) -> None:
        self._world.together("resets the state", lambda: None)
        self._restore(key for key in self._states if key != RANDOM_STATE)

    def set_learning_rate(self, rate: object) -> None:
        rates = self._world.together(f"sets the learning rate {rate}", lambda: self._learning_rates(rate))
        self._states[LEARNING_RATES].write(rates)

    def save(self, folder: PathLike, has_weights: bool) -> None:
        save_checkpoint(folder, self._manifest, self._world, self._whole_value, has_weights)

    def load(self, folder: PathLike) -> None:
        def read() -> tuple[Checkpoint, Shards | None]:
            held = {self._manifest.shards[number].tensor.name for number in self._machine.shards}
            held.update(key for key, state in self._states.items() if state.of_rank)
            saved = read_checkpoint(folder, self._manifest, held)
            return saved, None if saved.weights is None else self._shards_from(saved.weights, kept=self._states)

        saved, shards = self._world.together("loads the checkpoint", read, lambda found: found[0].id)
        if shards is not None:
            self._replace_shards(shards)
        for key, value in saved.states.items():
            self._states[key].write(value)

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
                state.write(restore_weight(key, self._manifest, self._machine.shards))

    def _shards_from(self, weights: Weights, kept: Collection[str] = ()) -> Shards:
        numbers = [number for number in self._machine.shards if self._manifest.shards[number].tensor.name not in kept]
        return self._machine.shards | shards_from(weights, self._manifest, sorted(numbers))

    def _replace_shards(self, shards: Shards) -> None:
        before = self._machine.shards
        try:
            self._machine.use_shards(shards)
        except BaseException as error:
            # Other processes can only go back with us from a failure that they have seen too.
            if isinstance(error, InputError) or not self._world.job:
                self._machine.use_shards(before)
            raise

    def _whole_value(self, key: str) -> np.ndarray:
        if key in self._states:
            return self._states[key].read()
        encoding = self._manifest.encodings.get(key)
        return encoding.decode(key, self._as_stored) if encoding else self._as_stored(key)

    def _as_stored(self, key: str) -> np.ndarray:
        job, shards = self._world.job, self._machine.shards
        return restore_weight(key, self._manifest, job.whole_weight(key, self._manifest, shards) if job else shards)
