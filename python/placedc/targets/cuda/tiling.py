"""Chooses a matmul's tile, and into how many parts its depth is split, by an estimate of its time on an H100."""

import functools
from typing import NamedTuple

from placedc.sizes import ceil_div
from placedc.targets.cuda.target import MAX_SHARED_BYTES, MULTIPROCESSORS, WARP

USES_WARP_GROUPS = False  # Hopper's wgmma, which halves the time of a deep product
SUMS_PADDING = 8  # elements after each row of sums in shared memory, which put the next row into other banks
STEP_BYTES = 128  # of each line, in one step along the depth
GROUP_THREADS, GROUP_ROWS = 4 * WARP, 64  # of one product on Hopper
MIN_SLOTS, MAX_SLOTS = 3, 8
THIRD_OF_SHARED = 74 * 1024  # bytes: three such blocks fit a multiprocessor, and hide each other's start and end
PART_MULTIPLE = 16  # of the depth, which keeps each part in whole vectors of any type
MIN_BLOCKS, LARGE_BYTES = 128, 1 << 19  # a product of this size should leave no multiprocessor idle
ENOUGH_BLOCKS = 96  # for a call to keep a tiling, when the next smaller one loads twice as much
FALLBACK_SUMS = 16  # of a thread

# Measured on an H100: what one multiprocessor does in a nanosecond, and the nanoseconds that nothing hides.
LOAD_BYTES, SHARED_BYTES, STORE_BYTES = 90, 120, 25
PRODUCTS = {2: 3300, 4: 170, 8: 85}  # by the bytes in an element
STEP_TIME, LOAD_TIME, BLOCK_TIME, LAUNCH_TIME = 20, 900, 300, 2000

# Rows and columns of a block, and then of a warp. Of two that tie, the first has fewer addresses of patches to find.
_FOR_TENSOR_CORES = (
    (128, 128, 64, 64),
    (64, 128, 32, 64),
    (128, 64, 64, 32),
    (64, 96, 32, 48),
    (64, 64, 32, 32),
    (64, 48, 16, 48),
    (64, 32, 16, 32),
    (32, 64, 32, 16),
    (32, 32, 16, 16),
    (16, 64, 16, 16),
    (32, 16, 16, 16),
    (16, 32, 16, 16),
    (16, 16, 16, 16),
)
# Rows and columns of a block, and then of a thread.
_FOR_THREADS = ((128, 64, 8, 8), (64, 64, 8, 4), (32, 64, 4, 4), (32, 32, 4, 2), (16, 32, 2, 2), (16, 16, 2, 2))


class Problem(NamedTuple):
    batches: int
    rows: int
    depth: int
    columns: int
    itemsize: int  # of the operands, in bytes
    is_widened: bool = False
    is_quantized: bool = False  # the right operand's words then take up to the room of its tiles

    def blocks(self, rows: int, columns: int) -> int:
        return self.batches * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step
    share: tuple[int, int]  # the rows and columns of a warp, or without tensor cores of a thread
    slots: int  # for steps, in shared memory
    uses_tensor_cores: bool

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def shares(self) -> int:
        return self.area // (self.share[0] * self.share[1])

    @property
    def threads(self) -> int:
        return self.shares * (WARP if self.uses_tensor_cores else 1)

    @property
    def suits_warp_groups(self) -> bool:
        is_one_group = self.threads == GROUP_THREADS and self.rows % GROUP_ROWS == 0
        return USES_WARP_GROUPS and self.uses_tensor_cores and is_one_group


def choose_tiling(problem: Problem, is_fallback: bool = False) -> Tiling:
    """A fallback will seldom run, so it takes a small tile, which compiles quickly."""
    tilings = (x for x in _tilings(problem) if not is_fallback or x.area <= FALLBACK_SUMS * x.threads)
    return min(tilings, key=lambda tiling: _cost(problem, tiling))


def smaller_tiling(problem: Problem, tiling: Tiling) -> Tiling | None:
    """For the calls that leave `tiling` with too few blocks."""
    fitting = (x for x in _tilings(problem) if x.threads == tiling.threads and 4 * x.area <= tiling.area)
    return next(fitting, None)


@functools.cache
def choose_parts(problem: Problem, free_parts: int, may_pad: bool) -> int:
    """Up to `free_parts`, adding up the parts takes no launch of its own."""

    def cost(parts: int) -> tuple[int, float]:
        split = problem._replace(batches=problem.batches * parts, depth=ceil_div(problem.depth, parts))
        idle, time = _cost(split, choose_tiling(split))
        traffic = 4 * split.batches * split.rows * split.columns / (STORE_BYTES * MULTIPROCESSORS)
        return idle, time + (parts > 1) * 2 * traffic + (parts > free_parts) * LAUNCH_TIME

    most = min(4 * MULTIPROCESSORS // problem.blocks(128, 128), problem.depth * problem.itemsize // STEP_BYTES)
    even = [n for n in range(2, most + 1) if problem.depth % (PART_MULTIPLE * n) == 0]
    padded = [1 << power for power in range(1, most.bit_length())] if may_pad else []
    return min([1, *even, *padded], key=cost)


def _tilings(problem: Problem) -> list[Tiling]:
    """The largest first."""
    shapes = _FOR_TENSOR_CORES if problem.itemsize == 2 else _FOR_THREADS[problem.itemsize // 8 :]
    shapes = shapes[problem.is_widened :]  # the first has no room for both forms of an operand
    return [_tiling(problem, rows, columns, (height, width)) for rows, columns, height, width in shapes]


def _tiling(problem: Problem, rows: int, columns: int, share: tuple[int, int]) -> Tiling:
    depth, is_crowded = STEP_BYTES // problem.itemsize, problem.blocks(rows, columns) > 2 * MULTIPROCESSORS
    room = (THIRD_OF_SHARED if is_crowded else MAX_SHARED_BYTES) // STEP_BYTES
    room -= problem.is_widened * max(rows, columns) + problem.is_quantized * columns
    slots = min(max(MIN_SLOTS, room // (rows + columns)), MAX_SLOTS, ceil_div(problem.depth, depth))
    return Tiling(rows, columns, depth, share, slots, problem.itemsize == 2)


def _cost(problem: Problem, tiling: Tiling) -> tuple[int, float]:
    """The blocks that it lacks, and nanoseconds."""
    batches, rows, depth, columns, itemsize, *_ = problem
    blocks, steps = problem.blocks(tiling.rows, tiling.columns), ceil_div(depth, tiling.depth)
    # Threads of a warp read the same elements at no extra cost.
    readers = 0 if tiling.suits_warp_groups else tiling.shares / (1 if tiling.uses_tensor_cores else 8)
    step = STEP_TIME + max(
        (tiling.rows + tiling.columns) * STEP_BYTES / LOAD_BYTES,
        readers * sum(tiling.share) * STEP_BYTES / SHARED_BYTES,
        tiling.area * tiling.depth / PRODUCTS[itemsize],
    )
    busy = ceil_div(blocks, MULTIPROCESSORS) * (steps * step + tiling.area * itemsize / STORE_BYTES + BLOCK_TIME)
    waiting = steps * LOAD_TIME / max(1, tiling.slots - 1)
    is_large = batches * (rows * depth + depth * columns + rows * columns) * itemsize > LARGE_BYTES
    return max(0, MIN_BLOCKS - blocks) * is_large, max(busy, waiting)
