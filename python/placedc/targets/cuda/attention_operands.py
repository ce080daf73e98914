"""The rows of one head of an attention's operand: where they lie, and as tiles in shared memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlir import ir

from placedc.codegen.buffer import Buffer
from placedc.codegen.emitter import Emitter
from placedc.codegen.register import Register
from placedc.codegen.scalars import lane_of
from placedc.dtypes import DType
from placedc.ir.access import view_chain
from placedc.ir.index import Index
from placedc.ir.types import shape_of
from placedc.targets.cuda.buffer import DeviceBuffer, from_lanes
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import VECTOR_BYTES
from placedc.targets.cuda.tensor_cores import copy_async


def runs(frame: Frame, first: Index, lanes: int, size: int) -> list[tuple[Index, Register]]:
    """`lanes` positions from a multiple of that on, as vectors that are all below `size` or all past it, and which."""
    run = math.gcd(size, lanes)
    numbers = [frame.clamped((first + skipped) // run, size // run) for skipped in range(0, lanes, run)]
    return [(number * run + frame.nest.lanes(run), exists) for number, exists in numbers]


def joined(parts: list[Register], lanes: int) -> Register:
    """Values at `runs`, as one vector."""
    run = lanes // len(parts)
    if run == lanes:
        return parts[0].splat(lanes)
    return from_lanes([lane_of(part.splat(run), lane) for part in parts for lane in range(run)])


def is_stray(x: Register) -> Register:
    """Infinite or NaN."""
    return (x - x).compare("ne", 0)


@dataclass(frozen=True)
class Rows:
    """Of a [batch, length, heads, size] operand, from a row and a column on. Zeros lie past its ends."""

    frame: Frame
    emitter: Emitter
    operand: ir.Value
    batch: Index
    head: Index
    top: Index = Index()  # noqa: RUF009
    left: Index = Index()  # noqa: RUF009

    @property
    def size(self) -> int:
        return shape_of(self.operand)[3]

    def moved(self, rows: Index = Index(), columns: Index = Index()) -> "Rows":  # noqa: B008
        return replace(self, top=self.top + rows, left=self.left + columns)

    def read(self, row: Index, column: Index, lanes: int) -> Register:
        row, has_row = self.frame.clamped(self.top + row, shape_of(self.operand)[1])
        parts = [
            (has_row & exists).select(self.emitter.at(self.operand, (self.batch, row, self.head, columns)), 0)
            for columns, exists in runs(self.frame, self.left + column, lanes, self.size)
        ]
        return joined(parts, lanes)

    def copy(self, row: Index, column: Index, lanes: int, tile: Buffer, to: Index, is_wanted: Register) -> None:
        """Starts to copy 16 bytes. If they are not one aligned run of memory, they pass through registers at once."""
        nest, chain, lane = self.frame.nest, view_chain(self.operand), self.frame.nest.lanes(lanes)
        source = self.emitter.buffers.get(chain.source)
        start = chain.offset((self.batch, self.top + row, self.head, self.left + column + lane)) - lane
        is_aligned = isinstance(source, DeviceBuffer) and source.alignment == VECTOR_BYTES
        if source is None or not is_aligned or start.lanes or math.gcd(start.alignment, self.size) % lanes:
            tile[to + lane] = self.read(row, column, lanes)
            return
        for index, count in ((self.top + row, shape_of(self.operand)[1]), (self.left + column, self.size)):
            if index.bounds[1] >= count:
                is_wanted &= nest.compute(index) < count
        copy_async(tile, to, source, start, is_wanted)


@dataclass(frozen=True)
class Tile:
    """Rows in shared memory. They are 16 bytes further apart than they are long, and so start in different banks."""

    frame: Frame
    buffer: Buffer
    height: int
    size: int
    start: Index = Index()  # noqa: RUF009

    @staticmethod
    def allocate(frame: Frame, dtype: DType, height: int, size: int, stages: int = 1) -> "Tile":
        return Tile(frame, frame.shared(stages * height * (size + VECTOR_BYTES // dtype.itemsize), dtype), height, size)

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.buffer.dtype.itemsize

    def offset(self, row: Index, column: Index) -> Index:
        return self.start + row * (self.size + self.lanes) + column

    def moved(self, rows: Index = Index(), columns: Index = Index()) -> "Tile":  # noqa: B008
        return replace(self, start=self.offset(rows, columns))

    def stage(self, number: Index) -> "Tile":
        return self.moved(number * self.height)

    def read(self, row: Index, column: Index, lanes: int) -> Register:
        return self.buffer[self.offset(row, column) + self.frame.nest.lanes(lanes)]

    def fill(self, rows: Rows, thread: Index, is_wanted: Register) -> None:
        """The whole block starts the copies."""
        for row, column in self._share(thread):
            rows.copy(row, column, self.lanes, self.buffer, self.offset(row, column), is_wanted)

    def drop_strays(self, thread: Index) -> None:
        """The whole block puts zeros in the place of infinities and NaNs."""
        for row, column in self._share(thread):
            where = self.offset(row, column) + self.frame.nest.lanes(self.lanes)
            self.buffer[where] = is_stray(x := self.buffer[where]).select(0, x)

    def _share(self, thread: Index) -> Iterator[tuple[Index, Index]]:
        """Where this thread's vectors start. It keeps to one column, so that its addresses differ by constants."""
        nest, vectors, threads = self.frame.nest, self.size // self.lanes, self.frame.threads
        across = math.gcd(vectors, threads)
        (line, vector), down = divmod(thread, across), threads // across
        for top in range(0, self.height, down):
            with nest.only_if(nest.compute(line) < self.height - top):
                for left in range(0, vectors, across):
                    yield line + top, (vector + left) * self.lanes
