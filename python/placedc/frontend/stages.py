"""Which pipeline stage the user gave each node to: by `pc.set_stage` in the model, or by `stage_of` at compile time.

Checkpointed modules are marked in the same way.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from placedc import layout
from placedc.errors import CompileError
from placedc.frontend.frames import module_path, node_location
from placedc.frontend.globs import require_match
from placedc.ir.source import SourceError
from placedc.ir.stages import Stage
from placedc.layout import Placement

StageOf = Mapping[str, int] | Callable[[Node], int | None] | None

# In a node's custom metadata, which torch.export saves and loads.
_MARK, _CHECKPOINT = "placedc_stage", "placedc_checkpoint"


def set_stage(module: torch.nn.Module, stage_id: int, placement: Placement | str) -> torch.nn.Module:
    """The module and its parameters live on `placement`, and its inputs are moved there. Eagerly it changes nothing."""
    if not isinstance(module, torch.nn.Module):
        raise CompileError(f"set_stage takes an nn.Module, not a {type(module).__name__}")
    return _mark(module, _MARK, [_stage_id(stage_id, "set_stage"), str(layout.placement(placement))])


def set_checkpointing(module: torch.nn.Module) -> torch.nn.Module:
    """Training keeps only the module's inputs, and computes its activations again for the gradient."""
    if not isinstance(module, torch.nn.Module):
        raise CompileError(f"set_checkpointing takes an nn.Module, not a {type(module).__name__}")
    return _mark(module, _CHECKPOINT, True)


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
    if _CHECKPOINT in marks:  # the innermost module that is being called is this one
        marks = {**marks, _CHECKPOINT: next(reversed(get_proxy_mode().tracer.module_stack), "")}
    with fx_traceback.preserve_node_meta(), fx_traceback.annotate(marks):
        return forward(*args, **kwargs)


class StageClaims:
    def __init__(self, stages: Sequence[Placement] = (), stage_of: StageOf = None) -> None:
        if stage_of is not None and not stages:
            raise CompileError("`stage_of` needs `stages`: a list with a placement for each stage")
        if not (stage_of is None or isinstance(stage_of, Mapping) or callable(stage_of)):
            raise CompileError("`stage_of` must map module globs to stage ids, or be a function of an FX node")
        self._placements, self._stage_of = dict(enumerate(stages)), stage_of
        self._by_module: dict[str, int] = {}

    def match_globs(self, programs: Sequence[ExportedProgram]) -> None:
        if not isinstance(self._stage_of, Mapping):
            return
        paths = [call.fqn for program in programs for call in program.module_call_graph]
        paths += [module_path(node) for program in programs for node in program.graph.nodes]
        names: Collection[str] = {ancestor: None for path in paths for ancestor in _ancestors(path)}
        globs: dict[str, str] = {}
        for glob, given in self._stage_of.items():
            require_match(glob, names, "stage_of", "module")
            stage = self._listed(given, f"stage_of[{glob!r}]")
            for name in (name for name in names if fnmatchcase(name, glob)):
                if self._by_module.setdefault(name, stage) != stage:
                    raise CompileError(f"two stage_of globs disagree on `{name}`: {globs[name]!r} and {glob!r}")
                globs[name] = glob

    def stage(self, node: Node) -> Stage | None:
        """`stage_of` overrides `set_stage`, and a module overrides those around it."""
        if callable(self._stage_of):
            given = self._stage_of(node)
            number = None if given is None else self._listed(given, f"stage_of({node.name})")
        else:
            claimed = (self._by_module.get(path) for path in _ancestors(module_path(node)))
            number = next((stage for stage in claimed if stage is not None), None)
        if number is None and (mark := (node.meta.get("custom") or {}).get(_MARK)):
            number, where = mark[0], layout.placement(mark[1])
            if self._placements.setdefault(number, where) != where:
                message = f"stage {number} is given two placements: {self._placements[number]} and {where}"
                raise SourceError(node_location(node), message)
        return None if number is None else Stage(number, self._placements[number])

    def _listed(self, given: Any, source: str) -> int:
        number = _stage_id(given, source)
        if number not in self._placements:
            raise CompileError(f"{source} names stage {number}, but `stages` has only {len(self._placements)}")
        return number


def _stage_id(given: Any, source: str) -> int:
    if not hasattr(given, "__index__") or operator.index(given) < 0:
        raise CompileError(f"{source}: a stage id is a whole number from 0, not {given!r}")
    return operator.index(given)


def _ancestors(path: str) -> Iterator[str]:
    """The module itself first, and the root, whose name is empty, last."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""
