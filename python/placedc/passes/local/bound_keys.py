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
from placedc.ir.attributes import DEVICE
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, device_of, functions
from placedc.ir.intervals import Interval, Intervals
from placedc.ir.masks import BAND, Masked, copy_mask, evaluate_mask, mask_recipe, mask_shape
from placedc.ir.rewrite import before, clean_up, replace
from placedc.ir.types import dtype_of, shape_of
from placedc.passes.options import Options
from placedc.sizes import ceil_div, round_up, upper

KEY_BLOCK = 64
# With more keys the blocks grow, so that their table stays linear in the length.
MAX_KEY_BLOCKS = 256
# Up to this many keys, a kernel is as quick to look at the mask itself.
FEW_KEYS = 128
# From this many queries on, computing the mask is a large part of a tile's work.
MANY_QUERIES = 32


def bound_keys(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        known: dict[Hashable, ir.Value] = {}
        is_on_gpu = DEVICE in function.attributes and device_of(function) == "cuda"
        for op in body_ops(function):
            if isinstance(op, Masked) and op.key_ranges is None and _is_worth_bounding(op):
                with before(op):
                    mask = mask_recipe(op)
                    if mask not in known:
                        known[mask] = _key_ranges(op, is_on_gpu and upper(mask_shape(op)[2]) >= MANY_QUERIES)
                    _replace_with_ranges(op, known[mask])
    clean_up(module)


def _is_stored_whole(term: ir.Value) -> bool:
    return 1 not in shape_of(term)[2:]


def _is_worth_bounding(op: Masked) -> bool:
    return upper(mask_shape(op)[3]) > FEW_KEYS and any(
        shape_of(x)[3] != 1 and not _is_stored_whole(x) for x in op.terms
    )


def _key_ranges(op: Masked, with_unmasked: bool) -> ir.Value:
    keys = mask_shape(op)[3]
    block = round_up(ceil_div(upper(keys), MAX_KEY_BLOCKS), KEY_BLOCK)
    along = zip(*map(shape_of, op.terms), strict=True)
    batch, heads, queries, _ = (next((size for size in sizes if size != 1), 1) for sizes in along)
    shape = batch, heads, ceil_div(queries, BAND), ceil_div(keys, block)
    intervals = Intervals(shape)

    def in_blocks(term: ir.Value) -> Interval:
        if _is_stored_whole(term):  # reading it here would cost what skipping it saves
            return intervals.anything(dtype_of(term))
        ends = (_per_block(combiner, _per_block(combiner, term, 2, BAND), 3, block) for combiner in ("min", "max"))
        return intervals.between(*ends)

    mask = evaluate_mask(op, [in_blocks(term) for term in op.terms], intervals.apply)
    masked = 0 if mask.dtype == dtypes.BOOL else -math.inf
    may_be_open = build.elementwise("ne", mask.high, intervals.number(masked))

    number = functools.partial(build.full, shape, dtype=dtypes.INT64)
    start = build.elementwise("mul", build.expand(build.iota(shape[3]), shape), number(block))
    stop = build.elementwise("min", build.elementwise("add", start, number(block)), number(keys))

    def first(condition: ir.Value) -> ir.Value:
        return build.reduce("min", build.elementwise("select", condition, start, number(keys)), [3])

    ends = [first(may_be_open), build.reduce("max", build.elementwise("select", may_be_open, stop, number(0)), [3])]
    if with_unmasked:
        neutral = intervals.number(mask.dtype == dtypes.BOOL)
        is_unmasked = build.elementwise("and", *(build.elementwise("eq", x, neutral) for x in (mask.low, mask.high)))
        ends.append(first(is_unmasked))
        is_later = build.elementwise("gt", start, build.broadcast(ends[-1], shape, (0, 1, 2)))
        ends.append(first(build.elementwise("gt", is_later, is_unmasked)))
    return build.concat([build.reshape(x, (*shape[:3], 1)) for x in ends], 3)


def _per_block(combiner: str, term: ir.Value, dim: int, block: int) -> ir.Value:
    """The least or the greatest element of each block along `dim`."""
    size = shape_of(term)[dim]
    if size == 1:
        return term
    block = min(block, upper(size))
    padding = dtypes.identity(combiner, dtype_of(term))
    padded = build.pad(term, dim, 0, round_up(size, block) - size, padding)
    blocks = build.reshape(padded, build.resized(shape_of(term), dim, ceil_div(size, block), block))
    return build.reduce(combiner, blocks, [dim + 1])


def _replace_with_ranges(op: Masked, ranges: ir.Value) -> None:
    terms, scale = list(op.terms), op.scale.value
    new: Masked
    if isinstance(op, placed.AttentionOp):
        new = build.attention(op.query, op.key, op.value, terms, scale, ranges)
    else:
        assert isinstance(op, placed.AttentionGradientOp)
        new = build.attention_gradient(op.of.value, op.gradient, op.query, op.key, op.value, terms, scale, ranges)
    replace(op, copy_mask(op, new))
