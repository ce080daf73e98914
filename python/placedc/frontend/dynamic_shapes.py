"""Reads `dynamic_shapes`, in the forms that torch.export takes: which sizes of a call's inputs vary, and how far."""

import inspect
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export import AdditionalInputs, Dim, ShapesCollection
from torch.export.dynamic_shapes import _DerivedDim, _DimHint, _DimHintType
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo

from placedc.errors import CompileError
from placedc.frontend.conditions import DATA_SYMBOL


@dataclass(frozen=True)
class Variable:
    """A size that varies. Both bounds are inclusive."""

    name: str
    low: int
    high: int | None
    example: int
    may_be_fixed: bool = False  # by the model, as with Dim.AUTO


class Dimension(NamedTuple):
    """Of the size `scale * variable + offset`."""

    variable: Variable
    scale: int = 1
    offset: int = 0


type Varying = dict[int, dict[int, Dimension]]  # by position among the leaves of (args, kwargs), and by dimension


@dataclass(frozen=True)
class _Leaf:
    position: int
    value: Any


def varying_dimensions(model: object, forward: inspect.Signature, args: Any, kwargs: Any, spec: object) -> Varying:
    if isinstance(spec, ShapesCollection | AdditionalInputs):
        spec = spec.dynamic_shapes(model, args, kwargs)
    if isinstance(spec, Mapping) and not spec:
        return {}
    leaves, structure = pytree.tree_flatten((args, kwargs))
    args, kwargs = pytree.tree_unflatten([_Leaf(*leaf) for leaf in enumerate(leaves)], structure)
    variables: dict[str, Variable] = {}
    return {
        leaf.position: dict(_dimensions(name, leaf.value, dims, variables))
        for argument in _arguments(forward.bind(*args, **kwargs), spec)
        for name, leaf, dims in _leaves(*argument)
    }


def symbol_name(text: str) -> str:
    """An identifier that is no keyword, and that no size from data has."""
    name = re.sub(r"\W", "_", text)
    return f"_{name}" if not name.isidentifier() or keyword.iskeyword(name) or DATA_SYMBOL.fullmatch(name) else name


def _arguments(call: inspect.BoundArguments, spec: object) -> Iterator[tuple[str, Any, object]]:
    """Each argument that `spec` speaks of, with its name and its part of `spec`."""
    named = dict(call.arguments)
    if isinstance(spec, Mapping):
        named |= call.kwargs
        for name in (name for name in spec if name not in named):
            raise CompileError(f"`dynamic_shapes` names {name!r}, and the example's arguments are {', '.join(named)}")
        return ((name, named[name], part) for name, part in spec.items())
    if not isinstance(spec, tuple | list):
        raise CompileError(
            f"`dynamic_shapes` must be a dict by argument name, or a tuple with an item for each argument, not {spec!r}"
        )
    # Like torch.export, this takes *args as one argument. It also takes them one by one.
    flat: dict[str, Any] = {}
    is_grouped = len(spec) == len(named)
    for position, (name, value) in enumerate(named.items()):
        kind = call.signature.parameters[name].kind
        if kind == inspect.Parameter.VAR_POSITIONAL and not (is_grouped and _is_nested(spec[position])):
            flat |= {f"{name}_{number}": item for number, item in enumerate(value)}
        elif kind == inspect.Parameter.VAR_KEYWORD and not (is_grouped and _is_nested(spec[position])):
            flat |= value
        else:
            flat[name] = value
    if len(spec) != len(flat):
        raise CompileError(f"`dynamic_shapes` has {len(spec)} items, for the {len(flat)} arguments {', '.join(flat)}")
    return zip(flat, flat.values(), spec, strict=True)


def _is_nested(spec: object) -> bool:
    """Whether it describes several tensors, and not the dimensions of one."""
    parts = spec.values() if isinstance(spec, Mapping) else spec if isinstance(spec, tuple | list) else ()
    return any(isinstance(part, Mapping | tuple | list) for part in parts)


def _leaves(name: str, value: Any, spec: object) -> Iterator[tuple[str, _Leaf, object]]:
    if spec is None:
        return
    if isinstance(value, _Leaf):
        yield name, value, spec
        return
    if isinstance(value, Mapping):
        items = dict(value)
    else:
        items = dict(enumerate(pytree.tree_leaves(value, is_leaf=lambda x: x is not value)))
    parts = dict(enumerate(spec)) if isinstance(spec, tuple | list) and len(spec) == len(items) else spec
    if not isinstance(parts, Mapping) or not parts.keys() <= items.keys():
        raise CompileError(f"`{name}` holds the items {list(items)}, and `dynamic_shapes` has {spec!r} for it")
    for key, part in parts.items():
        yield from _leaves(f"{name}.{key}", items[key], part)


def _dimensions(name: str, x: Any, spec: object, variables: dict[str, Variable]) -> Iterator[tuple[int, Dimension]]:
    if not isinstance(x, torch.Tensor | np.ndarray):
        raise CompileError(f"`dynamic_shapes` makes `{name}` vary, and it is no tensor. Pass it as one")
    dims = dict(enumerate(spec)) if isinstance(spec, Sequence) and len(spec) == x.ndim else spec
    if not isinstance(dims, Mapping) or not all(type(dim) is int and -x.ndim <= dim < x.ndim for dim in dims):
        raise CompileError(
            f"`{name}` has {x.ndim} dimensions, and `dynamic_shapes` has {spec!r} for it. "
            "Write something like {0: Dim('batch', max=64)}"
        )
    for dim, given in ((dim % x.ndim, given) for dim, given in dims.items()):
        where, size = f"dimension {dim} of `{name}`", x.shape[dim]
        if isinstance(given, _DimHint) and given.type != _DimHintType.STATIC:
            is_auto = given.type == _DimHintType.AUTO
            variable = Variable(symbol_name(f"{name}_{dim}"), max(given.min or 0, 1), given.max, size, is_auto)
            yield dim, _checked(where, size, Dimension(variable), variables)
        elif isinstance(given, Dim):
            yield dim, _checked(where, size, _named(given, size), variables)
        elif not (given is None or isinstance(given, _DimHint) or (type(given) is int and given == size)):
            raise CompileError(f"{where} is {size}, and `dynamic_shapes` has {given!r} for it: give a Dim, or None")


def _named(dim: Any, size: int) -> Dimension:
    root, offset, scale = (dim.root, dim.fn(0), dim.fn(1) - dim.fn(0)) if isinstance(dim, _DerivedDim) else (dim, 0, 1)
    high = None if root.max == int_oo else int(root.max)
    return linear_dimension(symbol_name(root.__name__), root.min, high, size, scale, offset)


def linear_dimension(name: str, low: int, high: int | None, size: int, scale: int, offset: int) -> Dimension:
    """For an example of this size. No call has an empty dimension where the size varies."""
    least = max(low, 1, -((offset - 1) // scale))
    return Dimension(Variable(name, least, high, (size - offset) // scale), scale, offset)


def _checked(where: str, size: int, dimension: Dimension, variables: dict[str, Variable]) -> Dimension:
    variable, scale, offset = dimension
    if variable.high is None and not variable.may_be_fixed:
        raise missing_bound(variable, where)
    if size != scale * variable.example + offset:
        raise CompileError(f"{where} is {size}, which is not {scale} * {variable.name} + {offset} for any whole number")
    if variable.example < variable.low or (variable.high is not None and variable.example > variable.high):
        raise CompileError(
            f"{where} is {size} in the example, and `dynamic_shapes` has {variable.name} from {variable.low} to "
            f"{variable.high}. Give an example within the bounds"
        )
    first = variables.setdefault(variable.name, variable)
    if first.example != variable.example:
        raise CompileError(
            f"{where} makes {variable.name} {variable.example} in the example, and an earlier one makes it "
            f"{first.example}. Sizes that differ need Dims of different names"
        )
    if first.high != variable.high:
        raise CompileError(f"two Dims have the name {variable.name}, and different bounds")
    return dimension


def missing_bound(variable: Variable, where: str) -> CompileError:
    return CompileError(
        f"{where} varies and has no upper bound, which a plan needs to lay out its memory. "
        f"Give one, as in Dim({variable.name!r}, max={max(2 * variable.example, 64)}) or Dim.AUTO(max=...)"
    )
