"""The part of `infer-sbp` that shares out an attention whose sequence is split.

Every query needs every key, so something must move. Exchanging positions for heads moves the least, and gives all
ranks equal work under any mask. With too few heads for that, each rank gathers the keys and keeps some queries. It
takes them in stripes from all over the sequence, since under a causal mask late queries cost more.
"""

from collections.abc import Sequence

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.factors import Choice, Factors, Signature
from placedc.ir.types import shape_of
from placedc.layout import Layout, Sbp, Split
from placedc.sizes import ceil_div, divides, estimate

POSITIONS, HEADS = 1, 2
STRIPES = (8, 4, 2, 1)
LEAST_STRIPE = 64  # a band of queries, which share a range of keys
ATTENTIONS = placed.AttentionOp | placed.AttentionGradientOp


def _splits_of_sequence(op: ir.OpView, have: Sequence[Sbp]) -> tuple[Split, Split] | None:
    """Those of the queries and of the keys, if both are split by position."""
    match have[isinstance(op, placed.AttentionGradientOp) :] if isinstance(op, ATTENTIONS) else ():
        case Split(dim=1) as queries, Split(dim=1) as keys, *_:
            return queries, keys
    return None


def resumed(op: ir.OpView, result: Layout, operands: Sequence[Layout]) -> Layout:
    """The ops that follow go on with the sequence split."""
    is_by_key = isinstance(op, placed.AttentionGradientOp) and op.of.value != "query"
    axes = (_splits_of_sequence(op, have) for have in zip(*(layout.sbp for layout in operands), strict=True))
    sbp = tuple(own if found is None else found[is_by_key] for own, found in zip(result.sbp, axes, strict=True))
    return layout if (layout := Layout(result.placement, sbp)).fits(shape_of(op.result)) else result


def by_balance(op: ir.OpView, factors: Factors, have: Sequence[Sbp], ranks: int) -> list[Signature]:
    """If the sequence is split: the signatures, from the one that leaves the busiest rank the least work."""
    if not isinstance(op, ATTENTIONS) or (found := _splits_of_sequence(op, have)) is None:
        return []
    queries, _ = found
    dims = factors.operands[0]
    loads = {
        factors.splitting(Choice(factor)): ceil_div(count, ranks) * ranks / count
        for factor in dims[HEADS]
        if (count := estimate(factor.size))
    }
    (positions,), length = dims[POSITIONS], shape_of(op.operands[0])[POSITIONS]
    for stripes in STRIPES:
        if stripes == 1 or (divides(stripes, length) and estimate(length) >= stripes * ranks * LEAST_STRIPE):
            choice = Choice(positions, stripes) if stripes > 1 else Choice(positions, queries.outer, queries.unit)
            loads[factors.splitting(choice)] = 1 + bool(len(op.terms)) * (ranks - 1) / (ranks * stripes)
    return sorted(loads, key=loads.__getitem__)
