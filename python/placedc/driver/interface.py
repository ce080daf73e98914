"""Reads the entries and the boxings off the global program, before `partition` makes them local."""

from collections.abc import Iterable, Mapping

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.functions import Port, argument_ports, body_ops, functions, result_ports, terminator
from placedc.ir.source import module_of, source_of
from placedc.ir.types import dtype_of, layout_of, shape_of
from placedc.layout import sbp_text
from placedc.layout.routes import boxing_kind, moved_elements
from placedc.plan.explain import tensor_text
from placedc.plan.manifest import Boxing, Entry, PlacedTensor
from placedc.plan.program import Role
from placedc.plan.signature import Signature


def describe_entries(module: ir.Module, signatures: Mapping[str, Signature]) -> list[Entry]:
    """Without their programs."""
    return [
        Entry(
            name=function.name.value,
            signature=signatures[function.name.value].to_json(),
            arguments=_tensors(argument_ports(function), function.arguments),
            results=_tensors(result_ports(function), terminator(function).operands),
            programs=[],
        )
        for function in functions(module)
    ]


def describe_boxings(module: ir.Module) -> list[Boxing]:
    records = [
        _boxing(op, function.name.value)
        for function in functions(module)
        for op in body_ops(function)
        if isinstance(op, placed.BoxingOp)
    ]
    return [record for record in records if record.bytes]


def _tensors(ports: Iterable[Port], values: Iterable[ir.Value]) -> list[tuple[Role, PlacedTensor]]:
    return [
        (port.role, PlacedTensor.of(port.name, shape_of(value), dtype_of(value), layout_of(value)))
        for port, value in zip(ports, values, strict=True)
    ]


def _boxing(op: placed.BoxingOp, entry: str) -> Boxing:
    shape, dtype, source, target = shape_of(op.result), dtype_of(op.result), layout_of(op.input), layout_of(op.result)
    stays = source.placement == target.placement
    before, after = (sbp_text(layout.sbp) if stays else str(layout) for layout in (source, target))
    return Boxing(
        kind=boxing_kind(source, target),
        bytes=moved_elements(shape, source, target) * dtype.itemsize,
        source=source_of(op.location),
        entry=entry,
        module=module_of(op.location),
        tensor=tensor_text(shape, dtype.name),
        before=before,
        after=after,
    )
