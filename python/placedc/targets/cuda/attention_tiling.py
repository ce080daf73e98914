"""How tiled attention and its gradient share their work out among blocks and warps.

A block owns some rows of one head, and streams the rows of the other side past them. For attention and the gradient of
the queries, it owns queries and streams keys. For the gradients of keys and values, it is the other way round.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from placedc import dtypes
from placedc.dtypes import DType
from placedc.sizes import ceil_div, round_up
from placedc.targets.cuda.target import MAX_SHARED_BYTES, VECTOR_BYTES, WARP
from placedc.targets.cuda.team import power_of_two

SIDE, STEP = 8, 16  # of a fragment, and of a warp's product
WARPS = 4
MAX_STAGED_DEPTH = 256  # longer rows are read where they lie
ENOUGH_BLOCKS = 128  # about one for each multiprocessor
SPARE_BYTES = 2048  # of shared memory, for flags and statistics


class Problem(NamedTuple):
    heads: int  # in the whole batch
    queries: int
    keys: int
    depth: int
    width: int
    dtype: DType
    is_gradient: bool


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    warp_rows: int  # that a warp owns
    warp_step: int  # streamed rows that a warp takes at a time
    warps: int = WARPS  # that own different rows
    splits: int = 1  # warps that own the same rows, share out the streamed ones, and merge at the end
    parts: int = 1  # blocks that compute the same scores, and share out the results' columns
    is_staged: bool = True  # whether the factors of the scores pass through shared memory
    holds: bool = False  # whether the owned rows stay in registers
    resident: int = 2  # blocks that a multiprocessor's registers must hold

    @property
    def rows(self) -> int:
        return self.warps * self.warp_rows

    @property
    def step(self) -> int:
        return self.splits * self.warp_step

    @property
    def threads(self) -> int:
        return self.warps * self.splits * WARP

    @property
    def streamed(self) -> int:
        return max(self.problem.keys, self.problem.queries * self.problem.is_gradient)

    @property
    def stages(self) -> int:
        """Tiles of each streamed operand. One is filled while the other is read."""
        return 1 if self.streamed <= self.step else 2

    @property
    def uses_tensor_cores(self) -> bool:
        return self.problem.dtype.itemsize == 2 and self.is_staged

    @property
    def blocks(self) -> int:
        lengths = [self.problem.queries, self.problem.keys][: 1 + self.problem.is_gradient]
        return self.problem.heads * self.parts * sum(ceil_div(length, self.rows) for length in lengths)

    def columns(self, size: int) -> int:
        """Of a result with this many, how many a block computes."""
        return round_up(ceil_div(size, self.parts), STEP)

    @property
    def passed(self) -> int:
        """How many numbers pass between the warps of the splits: their sums, and the state of a softmax."""
        *_, depth, width, _, is_gradient = self.problem
        return (self.splits - 1) * self.rows * (self.columns(width) + (self.columns(depth) if is_gradient else STEP))

    @property
    def owned_sizes(self) -> list[int]:
        """The length of the rows in each tile that stays."""
        sizes = [self.problem.depth, self.problem.width][: 1 + self.problem.is_gradient]
        return [self.columns(size) * self.parts for size in sizes] if self.is_staged and not self.holds else []

    @property
    def streamed_sizes(self) -> list[int]:
        """The same for the tiles that pass. One that is not a factor of the scores needs only the block's columns."""
        depth, width = self.columns(self.problem.depth), self.columns(self.problem.width)
        if self.problem.is_gradient:
            return [size * (self.parts if self.is_staged else 1) for size in (depth, width)]
        return [depth * self.parts, width] if self.is_staged else [width]

    @property
    def shared_bytes(self) -> int:
        def in_row(sizes: list[int]) -> int:
            return sum(size * self.problem.dtype.itemsize + VECTOR_BYTES for size in sizes)

        tiles = self.rows * in_row(self.owned_sizes) + self.stages * self.step * in_row(self.streamed_sizes)
        return tiles + self.passed * dtypes.accumulator(self.problem.dtype).itemsize


def choose_tiling(problem: Problem) -> Tiling:
    """The largest tiles that fit and that give every multiprocessor a block, or else the smallest that fit."""
    tilings = [x for shape in _shapes(problem) if (x := _fitted(shape))]
    return next((x for x in tilings if x.blocks >= ENOUGH_BLOCKS and x.rows < 2 * problem.queries), tilings[-1])


def _shapes(problem: Problem) -> Iterator[Tiling]:
    """From the most rows in a block to the fewest. A thread keeps its sums within 128 registers."""
    *_, depth, width, dtype, is_gradient = problem
    words, longest = dtypes.accumulator(dtype).itemsize // 4, max(depth, width)
    sums = (width + depth * is_gradient) * words
    is_staged = longest <= MAX_STAGED_DEPTH // words
    step = 64 if dtype.itemsize == 2 and is_staged and sums <= 128 else 32 // words
    tiling = Tiling(problem, STEP, step, parts=power_of_two(ceil_div(sums, 256 if is_staged else 128)))
    tiling = replace(tiling, is_staged=is_staged)
    tiling = replace(tiling, holds=tiling.uses_tensor_cores and longest <= (64 if is_gradient else 128))
    if not is_gradient and longest * words <= 64:
        yield replace(tiling, warp_rows=2 * STEP)
    for splits in (1, 2, 4):
        yield replace(tiling, warps=WARPS // splits, splits=splits)
    if not _fitted(replace(tiling, warps=1, splits=WARPS)):
        yield replace(tiling, warps=2)
        yield replace(tiling, warps=1)


def _fitted(tiling: Tiling) -> Tiling | None:
    """With a step that shared memory can hold, and that is no longer than the rows are many."""
    while tiling.warp_step >= STEP:
        is_too_long = tiling.warp_step > STEP and tiling.step >= 2 * tiling.streamed
        if not is_too_long and tiling.shared_bytes <= MAX_SHARED_BYTES - SPARE_BYTES:
            return tiling
        tiling = replace(tiling, warp_step=tiling.warp_step // 2)
    return None
