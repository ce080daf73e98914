"""Share the keys of an attention with few queries among many of a GPU's blocks, and merge what they find.

Before:  %y = kernel attention (%q, %k, %v)
After:   %parts = kernel attention (%q, %k, %v) { attention {splits = 16} };  %y = kernel rows (%parts)

The runs are cut from the keys that the mask can leave open in each call, so all blocks share a short text too.
"""

import math
from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.kernels import outline, stored_values, unpack
from placedc.ir.masks import zeros_unless
from placedc.ir.rewrite import before, clean_up, replace
from placedc.ir.types import dtype_of, integer, shape_of, size_of, tensor_type
from placedc.sizes import ceil_div, lower, product, upper
from placedc.targets.cuda.attention import heads_at_once
from placedc.targets.cuda.team import power_of_two

if TYPE_CHECKING:
    from placedc.passes.options import Options

FEW_QUERIES = 3
FEW_KEYS = 256  # one block gets through these in the time of a second launch
BLOCKS = 128
MIN_RUN, LONG_RUN = 32, 512  # keys. Blocks whose runs would be longer are doubled, so that two hide each other's waits.
MAX_SPLITS = 64


def split_keys(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.KernelOp) and (splits := _splits(op)) > 1:
                with before(op):
                    replace(op, _in_two_steps(op, splits))
        clean_up(function)


def _splits(kernel: placed.KernelOp) -> int:
    op = build.producer(stored_values(kernel)[0]) if kernel.kind.value == "attention" else None
    if not isinstance(op, placed.AttentionOp) or len(kernel.results) > 1 or not size_of(op.result):
        return 1
    (batches, queries, heads, _), keys = shape_of(op.query), upper(shape_of(op.key)[1])
    if upper(queries) > FEW_QUERIES or keys <= FEW_KEYS:
        return 1
    tasks = batches * queries * (heads // heads_at_once(op))
    splits = power_of_two(ceil_div(BLOCKS, math.isqrt(max(lower(tasks), 1) * upper(tasks))))  # for small calls too
    return min(
        splits * (2 if splits > 1 and keys > splits * LONG_RUN else 1), power_of_two(keys // MIN_RUN), MAX_SPLITS
    )


def _in_two_steps(kernel: placed.KernelOp, splits: int) -> ir.Value:
    (result,) = unpack(kernel)
    (*rows, width), dtype = shape_of(result), dtype_of(result)
    build.defining_op(result).attributes["splits"] = integer(splits)
    result.set_type(tensor_type((*rows, width + 2, splits), dtypes.accumulator(dtype)))
    parts = outline("attention", [result]).result

    shape, wide = (*rows, width, splits), dtype_of(parts)
    sums = build.slice_(parts, 3, range(width))
    totals, peaks = (build.expand(build.slice_(parts, 3, range(x, x + 1)), shape) for x in (width, width + 1))
    # A run with no open key has no weight, even if all are like that.
    peak = build.broadcast(build.reduce("max", peaks, [4]), shape, range(4))
    has_keys = build.elementwise("ne", peaks, build.full(shape, -math.inf, wide))
    scales = zeros_unless(has_keys, build.elementwise("exp", build.elementwise("sub", peaks, peak)))
    output, total = (build.reduce("sum", build.elementwise("mul", x, scales), [4]) for x in (sums, totals))
    may_look = build.elementwise("ne", total, build.full(shape[:4], 0, wide))
    merged = build.cast(zeros_unless(may_look, build.elementwise("div", output, total)), dtype)
    # As rows of one element, each gets threads of its own, and all their loads are in flight at once.
    column = outline("rows", [build.reshape(merged, (product(shape[:4]), 1))]).result
    return placed.AliasOp(kernel.result.type, column, 0).result
