"""Weights from elsewhere than the plan: those that the user gives, and those that `init` makes."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, cast

import msgspec
import numpy as np

from placedc.arrays import as_array
from placedc.errors import PlacedError, PlanError, suggestion
from placedc.formatting import first_names
from placedc.plan.lazy_array import LazyArray, are_equal
from placedc.plan.manifest import Manifest
from placedc.plan.model_files import is_from_transformers, open_tensors
from placedc.plan.recipe import Conversions, Inputs, Made, Recipe, Saved
from placedc.plan.storing import shards_filled_by, store
from placedc.plan.weights import CONVERSIONS, INIT, Weights, holds_already

Shards = dict[int, np.ndarray]


def keys_behind(manifest: Manifest, numbers: Iterable[int]) -> list[str]:
    """Of the weights in the module's state_dict that fill any of these shards."""
    held = set(numbers)
    return [key for key, names in manifest.weights.items() if names and shards_filled_by(manifest, [key]) & held]


def shards_from(given: Weights, manifest: Manifest, numbers: Collection[int], current: Shards) -> Shards:
    """By number, the bytes of those of these shards that are of the module's state_dict and replace `current` ones."""
    weights = find_weights(given, manifest, keys_behind(manifest, numbers), PlanError)
    return store(manifest, changed(weights, manifest, current), numbers, PlanError)


def changed(weights: Mapping[str, LazyArray], manifest: Manifest, current: Shards) -> dict[str, LazyArray]:
    """By key, those that must be stored anew."""
    return {key: weight for key, weight in weights.items() if not holds_already(key, weight, manifest, current)}


def initial_weights(manifest: Manifest, seed: int) -> dict[str, LazyArray]:
    """By key, those that the plan's `init` fills."""
    return {key: Made(x, Inputs(seed=seed)) for key, x in _attached(manifest, INIT, dict[str, Recipe]).items()}


def find_weights(
    given: Weights, manifest: Manifest, keys: Iterable[str], error: type[PlacedError]
) -> dict[str, LazyArray]:
    """By key, these weights of the module's state_dict, still unread. Other names are ignored."""
    checkpoint = _Checkpoint(given, manifest, error)
    found = {key: checkpoint.find_all(manifest.weights[key]) for key in keys}
    if missing := [x for key in found if not found[key] for x in checkpoint.lacking(manifest.weights[key][0])]:
        unused = set(map(str, checkpoint.tensors)).difference(*manifest.weights.values())
        hint = suggestion(missing[0], unused, "They have `{}`: is that its name there?")
        raise error(f"the weights lack {first_names(missing)}.{hint}")
    for key, named in found.items():
        _require_shape(*next(iter(named.items())), manifest.model_shape(key), error)
    return {key: tied(named, error) for key, named in found.items()}


def tied(named: Mapping[str, LazyArray], error: type[PlacedError]) -> LazyArray:
    """The one weight that has all these names."""
    (name, weight), *others = named.items()
    for other in (other for other, values in others if not are_equal(values, weight)):
        raise error(f"{name} and {other} are one tied weight in the plan, but were given different values")
    return weight


class _Checkpoint:
    """Tensors under the names that the module has for them, or under those that transformers saves."""

    def __init__(self, given: Weights, manifest: Manifest, error: type[PlacedError]) -> None:
        self.tensors = open_tensors(given, error) if isinstance(given, str | os.PathLike) else given
        if not isinstance(self.tensors, Mapping):
            kinds = "a mapping, such as model.state_dict(), or a safetensors file, an index, a folder or a hub id"
            raise error(f"weights must be {kinds}, not a {type(given).__name__}")
        self._conversions, self._error = Conversions(), error
        # Some conversions keep a tensor's name, so they must not be applied to what is a state_dict already.
        is_whole = all(any(name in self.tensors for name in names) for names in manifest.weights.values() if names)
        if not is_whole or (isinstance(given, str | os.PathLike) and is_from_transformers(given)):
            self._conversions = _attached(manifest, CONVERSIONS, Conversions)
        # A module around the model may have a `norm.weight` of its own, which is not the one that the model saves.
        names = (name for names in manifest.weights.values() for name in names)
        self._outer = {name for name in names if not name.startswith(self._conversions.path)}

    def find_all(self, names: Iterable[str]) -> dict[str, LazyArray]:
        return {name: found for name in names if (found := self._find(name)) is not None}

    def lacking(self, name: str) -> list[str]:
        """The absent parts of a weight if some are there, and else the weight itself."""
        for recipe in self._conversions.recipes.get(name, ()):
            parts = [part.name for part in recipe.leaves(Saved)]
            if len(absent := [part for part in parts if not self._saved_name(part)]) < len(parts):
                return absent
        return [name]

    def _find(self, name: str) -> LazyArray | None:
        if name in self._outer:
            return self._tensor(name) if name in self.tensors else None
        recipes = self._conversions.recipes.get(name, ())
        for recipe in (x for x in recipes if all(self._saved_name(part.name) for part in x.leaves(Saved))):
            parts = {part: self._tensor(self._saved_name(part.name)) for part in recipe.leaves(Saved)}
            if all(part.shape == tensor.shape for part, tensor in parts.items()):
                return Made(recipe, Inputs({part.name: tensor for part, tensor in parts.items()}))
            if not self._saved_name(name):
                for part, tensor in parts.items():
                    _require_shape(part.name, tensor, part.shape, self._error)
        return self._tensor(saved) if (saved := self._saved_name(name)) else None

    def _saved_name(self, name: str) -> str:
        """Empty if it is absent."""
        prefix = self._conversions.prefix
        forms = name, name.removeprefix(prefix), prefix + name
        return next((x for x in forms if x in self.tensors and x not in self._outer), "")

    def _tensor(self, name: str) -> LazyArray:
        weight = self.tensors[name]
        if hasattr(weight, "shape") and not hasattr(weight, "__array__"):
            return cast(LazyArray, weight)
        try:
            return as_array(weight)
        except (TypeError, ValueError, RuntimeError) as cause:  # it is ragged, sparse, quantised or on the meta device
            raise self._error(f"the weight {name} cannot be read: give a dense tensor with values ({cause})") from None


def _require_shape(name: str, weight: LazyArray, shape: tuple[int, ...], error: type[PlacedError]) -> None:
    if tuple(weight.shape) != shape:
        raise error(f"the weight {name} has the shape {list(weight.shape)}, and the plan needs {list(shape)}")


def _attached(manifest: Manifest, key: str, kind: Any) -> Any:
    try:
        return msgspec.json.decode(manifest.attachments.get(key, "{}"), type=kind)
    except (msgspec.DecodeError, RecursionError) as cause:
        raise PlanError(f"the plan's attachment {key} is malformed: {cause}") from None
