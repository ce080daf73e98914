"""Imports a model as a module of the placed dialect, with one function for each entry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.frontend.aten.table import RandomStream
from placedc.frontend.capture.models import Captured, Entry, capture
from placedc.frontend.capture.symbols import traced_shape
from placedc.frontend.conditions import add_conditions, is_from_data, require_of_example
from placedc.frontend.globs import SbpGlobs
from placedc.frontend.graph import Refusals, lower_graph
from placedc.frontend.stages import StageClaims
from placedc.frontend.tensors import element_of
from placedc.frontend.value import Value, as_value
from placedc.frontend.weights import Weight
from placedc.ir import source
from placedc.ir.dialect import placed
from placedc.ir.functions import Port, finish_function, new_function, set_argument_ports, update_type
from placedc.ir.rewrite import drop_dead_ops
from placedc.ir.stages import stage_attributes
from placedc.ir.types import tensor_type, to_attribute
from placedc.layout import Sbp
from placedc.plan.signature import RANDOM_STATE, SIZE_OUTPUT, Signature
from placedc.sizes import Extent, symbols_in

__all__ = ["Entry", "Imported", "Importer", "Results", "Scope", "Weight", "import_model"]

Results = list[tuple[Port, ir.Value]]


@dataclass(frozen=True)
class Imported:
    module: ir.Module
    weights: dict[str, Weight]  # by key, with the first value of every state
    signatures: dict[str, Signature]  # by entry
    attachments: dict[str, str] = field(default_factory=dict)  # for the manifest


def import_model(
    model: object,
    entries: Mapping[str, tuple[Any, ...]],
    sbp: Mapping[str, object],
    claims: StageClaims | None = None,
) -> Imported:
    """Needs an MLIR context. `entries` has an `Example` for each name, and `sbp` an SBP by glob."""
    captured, chosen = capture(model, entries), claims or StageClaims()
    chosen.match_globs(captured)

    def body(entry: Entry, scope: Scope) -> Results:
        outputs, writes, _ = lower_graph(
            entry.graph, scope.bound, scope.random, scope.refusals, lambda x: stage_attributes(chosen.stage(x))
        )
        return [] if scope.refusals else scope.results(entry, outputs, writes)

    return Importer(captured, sbp, captured.written).build(body)


@dataclass(frozen=True)
class Scope:
    """What the body of a function is built from."""

    bound: dict[str, Any]  # the value of each placeholder
    ports: dict[str, Port]
    random: RandomStream
    refusals: Refusals
    weights: dict[str, Weight]
    add_argument: Callable[[Port, ir.Type], Value]

    def add_state(self, key: str, weight: Weight, sbp: tuple[Sbp, ...] | None = None) -> Value:
        """A state that is the plan's own, and not the model's."""
        self.weights[key] = weight
        return self.add_argument(Port("state", key, sbp), tensor_type(weight.shape, weight.dtype))

    def results(self, entry: Entry, outputs: Sequence[Value], writes: Mapping[str, Value]) -> Results:
        """The outputs, and the results that give these placeholders new values."""
        names = entry.signature.output_names
        updates = {Port("output", name): x.ir for name, x in zip(names, outputs, strict=True)}
        for name, value in writes.items():
            old, port = self.bound[name], self.ports[name]
            updates[Port(port.role, port.name)] = value.cast(old.dtype).expand(old.shape).ir
        for each in symbols_in(size for x in outputs for size in x.shape):
            if is_from_data(size := Extent.of(each)):
                updates[Port("output", SIZE_OUTPUT + each.name)] = as_value(size, dtypes.INT64).ir
        return list(updates.items())


class Importer:
    """Makes a function for each entry. `states` are the keys of the weights that calls change."""

    def __init__(self, captured: Captured, sbp: Mapping[str, object], states: set[str]) -> None:
        entries, table = captured.entries, captured.weights
        for key in sorted(states):
            table.require_own_memory(key)
        self.entries, self.weights, self.states, self.refusals = entries, table.weights(), states, Refusals()
        self.globs = SbpGlobs(sbp, [*table.keys, *{name: None for x in entries for name in x.signature.input_names}])
        self.asked = {key: self.globs.sbp_of(table.names_of(key), x.shape) for key, x in self.weights.items()}
        self.layouts = captured.layouts
        for key, layout in self.layouts.items():
            self.globs.require_agreement(table.names_of(key), self.weights[key].shape, layout)

    def build(self, body: Callable[[Entry, Scope], Results]) -> Imported:
        with ir.Location.unknown():
            module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            for entry in self.entries:
                with source.location(entry.name, None), entry.symbols.fixed(entry.sizes):
                    self._add_function(entry, body)
        self.refusals.raise_any()
        module.operation.verify()
        return Imported(module, self.weights, {entry.name: entry.signature for entry in self.entries})

    def _add_function(self, entry: Entry, body: Callable[[Entry, Scope], Results]) -> None:
        function = new_function(entry.name, [])
        arguments: dict[Port, Value] = {}

        def add_argument(port: Port, type_: ir.Type) -> Value:
            arguments[port] = Value(function.entry_block.add_argument(type_, source.location(port.name, None)))
            return arguments[port]

        with ir.InsertionPoint(function.entry_block):
            bound, ports = self._bind(entry, add_argument)
            add_conditions(entry.symbols.conditions)
            random = RandomStream(add_argument(Port("state", RANDOM_STATE), tensor_type((), dtypes.INT64)))
            results = body(entry, Scope(bound, ports, random, self.refusals, self.weights, add_argument))
            if self.refusals:
                return
            require_of_example(function, entry.symbols.example)
            if random.draws:
                self.weights[RANDOM_STATE] = Weight((), dtypes.INT64, np.zeros((), dtypes.INT64), ())
                results.append((Port("state", RANDOM_STATE), (random.state + 1).ir))
        finish_function(function, results)
        _remove_unused(function, list(arguments), {port for port, _ in results})

    def _bind(self, entry: Entry, add_argument: Any) -> tuple[dict[str, Any], dict[str, Port]]:
        """The value of each placeholder, and the port of those that are arguments. Inputs come before states."""
        examples = {node.name: node.meta["val"] for node in entry.graph.find_nodes(op="placeholder")}
        bound: dict[str, Any] = {}
        ports = {}
        for placeholder, name in zip(entry.inputs, entry.signature.input_names, strict=True):
            shape = traced_shape(examples[placeholder])
            port = Port("input", name, self.globs.sbp_of([name], shape))
            if layout := entry.layouts.get(name):
                self.globs.require_agreement([name], shape, layout)
                port = Port("input", name, layout.sbp, layout.placement)
            ports[placeholder] = port
            bound[placeholder] = add_argument(port, tensor_type(shape, element_of(examples[placeholder], name, shape)))
        by_key: dict[str, Value] = {}
        for placeholder, key in entry.keys.items():
            layout = self.layouts.get(key)
            port = Port("state", key, layout.sbp, layout.placement) if layout else Port("state", key, self.asked[key])
            ports[placeholder] = port
            if key not in by_key:
                type_ = tensor_type(self.weights[key].shape, self.weights[key].dtype)
                by_key[key] = add_argument(port, type_) if key in self.states else _parameter(port, type_)
            bound[placeholder] = by_key[key]
        return bound, ports


def _parameter(port: Port, type_: ir.Type) -> Value:
    sbp = None if port.sbp is None else to_attribute(port.sbp)
    with source.location(port.name, None):
        if port.placement is None:
            return Value(placed.ParameterOp(type_, port.name, sbp=sbp).result)
        anywhere = placed.ParameterOp(type_, port.name).result
        return Value(placed.ToGlobalOp(type_, anywhere, placement=to_attribute(port.placement), sbp=sbp).result)


def _remove_unused(function: func.FuncOp, ports: list[Port], results: set[Port]) -> None:
    """Lowerings build every result of an op, and builders leave behind the views that they see through."""
    drop_dead_ops(function)
    for position, port in reversed(list(enumerate(ports))):
        is_only_read = port.role == "state" and Port("state", port.name) not in results
        if is_only_read and not any(function.arguments[position].uses):
            function.entry_block.erase_argument(position)
            del ports[position]
    set_argument_ports(function, ports)
    update_type(function)
