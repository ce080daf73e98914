"""An index such as `[1:6:2, -1]`, and which of the elements that it picks each rank holds."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placedc.errors import InputError, OutOfRangeError
from placedc.layout.layout import Layout, Runs, Shape
from placedc.layout.shards import held_ranges, index_of
from placedc.sizes import ceil_div, length


class Selection(NamedTuple):
    """Its dimensions are the tensor's, with one of size 1 for each None in the index."""

    picks: tuple[range, ...]
    added: tuple[int, ...]  # the dimensions that the tensor lacks
    dropped: tuple[int, ...]  # those that the result lacks, since a number picks from them

    @staticmethod
    def of(index: object, shape: Sequence[int]) -> "Selection":
        sizes, picks, added, dropped = enumerate(shape), [], [], []
        for dim, item in enumerate(_without_ellipsis(index if isinstance(index, tuple) else (index,), len(shape))):
            if item is None:
                added.append(dim)
            elif not isinstance(item, slice):
                dropped.append(dim)
            picks.append(range(1) if item is None else _picked(item, *next(sizes)))
        return Selection(tuple(picks), tuple(added), tuple(dropped))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        return tuple(len(pick) for dim, pick in enumerate(self.picks) if dim not in self.dropped)


@dataclass(frozen=True, repr=False)
class SlicedLayout(Layout):
    """Where the `picks` of a tensor of the shape `whole` lie. Each rank's shard is what it holds of them, however few.

    Seen with a size of 1 in a dimension, it stands for a value that is broadcast along that dimension.
    """

    whole: tuple[int, ...]
    picks: tuple[range, ...]

    def runs(self, shape: Shape, rank: int) -> tuple[Runs, ...]:
        held = (tuple(in_slice for in_slice, _ in parts) for parts in self._parts(rank))
        return tuple((range(1),) if size == 1 and runs else runs for size, runs in zip(shape, held, strict=True))

    def local_shape(self, shape: Shape, rank: int, coordinates: Shape | None = None) -> Shape:
        return tuple(sum(map(length, runs)) for runs in self.runs(shape, rank))

    def local_index(self, rank: int) -> tuple[Any, ...]:
        """The index of the rank's picks in its shard of the whole."""
        return index_of([[in_shard for _, in_shard in parts] for parts in self._parts(rank)])

    def _parts(self, rank: int) -> list[list[tuple[range, range]]]:
        held = held_ranges(Layout(self.placement, self.sbp), self.whole, rank)
        along = (_picked_from(runs, pick) for runs, pick in zip(held, self.picks, strict=True))
        return [sorted(parts, key=lambda part: part[0].start) for parts in along]


def _picked_from(runs: Sequence[range], pick: range) -> Iterator[tuple[range, range]]:
    """What is picked from each run: its positions in the slice, and in the shard."""
    seen = 0
    for run in runs:
        # How far the picks go until they enter the run, and until they leave it.
        if pick.step > 0:
            distances = run.start - pick.start, run.stop - pick.start
        else:
            distances = pick.start + 1 - run.stop, pick.start + 1 - run.start
        start, stop = (max(ceil_div(distance, abs(pick.step)), 0) for distance in distances)
        if picked := pick[start:stop]:
            shift = seen - run.start
            yield range(start, start + len(picked)), range(picked.start + shift, picked.stop + shift, pick.step)
        seen += len(run)


def _without_ellipsis(items: tuple[object, ...], dims: int) -> tuple[object, ...]:
    ellipses = [position for position, item in enumerate(items) if item is ...]
    used = sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1:
        raise InputError("an index can have only one `...`")
    if used > dims:
        raise OutOfRangeError(f"the index is for {used} dimensions, and the tensor has {dims}")
    at = ellipses[0] if ellipses else len(items)
    return (*items[:at], *[slice(None)] * (dims - used), *items[at + 1 :])


def _picked(item: Any, dim: int, size: int) -> range:
    try:
        if isinstance(item, slice):
            return range(size)[item]
        # To NumPy and torch, a truth value is a mask, and an array of one number keeps its dimension.
        if np.ndim(item) or np.asarray(item).dtype == bool:
            raise TypeError
        position = range(size)[operator.index(item)]
    except IndexError:
        raise OutOfRangeError(f"the index {item} is out of range for dimension {dim}, of size {size}") from None
    except (TypeError, ValueError):
        given = item if isinstance(item, slice) else f"a {type(item).__name__}"
        raise InputError(
            f"a GlobalTensor takes whole numbers, slices of them with a step that is not 0, None and `...` as indices, "
            f"not {given}. Index by masks and lists inside a plan"
        ) from None
    return range(position, position + 1)
