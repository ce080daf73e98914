"""How tiled attention and its gradient share their work out among blocks and warps.

A block owns some rows of one head, and streams the rows of the other side past them. For attention and the gradient of
the queries, it owns queries and streams keys. For the gradients of keys and values, it is the other way round.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from placedc import dtypes
from placedc.dtypes import DType
from placedc.sizes import Size, ceil_div, is_static, lower, round_up, upper
from placedc.targets.cuda.target import MAX_SHARED_BYTES, VECTOR_BYTES, WARP
from placedc.targets.cuda.team import power_of_two

SIDE, STEP = 8, 16  # of a fragment, and of a warp's product
WARPS = 4
MAX_STAGED_DEPTH = 256  # longer rows are read where they lie
ENOUGH_BLOCKS = 128  # about one for each multiprocessor
FEW_KEYS = 128  # with so few, a block mostly waits for memory, and more small blocks hide that better
SPARE_BYTES = 2048  # of shared memory, for flags and statistics


def row_stride(size: int, dtype: DType) -> int:
    """In shared memory, rows are 16 bytes further apart than they are long, and so start in different banks."""
    return size + VECTOR_BYTES // dtype.itemsize


class Problem(NamedTuple):
    heads: Size  # in the whole batch
    queries: Size
    keys: Size
    owned: tuple[Size, Size]  # how many keys and how many queries blocks own
    depth: int
    width: int
    dtype: DType
    is_gradient: bool
    has_costly_mask: bool = False  # it takes more registers than a causal one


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
        """The most rows that pass a block."""
        return max(upper(self.problem.keys), upper(self.problem.queries) * self.problem.is_gradient)

    @property
    def stages(self) -> int:
        """Tiles of each streamed operand. One is filled while the other is read."""
        return 1 if self.streamed <= self.step else 2

    @property
    def uses_tensor_cores(self) -> bool:
        return self.problem.dtype.itemsize == 2 and self.is_staged

    @property
    def tasks(self) -> Size:
        """For each head and part."""
        return sum(ceil_div(length, self.rows) for length in self.problem.owned)

    @property
    def blocks(self) -> Size:
        return self.tasks * self.problem.heads * self.parts

    @property
    def margins(self) -> tuple[Size, Size]:
        """Neither is negative in a call that suits the tiling: it fills the GPU, and more than half of a block."""
        return self.blocks - ENOUGH_BLOCKS, self.problem.queries - (self.rows // 2 + 1)

    def columns(self, size: int) -> int:
        """Of a result with this many, how many a block computes."""
        return round_up(ceil_div(size, self.parts), STEP)

    @property
    def passed(self) -> int:
        """How many numbers pass between the warps of the splits: their sums, and the state of a softmax."""
        *_, depth, width, _, is_gradient, _ = self.problem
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
            return sum(row_stride(size, self.problem.dtype) for size in sizes) * self.problem.dtype.itemsize

        streamed = self.stages * self.step * in_row(self.streamed_sizes)
        passed = self.passed * dtypes.accumulator(self.problem.dtype).itemsize
        return self.rows * in_row(self.owned_sizes) + max(streamed, passed)


def choose_tilings(problem: Problem) -> list[Tiling]:
    """A call takes the first that suits it, or else the last. With constant sizes there is only one."""
    staged, unstaged = (list(filter(None, map(_fitted, _shapes(problem, is_staged)))) for is_staged in (True, False))
    *larger, last = staged or unstaged
    tilings = []
    for tiling in larger:
        if min(map(lower, tiling.margins)) >= 0:
            last = tiling
            break
        # Where there is a choice, tilings with splits differ too little to be worth their code.
        if min(map(upper, tiling.margins)) >= 0 and tiling.splits == 1:
            tilings.append(tiling)
    tilings.append(last)
    return [tiling for tiling in tilings if tiling.threads == tilings[0].threads]


def _shapes(problem: Problem, is_staged: bool) -> Iterator[Tiling]:
    """From the most rows in a block to the fewest. A thread keeps its sums within 128 registers."""
    *sizes, _, depth, width, dtype, is_gradient, has_costly_mask = problem
    has_room = is_static(*sizes) and not has_costly_mask  # in the registers
    words, longest = dtypes.accumulator(dtype).itemsize // 4, max(depth, width)
    if is_staged and longest > MAX_STAGED_DEPTH:
        return
    sums, is_narrow = (width + depth * is_gradient) * words, dtype.itemsize == 2 and is_staged
    tiling = Tiling(
        problem,
        warp_rows=STEP,
        warp_step=64 if is_narrow and sums <= 128 else 32 // words,
        parts=power_of_two(ceil_div(sums, 256 if is_staged else 128)),
        is_staged=is_staged,
        holds=is_narrow and longest <= (64 if is_gradient else 128),
    )
    # A third block on each multiprocessor gains 8% on an H100. A gradient would spill.
    if is_narrow and longest <= 64 and has_room and not is_gradient:
        tiling = replace(tiling, resident=3)
    # Twice the rows halve the reads of shared memory: 10% on an H100. They leave no register for sizes that vary.
    if is_static(*sizes) and tiling.streamed > FEW_KEYS and sums <= (128 if is_narrow and has_room else 64):
        step = 64 if is_narrow and sums <= 64 else 32 // words
        yield replace(tiling, warp_rows=2 * STEP, warp_step=step, holds=False, resident=2)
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
