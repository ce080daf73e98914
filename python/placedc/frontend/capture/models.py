"""From what the user gives to a functional graph for each entry, of the ATen ops that have lowerings."""

import functools
import inspect
import os
import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.frontend.capture import dataflow
from placedc.frontend.capture.call import Call, Job
from placedc.frontend.capture.exported import load_program, program_dimensions, program_inputs, run_program
from placedc.frontend.capture.failures import explained
from placedc.frontend.capture.fakes import Held
from placedc.frontend.capture.global_tensors import GlobalConstants, as_examples, input_layouts
from placedc.frontend.capture.gradients import refuse_accumulator_hooks
from placedc.frontend.capture.instances import instance_sizes
from placedc.frontend.capture.repeat import repeatable_call, require_independent
from placedc.frontend.capture.snapshot import Snapshot
from placedc.frontend.capture.structure import module_signature, program_signature, with_output
from placedc.frontend.capture.symbols import Symbols
from placedc.frontend.dynamic_shapes import varying_dimensions
from placedc.frontend.rotary import traceable_rotary
from placedc.frontend.tensors import memory_of
from placedc.frontend.weights import WeightTable
from placedc.layout import Layout
from placedc.plan.signature import Signature

Model: TypeAlias = torch.nn.Module | ExportedProgram

_EITHER_WAY = inspect.Parameter.POSITIONAL_OR_KEYWORD
_CACHE_ARGUMENTS = ("cache", "past_key_values")
# Much of what PyTorch traces with is global to the process.
_ONE_AT_A_TIME = threading.RLock()


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: object = None
    max_sizes: Mapping[str, int] | None = None  # for an exported program


@dataclass(frozen=True)
class Entry:
    """The graph returns the outputs, the new value of each placeholder in `written`, and the `gradients`."""

    name: str
    graph: Graph
    calls: Graph  # the model's calls of torch functions, which are the origins of the graph's nodes
    signature: Signature
    inputs: list[str]  # the placeholder of each of the signature's
    keys: dict[str, str]  # of the weight behind each other placeholder
    written: list[str]
    gradients: list[int]  # positions among the parameters
    symbols: Symbols
    layouts: Mapping[str, Layout]  # by name, of the inputs whose examples are GlobalTensors
    sizes: Mapping[str, int] | None = None  # if it is another entry's trace, with these values for the symbols


@dataclass(frozen=True)
class Captured:
    entries: list[Entry]
    weights: WeightTable
    modules: list[str]  # the path of each
    layouts: dict[str, Layout]  # by key, of the weights that are GlobalTensors

    @property
    def written(self) -> set[str]:
        """The keys of the weights that forward writes."""
        return {entry.keys[name] for entry in self.entries for name in entry.written if name in entry.keys}


def capture(
    model: object, examples: Mapping[str, tuple[Any, ...]], parameters: Sequence[torch.Tensor] | None = None
) -> Captured:
    """Each example has the fields of an `Example`. The model is unchanged.

    Given `parameters`, the model returns a loss, and each entry has their gradients too.
    """
    constants = GlobalConstants()
    with _ONE_AT_A_TIME, traceable_rotary(model), ExitStack() as stack:
        model = _as_model(model, is_trained=parameters is not None)
        start = stack.enter_context(constants.standing_in(model if isinstance(model, torch.nn.Module) else None))
        held, calls, instances, kind = _held_by(model, start), dict[str, Call](), {}, type(model).__name__
        with torch.inference_mode(False), torch.enable_grad():
            refuse_accumulator_hooks(parameters or (), held)
        try:
            # Those whose sizes vary go first, since their traces may serve others.
            for name in sorted(examples, key=lambda name: Example(*examples[name]).dynamic_shapes in (None, {})):
                with explained(kind, name if len(examples) > 1 else None):
                    job = _job(model, Example(*examples[name]), held, constants, parameters)
                    found = ((other, instance_sizes(job, call)) for other, call in calls.items())
                    if instance := next((x for x in found if x[1] is not None), None):
                        instances[name] = instance
                    else:
                        calls[name] = repeatable_call(job, start)
                start.restore()
            with explained(kind, None):
                require_independent(list(calls.values()), start)
        finally:
            start.restore()
    _require_constant_assumptions(list(calls.values()), held)
    for remark in (remark for call in calls.values() for remark in call.symbols.remarks.values()):
        warnings.warn(remark, skip_file_prefixes=(str(Path(__file__).parents[2]),))
    weights = WeightTable(held.registered, held.saved)
    entries = {name: _entry(name, calls[name], weights) for name in examples if name in calls}
    entries |= {name: replace(entries[other], name=name, sizes=sizes) for name, (other, sizes) in instances.items()}
    layouts = {key: layout for key, x in weights.tensors.items() if (layout := constants.layouts.get(memory_of(x)))}
    return Captured([entries[name] for name in examples], weights, _module_paths(model), layouts)


def _as_model(model: object, is_trained: bool) -> Model:
    if is_trained and isinstance(model, str | os.PathLike | ExportedProgram):
        raise CompileError(
            "an exported program cannot be trained: exporting can lose detach, no_grad and custom backward functions "
            "without a trace, and the gradients would be wrong. Pass the nn.Module that it was exported from."
        )
    if isinstance(model, str | os.PathLike):
        return load_program(model)
    if not isinstance(model, Model):
        raise CompileError(
            f"a model is an nn.Module, an ExportedProgram or the path of a .pt2 file, not a {type(model).__name__}"
        )
    for name, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, torch.jit.ScriptModule):
            raise CompileError(f"`{name or 'the model'}` is TorchScript: use the nn.Module that it was made from")
    return model


def _held_by(model: Model, start: Snapshot) -> Held:
    if isinstance(model, ExportedProgram):
        specs = [spec for spec in model.graph_signature.input_specs if spec.target is not None]
        held = {**model.state_dict, **model.constants}
        for spec in (spec for spec in specs if not isinstance(held[spec.target], torch.Tensor)):
            raise CompileError(f"the model holds a {type(held[spec.target]).__name__}, and a plan holds only tensors")
        unsaved = {spec.target for spec in specs if spec.kind == InputKind.BUFFER and not spec.persistent}
        return Held(held, unsaved | set(model.constants), {})
    modules = model.named_modules(remove_duplicate=False)
    unsaved = {f"{path}.{name}".lstrip(".") for path, module in modules for name in module._non_persistent_buffers_set}
    members = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    tensors = Held(dict(members), unsaved, start.tensors())
    # Python can read an array without calling torch, so it is enough that the model's code names one.
    for name, array in start.arrays.items():
        if array.size and name.partition("[")[0].rpartition(".")[2].rstrip("'") in start.used_names:
            tensors.require_outside_weights(array.ctypes.data)
    return tensors


def _job(
    model: Model, example: Example, held: Held, constants: GlobalConstants, parameters: Sequence[torch.Tensor] | None
) -> Job:
    (args, kwargs), spec, max_sizes = as_examples((example.args, example.kwargs)), *example[2:]
    if max_sizes and not (isinstance(model, ExportedProgram) and spec is None):
        raise CompileError("`max_sizes` bounds an exported program's own sizes. In `dynamic_shapes`, use Dim(max=...)")
    if isinstance(model, ExportedProgram):
        args, kwargs = program_inputs(model, args, kwargs)
        signature = program_signature(model, pytree.tree_leaves((args, kwargs)))
        if spec is None:
            varying = program_dimensions(model, args, kwargs, max_sizes or {})
        else:
            declared = inspect.Signature([inspect.Parameter(name, _EITHER_WAY) for name in signature.order])
            varying = varying_dimensions(model, declared, args, kwargs, spec)
        run, layouts = functools.partial(run_program, model), input_layouts(signature, example.args, example.kwargs)
        return Job(None, run, args, kwargs, signature, held, parameters, varying, constants, layouts)
    implied = _implied_arguments(model, args, kwargs)
    signature = module_signature(model, args, kwargs | implied, implied)
    varying = {} if spec is None else varying_dimensions(model, inspect.signature(model.forward), args, kwargs, spec)

    def forward(_: object, args: Any, kwargs: Any) -> Any:
        return model(*args, **kwargs)

    layouts = input_layouts(signature, example.args, example.kwargs)
    return Job(model, forward, args, kwargs | implied, signature, held, parameters, varying, constants, layouts)


def _implied_arguments(model: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What a Hugging Face model needs besides: left alone, it returns a cache, which is no tensor."""
    parameters = inspect.signature(model.forward).parameters
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    caches = [name for name in _CACHE_ARGUMENTS if name in parameters]
    if "use_cache" in given or any(given.get(name) is not None for name in _CACHE_ARGUMENTS):
        return {}
    # Some of them take the flag only through **kwargs.
    passes_it_on = caches and any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {"use_cache": False} if "use_cache" in parameters or passes_it_on else {}


def _require_constant_assumptions(calls: Sequence[Call], held: Held) -> None:
    changing: set[Hashable] = set().union(*(call.changing() for call in calls))
    for memory, tensor in (item for call in calls for item in call.assumed.items()):
        if memory in changing:
            raise CompileError(
                f"forward takes a decision or a size from the values of `{held.name_of(tensor)}`, which calls change. "
                "A plan runs the same ops on every call: compute both ways, and choose with torch.where or a mask."
            )


def _entry(name: str, call: Call, weights: WeightTable) -> Entry:
    states = (call.bases[memory].placeholder for memory in call.changing() & call.bases.keys())
    dataflow.remove_unused(call.graph, {*call.inputs, *states})
    tensors = {base.placeholder: base.tensor for base in call.bases.values()}
    keys = {}
    for node in call.graph.find_nodes(op="placeholder"):
        if (tensor := tensors.get(node, node.meta.get(dataflow.CONSTANT))) is not None:
            keys[node.name] = weights.add(call.job.held.name_of(tensor), tensor)
    signature = with_output(call.job.signature, call.output_leaves, call.output_structure)
    inputs, written = [node.name for node in call.inputs], [node.name for node in call.writes]
    calls, gradients = call.origins.calls, list(call.gradients)
    return Entry(name, call.graph, calls, signature, inputs, keys, written, gradients, call.symbols, call.job.layouts)


def _module_paths(model: Model) -> list[str]:
    if isinstance(model, ExportedProgram):
        return [call.fqn for call in model.module_call_graph]
    return [path for path, _ in model.named_modules(remove_duplicate=False)]
