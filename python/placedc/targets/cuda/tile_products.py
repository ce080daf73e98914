"""How a block multiplies a pair of tiles, and which of the sums each of its threads holds."""

import itertools
from collections.abc import Callable, Iterator

from mlir.dialects import gpu

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.codegen.scalars import lane_of
from placedc.ir.index import Index
from placedc.targets.cuda import warp_groups
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.shared_tiles import Tiles
from placedc.targets.cuda.target import VECTOR_BYTES, WARP
from placedc.targets.cuda.tensor_cores import load_fragments, multiply
from placedc.targets.cuda.tiling import GROUP_ROWS, GROUP_THREADS, Tiling

SIDE, STEP = 8, 16  # of a fragment, and of a warp's product

Slots = tuple[Index, Index]  # of the left tile and of the right one


class TileProduct:
    def __init__(self, tiling: Tiling, left: Tiles, right: Tiles, thread: Index) -> None:
        self.tiling, self.left, self.right, self.thread, self.nest = tiling, left, right, thread, left.buffer.nest

    def zeros(self) -> Registers:
        raise NotImplementedError

    def add(self, slots: Slots, sums: Registers, meanwhile: Callable[[], None]) -> Registers:
        """Adds the product of two tiles. `meanwhile` starts the copies of a later pair."""
        raise NotImplementedError

    def meet(self) -> None:
        """After this, every thread may read what any has written to the tiles."""
        gpu.barrier()

    def places(self) -> Iterator[tuple[Index, Index]]:
        """The row and the columns of each of this thread's sums."""
        raise NotImplementedError


class WarpProduct(TileProduct):
    """On tensor cores. Each warp takes a rectangle of the tile."""

    def __init__(self, tiling: Tiling, left: Tiles, right: Tiles, thread: Index) -> None:
        super().__init__(tiling, left, right, thread)
        (warp, self._lane), (height, width) = divmod(thread, WARP), tiling.share
        down, across = divmod(warp, tiling.columns // width)
        self._rows = [down * height + row for row in range(0, height, STEP)]
        self._columns = [across * width + column for column in range(0, width, STEP)]

    def zeros(self) -> Registers:
        return [elements.number(0, dtypes.FLOAT32, 2)] * (4 * len(self._rows) * len(self._columns))

    def add(self, slots: Slots, sums: Registers, meanwhile: Callable[[], None]) -> Registers:
        meanwhile()
        # The order in which the instruction wants the four fragments differs between the sides.
        major, minor = divmod(self._lane // SIDE, 2)
        for k in range(0, self.tiling.depth, STEP):
            lefts = [self._load(self.left, slots[0], row + minor * SIDE, major * SIDE + k) for row in self._rows]
            rights = [self._load(self.right, slots[1], x + major * SIDE, minor * SIDE + k) for x in self._columns]
            pairs = itertools.product(lefts, (half for x in rights for half in itertools.batched(x, 2, strict=True)))
            steps = zip(pairs, itertools.batched(sums, 2, strict=True), strict=True)
            sums = [total for (left, right), old in steps for total in multiply(left, right, old)]
        return sums

    def _load(self, tiles: Tiles, slot: Index, line: Index, k: Index) -> list[Register]:
        run = self._lane % SIDE
        start = tiles.offset(slot, line + run, k) if tiles.along_depth else tiles.offset(slot, line, k + run)
        return load_fragments(tiles.buffer, start, transpose=not tiles.along_depth)

    def places(self) -> Iterator[tuple[Index, Index]]:
        line, pair = divmod(self._lane, SIDE // 2)
        for row, column, across, down in itertools.product(self._rows, self._columns, (0, SIDE), (0, SIDE)):
            yield row + down + line, column + across + pair * 2 + self.nest.lanes(2)


class GroupProduct(TileProduct):
    """On Hopper's tensor cores. The block is one group of four warps, which takes 64 rows at a time."""

    def zeros(self) -> Registers:
        return [elements.number(0, dtypes.FLOAT32, 2)] * (self.tiling.area // GROUP_THREADS // 2)

    def meet(self) -> None:
        warp_groups.publish_tiles()
        super().meet()

    def add(self, slots: Slots, sums: Registers, meanwhile: Callable[[], None]) -> Registers:
        scalars = (lane_of(pair, lane) for pair in sums for lane in range(2))
        bands: list[Registers] = list(itertools.batched(scalars, self.tiling.columns // 2, strict=True))
        warp_groups.begin_products()
        for k, band in itertools.product(range(0, self.tiling.depth, STEP), range(len(bands))):
            left = warp_groups.describe(self.left, slots[0], band * GROUP_ROWS, k)
            right = warp_groups.describe(self.right, slots[1], 0, k)
            bands[band] = warp_groups.start_product(self.left, self.right, (left, right), bands[band])
        warp_groups.commit_products()
        meanwhile()
        done = warp_groups.wait_for_products([total for band in bands for total in band])
        return [from_lanes(list(pair)) for pair in itertools.batched(done, 2, strict=True)]

    def places(self) -> Iterator[tuple[Index, Index]]:
        warp, lane = divmod(self.thread, WARP)
        (line, pair), tiling = divmod(lane, SIDE // 2), self.tiling
        corners = itertools.product(range(0, tiling.rows, GROUP_ROWS), range(0, tiling.columns, SIDE), (0, SIDE))
        for row, column, down in corners:
            yield warp * STEP + line + (row + down), pair * 2 + column + self.nest.lanes(2)


class ThreadProduct(TileProduct):
    """By fused multiply-adds, for f32 and f64. Each thread takes some rows by some columns."""

    def __init__(self, tiling: Tiling, left: Tiles, right: Tiles, thread: Index) -> None:
        super().__init__(tiling, left, right, thread)
        self._lanes, (height, width) = VECTOR_BYTES // left.buffer.dtype.itemsize, tiling.share
        down, across = divmod(thread, tiling.columns // width)
        self._rows, self._columns = self._own_lines(left, down, height), self._own_lines(right, across, width)

    def _own_lines(self, tiles: Tiles, member: Index, count: int) -> list[Index]:
        """Neighbouring threads read neighbouring lines, or neighbouring vectors of lines."""
        group = 1 if tiles.along_depth else min(count, self._lanes)
        return [member * group + (n // group * group * tiles.lines // count + n % group) for n in range(count)]

    def zeros(self) -> Registers:
        return [elements.number(0, self.left.buffer.dtype)] * (len(self._rows) * len(self._columns))

    def add(self, slots: Slots, sums: Registers, meanwhile: Callable[[], None]) -> Registers:
        def add_vectors(step: Index, sums: Registers) -> Registers:
            lefts = self._load(self.left, slots[0], self._rows, step * self._lanes)
            rights = self._load(self.right, slots[1], self._columns, step * self._lanes)
            for left, right in zip(lefts, rights, strict=True):
                pairs = zip(itertools.product(left, right), sums, strict=True)
                sums = [a.multiply_add(b, total) for (a, b), total in pairs]
            return sums

        meanwhile()
        return self.nest.fold(self.tiling.depth // self._lanes, sums, add_vectors)

    def _load(self, tiles: Tiles, slot: Index, lines: list[Index], k: Index) -> list[Registers]:
        """For each depth of a vector from `k` on, the elements of these lines."""

        def vector(line: Index, k: Index, lanes: int) -> list[Register]:
            loaded = tiles.buffer[tiles.offset(slot, line, k) + self.nest.lanes(lanes)].splat(lanes)
            return [lane_of(loaded, lane) for lane in range(lanes)]

        if tiles.along_depth:
            return list(zip(*(vector(line, k, self._lanes) for line in lines), strict=True))
        group = min(len(lines), self._lanes)
        return [[x for line in lines[::group] for x in vector(line, k + n, group)] for n in range(self._lanes)]

    def places(self) -> Iterator[tuple[Index, Index]]:
        return itertools.product(self._rows, self._columns)
