"""Imports a model and its optimizer as a module with one training step for each entry."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from mlir import ir
from torch.fx import Node

from placedc import dtypes
from placedc.arrays import torch_to_numpy
from placedc.errors import CompileError
from placedc.frontend.capture.models import Captured, Entry
from placedc.frontend.capture.recorder import origin_of
from placedc.frontend.frames import node_location
from placedc.frontend.graph import lower_graph
from placedc.frontend.importer import Imported, Importer, Results, Scope
from placedc.frontend.marks import checkpointed_call
from placedc.frontend.stages import StageClaims
from placedc.frontend.tensors import element_of
from placedc.frontend.value import Value
from placedc.frontend.weights import Weight
from placedc.ir import source
from placedc.ir.attributes import ORIGIN, REGION, ZERO_STATES
from placedc.ir.build import defining_op
from placedc.ir.functions import Port, functions
from placedc.ir.rewrite import marked
from placedc.ir.stages import stage_attributes
from placedc.ir.training import Settings, TaskMark, set_settings
from placedc.ir.types import integer, set_where
from placedc.layout import Layout
from placedc.layout.limits import MAX_MESH_AXES
from placedc.passes.options import Options
from placedc.plan.signature import LEARNING_RATES
from placedc.training.forward_layouts import ForwardLayouts, forward_layouts
from placedc.training.optimizers import STEP, trained_parameters
from placedc.training.update import Layouts, clipped

aten = torch.ops.aten
_BATCH_STATISTICS = (torch.batch_norm, torch.native_batch_norm, aten.batch_norm.default)


@dataclass(frozen=True)
class Recipe:
    optimizer: torch.optim.Optimizer
    settings: Settings
    zero: int
    clip_grad_norm: float | None


def import_step(
    captured: Captured, sbp: Mapping[str, object], claims: StageClaims, recipe: Recipe, options: Options
) -> Imported:
    """Needs an MLIR context. The model was captured with the gradients of the optimizer's parameters."""
    for entry in captured.entries if options.microbatches > 1 else ():
        _refuse_batch_statistics(entry.calls)
    claims.match_globs(captured)
    return _Step(captured, sbp, claims, recipe).build(options)


def _refuse_batch_statistics(calls: torch.fx.Graph) -> None:
    for call in calls.nodes:
        if call.target in _BATCH_STATISTICS and call.args[5]:
            message = "batch norm in training mode takes its statistics from the whole batch, and needs microbatches=1"
            raise source.SourceError(node_location(call), message)


class _Step:
    def __init__(self, captured: Captured, sbp: Mapping[str, object], claims: StageClaims, recipe: Recipe) -> None:
        self.entries, self.claims, self.recipe = captured.entries, claims, recipe
        positions = {position for entry in self.entries for position in entry.gradients}
        by_position = trained_parameters(recipe.optimizer, positions, captured.weights.tensors)
        self.keys = {position: trained.key for position, trained in by_position.items()}
        self.trained = {trained.key: trained for trained in by_position.values()}
        self.written, self.updated = captured.written, set(self.trained)
        self.importer = functools.partial(Importer, captured, sbp)
        self.layouts: dict[str, Layouts] = {}

    def build(self, options: Options) -> Imported:
        origins = [call for entry in self.entries for call in entry.calls.nodes]
        numbers = {origin: number for number, origin in enumerate(origins)}
        forward = self.importer(self.written).build(functools.partial(self._forward, numbers))
        found = forward_layouts(forward.module, origins, options)

        importer = self.importer(self.written | self.updated)
        self._choose_layouts(importer, found, options)
        imported = importer.build(functools.partial(self._whole, found))
        for function in functions(imported.module):
            set_settings(function, self.recipe.settings)
            if self.recipe.zero and options.search:
                function.attributes[ZERO_STATES] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, self._shared_out())))
        groups: list[list[str]] = [[] for _ in self.recipe.optimizer.param_groups]
        for key, trained in self.trained.items():
            groups[trained.group_number].append(key)
        return replace(imported, attachments={LEARNING_RATES: json.dumps(groups)})

    def _shared_out(self) -> Iterator[str]:
        """The states that ZeRO splits."""
        for key in sorted(self.updated):
            yield from (f"{key}:{slot}" for slot in self.trained[key].slots)
            if self.recipe.zero == 3:
                yield key

    def _choose_layouts(self, importer: Importer, found: ForwardLayouts, options: Options) -> None:
        data_axes = range(MAX_MESH_AXES) if options.is_automatic else found.data_axes
        if self.recipe.zero and not data_axes:
            raise CompileError(
                "`zero` shares state out over the ranks that share the batch, and no input is split: "
                "give one an SBP, as in sbp={'input_ids': 'S(0)'}"
            )
        # The loss can have a gradient for a weight that none of its ops reads, as it does for `w ** 0`.
        for key, layout in (dict.fromkeys(self.updated, Layout.replicated(options.placement)) | found.layouts).items():
            if key in self.updated and options.is_automatic and importer.asked[key] is None:
                self.layouts[key] = Layouts(layout, layout, self.recipe.zero, is_open=True)
            elif key in self.updated:
                self.layouts[key] = Layouts.of(layout, importer.weights[key].shape, self.recipe.zero, data_axes)
                importer.asked[key] = self.layouts[key].stored.sbp
            elif importer.asked[key] is not None:
                importer.asked[key] = layout.sbp

    def _forward(self, numbers: Mapping[Node, int], entry: Entry, scope: Scope) -> Results:
        def marks(node: Node) -> dict[str, ir.Attribute]:
            call = origin_of(node).call
            return {ORIGIN: integer(numbers[call]), **stage_attributes(self.claims.stage(call))}

        backward = {node for node in _ops(entry) if origin_of(node).is_backward}
        loss, writes, _ = lower_graph(entry.graph, scope.bound, scope.random, scope.refusals, marks, backward)
        forward_writes = {name: x for name, x in writes.items() if x is not None}
        return [] if scope.refusals else scope.results(entry, loss, forward_writes)

    def _whole(self, found: ForwardLayouts, entry: Entry, scope: Scope) -> Results:
        regions = _regions(entry.calls)
        stored = {key: scope.bound[name] for name, key in entry.keys.items() if key in self.updated}
        used = {key: self.layouts[key].for_use(x) for key, x in stored.items()}
        scope.bound.update({name: used[key] for name, key in entry.keys.items() if key in used})

        def marks(node: Node) -> dict[str, ir.Attribute]:
            call, is_backward = origin_of(node)
            stage = found.stages.get(call)
            part = TaskMark("backward" if is_backward else "forward", stage.number).attributes() if stage else {}
            return {**stage_attributes(stage), **part, **({REGION: integer(regions[call])} if call in regions else {})}

        loss, writes, by_position = lower_graph(entry.graph, scope.bound, scope.random, scope.refusals, marks)
        if scope.refusals:
            return []
        gradients = {self.keys[position]: x for position, x in by_position.items()}
        # Where forward writes to a parameter, as an embedding's `max_norm` does, the update starts from that.
        written = {entry.keys[name]: x for name, x in writes.items() if entry.keys.get(name) in gradients}
        others = {name: x for name, x in writes.items() if entry.keys.get(name) not in gradients}
        results = scope.results(entry, loss, others) + self._updates(scope, stored | written, gradients)
        for key, x in stored.items():
            set_where(x.ir, self.layouts[key].stored.placement)
        return results

    def _updates(self, scope: Scope, stored: Mapping[str, Value], gradients: dict[str, Value]) -> Results:
        for key, gradient in gradients.items():
            # Right behind the op that finishes it, so that under ZeRO the whole of it is freed at once.
            with ir.InsertionPoint.after(defining_op(gradient.ir)), source.location(key, None):
                gradients[key] = self.layouts[key].for_update(gradient)
        first_rates = np.array([float(group["lr"]) for group in self.recipe.optimizer.param_groups])
        rates = scope.add_state(LEARNING_RATES, Weight(first_rates.shape, dtypes.FLOAT64, first_rates, ()))
        results, combined = Results(), gradients
        with marked(TaskMark("update").attributes()):
            if self.recipe.clip_grad_norm is not None:
                with source.location("clip_grad_norm", None):
                    gradients = clipped(gradients, self.layouts, self.recipe.clip_grad_norm)
            for key, gradient in gradients.items():
                with source.location(key, None):
                    results += self._update(scope, key, stored[key], gradient, rates)
        for key, gradient in combined.items():
            self.layouts[key].pin(gradient)
        return results

    def _update(self, scope: Scope, key: str, weight: Value, gradient: Value, rates: Value) -> Results:
        layouts, slots, homes = self.layouts[key], {}, {}
        for slot, first in self.trained[key].slots.items():
            homes[slot] = Layout.replicated(layouts.updated.placement) if slot == STEP else layouts.updated
            described = Weight(tuple(first.shape), element_of(first, key), torch_to_numpy(first), ())
            slots[slot] = scope.add_state(f"{key}:{slot}", described, layouts.sbp(homes[slot]))
        new_weight, new_slots = self.trained[key].update(layouts.to(weight, layouts.updated), gradient, rates, slots)
        for slot, x in slots.items():
            set_where(x.ir, homes[slot].placement)
        new = {key: layouts.to(new_weight, layouts.stored), **{f"{key}:{slot}": x for slot, x in new_slots.items()}}
        return [(Port("state", name), x.ir) for name, x in new.items()]


def _ops(entry: Entry) -> list[Node]:
    return [node for node in entry.graph.nodes if node.op == "call_function"]


def _regions(calls: torch.fx.Graph) -> dict[Node, int]:
    """Numbers the runs of calls that belong to one checkpointed module."""
    regions, previous, number = {}, None, 0
    for node in calls.nodes:
        if (call := checkpointed_call(node)) is not None:
            number += call != previous
            regions[node] = number
        previous = call
    return regions
