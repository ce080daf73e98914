"""Which pipeline stage the user gave each node to: by `pc.set_stage` in the model, or by `stage_of` at compile time."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch.fx import Node

from placedc.errors import CompileError
from placedc.frontend.capture.models import Captured
from placedc.frontend.frames import module_path, node_location
from placedc.frontend.globs import require_match
from placedc.frontend.marks import as_stage_id, marked_stage
from placedc.ir.source import SourceError
from placedc.ir.stages import Stage
from placedc.layout import Placement

StageOf = Mapping[str, int] | Callable[[Node], int | None] | None


class StageClaims:
    def __init__(self, stages: Sequence[Placement] = (), stage_of: StageOf = None) -> None:
        if stage_of is not None and not stages:
            raise CompileError("`stage_of` needs `stages`: a list with a placement for each stage")
        if not (stage_of is None or isinstance(stage_of, Mapping) or callable(stage_of)):
            raise CompileError("`stage_of` must map module globs to stage ids, or be a function of an FX node")
        self._placements, self._stage_of = dict(enumerate(stages)), stage_of
        self._by_module: dict[str, int] = {}

    def match_globs(self, captured: Captured) -> None:
        if not isinstance(self._stage_of, Mapping):
            return
        paths = [*captured.modules, *(module_path(call) for entry in captured.entries for call in entry.calls.nodes)]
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
        if number is None and (mark := marked_stage(node)):
            number, where = mark
            if self._placements.setdefault(number, where) != where:
                message = f"stage {number} is given two placements: {self._placements[number]} and {where}"
                raise SourceError(node_location(node), message)
        return None if number is None else Stage(number, self._placements[number])

    def _listed(self, given: Any, source: str) -> int:
        number = as_stage_id(given, source)
        if number not in self._placements:
            raise CompileError(f"{source} names stage {number}, but `stages` has only {len(self._placements)}")
        return number


def _ancestors(path: str) -> Iterator[str]:
    """The module itself first, and the root, whose name is empty, last."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""
