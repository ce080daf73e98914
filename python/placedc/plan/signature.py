"""How the arguments and results of an entry map to the flat lists of tensors that its function takes and gives."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from placedc.errors import InputError, suggestion

# The key of the state from which random ops draw. It counts calls, and the runtime seeds it.
RANDOM_STATE = "placedc.random"
# The key of the state of a training plan that has a learning rate for each of the optimizer's groups, and of the
# attachment that lists the keys of each group's parameters.
LEARNING_RATES = "placedc.learning_rates"
# An output named so, and then for a symbol, has the value of a size that comes from data. The caller does not get it.
SIZE_OUTPUT = "placedc.size."


@dataclass(frozen=True)
class Tree:
    """A `tensor`, a `constant` with its `value`, or a `tuple`, `list` or `dict` of `children` under their keys."""

    kind: str
    children: tuple[tuple[Any, "Tree"], ...] = ()
    value: Any = None

    def paths(self, path: str) -> Iterator[str]:
        """The dotted name of each tensor."""
        if self.kind == "tensor":
            yield path
        for key, child in self.children:
            yield from child.paths(f"{path}.{key}" if path else str(key))

    def fill(self, leaves: Iterator[Any]) -> Any:
        if self.kind == "tensor":
            return next(leaves)
        if self.kind == "constant":
            return self.value
        if self.kind == "dict":
            return {key: child.fill(leaves) for key, child in self.children}
        items = [child.fill(leaves) for _, child in self.children]
        return items if self.kind == "list" else tuple(items)

    def collect(self, given: Any, path: str, leaves: list[Any]) -> None:
        """Appends the tensors of `given`, which must have this structure."""
        if self.kind == "tensor":
            leaves.append(given)
        elif self.kind == "constant":
            if not same_constant(given, self.value):
                raise InputError(f"`{path}` was compiled as the constant {self.value!r}, and cannot be {given!r}")
        else:
            items = self._items(given, path)
            for key, child in self.children:
                child.collect(items[key], f"{path}.{key}", leaves)

    def _items(self, given: Any, path: str) -> Any:
        if self.kind != "dict":
            if not isinstance(given, tuple | list) or len(given) != len(self.children):
                found = f"{len(given)} items" if isinstance(given, tuple | list) else f"a {type(given).__name__}"
                raise InputError(f"`{path}` must be a {self.kind} of {len(self.children)} items, not {found}")
            return given
        keys = [key for key, _ in self.children]
        # A dataclass stands for the dict of its fields.
        items = given if isinstance(given, Mapping) else getattr(given, "__dict__", None)
        if items is None or set(items) != set(keys):
            found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise InputError(f"`{path}` must be a dict with the keys {keys}, not {found}")
        return items

    def to_json(self) -> list[Any]:
        return [self.kind, [[key, child.to_json()] for key, child in self.children], self.value]

    @staticmethod
    def from_json(data: Sequence[Any]) -> "Tree":
        kind, children, value = data
        return Tree(kind, tuple((key, Tree.from_json(child)) for key, child in children), value)


def same_constant(given: Any, compiled: Any) -> bool:
    """Whether a program traced with one is right for the other. 2 and 2.0 differ, since they promote differently."""
    kinds = (bool, int, float, str, type(None))
    if any(isinstance(given, kind) != isinstance(compiled, kind) for kind in kinds):
        return False
    return bool(given == compiled or (given != given and compiled != compiled))


@dataclass(frozen=True)
class Signature:
    arguments: tuple[tuple[str, Tree], ...]  # as the example gave them, under forward's names
    positional: int  # how many of them it gave by position
    order: tuple[str, ...]  # the name that each position stands for
    optional: tuple[str, ...]  # constant arguments that a call may leave out
    absent: tuple[str, ...]  # arguments that the example left at their default of None
    output: Tree

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(path for name, tree in self.arguments for path in tree.paths(name))

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(path or "output" for path in self.output.paths(""))

    @cached_property
    def flat_count(self) -> int | None:
        """How many arguments a call has if they are the leaves themselves, in order."""
        needed = [(name, tree.kind) for name, tree in self.arguments if name not in self.optional]
        return len(needed) if needed == [(name, "tensor") for name in self.order[: len(needed)]] else None

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of `input_names`."""
        if not kwargs and len(args) == self.flat_count:
            return list(args)
        given = self._bind(args, kwargs)
        leaves: list[Any] = []
        for name, tree in self.arguments:
            if name in given:
                tree.collect(given.pop(name), name, leaves)
            elif name not in self.optional:
                raise self._mismatch(f"the argument `{name}` is missing", self._misspelling(kwargs))
        for name, value in given.items():
            if value is not None or name not in self.absent:
                raise self._mismatch(f"unexpected argument `{name}`", self._misspelling([name]))
        return leaves

    def nest(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of the call that has these tensors."""
        if len(leaves) != len(self.input_names):
            raise self._mismatch(f"expected {len(self.input_names)} tensors, not {len(leaves)}")
        remaining = iter(leaves)
        values = [(name, tree.fill(remaining)) for name, tree in self.arguments]
        return tuple(value for _, value in values[: self.positional]), dict(values[self.positional :])

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The outputs, in the structure in which the model returns them."""
        return self.output.fill(iter(outputs))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.order):
            raise self._mismatch(f"too many positional arguments ({len(args)})")
        given = dict(zip(self.order, args, strict=False))
        for name in kwargs:
            if name in given:
                raise self._mismatch(f"the argument `{name}` is given twice")
        return {**given, **kwargs}

    def _misspelling(self, given: Iterable[str]) -> str:
        known = [*(name for name, _ in self.arguments), *self.absent]
        hints = ((name, suggestion(name, known)) for name in given if name not in known)
        return next((f". It has no `{name}`.{hint}" for name, hint in hints if hint), "")

    def _mismatch(self, problem: str, hint: str = "") -> InputError:
        return InputError(f"{problem}: the plan takes ({', '.join(name for name, _ in self.arguments)}){hint}")

    def to_json(self) -> dict[str, Any]:
        return {
            "arguments": [[name, tree.to_json()] for name, tree in self.arguments],
            "positional": self.positional,
            "order": list(self.order),
            "optional": list(self.optional),
            "absent": list(self.absent),
            "output": self.output.to_json(),
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Signature":
        arguments = tuple((name, Tree.from_json(tree)) for name, tree in data["arguments"])
        order, optional, absent = (tuple(data[key]) for key in ("order", "optional", "absent"))
        return Signature(arguments, data["positional"], order, optional, absent, Tree.from_json(data["output"]))
