"""All the Python state that a model's code can reach, so that a trace can tell what it changed, and put that back."""

import collections
import contextlib
import contextvars
import ctypes
import dis
import enum
import functools
import gc
import numbers
import operator
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from placedc.frontend.capture.recorder import is_real
from placedc.layout import Placement
from placedc.layout.global_tensor import GlobalTensor

MISSING = "nothing"

# What these keep in globals and classes is theirs, not the model's.
_LIBRARIES = frozenset([*sys.stdlib_module_names, "numpy", "placedc", "torch", "transformers"])
# Their objects are shared with other threads, and no result depends on them.
_SERVICES = frozenset(["asyncio", "concurrent", "logging", "multiprocessing", "queue", "threading", "tqdm"])
_VALUES = (Placement, numbers.Number, str, bytes, type(None), enum.Enum, np.generic, torch.dtype, torch.device, range)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MEMBERS = ("_parameters", "_buffers", "_modules")
# Code that uses one of these names may get another value on each call, and leave no trace of it.
_UNREPEATABLE = frozenset(["random", "Random", "default_rng", "secrets", "urandom", "uuid4", "time", "datetime"])
_LARGEST_RESTORED_ARRAY = 2**20


class Place(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None] | None = None


class Snapshot:
    """`values` has what stands under each name: a tensor itself, and of all else its `summary`."""

    def __init__(self, model: object) -> None:
        self.values: dict[str, Any] = {}
        self.places: dict[str, Place] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.global_tensors: dict[str, GlobalTensor] = {}
        self.used_names: set[str] = set()  # all that the model's own functions mention
        self.may_vary = False
        self._restorers: list[Callable[[], Any]] = []
        self._seen: dict[int, object] = {}
        self._pending: collections.deque[tuple[str, Any]] = collections.deque([("", model)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.values.items() if isinstance(x, torch.Tensor)}

    def restore(self) -> None:
        for restorer in self._restorers:
            restorer()

    def _visit(self, name: str, x: Any) -> None:
        self.values[name] = summary(x)
        if isinstance(x, GlobalTensor):
            self.global_tensors[name] = x
            return
        is_traced = isinstance(x, _SYMBOLS) or (isinstance(x, torch.Tensor) and not is_real(x))
        if isinstance(x, _VALUES) or is_traced or id(x) in self._seen or _package_of(type(x)) in _SERVICES:
            return
        self._seen[id(x)] = x
        if isinstance(x, type):
            self._visit_class(x)
        elif isinstance(x, types.FunctionType):
            self._visit_function(name, x)
        elif not isinstance(x, types.ModuleType):
            self._visit_contents(name, x)
            self._visit_attributes(name, x)

    def _visit_contents(self, name: str, x: Any) -> None:
        if isinstance(x, dict):
            self._visit_dict(x, lambda key: f"{name}[{_key_text(key)}]")
        elif isinstance(x, list | collections.deque):
            self._restorers.append(functools.partial(_restore_list, x, list(x)))
            for position, item in enumerate(list(x)):
                place = Place(functools.partial(x.__getitem__, position), functools.partial(x.__setitem__, position))
                self._add(f"{name}[{position}]", item, place)
        elif type(x) is tuple and (whole := self.places.get(name)) and whole.set:
            for position, item in enumerate(x):
                self._add(f"{name}[{position}]", item, _in_tuple(whole.get, whole.set, position))
        elif isinstance(x, tuple):
            self._pending += ((f"{name}[{position}]", item) for position, item in enumerate(x))
        elif isinstance(x, set):
            self._restorers.append(functools.partial(_restore_set, x, set(x)))
        elif type(x) is np.ndarray:
            self.arrays[name] = x
            if x.flags.writeable and x.nbytes <= _LARGEST_RESTORED_ARRAY:
                self._restorers.append(functools.partial(np.copyto, x, x.copy()))
        elif isinstance(x, contextvars.ContextVar):
            self._pending.append((f"{name}.get()", x.get(None)))
        elif isinstance(x, types.BuiltinMethodType) and isinstance(x.__self__, random.Random | np.random.RandomState):
            self._pending.append((f"{name}.__self__", x.__self__))
        elif isinstance(x, types.MethodType | staticmethod | classmethod | property | functools.partial):
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            self._pending += ((f"{name}.{part}", getattr(x, part)) for part in parts if hasattr(x, part))
        elif isinstance(x, types.GeneratorType) and x.gi_frame is not None:
            # Only the collector sees the iterators of its loops.
            held = (y for y in gc.get_referents(x) if not isinstance(y, types.FrameType | types.CodeType))
            self._pending.append((f"{name} at", (x.gi_frame.f_lasti, *held)))
        elif isinstance(x, Iterator) and _package_of(type(x)) == "itertools":
            # These cannot be pickled. Their counters are in their own memory, after the reference count and the type.
            memory = ctypes.string_at(id(x), type(x).__basicsize__)[object.__basicsize__ :]
            self._pending.append((f"{name} at", (memory, *gc.get_referents(x))))
        elif isinstance(x, Iterator) and _package_of(type(x)) == "builtins":
            with contextlib.suppress(TypeError):  # only pickling tells where an iterator is
                self._pending.append((f"{name} at", x.__reduce__()[1:]))

    def _visit_dict(self, x: dict[Any, Any], name_of: Callable[[Any], str], skipped: tuple[str, ...] = ()) -> None:
        old = dict(x)
        self._restorers.append(functools.partial(_restore_dict, x, old))
        for key, value in old.items():
            if not (isinstance(key, str) and key in skipped):
                self._add(name_of(key), value, _item(x, key))

    def _visit_attributes(self, name: str, x: object) -> None:
        prefix, members = f"{name}." if name else "", _MEMBERS if isinstance(x, torch.nn.Module) else ()
        if isinstance(attributes := getattr(x, "__dict__", None), dict):
            for holder in (*(attributes.get(member) for member in members), attributes):
                if isinstance(holder, dict):
                    self._visit_dict(holder, lambda key: f"{prefix}{key}", members)
        if _package_of(type(x)) not in _LIBRARIES:
            self._pending.append((f"class {type(x).__qualname__}", type(x)))
            for slot in (x for kind in type(x).__mro__ for x in vars(kind).values()):
                if isinstance(slot, types.MemberDescriptorType):
                    self._add_variable(f"{prefix}{slot.__name__}", _attribute(x, slot.__name__))

    def _visit_class(self, kind: type) -> None:
        if _package_of(kind) not in _LIBRARIES:
            self._pending += ((f"class {base.__qualname__}", base) for base in kind.__bases__)
            self._restorers.append(functools.partial(_restore_class, kind, dict(vars(kind))))
            for key, value in vars(kind).items():
                if key == "__call__" or not key.startswith("__"):
                    place = Place(functools.partial(vars(kind).get, key), functools.partial(setattr, kind, key))
                    self._add(f"{kind.__qualname__}.{key}", value, place)

    def _visit_function(self, name: str, function: types.FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self._pending.append((f"{name}.__wrapped__", wrapped))
        if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_variable(variable, _attribute(cell, "cell_contents"))
        self._pending.append((f"{name}.__defaults__", (function.__defaults__, function.__kwdefaults__)))
        self._visit_dict(function.__dict__, lambda key: f"{function.__name__}.{key}")
        names, variables = _names_in(function.__code__)
        self.used_names.update(names, function.__code__.co_freevars)
        self.may_vary |= not _UNREPEATABLE.isdisjoint(names)
        if "environ" in names:
            self._visit_dict(os.environ._data, lambda key: f"os.environ[{os.fsdecode(key)!r}]")  # type: ignore[attr-defined]
        for name in sorted(names):  # a module that it imports for itself
            self._visit_module(name, sys.modules.get(name), names)
        for variable in variables:
            value = function.__globals__.get(variable)
            self.may_vary |= isinstance(value, types.BuiltinFunctionType) and value.__module__ in _UNREPEATABLE
            if not isinstance(value, types.ModuleType):
                self._add_variable(variable, _item(function.__globals__, variable))
            self._visit_module(variable, value, names)

    def _visit_module(self, name: str, module: object, used: frozenset[str]) -> None:
        if isinstance(module, types.ModuleType) and module.__name__.partition(".")[0] not in _LIBRARIES:
            for attribute in sorted(used & vars(module).keys()):
                self._add_variable(f"{name}.{attribute}", _item(vars(module), attribute))

    def _add_variable(self, name: str, place: Place) -> None:
        self._add(name, value := place.get(), place)
        self._restorers.append(lambda: place.get() is value or place.set is None or place.set(value))

    def _add(self, name: str, value: object, place: Place) -> None:
        while name in self.places:  # variables of several functions can have one name
            name += "'"
        self.places[name] = place
        self._pending.append((name, value))


def summary(x: Any) -> Any:
    """An object's kind, with whatever it holds that has no name of its own."""
    if isinstance(x, torch.Tensor):
        return x
    if isinstance(x, _VALUES):
        return f"{type(x).__name__} {x!r}"
    if isinstance(x, dict | list | tuple | collections.deque):
        return f"{type(x).__name__} of {len(x)}"
    if isinstance(x, set | frozenset | bytearray):
        return f"{type(x).__name__} of {list(map(_key_text, x))}"
    if type(x) is np.ndarray and x.dtype != object:
        return f"array {x.shape} {xxhash.xxh3_64_hexdigest(x.ravel().view(np.uint8).data)}"
    if isinstance(x, ctypes._SimpleCData | ctypes.Array | SynchronizedBase):
        return _digest(bytes(x.get_obj() if isinstance(x, SynchronizedBase) else x))
    if isinstance(x, random.SystemRandom):
        return "SystemRandom"
    if isinstance(x, random.Random):
        return _digest(x.getstate())
    if isinstance(x, np.random.RandomState | np.random.Generator):
        return _digest(x.bit_generator.state if isinstance(x, np.random.Generator) else x.get_state())
    return x.__qualname__ if isinstance(x, type | types.FunctionType) else type(x).__qualname__


def is_same(old: object, new: object) -> bool:
    """For two summaries. Tensors are compared by identity."""
    return old is new or (isinstance(old, str) and isinstance(new, str) and old == new)


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The names whose values differ, the outermost first."""
    return [name for name in after | before if not is_same(before.get(name), after.get(name))]


def _item(holder: dict[Any, Any], key: Any) -> Place:
    def set_(value: object) -> None:
        if value is MISSING:
            del holder[key]
        else:
            holder[key] = value

    return Place(functools.partial(holder.get, key, MISSING), set_)


def _in_tuple(get: Callable[[], Any], set_: Callable[[Any], None], position: int) -> Place:
    return Place(lambda: get()[position], lambda value: set_((*get()[:position], value, *get()[position + 1 :])))


def _attribute(holder: object, name: str) -> Place:
    def get() -> Any:
        try:
            return getattr(holder, name)
        except (AttributeError, ValueError):  # not assigned yet
            return MISSING

    return Place(get, lambda value: delattr(holder, name) if value is MISSING else setattr(holder, name, value))


def _digest(state: object) -> str:
    return xxhash.xxh3_64_hexdigest(pickle.dumps(state))


def _key_text(key: object) -> str:
    return repr(key) if isinstance(key, (*_VALUES, tuple)) else f"{type(key).__name__} at {id(key):#x}"


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """All the names that a function and those inside it use, and the ones that are global variables."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    variables = {x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    names = frozenset(code.co_names).union(*(names for names, _ in inner))
    return names, tuple(sorted(variables.union(*(variables for _, variables in inner))))


def _differ(items: Any, old: Any) -> bool:
    return len(items) != len(old) or any(map(operator.is_not, items, old))


def _restore_list(x: Any, old: list[Any]) -> None:
    if _differ(x, old):
        x.clear()
        x.extend(old)


def _restore_set(x: set[Any], old: set[Any]) -> None:
    if x != old:  # even this would change its order, which a later call would be blamed for
        x &= old
        x |= old


def _restore_dict(x: dict[Any, Any], old: dict[Any, Any]) -> None:
    if _differ(x.keys(), old.keys()) or _differ(x.values(), old.values()):
        x.clear()
        for key, value in old.items():
            x[key] = value


def _restore_class(kind: type, old: dict[str, Any]) -> None:
    for key in vars(kind).keys() - old.keys():
        delattr(kind, key)
    for key, value in old.items():
        if vars(kind).get(key) is not value:
            setattr(kind, key, value)
