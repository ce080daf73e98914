"""Cutting NumPy arrays into shards, and putting shards together again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from placedc import dtypes
from placedc.layout.layout import Layout, Shape
from placedc.sizes import static, static_shape

COMBINE = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def held_ranges(layout: Layout, shape: Shape, rank: int) -> list[list[range]]:
    """An array's sizes are constants."""
    return [[range(static(run.start), static(run.stop)) for run in runs] for runs in layout.runs(shape, rank)]


def shard_index(layout: Layout, shape: Shape, rank: int) -> tuple[Any, ...]:
    """The index of a rank's shard in the whole array."""
    return index_of(held_ranges(layout, shape, rank))


def index_of(held: list[list[range]]) -> tuple[Any, ...]:
    """The index of these positions along each dimension. It gives a view wherever they are one box."""
    if all(len(runs) <= 1 for runs in held):
        return (*(_as_slice(runs[0]) if runs else slice(0) for runs in held), ...)
    return np.ix_(*(np.array([i for run in runs for i in run], np.intp) for runs in held))


def _as_slice(run: range) -> slice:
    return slice(run.start, run.stop if run.stop >= 0 else None, run.step)


def dense_start(layout: Layout, shape: Shape, rank: int, itemsize: int) -> int | None:
    """The offset in bytes of a rank's shard in the whole array, if the shard is one run of it."""
    start, size = 0, 1
    for whole, runs in zip(static_shape(shape), held_ranges(layout, shape, rank), strict=True):
        if not runs:
            return 0
        if len(runs) > 1 or (size > 1 and len(runs[0]) < whole):
            return None
        start, size = start * whole + runs[0].start, size * len(runs[0])
    return start * itemsize


def take_shard(whole: np.ndarray, layout: Layout, rank: int) -> np.ndarray:
    """A rank's shard. Along a partial axis the first rank has the value, and the others the identity."""
    if layout.combiner and any(layout.term(rank)):
        return np.full(
            layout.local_shape(whole.shape, rank), dtypes.identity(layout.combiner, whole.dtype), whole.dtype
        )
    return whole[shard_index(layout, whole.shape, rank)]


def join_shards(shards: Mapping[int, np.ndarray], layout: Layout, shape: Shape) -> np.ndarray:
    """A new array with the whole value. Partials combine in rank order."""
    whole = np.empty(shape, next(iter(shards.values())).dtype)
    for rank, *_ in layout.replicas(shape):
        index = shard_index(layout, shape, rank)
        combiner = layout.combiner if any(layout.term(rank)) else None
        whole[index] = COMBINE[combiner](whole[index], shards[rank]) if combiner else shards[rank]
    return whole
