"""Imports a model as a module of the placed dialect, with one function for each entry."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from placedc import dtypes
from placedc.frontend.aten.table import RandomStream
from placedc.frontend.export import as_model, export, implied_arguments
from placedc.frontend.globs import SbpGlobs
from placedc.frontend.graph import Refusals, lower_graph
from placedc.frontend.stages import StageClaims
from placedc.frontend.structure import signature_of
from placedc.frontend.tensors import element_of
from placedc.frontend.value import Value
from placedc.frontend.weights import Weight, WeightTable
from placedc.ir import source
from placedc.ir.dialect import placed
from placedc.ir.functions import Port, body_ops, finish_function, new_function, set_argument_ports, update_type
from placedc.ir.types import tensor_type, to_attribute
from placedc.layout import Sbp
from placedc.plan.signature import RANDOM_STATE, Signature

__all__ = ["Imported", "Weight", "import_model"]

_WEIGHT_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    weights: dict[str, Weight]  # by key, with the first value of every state
    signatures: dict[str, Signature]  # by entry


@dataclass(frozen=True)
class _Entry:
    name: str
    program: ExportedProgram
    signature: Signature
    keys: dict[str, str]  # of the weight behind each placeholder

    def written(self) -> list[str | None]:
        """For each output of the graph, the placeholder whose new value it is."""
        specs = self.program.graph_signature
        placeholders = {spec.target: spec.arg.name for spec in specs.input_specs}
        return [
            placeholders.get(spec.target) if spec.kind in _WEIGHT_MUTATIONS else spec.target
            for spec in specs.output_specs
        ]


def import_model(
    model: object,
    entries: Mapping[str, tuple[tuple[Any, ...], dict[str, Any]]],
    sbp: Mapping[str, object],
    claims: StageClaims | None = None,
) -> Imported:
    """Needs an MLIR context. `entries` has example arguments by name, and `sbp` an SBP by glob."""
    model, table, exported = as_model(model), WeightTable(), []
    for name, (args, kwargs) in entries.items():
        implied = implied_arguments(model, args, kwargs)
        program = export(model, args, {**kwargs, **implied})
        exported.append(_Entry(name, program, signature_of(program, model, implied), table.add_program(program)))
    claims = claims or StageClaims()
    claims.match_globs([entry.program for entry in exported])
    states = {entry.keys[name] for entry in exported for name in entry.written() if name in entry.keys}
    for key in sorted(states):
        table.require_own_memory(key)

    weights = table.weights()
    globs = SbpGlobs(sbp, [*table.keys, *{name: None for entry in exported for name in entry.signature.input_names}])
    asked = {key: globs.sbp_of(table.names_of(key), weight.shape) for key, weight in weights.items()}
    with ir.Location.unknown():
        module = ir.Module.create()
    importer = _Importer(weights, states, asked, globs)
    with ir.InsertionPoint(module.body):
        for entry in exported:
            with source.location(entry.name, None):
                importer.add_function(entry, claims)
    importer.refusals.raise_any()
    module.operation.verify()
    return Imported(module, weights, {entry.name: entry.signature for entry in exported})


class _Importer:
    def __init__(
        self, weights: dict[str, Weight], states: set[str], asked: dict[str, tuple[Sbp, ...] | None], globs: SbpGlobs
    ) -> None:
        self.weights, self.states, self.asked, self.globs = weights, states, asked, globs
        self.refusals = Refusals()

    def add_function(self, entry: _Entry, claims: StageClaims) -> None:
        function = new_function(entry.name, [])
        arguments: dict[Port, Value] = {}

        def add_argument(port: Port, type_: ir.Type) -> Value:
            arguments[port] = Value(function.entry_block.add_argument(type_, source.location(port.name, None)))
            return arguments[port]

        with ir.InsertionPoint(function.entry_block):
            bound, ports = self._bind(entry, add_argument)
            random = RandomStream(add_argument(Port("state", RANDOM_STATE), tensor_type((), dtypes.INT64)))
            values = lower_graph(entry.program.graph, bound, random, self.refusals, claims)
            if self.refusals:
                return
            results = _results(entry, values, bound, ports)
            if random.draws:
                self.weights[RANDOM_STATE] = Weight((), dtypes.INT64, np.zeros((), dtypes.INT64), ())
                results.append((Port("state", RANDOM_STATE), (random.state + 1).ir))
        finish_function(function, results)
        _remove_unused(function, list(arguments), {port for port, _ in results})

    def _bind(self, entry: _Entry, add_argument: Any) -> tuple[dict[str, Any], dict[str, Port]]:
        """The value of each placeholder, and the port of those that are arguments. Inputs come before states."""
        examples = {node.name: node.meta.get("val") for node in entry.program.graph.find_nodes(op="placeholder")}
        given = [spec.arg for spec in entry.program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
        bound: dict[str, Any] = {arg.name: arg.value for arg in given if isinstance(arg, ConstantArgument)}
        ports = {}
        tensors = [arg.name for arg in given if arg.name not in bound]
        for placeholder, name in zip(tensors, entry.signature.input_names, strict=True):
            example = examples[placeholder]
            ports[placeholder] = port = Port("input", name, self.globs.sbp_of([name], example.shape))
            bound[placeholder] = add_argument(port, tensor_type(example.shape, element_of(example, name)))
        by_key: dict[str, Value] = {}
        for placeholder, key in entry.keys.items():
            ports[placeholder] = port = Port("state", key, self.asked[key])
            if key not in by_key:
                type_ = tensor_type(self.weights[key].shape, self.weights[key].dtype)
                by_key[key] = add_argument(port, type_) if key in self.states else _parameter(port, type_)
            bound[placeholder] = by_key[key]
        return bound, ports


def _parameter(port: Port, type_: ir.Type) -> Value:
    sbp = None if port.sbp is None else to_attribute(port.sbp)
    return Value(placed.ParameterOp(type_, port.name, sbp=sbp, loc=source.location(port.name, None)).result)


def _results(
    entry: _Entry, values: list[Any], bound: dict[str, Any], ports: dict[str, Port]
) -> list[tuple[Port, ir.Value]]:
    outputs, updates = [], {}
    for spec, written, value in zip(entry.program.graph_signature.output_specs, entry.written(), values, strict=True):
        if written is not None:
            old = bound[written]
            updates[Port(ports[written].role, ports[written].name)] = value.cast(old.dtype).expand(old.shape).ir
        elif not isinstance(spec.arg, ConstantArgument):
            outputs.append(value.ir)
    names = entry.signature.output_names
    return [*((Port("output", name), x) for name, x in zip(names, outputs, strict=True)), *updates.items()]


def _remove_unused(function: func.FuncOp, ports: list[Port], results: set[Port]) -> None:
    """Lowerings build every result of an op, and builders leave behind the views that they see through."""
    for op in reversed(body_ops(function)):
        if not isinstance(op, placed.CheckOp) and not any(op.result.uses):
            op.erase()
    for position, port in reversed(list(enumerate(ports))):
        is_only_read = port.role == "state" and Port("state", port.name) not in results
        if is_only_read and not any(function.arguments[position].uses):
            function.entry_block.erase_argument(position)
            del ports[position]
    set_argument_ports(function, ports)
    update_type(function)
