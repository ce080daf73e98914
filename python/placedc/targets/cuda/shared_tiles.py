"""A matmul's operands in shared memory: a ring of tiles for each, which is filled some steps before it is read."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from mlir.dialects import arith

from placedc import dtypes
from placedc.codegen.buffer import Buffer
from placedc.codegen.register import Register, integer_type
from placedc.ir.index import Index, Position, flatten
from placedc.ir.types import dtype_of
from placedc.plan.block_format import WORD_BYTES
from placedc.sizes import ceil_div, gcd, static, upper
from placedc.targets.cuda.buffer import DeviceBuffer, from_lanes
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.factors import Factor
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.quantized_runs import RUN
from placedc.targets.cuda.target import VECTOR_BYTES
from placedc.targets.cuda.tensor_cores import copy_async
from placedc.targets.cuda.tiling import Tiling

BANK_BYTES = 128  # of all the banks of shared memory together


class Tiles(NamedTuple):
    """Slots of lines x depth elements. They keep the direction that is dense in global memory.

    That direction is cut into panels of up to 128 bytes. In a panel, each run's vectors are permuted by an exclusive
    or, so that the same vector of 8 consecutive runs is in 8 different banks.
    """

    buffer: Buffer
    lines: int
    depth: int
    along_depth: bool

    @property
    def runs(self) -> int:
        return self.lines if self.along_depth else self.depth

    @property
    def span(self) -> int:
        """The length of a run."""
        return self.depth if self.along_depth else self.lines

    @property
    def panel_width(self) -> int:
        return math.gcd(self.span, BANK_BYTES // self.buffer.dtype.itemsize)

    def offset(self, slot: Index, line: Index, k: Index) -> Index:
        nest, lanes = self.buffer.nest, VECTOR_BYTES // self.buffer.dtype.itemsize
        (run, along), vectors = (line, k) if self.along_depth else (k, line), self.panel_width // lanes
        vector = along // lanes % vectors
        key = run // (BANK_BYTES // VECTOR_BYTES // vectors) % vectors
        swizzled = nest.bind(nest.compute(vector) ^ nest.compute(key), vectors)
        return self._start(slot, run, along) + swizzled * lanes + along % lanes

    def unswizzled(self, slot: Index, line: Index, k: Index) -> Index:
        run, along = (line, k) if self.along_depth else (k, line)
        return self._start(slot, run, along) + along % self.panel_width

    def _start(self, slot: Index, run: Index, along: Index) -> Index:
        """Of a run's part in one panel."""
        return slot * (self.lines * self.depth) + (along // self.panel_width * self.runs + run) * self.panel_width


class Ring:
    """The tiles of one operand, for the lines from `first` on.

    Whole vectors are copied asynchronously. Narrow ones are widened later by the thread that copied them, into one
    of two further tiles. Anything else passes through registers. Past the depth a tile is zero; past the last line it
    repeats that line, whose products are never stored.
    """

    def __init__(
        self, frame: Frame, factor: Factor, tiling: Tiling, origin: int, thread: Index, batch: Index, first: Index
    ) -> None:
        self._frame, self._factor, self._thread, self._batch, self._first = frame, factor, thread, batch, first
        direction, dtype = factor.vector_direction(), dtype_of(factor.value)
        self._is_copied = direction is not None and _is_aligned(frame.buffers.get(factor.source))
        along_depth = direction == "depth" if direction else not factor.has_adjacent_lines
        lines, narrow = tiling.rows if factor.is_left else tiling.columns, dtype_of(factor.narrow)
        size = lines * tiling.depth
        self._is_widened = self._is_copied and narrow != dtype
        self._is_copied &= self._is_widened or narrow == dtype
        slots = min(2, tiling.slots) if self._is_widened else tiling.slots
        self.tiles = self._landing = Tiles(frame.overlay(origin, slots * size, dtype), lines, tiling.depth, along_depth)
        self.end = origin + slots * size * dtype.itemsize
        if self._is_widened:
            self._landing = self.tiles._replace(buffer=frame.overlay(self.end, tiling.slots * size, narrow))
            self.end += tiling.slots * size * narrow.itemsize
        self._slots, self.is_weight = tiling.slots, self._is_copied and factor.source in frame.weights

    def fetch(self, step: Index) -> None:
        """Starts to fill the slot of this step."""
        (self._copy if self._is_copied else self._load)(step, step % self._slots)

    def arrive(self, step: Index) -> Index:
        """The slot of `tiles` for a step whose copies this thread has waited for. It is whole after a barrier."""
        if not self._is_widened:
            return step % self._slots
        lanes, half = self._factor.lanes, VECTOR_BYTES // self.tiles.buffer.dtype.itemsize
        for line, k in self._own_vectors(lanes):
            start = self._landing.offset(step % self._slots, line, k)
            narrow = self._landing.buffer[start + self._frame.nest.lanes(lanes)]
            wide = narrow if narrow.is_float else narrow.convert(arith.sitofp, self.tiles.buffer.type.element_type)
            for first in range(0, lanes, half):
                place = (line, k + first) if self.tiles.along_depth else (line + first, k)
                to = self.tiles.offset(step % 2, *place) + self._frame.nest.lanes(half)
                self.tiles.buffer[to] = wide.shuffle(wide, range(first, first + half))
        return step % 2

    def _own_vectors(self, lanes: int) -> Iterator[tuple[Index, Index]]:
        nest, threads, count = self._frame.nest, self._frame.threads, self.tiles.lines * self.tiles.depth // lanes
        for first in range(0, count, threads):
            item, exists = self._frame.clamped(self._thread + first, count)
            with nest.only_if(exists) if first + threads > count else nullcontext():
                yield self._place(item, lanes)

    def _place(self, item: Index, lanes: int) -> tuple[Index, Index]:
        """The line and the depth in a tile at which its vector of this number starts."""
        run, vector = divmod(item, self.tiles.span // lanes)
        return (run, vector * lanes) if self.tiles.along_depth else (vector * lanes, run)

    def _inside(self, step: Index, line: Index, k: Index, lanes: int) -> tuple[Index, Index, Register]:
        """The line and the depth in the operand, and whether there is such a depth."""
        line_lanes, k_lanes = (1, lanes) if self.tiles.along_depth else (lanes, 1)
        lines, depth = self._factor.lines // line_lanes, self._factor.depth // k_lanes
        line, _ = self._frame.clamped((self._first + line) // line_lanes, lines)
        k, exists = self._frame.clamped((step * self.tiles.depth + k) // k_lanes, depth)
        # As variables of their own, they stay apart in a patch's address, and the line's part leaves the loop.
        nest = self._frame.nest
        line, k = (nest.bind(nest.compute(index), count) for index, count in ((line, lines), (k, depth)))
        return line * line_lanes, k * k_lanes, exists

    def _copy(self, step: Index, slot: Index) -> None:
        nest, lanes = self._frame.nest, self._factor.lanes
        for place in self._own_vectors(lanes):
            line, k, exists = self._inside(step, *place, lanes)
            source, offset, limits = self._factor.address(self._batch, line, k)
            for index, size in limits:
                word = integer_type(32 if max(index.bounds[1], upper(size)) < 2**31 else 64)
                value, end = (nest.compute(x).resize(word).value for x in (index, size))
                exists &= Register(arith.cmpi(arith.CmpIPredicate.ult, value, end))
            to = self._landing.offset(slot, *place)
            copy_async(self._landing.buffer, to, self._frame.buffers[source], offset, exists)

    def _load(self, step: Index, slot: Index) -> None:
        frame, factor, tiles = self._frame, self._factor, self.tiles
        size = factor.depth if tiles.along_depth else factor.lines
        lanes = static(gcd(size, VECTOR_BYTES // tiles.buffer.dtype.itemsize))
        count = tiles.lines * tiles.depth // lanes
        with frame.nest.loop(ceil_div(count, frame.threads)) as turn:
            item, is_real = frame.clamped(turn * frame.threads + self._thread, count)
            place, lane = self._place(item, lanes), frame.nest.lanes(lanes)
            line, k, exists = self._inside(step, *place, lanes)
            position = factor.position(self._batch, *((line, k + lane) if tiles.along_depth else (line + lane, k)))
            value = exists.select(DeviceEmitter(frame).at(factor.value, position), 0)
            with frame.nest.only_if(is_real):
                tiles.buffer[tiles.offset(slot, *place) + lane] = value


class QuantizedRing(Ring):
    """Each thread copies the words of its own runs, and later unpacks them into one of two tiles."""

    def __init__(
        self, frame: Frame, factor: Factor, tiling: Tiling, origin: int, thread: Index, batch: Index, first: Index
    ) -> None:
        assert factor.runs
        self._frame, self._factor, self._thread, self._batch, self._first = frame, factor, thread, batch, first
        self._runs, self._slots, self.is_weight = factor.runs, tiling.slots, factor.source in frame.weights
        dtype, size = dtype_of(factor.value), min(2, tiling.slots) * tiling.columns * tiling.depth
        self.tiles = Tiles(frame.overlay(origin, size, dtype), tiling.columns, tiling.depth, True)
        self._shape = tiling.slots, len(set(self._runs.words.values())), tiling.columns, tiling.depth // RUN
        self._words = frame.overlay(origin + size * dtype.itemsize, math.prod(self._shape), dtypes.INT32)

    def fetch(self, step: Index) -> None:
        source = self._frame.buffers[self._factor.source]
        for start, _, places in self._own_runs(step):
            for to, offset in zip(places, self._runs.offsets(start), strict=True):
                copy_async(self._words, to, source, offset, size=WORD_BYTES)

    def arrive(self, step: Index) -> Index:
        nest, lanes = self._frame.nest, VECTOR_BYTES // self.tiles.buffer.dtype.itemsize
        for start, (line, k), places in self._own_runs(step):
            weights = self._runs.weights(nest, start, [self._words[place] for place in places])
            for first in range(0, RUN, lanes):
                to = self.tiles.offset(step % 2, line, k + first) + nest.lanes(lanes)
                self.tiles.buffer[to] = from_lanes(weights[first : first + lanes])
        return step % 2

    def _own_runs(self, step: Index) -> Iterator[tuple[Position, Position, list[Index]]]:
        """Where each starts in the operand and in a tile, and where its words land.

        Past the depth the last run is repeated, and meets the other operand's zeros.
        """
        for line, k in self._own_vectors(RUN):
            start = self._factor.position(self._batch, *self._inside(step, line, k, RUN)[:2])
            places = ((step % self._slots, Index(word), line, k // RUN) for word in range(self._shape[1]))
            yield start, (line, k), [flatten(place, self._shape) for place in places]


def _is_aligned(buffer: Buffer | None) -> bool:
    return isinstance(buffer, DeviceBuffer) and buffer.alignment == VECTOR_BYTES
