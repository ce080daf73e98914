"""What a model can say about its modules: their stage, and that they are checkpointed. Export keeps the marks."""

import functools
import operator
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx import traceback as fx_traceback

from placedc import layout
from placedc.errors import CompileError
from placedc.ir.stages import Stage
from placedc.layout import Placement

# In a node's custom metadata, which torch.export saves and loads.
_MARK, _CHECKPOINT = "placedc_stage", "placedc_checkpoint"


def set_stage(module: torch.nn.Module, stage_id: int, placement: Placement | str) -> torch.nn.Module:
    """The module and its parameters live on `placement`, and its inputs are moved there. Eagerly it changes nothing."""
    if not isinstance(module, torch.nn.Module):
        raise CompileError(f"set_stage takes an nn.Module, not a {type(module).__name__}")
    return _mark(module, _MARK, [as_stage_id(stage_id, "set_stage"), str(layout.placement(placement))])


def set_checkpointing(module: torch.nn.Module) -> torch.nn.Module:
    """Training keeps only the module's inputs, and computes its activations again for the gradient."""
    if not isinstance(module, torch.nn.Module):
        raise CompileError(f"set_checkpointing takes an nn.Module, not a {type(module).__name__}")
    return _mark(module, _CHECKPOINT, True)


def marked_stage(node: Node) -> Stage | None:
    mark = (node.meta.get("custom") or {}).get(_MARK)
    return Stage(mark[0], layout.placement(mark[1])) if mark else None


def checkpointed_call(node: Node) -> str | None:
    """Names the call of the checkpointed module that a node belongs to."""
    return (node.meta.get("custom") or {}).get(_CHECKPOINT)


def _mark(module: torch.nn.Module, name: str, mark: object) -> torch.nn.Module:
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):  # which are never called themselves
        for child in module.children():
            _mark(child, name, mark)
        return module
    forward, marks = module.forward, {}
    if isinstance(forward, functools.partial) and forward.func is _marked:
        forward, marks = forward.args
    module.forward = functools.update_wrapper(functools.partial(_marked, forward, {**marks, name: mark}), forward)
    return module


def _marked(forward: Callable[..., Any], marks: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_exporting():
        return forward(*args, **kwargs)
    if _CHECKPOINT in marks:
        marks = {**marks, _CHECKPOINT: uuid.uuid4().hex}
    with fx_traceback.preserve_node_meta(), fx_traceback.annotate(marks):
        return forward(*args, **kwargs)


def as_stage_id(given: Any, source: str) -> int:
    if not hasattr(given, "__index__") or operator.index(given) < 0:
        raise CompileError(f"{source}: a stage id is a whole number from 0, not {given!r}")
    return operator.index(given)
