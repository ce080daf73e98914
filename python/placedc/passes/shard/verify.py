"""Verify that every value has a layout, and that the layouts of every op obey its SBP rule.

Refused:  %y = matmul ... [P(sum)];  %z = exp %y [B]

On each mesh axis, an op's SBPs must be one of its rule's signatures. Only `boxing` changes a layout, and a state ends
in the layout that it starts in. That is what allows `partition` to run each op on its shards.
"""

import functools

from mlir import ir

from placedc import dtypes
from placedc.ir.build import is_cast
from placedc.ir.dialect import placed
from placedc.ir.factors import Factors
from placedc.ir.functions import body_ops, functions, values_by_type, written_back
from placedc.ir.rules import factors_of
from placedc.ir.source import SourceError, kind_of
from placedc.ir.types import dtype_of, layout_from, layout_of, size_of, where_of
from placedc.layout import Layout, Placement, sbp_text
from placedc.passes.extents import require_extents
from placedc.passes.options import Options
from placedc.passes.verification import require_declared


def verify_shard(module: ir.Module, options: Options) -> None:
    require_declared(module, "shard")
    require_extents(module)
    for function in functions(module):
        layouts: dict[ir.Type, Layout] = {}
        for value in values_by_type(function):
            if not isinstance(layout := where_of(value), Layout):
                raise SourceError(value.location, "every value must have a layout")
            layouts[value.type] = layout
        for op in body_ops(function):
            _require_rule(op, tuple(layouts[value.type] for value in (*op.operands, *op.results)))
        for port, old, new in written_back(function):
            if layout_of(new) != layout_of(old):
                raise SourceError(
                    new.location, f"`{port.name}` starts as {layout_of(old)} and ends as {layout_of(new)}"
                )


def _require_rule(op: ir.OpView, layouts: tuple[Layout, ...]) -> None:
    """`layouts` are the operands', and then the result's."""
    if isinstance(op, placed.ToLocalOp | placed.FromLocalOp):
        _require_shards(op, layouts)
    elif isinstance(op, placed.ParameterOp | placed.BoxingOp | placed.RelabelOp) or _are_replicated(layouts):
        return
    elif any(layout.placement != layouts[0].placement for layout in layouts):
        found = " and ".join(dict.fromkeys(str(layout.placement) for layout in layouts))
        raise SourceError(op.location, f"{kind_of(op)} has values on {found}, and only a boxing can move one")
    elif not (_obeys(factors_of(op), layouts) or _changes_precision(op, layouts) or _is_empty(op)):
        texts = [f"[{sbp_text(layout.sbp)}]" for layout in layouts]
        found = " -> ".join(filter(None, ["; ".join(texts[: len(op.operands)]), *texts[len(op.operands) :]]))
        raise SourceError(op.location, f"{kind_of(op)} cannot have the layouts {found}: {factors_of(op).menu()}")


@functools.lru_cache(maxsize=4096)
def _are_replicated(layouts: tuple[Layout, ...]) -> bool:
    """Every rule allows that."""
    return set(layouts) == {Layout.replicated(layouts[0].placement)}


@functools.lru_cache(maxsize=4096)
def _obeys(factors: Factors, layouts: tuple[Layout, ...]) -> bool:
    return factors.matching(layouts) is not None


def _is_empty(op: ir.OpView) -> bool:
    return bool(op.results) and not size_of(op.result)


def _changes_precision(op: ir.OpView, layouts: tuple[Layout, ...]) -> bool:
    """Inference never rounds the terms of a partial sum, but `widen-partials` and `narrow-matmuls` do so on purpose."""
    is_between_floats = is_cast(op) and all(dtypes.is_float(dtype_of(x)) for x in (op.operands[0], op.result))
    return is_between_floats and layouts[0] == layouts[1]


def _require_shards(op: placed.ToLocalOp | placed.FromLocalOp, layouts: tuple[Layout, ...]) -> None:
    whole = layout_from(op.layout)

    def alone(rank: int) -> Layout:
        return Layout.replicated(Placement(whole.placement.device, (1,), (rank,)))

    expected: tuple[Layout, ...]
    if isinstance(op, placed.ToLocalOp):
        expected = whole, alone(op.rank.value)
    else:
        expected = *map(alone, whole.placement.ranks), whole
    if layouts != expected:
        raise SourceError(op.location, f"{kind_of(op)} needs the whole as {whole}, and each shard on its own rank")
