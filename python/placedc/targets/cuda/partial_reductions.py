"""How a GPU shares out a reduction that has too few results to keep it busy: in steps, with stored partial results."""

import itertools
from collections.abc import Sequence

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.markers import pin
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.sizes import ceil_div, estimate, product
from placedc.targets.cuda.target import BUSY_BLOCKS, BUSY_THREADS
from placedc.targets.cuda.team import COLUMN_TEAM, HELD_ITEMS, power_of_two

# One block reduces this many elements in about the time that another launch would take.
LONG_ROW = 2**14
SHORT_ROW = 2**10  # the least that is worth a block
COLUMN_RUN = COLUMN_TEAM * HELD_ITEMS  # what a team holds in its registers
LONG_COLUMN = 4 * COLUMN_RUN
MAX_JOINED = 4  # reductions in one kernel, if they would else run side by side


def in_steps(op: placed.ReduceOp) -> ir.Value | None:
    """None if it is too small to matter."""
    if estimate(size_of(op.input)) <= LONG_ROW:
        return None
    x, dims, order = op.input, list(op.dims), list(range(len(shape_of(op.result))))
    if isinstance(turn := build.producer(x), placed.TransposeOp) and list(turn.order)[-1] != len(turn.order) - 1:
        kept = [source for dim, source in enumerate(turn.order) if dim not in dims]
        x, dims, order = turn.input, sorted(turn.order[dim] for dim in dims), [sorted(kept).index(dim) for dim in kept]
    wide, partials = build.cast(x, dtypes.accumulator(dtype_of(x))), list[ir.Value]()
    total = _reduced(op.combiner.value, wide, dims, partials)
    for partial in partials:
        pin(partial)
    return build.transpose(build.cast(total, dtype_of(x)), order)


def _reduced(combiner: str, x: ir.Value, dims: Sequence[int], partials: list[ir.Value]) -> ir.Value:
    shape = shape_of(x)
    runs = [[dim for _, dim in run] for _, run in itertools.groupby(enumerate(dims), lambda pair: pair[1] - pair[0])]
    run = max(reversed(runs), key=lambda run: estimate(product(shape[dim] for dim in run)))
    outer, depth, inner = shape[: run[0]], product(shape[dim] for dim in run), shape[run[-1] + 1 :]
    if len(runs) > 1 and estimate(size_of(x)) > LONG_ROW and estimate(depth) > COLUMN_TEAM:
        partials.append(first := _reduced(combiner, x, run, partials))
        return _reduced(combiner, first, [dim - len(run) * (dim > run[0]) for dim in dims if dim not in run], partials)
    chunk = _chunk(estimate(product(outer)), estimate(depth), estimate(product(inner)))
    if len(runs) > 1 or chunk is None:
        return build.reduce(combiner, x, dims)
    dim, chunks = len(outer), ceil_div(depth, chunk)
    identity = dtypes.identity(combiner, dtype_of(x))
    padded = build.pad(build.reshape(x, (*outer, depth, *inner)), dim, 0, chunks * chunk - depth, identity)
    partials.append(first := build.reduce(combiner, build.reshape(padded, (*outer, chunks, chunk, *inner)), [dim + 1]))
    return _reduced(combiner, first, [dim], partials)


def _chunk(outer: int, depth: int, inner: int) -> int | None:
    """How much of the depth each partial result should cover, unless the whole is best."""
    size = outer * depth * inner
    if inner > 1:
        return COLUMN_RUN if depth > LONG_COLUMN and outer * inner < BUSY_THREADS and size > 8 * LONG_ROW else None
    if depth <= LONG_ROW or outer >= BUSY_BLOCKS:
        return None
    return min(max(power_of_two(size) // (8 * BUSY_BLOCKS), SHORT_ROW), LONG_ROW // 2)


def may_join(op: placed.ReduceOp, root: ir.Value, others: int) -> bool:
    """Whether the kernel that stores `root`, and has this many other reductions, can share this one out well."""
    size, results, stored = (max(estimate(size_of(x)), 1) for x in (op.input, op.result, root))
    depth, rows = size // results, max(estimate(product(shape_of(root)[:-1])), 1)
    if depth <= COLUMN_TEAM:
        return True
    if results > stored:  # inside another reduction, one thread would do all of each
        return size <= SHORT_ROW
    # Each row's team does all that its row needs, even if other rows need the same.
    is_repeated = results < rows and rows * depth > max(2 * stored, LONG_ROW)
    return not is_repeated and (others < MAX_JOINED or stored >= BUSY_BLOCKS)
