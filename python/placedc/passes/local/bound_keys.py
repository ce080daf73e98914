"""Tell each attention which keys its mask can leave open, so that its kernel visits no others.

Before:  %y = attention %q, %k, %v, %query_at, %key_at mask { le %key_at, %query_at }
After:   %ranges = ...;  %y = attention %q, %k, %v, %query_at, %key_at within %ranges mask { ... }

The mask is cut into blocks. Each term's least and greatest value in a block go through the mask's function by interval
arithmetic, which shows the blocks that are masked throughout, whether by position, by padding or by document. The ops
that do so are ordinary ones: all layers share them, and they fold if the terms are constant.

For many queries on a GPU, the ranges also tell a run of blocks that the mask leaves as they are.
"""

import functools
import math
from collections.abc import Hashable

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, is_on_gpu
from placedc.ir.intervals import Interval, Intervals
from placedc.ir.masks import BAND, Masked, copy_mask, evaluate_mask, mask_recipe, mask_shape
from placedc.ir.rewrite import before, clean_up, replace
from placedc.ir.types import dtype_of, shape_of
from placedc.passes.options import Options
from placedc.sizes import Size, ceil_div, is_static, maximum, minimum, surely_at_most, upper

KEY_BLOCK = 64
# With more keys the blocks grow, so that their table stays linear in the length.
MAX_KEY_BLOCKS = 256
# Up to this many keys, a kernel is as quick to look at the mask itself.
FEW_KEYS = 128
# From this many queries on, computing the mask is a large part of a tile's work.
MANY_QUERIES = 32

_MASKED, _MIXED, _UNMASKED = range(3)


def bound_keys(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        known: dict[Hashable, ir.Value] = {}
        for op in body_ops(function):
            if isinstance(op, Masked) and op.key_ranges is None and _is_worth_bounding(op):
                with before(op):
                    mask = mask_recipe(op)
                    if mask not in known:
                        known[mask] = _key_ranges(op, is_on_gpu(function) and upper(mask_shape(op)[2]) >= MANY_QUERIES)
                    _replace_with_ranges(op, known[mask])
    clean_up(module)


def _is_stored_whole(term: ir.Value) -> bool:
    return 1 not in shape_of(term)[2:]


def _is_worth_bounding(op: Masked) -> bool:
    return upper(mask_shape(op)[3]) > FEW_KEYS and any(
        shape_of(x)[3] != 1 and not _is_stored_whole(x) for x in op.terms
    )


def _key_ranges(op: Masked, with_unmasked: bool) -> ir.Value:
    """Each step is written so that it fuses into one kernel: every call pays for them if the terms vary."""
    keys = mask_shape(op)[3]
    table, block = _classify_blocks(op)
    shape = shape_of(table)
    number = functools.partial(build.full, shape, dtype=dtypes.INT64)
    start = build.elementwise("mul", build.expand(build.iota(shape[3]), shape), number(block))
    stop = build.elementwise("min", build.elementwise("add", start, number(block)), number(keys))

    def has(comparison: str, kind: int) -> ir.Value:
        return build.elementwise(comparison, table, build.full(shape, kind, dtypes.INT8))

    def first(condition: ir.Value) -> ir.Value:
        return build.reduce("min", build.elementwise("select", condition, start, number(keys)), [3])

    is_open = has("ne", _MASKED)
    ends = [first(is_open), build.reduce("max", build.elementwise("select", is_open, stop, number(0)), [3])]
    if with_unmasked:
        ends.append(first(has("eq", _UNMASKED)))
        is_later = build.elementwise("gt", start, build.broadcast(ends[-1], shape, (0, 1, 2)))
        ends.append(first(build.elementwise("and", is_later, has("ne", _UNMASKED))))
    return _side_by_side(ends)


def _classify_blocks(op: Masked) -> tuple[ir.Value, Size]:
    """For each band of queries and each block of keys, what the mask may do there. Also the size of a block."""
    keys = mask_shape(op)[3]
    along = zip(*map(shape_of, op.terms), strict=True)
    batch, heads, queries, _ = (next((size for size in sizes if size != 1), 1) for sizes in along)
    block = maximum(ceil_div(keys, MAX_KEY_BLOCKS * KEY_BLOCK), 1) * KEY_BLOCK
    count = ceil_div(keys, block) if is_static(block) else minimum(ceil_div(keys, KEY_BLOCK), MAX_KEY_BLOCKS)
    shape = batch, heads, ceil_div(queries, BAND), count
    intervals = Intervals(shape)

    def in_blocks(term: ir.Value) -> Interval:
        if _is_stored_whole(term):  # reading it here would cost what skipping it saves
            return intervals.anything(dtype_of(term))
        low, high = (_per_block(x, _per_block(x, term, 2, shape[2], BAND), 3, count, block) for x in ("min", "max"))
        return intervals.between(low, high)

    mask = evaluate_mask(op, [in_blocks(term) for term in op.terms], intervals.apply)
    masked, neutral = map(intervals.number, (0, 1) if mask.dtype == dtypes.BOOL else (-math.inf, 0))
    is_unmasked = build.elementwise("and", *(build.elementwise("eq", x, neutral) for x in (mask.low, mask.high)))
    kind = functools.partial(build.full, shape, dtype=dtypes.INT8)
    if_open = build.elementwise("select", is_unmasked, kind(_UNMASKED), kind(_MIXED))
    return build.elementwise("select", build.elementwise("ne", mask.high, masked), if_open, kind(_MASKED)), block


def _side_by_side(parts: list[ir.Value]) -> ir.Value:
    """Along a new last dimension. Unlike a concat, this takes the reductions that give the parts into its kernel."""
    shape = (*shape_of(parts[0]), len(parts))
    result, *others = (build.broadcast(part, shape, (0, 1, 2)) for part in parts)
    place = build.expand(build.iota(len(parts)), shape)
    for number, part in enumerate(others, 1):
        is_here = build.elementwise("eq", place, build.full(shape, number, dtypes.INT64))
        result = build.elementwise("select", is_here, part, result)
    return result


def _per_block(combiner: str, term: ir.Value, dim: int, count: Size, block: Size) -> ir.Value:
    """The least or the greatest element of each of `count` blocks along `dim`."""
    size = shape_of(term)[dim]
    if size == 1:
        return term
    block = upper(size) if surely_at_most(size, block) else block
    padded = build.pad(term, dim, 0, count * block - size, dtypes.identity(combiner, dtype_of(term)))
    return build.reduce(combiner, build.reshape(padded, build.resized(shape_of(term), dim, count, block)), [dim + 1])


def _replace_with_ranges(op: Masked, ranges: ir.Value) -> None:
    terms, scale = list(op.terms), op.scale.value
    new: Masked
    if isinstance(op, placed.AttentionOp):
        new = build.attention(op.query, op.key, op.value, terms, scale, ranges)
    else:
        assert isinstance(op, placed.AttentionGradientOp)
        new = build.attention_gradient(op.of.value, op.gradient, op.query, op.key, op.value, terms, scale, ranges)
    replace(op, copy_mask(op, new))
