"""What the verifiers of all phases share: which ops and attributes may exist when a phase has ended."""

import functools
from collections.abc import Iterator, Mapping

from mlir import ir

from placedc.errors import suggestion
from placedc.ir.attributes import DECLARATIONS, PHASE_NAMES, Declaration, Lifetime, PhaseName
from placedc.ir.dialect import placed
from placedc.ir.functions import functions
from placedc.ir.loops import LOOP_OPS
from placedc.ir.masks import Masked
from placedc.ir.source import SourceError
from placedc.ir.types import entries_from, items_from

# The other ops may exist in any phase.
OP_LIFETIMES: dict[type, Lifetime] = {
    placed.ToGlobalOp: Lifetime("import", "shard"),
    placed.ToLocalOp: Lifetime("import", "local"),
    placed.FromLocalOp: Lifetime("import", "local"),
    **dict.fromkeys(LOOP_OPS, Lifetime("import", "local")),
    placed.GroupedOuterOp: Lifetime("import", "local"),
    placed.RelabelOp: Lifetime("shard", "local"),
    placed.BoxingOp: Lifetime("shard", "local"),
    placed.PerWorkerOp: Lifetime("local"),
    placed.DynamicSliceOp: Lifetime("local"),
    placed.QuantizeOp: Lifetime("local"),
    placed.PackedMatmulOp: Lifetime("local"),
    placed.RepairProductOp: Lifetime("local"),
    placed.AttentionStatisticsOp: Lifetime("local"),
    placed.FoldedOp: Lifetime("local"),
    placed.KernelOp: Lifetime("local"),
    placed.AliasOp: Lifetime("local"),
    placed.ExchangeOp: Lifetime("local", "link"),
    placed.SendOp: Lifetime("link"),
    placed.ReceiveOp: Lifetime("link"),
    placed.AwaitOp: Lifetime("link"),
    placed.ReleaseOp: Lifetime("link"),
}


def require_declared(module: ir.Module, phase: PhaseName | None) -> None:
    """Every attribute is declared and has its type. Given a phase, it and its op may also outlast that phase."""
    _require_attributes(module.operation, "module", module.operation.attributes, phase)
    for function in functions(module):
        _require_attributes(function, "function", function.attributes, phase)
        for key in ("arg_attrs", "res_attrs"):
            for port in items_from(function.attributes[key]) if key in function.attributes else ():
                _require_attributes(function, "port", entries_from(port), phase)
        _require_ops(function, phase)


def nested_ops(parent: ir.OpView) -> Iterator[ir.OpView]:
    for region in parent.regions:
        for block in region.blocks:
            yield from block.operations


def _require_ops(parent: ir.OpView, phase: PhaseName | None) -> None:
    for op in nested_ops(parent):
        kind: type = type(op)
        if phase and kind in OP_LIFETIMES and not OP_LIFETIMES[kind].outlasts(phase):
            raise SourceError(op.location, f"{op.name} {_out_of_time(OP_LIFETIMES[kind], phase)}")
        if not _own_attributes(kind).issuperset(op.attributes):
            extra = {name: op.attributes[name] for name in op.attributes if name not in _own_attributes(kind)}
            for name, attribute in extra.items():
                _require_attribute(op, op.name.removeprefix("placed."), name, attribute, phase)
        if isinstance(op, placed.KernelOp | Masked):
            _require_ops(op, phase)


@functools.cache
def _own_attributes(kind: type) -> frozenset[str]:
    """Those of the op's definition, which MLIR verifies. The generated class has a property for each."""
    return frozenset([*vars(kind), "operandSegmentSizes"])


def _require_attributes(
    op: ir.Operation | ir.OpView,
    holder: str,
    attributes: ir.OpAttributeMap | Mapping[str, ir.Attribute],
    phase: PhaseName | None,
) -> None:
    for name in attributes:
        if name.startswith("placed."):
            _require_attribute(op, holder, name, attributes[name], phase)


def _require_attribute(
    op: ir.Operation | ir.OpView, holder: str, name: str, attribute: ir.Attribute, phase: PhaseName | None
) -> None:
    declared = _declared_on(holder)
    if name not in declared:
        raise SourceError(op.location, f"a {holder} has no attribute `{name}`.{suggestion(name, declared)}")
    kind, lifetime, _ = declared[name]
    if not kind.accepts(attribute):
        raise SourceError(op.location, f"`{name}` must be {kind.description}, not {attribute}")
    if phase and not lifetime.outlasts(phase):
        raise SourceError(op.location, f"`{name}` {_out_of_time(lifetime, phase)}")


@functools.cache
def _declared_on(holder: str) -> dict[str, Declaration]:
    holders = (holder,) if holder in ("module", "function", "port") else (holder, "op")
    return {name: declaration for (on, name), declaration in DECLARATIONS.items() if on in holders}


def _out_of_time(lifetime: Lifetime, phase: PhaseName) -> str:
    if PHASE_NAMES.index(phase) < PHASE_NAMES.index(lifetime.made_in):
        return f"cannot exist after the {phase} phase: the {lifetime.made_in} phase makes it"
    return f"cannot exist after the {phase} phase: the {lifetime.removed_in} phase removes it"
