"""Which shards a weight is stored as, and its values from those."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from placedc import dtypes
from placedc.layout import Layout, split
from placedc.layout.shards import COMBINE, held_ranges, index_of
from placedc.plan.encoding import Encoding
from placedc.plan.lazy_array import Box, LazyArray, Runs, box_shape, read_runs, replaced, runs_within, slabs, whole_box
from placedc.plan.manifest import Manifest, PlacedTensor, Shard
from placedc.plan.paths import PathLike

Stored = list[np.ndarray | None]  # the bytes of each shard, if the plan has them
Weights = Mapping[str, object] | PathLike  # as a user gives them: a state_dict, or where its safetensors files are
# Keys of a manifest's attachments: its `Conversions`, and by key the recipes of the weights that `init` fills.
CONVERSIONS, INIT = "placedc.conversions", "placedc.init"
UNASKED_INIT = "placedc.unasked_init"  # there if nothing will train those weights, and no `init` was given


def storage_order(shards: Sequence[Shard]) -> list[int]:
    """Each rank's packed weights lie together in the order of their use, so prefetching runs from one into the next."""
    return sorted(range(len(shards)), key=lambda number: (not shards[number].packing, shards[number].rank))


def model_tensor(manifest: Manifest, key: str) -> PlacedTensor:
    """A stored weight with the shape and the dtype that the model has for it."""
    tensor, encoding = manifest.shards[manifest.shards_of[key][-1]].tensor, manifest.encodings.get(key)
    if not encoding:
        return tensor
    # Its own splits may count words. Whole channels can be decoded by themselves.
    layout = Layout(tensor.layout.placement, (split(encoding.channel),) * len(tensor.layout.sbp))
    return PlacedTensor.of(key, manifest.model_shape(key), dtypes.named(encoding.dtype_name), layout)


def stored_keys(manifest: Manifest, key: str) -> list[str]:
    """Of the arrays that a weight is stored as, such as its codes and its scales."""
    encoding = manifest.encodings.get(key)
    return list(encoding.parts(key, manifest.model_shape(key))) if encoding else [key]


def shards_covering(manifest: Manifest, tensor: PlacedTensor, rank: int) -> list[int]:
    """The stored shards with the values that a rank has of a tensor: those that are just that, or else all."""
    numbers, wanted = manifest.shards_of.get(tensor.name, []), tensor.contents(rank)
    return [n for n in numbers if manifest.shards[n].tensor.contents(manifest.shards[n].rank) == wanted] or numbers


def read_shard(source: LazyArray, tensor: PlacedTensor, rank: int, runs: Runs | None = None) -> np.ndarray:
    """A rank's shard, or `runs` of it. Along a partial axis the first rank has the value, and the others identities."""
    layout = tensor.layout
    runs = held_ranges(layout, tensor.shape, rank) if runs is None else runs
    if layout.combiner and any(layout.term(rank)):
        return np.full([sum(map(len, x)) for x in runs], dtypes.identity(layout.combiner, tensor.dtype), tensor.dtype)
    return read_runs(source, runs)


class Holding(NamedTuple):
    """What a rank holds of a tensor, and how to get at it."""

    tensor: PlacedTensor
    rank: int
    open: Callable[[], LazyArray]


@dataclass(frozen=True)
class Joined:
    """Shards as one lazy array. Only those that a box touches are opened."""

    holdings: Sequence[Holding]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.holdings[0].tensor.shape

    def __getitem__(self, box: Box) -> np.ndarray:
        values = np.empty(box_shape(box), self.holdings[0].tensor.dtype)
        for tensor, rank, open_shard in self.holdings:
            held = held_ranges(tensor.layout, tensor.shape, rank)
            inside = [runs_within(runs, part, origin=part.start) for runs, part in zip(held, box, strict=True)]
            if all(inside):
                found, index = open_shard()[tuple(map(_local_slice, held, box))], index_of(inside)
                _, combiner = tensor.contents(rank)
                values[index] = COMBINE[combiner](values[index], found) if combiner else found
        return values


@dataclass(frozen=True)
class Decoded:
    """An encoded weight as the model has it."""

    key: str
    encoding: Encoding
    shape: tuple[int, ...]
    stored: Mapping[str, np.ndarray]

    def __getitem__(self, box: Box) -> np.ndarray:
        dim, parts = self.encoding.channel, self.encoding.parts(self.key, self.shape)
        indices = {key: replaced(whole_box(part.shape), part.channel, box[dim]) for key, part in parts.items()}
        return self.encoding.decode(self.key, lambda key: self.stored[key][indices[key]])[
            replaced(box, dim, slice(None))
        ]


def stored_weight(key: str, manifest: Manifest, stored: Mapping[int, np.ndarray]) -> Joined:
    """It can be read wherever these shards have it."""
    shards = {number: manifest.shards[number] for number in manifest.shards_of[key] if number in stored}
    # The later ranks of a partial hold only identities.
    firsts = {number: x for number, x in shards.items() if not any(x.tensor.layout.term(x.rank))}
    return Joined([Holding(x.tensor, x.rank, functools.partial(_unpacked, x, stored[n])) for n, x in firsts.items()])


def holds_already(key: str, weight: LazyArray, manifest: Manifest, stored: Mapping[int, np.ndarray]) -> bool:
    """Whether these shards, of blocks with scales of their own, stand for just those values.

    Rounding the values again might not find the same blocks, and those of a quantised file cannot be made at all.
    """
    encoding = manifest.encodings.get(key)
    if not encoding or not (format_ := encoding.format) or encoding.has_channel_scales:
        return False
    words = stored_weight(key, manifest, stored)
    for tensor, rank, open_shard in words.holdings:
        runs, shard = held_ranges(tensor.layout, tensor.shape, rank), open_shard()
        if any(end % format_.words for run in runs[encoding.depth] for end in (run.start, run.stop)):
            return False
        depths = [range(*(x // format_.words * format_.block for x in (r.start, r.stop))) for r in runs[encoding.depth]]
        for slab in slabs(tensor.shape, dim := encoding.channel):
            if channels := runs_within(runs[dim], slab[dim]):
                own = shard[replaced(whole_box(shard.shape), dim, _local_slice(runs[dim], slab[dim]))]
                given = read_runs(weight, replaced(replaced(runs, encoding.depth, depths), dim, channels))
                if not np.array_equal(encoding.decode(key, {key: own}.__getitem__), given):
                    return False
    return bool(words.holdings)


def _local_slice(held: Sequence[range], window: slice) -> slice:
    return slice(*(sum(map(len, runs_within(held, slice(0, end)))) for end in (window.start, window.stop)))


def _unpacked(shard: Shard, memory: np.ndarray) -> np.ndarray:
    values = memory.view(shard.tensor.dtype).reshape(shard.stored_shape)
    return shard.packing.unpack(values, shard.tensor.local_shape(shard.rank)) if shard.packing else values
