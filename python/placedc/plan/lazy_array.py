"""Tensors that are read a box at a time, so that no process need hold a whole one."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

Box = tuple[slice, ...]  # a start and a stop within each dimension
Runs = Sequence[Sequence[range]]  # ascending positions along each dimension

SLAB_ELEMENTS = 2 << 20


class LazyArray(Protocol):
    """A NumPy array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, box: Box, /) -> np.ndarray: ...


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def replaced[T](items: Sequence[T], dim: int, item: T) -> tuple[T, ...]:
    return *items[:dim], item, *items[dim + 1 :]


def read_whole(array: LazyArray) -> np.ndarray:
    return np.asarray(array[whole_box(array.shape)])


def read_runs(array: LazyArray, runs: Runs) -> np.ndarray:
    """The elements at these positions, and no others."""
    for dim, along in enumerate(runs):
        if len(along) > 1:
            return np.concatenate([read_runs(array, replaced(runs, dim, [run])) for run in along], dim)
    return np.asarray(array[tuple(slice(x[0].start, x[0].stop) if x else slice(0, 0) for x in runs)])


def runs_within(runs: Sequence[range], window: slice, origin: int = 0) -> list[range]:
    """Their positions in the window, counted from `origin`."""
    parts = (range(max(run.start, window.start) - origin, min(run.stop, window.stop) - origin) for run in runs)
    return [part for part in parts if part]


def slabs(shape: Sequence[int], dim: int = 0) -> Iterator[Box]:
    """Cuts a tensor along `dim` into boxes that are small enough to hold."""
    if not shape:
        yield ()
    elif elements := math.prod(shape):
        step = max(1, SLAB_ELEMENTS * shape[dim] // elements)
        for start in range(0, shape[dim], step):
            yield replaced(whole_box(shape), dim, slice(start, min(start + step, shape[dim])))


def are_equal(a: LazyArray, b: LazyArray) -> bool:
    """NaNs count as equal."""
    pairs = ((a[box], b[box]) for box in slabs(a.shape))
    return a.shape == b.shape and all(((x == y) | (x != x) & (y != y)).all() for x, y in pairs)
