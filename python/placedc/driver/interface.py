"""Reads the entries and the boxings off the global program, before `partition` makes them local."""

from collections.abc import Iterable, Mapping

from mlir import ir
from mlir.dialects import func

from placedc.formatting import tensor_text
from placedc.frontend.conditions import conditions_of
from placedc.ir.access import is_view
from placedc.ir.attributes import MICROBATCHES
from placedc.ir.dialect import placed
from placedc.ir.functions import Port, argument_ports, arguments_of, body_ops, functions, result_ports, terminator
from placedc.ir.rewrite import users
from placedc.ir.source import module_of, portable_source
from placedc.ir.types import dtype_of, integer_from, layout_of, shape_of
from placedc.layout import Placement, sbp_text
from placedc.layout.routes import boxing_kind, moved_elements
from placedc.plan.hardware import Hardware
from placedc.plan.manifest import Boxing, Entry, PlacedTensor, Stage
from placedc.plan.program import Role
from placedc.plan.signature import Signature
from placedc.search.simulate import boxing_reason, simulate
from placedc.sizes import estimate, extent_texts


def describe_entries(module: ir.Module, signatures: Mapping[str, Signature], hardware: Hardware) -> list[Entry]:
    """Without their programs."""
    return [
        Entry(
            name=function.name.value,
            signature=signatures[function.name.value].to_json(),
            arguments=_tensors(argument_ports(function), function.arguments),
            results=_tensors(result_ports(function), terminator(function).operands),
            programs=[],
            stages=_stages(function),
            microbatches=integer_from(function.attributes[MICROBATCHES]) if MICROBATCHES in function.attributes else 1,
            overview=simulate(function, hardware),
            conditions=conditions_of(function),
        )
        for function in functions(module)
    ]


def describe_boxings(module: ir.Module) -> list[Boxing]:
    records = []
    for function in functions(module):
        order = {op: number for number, op in enumerate([*body_ops(function), terminator(function)])}
        for op in (op for op in order if isinstance(op, placed.BoxingOp)):
            first = min((user for user, _ in users(op.result)), key=order.__getitem__, default=op)
            records.append(_boxing(op, function.name.value, boxing_reason(op, first)))
    return [record for record in records if record.bytes]


def _tensors(ports: Iterable[Port], values: Iterable[ir.Value]) -> list[tuple[Role, PlacedTensor]]:
    return [
        (port.role, PlacedTensor.of(port.name, shape_of(value), dtype_of(value), layout_of(value)))
        for port, value in zip(ports, values, strict=True)
    ]


def _stages(function: func.FuncOp) -> list[Stage]:
    """In the order in which the inputs reach them, each with the first and the last module whose weights it uses."""
    ports = arguments_of(function)
    flowing, shards = {value for value, port in ports if port.role == "input"}, set[ir.Value]()
    weighted: set[ir.Value] = set()
    modules: dict[Placement, dict[str, None]] = {}
    for op in body_ops(function):
        operands = set(op.operands)
        if isinstance(op, placed.ToLocalOp) or (operands & shards and not isinstance(op, placed.FromLocalOp)):
            shards.update(op.results)  # the ranks of a local_map work side by side
        elif operands & flowing or operands & shards:
            flowing.update(op.results)
            if op.results and not (is_view(op) or isinstance(op, placed.BoxingOp)):
                names = modules.setdefault(layout_of(op.results[0]).placement, {})
                if operands & weighted and (name := module_of(op.location)):
                    names[name] = None
        elif isinstance(op, placed.ParameterOp) or operands & weighted:
            weighted.update(op.results)
    return [Stage(str(where), next(iter(names), ""), next(reversed(names), "")) for where, names in modules.items()]


def _boxing(op: placed.BoxingOp, entry: str, reason: str) -> Boxing:
    shape, dtype, source, target = shape_of(op.result), dtype_of(op.result), layout_of(op.input), layout_of(op.result)
    stays = source.placement == target.placement
    before, after = (sbp_text(layout.sbp) if stays else str(layout) for layout in (source, target))
    moved = moved_elements(shape, source, target) * dtype.itemsize
    return Boxing(
        kind=boxing_kind(source, target),
        bytes=estimate(moved),
        source=portable_source(op.location),
        entry=entry,
        module=module_of(op.location),
        tensor=tensor_text(shape, dtype.name),
        before=before,
        after=after,
        reason=reason,
        extents=extent_texts(moved, *shape),
    )
