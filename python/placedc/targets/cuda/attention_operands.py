"""The rows of one head of an attention's operand: where they lie, and as tiles in shared memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlir import ir

from placedc.codegen.buffer import Buffer
from placedc.codegen.emitter import Emitter
from placedc.codegen.register import Register
from placedc.codegen.scalars import lane_of
from placedc.ir.access import view_chain
from placedc.ir.index import Index
from placedc.ir.types import shape_of
from placedc.sizes import Size, static
from placedc.targets.cuda.attention_tiling import row_stride
from placedc.targets.cuda.buffer import DeviceBuffer, from_lanes
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import VECTOR_BYTES
from placedc.targets.cuda.tensor_cores import copy_async


def runs(frame: Frame, first: Index, lanes: int, size: Size) -> list[tuple[Index, Register]]:
    """`lanes` positions from a multiple of that on, as vectors that are all below `size` or all past it, and which."""
    run = math.gcd(Index(size).alignment, lanes)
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
        return static(shape_of(self.operand)[3])

    def moved(self, rows: Index = Index(), columns: Index = Index()) -> "Rows":  # noqa: B008
        return replace(self, top=self.top + rows, left=self.left + columns)

    def read(self, row: Index, column: Index, lanes: int) -> Register:
        row, has_row = self.frame.clamped(self.top + row, shape_of(self.operand)[1])
        parts = [
            (has_row & exists).select(self.emitter.at(self.operand, (self.batch, row, self.head, columns)), 0)
            for columns, exists in runs(self.frame, self.left + column, lanes, self.size)
        ]
        return joined(parts, lanes)

    def copy(self, row: Index, column: Index, lanes: int, tile: Buffer, to: Index) -> None:
        """Starts to copy 16 bytes. If they are not one aligned run of memory, they pass through registers at once."""
        nest, chain, lane = self.frame.nest, view_chain(self.operand), self.frame.nest.lanes(lanes)
        source = self.emitter.buffers.get(chain.source)
        start = chain.offset((self.batch, self.top + row, self.head, self.left + column + lane)) - lane
        is_aligned = isinstance(source, DeviceBuffer) and source.alignment == VECTOR_BYTES
        if source is None or not is_aligned or start.lanes or math.gcd(start.alignment, self.size) % lanes:
            tile[to + lane] = self.read(row, column, lanes)
            return
        ends = (self.top + row, shape_of(self.operand)[1]), (self.left + column, self.size)
        guards = [nest.compute(index) < nest.compute(end) for index, end in ends if not index.is_within(end)]
        copy_async(tile, to, source, start, functools.reduce(Register.__and__, guards) if guards else None)


@dataclass(frozen=True)
class Tile:
    """Rows in shared memory."""

    frame: Frame
    buffer: Buffer
    height: int
    size: int
    start: Index = Index()  # noqa: RUF009

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.buffer.dtype.itemsize

    def offset(self, row: Index, column: Index) -> Index:
        return self.start + row * row_stride(self.size, self.buffer.dtype) + column

    def moved(self, rows: Index = Index(), columns: Index = Index()) -> "Tile":  # noqa: B008
        return replace(self, start=self.offset(rows, columns))

    def stage(self, number: Index) -> "Tile":
        return self.moved(number * self.height)

    def read(self, row: Index, column: Index, lanes: int) -> Register:
        return self.buffer[self.offset(row, column) + self.frame.nest.lanes(lanes)]

    def fill(self, rows: Rows, thread: Index) -> None:
        """The whole block starts the copies."""
        for row, column in self._share(thread):
            rows.copy(row, column, self.lanes, self.buffer, self.offset(row, column))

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
            count = min(down, self.height - top)
            with nest.only_if(nest.compute(line) < count):
                row = nest.bind(nest.compute(line), count) + top
                for left in range(0, vectors, across):
                    yield row, (vector + left) * self.lanes
