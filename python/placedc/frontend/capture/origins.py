"""Which call in the model each recorded op comes from: its line, its module, and whether it is part of the gradient."""

import inspect
import itertools
import operator
from collections import defaultdict
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx import traceback as fx_traceback

from placedc.frontend.frames import calling_frame, frames_from

_INHERITED = ("stack_trace", "nn_module_stack", "custom")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Origin(NamedTuple):
    call: Node  # in `Origins.calls`
    is_backward: bool


class Origins:
    """Follows the model's calls of torch functions. Autograd numbers its nodes, which ties each to one of them."""

    def __init__(self, model: object) -> None:
        self.calls = Graph()  # a node without operands for each call that recorded an op
        self.is_backward = False
        self.inherited: Node | None = None  # the node of an exported program that is being run
        self._modules = _ModuleStack(model)
        self._begun: tuple[Any, tuple[Any, ...]] | None = None
        self._call = self.calls.placeholder("inputs")
        self._by_number: dict[int, Node] = {}
        self._numbered = next_autograd_number()

    def begin(self, function: Any, args: tuple[Any, ...] = ()) -> None:
        if not self.is_backward:
            self.claim(range(self._numbered, next_autograd_number()))
            self._begun, self._numbered = (function, args), next_autograd_number()

    def claim(self, numbers: range) -> None:
        """These autograd nodes belong to the latest call."""
        if not self.is_backward:
            self._by_number.update(dict.fromkeys(numbers, self._call))

    def begin_backward(self) -> None:
        self.begin(None)
        self.is_backward, self._begun = True, None

    def current(self) -> Origin:
        if self.is_backward and (function := torch._C._current_autograd_node()) is not None:
            self._call = self._by_number.get(function._sequence_nr(), self._call)
        elif self._begun is not None:
            self._call, self._begun = self._new_call(*self._begun), None
        return Origin(self._call, self.is_backward)

    def _new_call(self, function: Any, args: tuple[Any, ...]) -> Node:
        numbers = tuple(x if type(x) in (bool, int, float) else None for x in args)
        call = self.calls.create_node("call_function", function, numbers, name=getattr(function, "__name__", "call"))
        if self.inherited is not None:
            call.meta = {name: self.inherited.meta.get(name) for name in _INHERITED}
        else:
            marks = dict(fx_traceback.get_current_meta().get("custom", {}))
            call.meta = {"stack_trace": calling_frame(), "nn_module_stack": self._modules.now(), "custom": marks}
        return call


def next_autograd_number() -> int:
    return torch._C._autograd._get_sequence_nr()


class _ModuleStack:
    """The modules that are being called. They are read off Python's stack, so the model needs no hooks."""

    def __init__(self, model: object) -> None:
        named = model.named_modules(remove_duplicate=False) if isinstance(model, torch.nn.Module) else ()
        self._paths: dict[int, dict[str, int]] = defaultdict(dict)  # each with its position in the model
        for position, (path, module) in enumerate(named):
            self._paths[id(module)][path] = position
        self._entered: dict[FrameType, tuple[str, str]] = {}
        self._position = 0

    def now(self) -> dict[str, tuple[str, str]]:
        """As torch.export has it: the path and the class of each, outermost first."""
        frames = [frame for frame in frames_from(inspect.currentframe()) if frame.f_code is _MODULE_CALL]
        entered, caller = {}, ""
        for frame in reversed(frames):
            if found := self._entered.get(frame) or self._enter(frame.f_locals["self"], caller):
                entered[frame], caller = found, found[0]
        self._entered = entered
        return {path: (path, kind) for path, kind in entered.values()}

    def _enter(self, module: torch.nn.Module, caller: str) -> tuple[str, str] | None:
        """Of a shared module's paths, the nearest to its caller's, and then the next after the module before it."""
        if not (paths := self._paths.get(id(module))):
            return None

        def distance(path: str) -> tuple[int, bool]:
            shared = itertools.takewhile(bool, map(operator.eq, path.split("."), caller.split(".")))
            return -sum(shared), paths[path] <= self._position

        path = min(paths, key=distance)
        self._position = paths[path]
        return path, f"{type(module).__module__}.{type(module).__qualname__}"
