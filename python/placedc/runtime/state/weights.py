"""Weights that the user gives in place of the plan's own."""

import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from placedc import dtypes
from placedc.arrays import as_array, without_loss
from placedc.errors import PlanError, suggestion
from placedc.plan.manifest import Manifest
from placedc.plan.safetensors_file import SafetensorsFile
from placedc.plan.weights import Weights, store_shards


def shards_from(given: Weights, manifest: Manifest, numbers: Sequence[int]) -> dict[int, np.ndarray]:
    """By number, the bytes of those of these shards that are of the module's state_dict."""
    shards = [manifest.shards[number] for number in numbers]
    stored = store_shards(shards, _read_weights(given, manifest, {shard.tensor.name for shard in shards}))
    return {number: shard for number, shard in zip(numbers, stored, strict=True) if shard is not None}


def _read_weights(given: Weights, manifest: Manifest, keys: Collection[str]) -> dict[str, np.ndarray]:
    """By key, those of these weights that are in the module's state_dict. Other names are ignored."""
    wanted = {key: names for key, names in manifest.weights.items() if names and key in keys}
    if isinstance(given, str | os.PathLike):
        given = SafetensorsFile(given, PlanError)
    if not isinstance(given, Mapping):
        kinds = "a mapping, such as model.state_dict(), or the path of a safetensors file"
        raise PlanError(f"weights must be {kinds}, not a {type(given).__name__}")
    if missing := [names[0] for names in wanted.values() if not any(name in given for name in names)]:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        unused = set(map(str, given)).difference(*manifest.weights.values())
        hint = suggestion(missing[0], unused, "They have `{}`: is that its name there?")
        raise PlanError(f"the weights lack {', '.join(missing[:5])}{more}.{hint}")
    weights: dict[str, np.ndarray] = {}
    for key, names in wanted.items():
        (name, array), *tied = ((name, _values(name, given[name])) for name in names if name in given)
        tensor = manifest.shards[manifest.shards_of[key][0]].tensor
        shape = manifest.model_shape(key)
        if array.shape != shape:
            raise PlanError(f"the weight {name} has the shape {list(array.shape)}, and the plan needs {list(shape)}")
        for other, values in tied:
            if values.shape != array.shape or not ((values == array) | (values != values) & (array != array)).all():
                raise PlanError(f"{name} and {other} are one tied weight in the plan, but were given different values")
        if key in manifest.encodings:
            if not dtypes.is_float(array.dtype.newbyteorder("=")):
                raise PlanError(f"the weight {name} is {array.dtype}, and the plan needs floats")
            weights |= manifest.encodings[key].encode(key, array, PlanError)
            continue
        is_ready = array.dtype == tensor.dtype
        weights[key] = array if is_ready else without_loss(array, tensor.dtype, f"the weight {name}", PlanError)
    return weights


def _values(name: str, weight: object) -> np.ndarray:
    try:
        return as_array(weight)
    except (TypeError, ValueError, RuntimeError) as error:  # it is ragged, sparse, quantised or on the meta device
        raise PlanError(f"the weight {name} cannot be read: give a dense tensor with values ({error})") from None
