"""Runs torch.export on a module, and then PyTorch's decompositions."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from placedc.frontend.aten import lowering_of
from placedc.frontend.frames import calling_frame
from placedc.frontend.tensors import from_numpy, memory_of, storage_of

# Their decompositions make tracing fail. Left whole, they are refused by name.
_BROKEN = (torch.ops.aten.complex.default, torch.ops.aten.polar.default)


class _UserCode(TorchFunctionMode):
    """Sees each call that the model makes while it is traced."""

    def __torch_function__(self, fn: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return fn(*args, **(kwargs or {}))
        # Left to itself, export records only the frames of functions that are called `forward`.
        fx_traceback.set_stack_trace(calling_frame())
        # Placements choose the GPU. Without an index, PyTorch would ask a driver that this machine need not have.
        if fn is torch.Tensor.cuda:
            return args[0].to("cuda:0")
        if fn is torch.Tensor.to:
            args, kwargs = pytree.tree_map_only(
                (str, torch.device), lambda device: "cuda:0" if str(device) == "cuda" else device, (args, kwargs)
            )
        return fn(*args, **(kwargs or {}))


def trace_module(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ExportedProgram:
    examples = _examples(module, args, kwargs)
    with fx_traceback.preserve_node_meta(), _UserCode():
        return torch.export.export(module, *examples, strict=False)


def trace_program(program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ExportedProgram:
    """A copy with static shapes, those of the arguments. Its ops keep their source lines."""
    module = program.module()
    return torch.export.export(module, *_examples(module, args, kwargs), strict=False)


def _examples(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    devices = {weight.device for weight in (*module.parameters(), *module.buffers())}

    def example(leaf: Any) -> Any:
        """A fresh dense tensor: the trace must not depend on an example's strides, or on two examples being one."""
        if isinstance(leaf, np.ndarray):
            return from_numpy(leaf).to(next(iter(devices)) if len(devices) == 1 else "cpu")
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            device = "meta" if devices == {torch.device("meta")} else leaf.device
            return torch.empty(leaf.shape, dtype=leaf.dtype, device=device)
        return leaf

    return pytree.tree_map(example, (tuple(args), dict(kwargs)))


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """Without mutation, and with only the ops that have a lowering or no decomposition. This uses `program` up."""
    merge_tied(program)
    _separate_copies(program)
    # PyTorch cannot remove a write to an input that shares memory with another, so those get stand-ins for now.
    holders = (program.state_dict, program.constants)
    originals = {name: x for holder in holders for name, x in holder.items() if isinstance(x, torch.Tensor)}
    sharers = collections.Counter(map(storage_of, originals.values()))
    for holder in holders:
        holder.update(
            {name: _stand_in(x) for name, x in originals.items() if name in holder and sharers[storage_of(x)] > 1}
        )
    result = program.run_decompositions(decompositions())
    for holder in (result.state_dict, result.constants):
        holder.update({name: x for name, x in originals.items() if name in holder})
    return result


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_like(tensor)
    return torch.nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else empty


def merge_tied(program: ExportedProgram) -> None:
    """Leaves one placeholder in use for each tied weight."""
    held = {**program.state_dict, **program.constants}
    first: dict[object, torch.fx.Node] = {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if isinstance(tensor := held.get(spec.target), torch.Tensor):
            node.replace_all_uses_with(first.setdefault(memory_of(tensor), node))


def _separate_copies(program: ExportedProgram) -> None:
    """PyTorch lists mutations by the name of the new value, and loses one if two buffers are given the same."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if isinstance(source := node.args[1], torch.fx.Node):
            with program.graph.inserting_before(node):
                clone = program.graph.call_function(torch.ops.aten.clone.default, (source,))
            clone.meta = {**node.meta, "val": source.meta["val"]}
            node.update_arg(1, clone)
    program.graph_module.recompile()


def decompositions() -> dict[Any, Any]:
    table = {
        op: decomposition
        for op, decomposition in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
    }
    table.update(torch.export.default_decompositions().materialize())
    return {op: decomposition for op, decomposition in table.items() if lowering_of(op) is None and op not in _BROKEN}
