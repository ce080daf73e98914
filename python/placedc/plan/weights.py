"""Whole weights to stored shards, and back."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from placedc.arrays import reserve, round_up
from placedc.layout.shards import shard_index, take_shard
from placedc.plan.manifest import Manifest, Shard
from placedc.plan.paths import PathLike

Stored = list[np.ndarray | None]  # the bytes of each shard, if the plan has them
Weights = Mapping[str, object] | PathLike  # as a user gives them: a state_dict, or a safetensors file


def storage_order(shards: Sequence[Shard]) -> list[int]:
    """Each rank's packed weights lie together in the order of their use, so prefetching runs from one into the next."""
    return sorted(range(len(shards)), key=lambda number: (not shards[number].packing, shards[number].rank))


def store_shards(shards: Sequence[Shard], weights: Mapping[str, np.ndarray]) -> Stored:
    """The shards of the weights that are given by key."""
    stored: Stored = [None] * len(shards)
    numbers = [number for number in storage_order(shards) if shards[number].tensor.name in weights]
    starts = list(itertools.accumulate((round_up(shards[number].stored_bytes) for number in numbers), initial=0))
    block = reserve(starts[-1])
    for number, start in zip(numbers, starts, strict=False):
        shard = shards[number]
        stored[number] = memory = block[start : start + shard.stored_bytes]
        values = take_shard(weights[shard.tensor.name], shard.tensor.layout, shard.rank)
        if shard.packing:
            shard.packing.pack(values, _typed(shard, memory))
        else:
            _typed(shard, memory)[...] = values
    return stored


def restore_weight(key: str, manifest: Manifest, stored: Mapping[int, np.ndarray]) -> np.ndarray:
    """A new array with the whole weight."""
    parts = [(manifest.shards[number], stored[number]) for number in manifest.shards_of[key]]
    whole = np.empty(parts[0][0].tensor.shape, parts[0][0].tensor.dtype)
    for shard, memory in parts:
        tensor, values = shard.tensor, _typed(shard, memory)
        if not any(tensor.layout.term(shard.rank)):  # the other ranks of a partial hold only the identity
            values = shard.packing.unpack(values, tensor.local_shape(shard.rank)) if shard.packing else values
            whole[shard_index(tensor.layout, tensor.shape, shard.rank)] = values
    return whole


def _typed(shard: Shard, memory: np.ndarray) -> np.ndarray:
    return memory.view(shard.tensor.dtype).reshape(shard.stored_shape)
