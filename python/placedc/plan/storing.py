"""From a model's weights to the bytes of a plan's shards, a slab at a time: read, rounded, cut and packed."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from placedc import dtypes
from placedc.arrays import reserve, round_up, without_loss
from placedc.errors import PlacedError
from placedc.layout.shards import held_ranges
from placedc.plan.encoding import Encoding, NarrowArray
from placedc.plan.lazy_array import Box, LazyArray, Runs, replaced, runs_within, slabs
from placedc.plan.manifest import Manifest, Shard
from placedc.plan.weights import read_shard, storage_order, stored_keys

LEAST_PEAK = 1e-5  # under it, the f16 scale of a block has hardly any bits left
Pieces = Iterator[tuple[int, np.ndarray]]  # the number of a shard, and its next bytes
Watch = Callable[[Pieces, int], Pieces]  # shows the progress of pieces that have so many bytes in all


def shards_filled_by(manifest: Manifest, keys: Iterable[str]) -> set[int]:
    parts = (part for key in keys for part in stored_keys(manifest, key))
    return {number for part in parts for number in manifest.shards_of.get(part, ())}


def store(
    manifest: Manifest,
    weights: Mapping[str, LazyArray],
    numbers: Iterable[int],
    error: type[PlacedError],
    watch: Watch = lambda pieces, size: pieces,
) -> dict[int, np.ndarray]:
    """By number, the bytes of those of these shards that the weights fill, together in one block."""
    numbers = shards_filled_by(manifest, weights).intersection(numbers)
    sizes = {n: manifest.shards[n].stored_bytes for n in storage_order(manifest.shards) if n in numbers}
    *starts, total = itertools.accumulate(map(round_up, sizes.values()), initial=0)
    block = reserve(total)
    stored = {number: block[start:][:size] for (number, size), start in zip(sizes.items(), starts, strict=True)}
    unfilled = dict(stored)
    for number, piece in watch(shard_pieces(manifest, weights, numbers, error), sum(sizes.values())):
        unfilled[number][: piece.size] = piece
        unfilled[number] = unfilled[number][piece.size :]
    return stored


def shard_pieces(
    manifest: Manifest, weights: Mapping[str, LazyArray], numbers: Collection[int], error: type[PlacedError]
) -> Pieces:
    """All the bytes that the weights, which are by key, give these shards. Only what those hold is read."""
    for key, weight in weights.items():
        shards = {number: manifest.shards[number] for number in shards_filled_by(manifest, [key]) if number in numbers}
        if key in manifest.encodings:
            yield from _encoded(key, weight, manifest, shards, error)
            continue
        for number, shard in shards.items():
            dim = _column_dim(shard) or 0
            writer = _Writer(number, shard, dim, error)
            for slab in slabs(weight.shape, dim):
                yield from writer.take(weight, slab[dim]) if slab else writer.take_scalar(weight)


def _encoded(
    key: str, weight: LazyArray, manifest: Manifest, shards: Mapping[int, Shard], error: type[PlacedError]
) -> Pieces:
    """A channel is rounded as a whole, and once for all the shards that have a part of it."""
    encoding = manifest.encodings[key]
    parts, dim = encoding.parts(key, weight.shape), encoding.channel
    writers = [_Writer(number, x, parts[x.tensor.name].channel, error) for number, x in shards.items()]
    # Some rows may well be tiny, such as those of unused tokens. All of them must not be.
    peak = 0.0 if encoding.format and encoding.format.run and not isinstance(weight, NarrowArray) else math.inf
    for slab in slabs(weight.shape, dim):
        if not (held := [run for writer in writers for run in writer.runs_in(slab[dim])]):
            continue
        channels = slice(min(run.start for run in held), max(run.stop for run in held))
        stored = _encode(encoding, key, weight, box := replaced(slab, dim, channels), error)
        if peak < LEAST_PEAK:
            peak = max(peak, float(np.abs(weight[box].astype(np.float32)).max(initial=0)))
        for writer in writers:
            yield from writer.take(stored[writer.key], channels, origin=channels.start)
    if 0 < peak < LEAST_PEAK:
        raise error(f"the weight {key} holds nothing over {peak:g}, which is too small for {encoding.precision}")


def _encode(
    encoding: Encoding, key: str, weight: LazyArray, box: Box, error: type[PlacedError]
) -> dict[str, np.ndarray]:
    is_in_rows = encoding.format is not None and encoding.channel == 0
    if is_in_rows and isinstance(weight, NarrowArray) and weight.narrow_form == encoding.format:
        return {key: weight.words(box[0])}
    if not dtypes.is_float((values := weight[box]).dtype.newbyteorder("=")):
        raise error(f"the weight {key} is {values.dtype}, and the plan needs floats")
    return encoding.encode(key, values, error)


class _Writer:
    """Takes a shard's values in order along `dim`, and gives its bytes as soon as it has the next ones."""

    def __init__(self, number: int, shard: Shard, dim: int, error: type[PlacedError]) -> None:
        self.key, self._dim, tensor = shard.tensor.name, dim, shard.tensor
        self._number, self._shard, self._error = number, shard, error
        self._runs = held_ranges(tensor.layout, tensor.shape, shard.rank)
        self._waiting: list[np.ndarray] = []
        self._left = tensor.local_shape(shard.rank)[dim] if tensor.shape else 0
        # How many positions along `dim` give a run of the stored bytes, if fewer than all do.
        self._step = None if shard.packing or dim else 1
        if shard.packing and dim == _column_dim(shard):
            self._step = shard.packing.width

    def runs_in(self, window: slice, origin: int = 0) -> list[range]:
        return runs_within(self._runs[self._dim], window, origin) if self._shard.stored_bytes else []

    def take(self, source: LazyArray, window: slice, origin: int = 0) -> Pieces:
        """Its share of the positions in a window along `dim`, where `source` starts at `origin`."""
        if runs := self.runs_in(window, origin):
            self._waiting.append(self._read(source, replaced(self._runs, self._dim, runs)))
            self._left -= sum(map(len, runs))
            if self._step or not self._left:
                yield from self._flush()

    def take_scalar(self, source: LazyArray) -> Pieces:
        yield self._number, self._packed(self._read(source, ()))

    def _flush(self) -> Pieces:
        values = np.concatenate(self._waiting, self._dim) if len(self._waiting) > 1 else self._waiting[0]
        count = values.shape[self._dim]
        ready, rest = np.split(values, [count - count % self._step if self._step and self._left else count], self._dim)
        self._waiting = [rest] if rest.size else []
        if ready.size:
            yield self._number, self._packed(ready)

    def _read(self, source: LazyArray, runs: Runs) -> np.ndarray:
        values, dtype = read_shard(source, self._shard.tensor, self._shard.rank, runs), self._shard.tensor.dtype
        return values if values.dtype == dtype else without_loss(values, dtype, f"the weight {self.key}", self._error)

    def _packed(self, values: np.ndarray) -> np.ndarray:
        if packing := self._shard.packing:
            if self._step:
                columns = values.shape[self._dim]
                packing = packing._replace(columns=columns, view=replaced(packing.view, packing.order[-1], columns))
            packing.pack(values, panels := np.zeros(packing.shape, values.dtype))
            values = panels
        return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _column_dim(shard: Shard) -> int | None:
    """The dimension of a packed shard that is the columns of its panels, if one is."""
    if not (packing := shard.packing) or not packing.order or packing.view[packing.order[-1]] != packing.columns:
        return None
    shape, before = shard.tensor.local_shape(shard.rank), math.prod(packing.view[: packing.order[-1]])
    return next((d for d, size in enumerate(shape) if (size, math.prod(shape[:d])) == (packing.columns, before)), None)
