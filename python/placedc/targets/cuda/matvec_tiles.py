"""How the few-row matmul shares out its work.

A task is a few neighbouring columns, for a band of rows. A team's members share out its depth. At each step a member
loads a tile of `deep` x `wide` elements, as vectors along whichever way the operand is dense.
"""

from dataclasses import dataclass, replace

from placedc.sizes import Size, ceil_div, estimate, lower, product, round_up, upper
from placedc.targets.cuda.coalescing import widest_dividing
from placedc.targets.cuda.gemm import FEW_ROWS
from placedc.targets.cuda.target import VECTOR_BYTES, WARP
from placedc.targets.cuda.team import power_of_two

THREADS = 256
LOADS = 8  # that a thread has in flight
MIN_BLOCKS = 128  # about one for each multiprocessor
BLOCKS = 256  # with more, each takes several passes, and so computes its prologue for more columns
LINE_BYTES = 128
MIN_PART = 2**14  # of the depth. Shorter parts would not pay for the launch that adds them up.


@dataclass(frozen=True)
class Tiles:
    batches: Size
    rows: Size
    depth: Size
    columns: Size  # of each slice
    slices: int  # equal runs of the product's columns, which the epilogue combines
    is_across: bool  # whether a vector is of columns, and not of the depth
    deep: int
    wide: int  # columns of each slice
    spread: int = 1  # teams whose threads alternate

    @property
    def height(self) -> int:
        return min(upper(self.rows), FEW_ROWS)

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        """Of the tasks."""
        return self.batches, ceil_div(self.rows, self.height), ceil_div(self.columns, self.wide)

    @property
    def members(self) -> int:
        items, most = upper(self.depth) // self.deep, THREADS // self.spread
        if self.is_across or items <= THREADS // 2:
            return min(power_of_two(items), most)
        return round_up(ceil_div(items, ceil_div(items, most)), WARP)

    @property
    def teams(self) -> int:
        """In a block."""
        return THREADS // self.members

    @property
    def steps(self) -> Size:
        """Of a task."""
        return ceil_div(self.depth // self.deep, self.members)

    @property
    def passes(self) -> int:
        """The tasks of a team. They leave a thread at most one element of the result, if they can."""
        wanted = ceil_div(lower(product(self.grid)), self.teams * BLOCKS)
        return max(1, min(wanted, self.members // (self.height * self.wide)))

    @property
    def blocks(self) -> Size:
        return ceil_div(product(self.grid), self.teams * self.passes)


def choose_tiles(extents: tuple[Size, Size, Size, Size], slices: int, itemsize: int, is_across: bool) -> Tiles:
    """The largest tiles that still give every multiprocessor a block."""
    (batches, rows, depth, columns), lanes = extents, VECTOR_BYTES // itemsize
    loads = power_of_two(ceil_div(LOADS, slices))
    if is_across:
        shape = widest_dividing(loads, depth), widest_dividing(lanes, columns // slices)
        spread = min(LINE_BYTES // (shape[1] * itemsize), WARP)
    else:
        shape, spread = (widest_dividing(lanes, depth), min(loads, power_of_two(upper(columns) // slices))), 1
    tiles = Tiles(batches, rows, depth, columns // slices, slices, is_across, *shape, spread)
    while estimate(tiles.blocks) < MIN_BLOCKS and tiles.spread * tiles.wide > 1:
        is_spread = tiles.spread > 2 or tiles.wide == 1  # two vectors fill the least that memory delivers
        tiles = replace(tiles, spread=tiles.spread // 2) if is_spread else replace(tiles, wide=tiles.wide // 2)
    return tiles


def depth_parts(extents: tuple[Size, Size, Size, Size]) -> int:
    """Into how many equal parts to cut a long depth, if the result alone cannot give every multiprocessor a block."""
    batches, rows, depth, columns = extents
    wanted = min(ceil_div(MIN_BLOCKS, max(upper(batches * rows * columns), 1)), lower(depth) // MIN_PART)
    return widest_dividing(power_of_two(max(wanted, 1)), depth)
