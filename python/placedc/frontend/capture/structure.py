"""The signature of a call: how its arguments and results nest, and what they are called."""

import collections
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.plan.signature import Signature, Tree, same_constant

_SCALARS = (bool, int, float, str, type(None))


def is_traced(x: object) -> bool:
    """Whether it is a tensor, or a number that comes from one."""
    return isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def module_signature(model: torch.nn.Module, args: Any, kwargs: Any, implied: Collection[str]) -> Signature:
    """Without the output. `implied` are the arguments that the user did not give."""
    declared = inspect.signature(model.forward)
    try:
        declared.bind(*args, **kwargs)
    except TypeError as error:
        raise CompileError(f"the example does not fit {type(model).__name__}.forward{declared}: {error}") from None
    parameters, names = declared.parameters, list[str]()
    for name, parameter in parameters.items():
        is_variadic = parameter.kind == parameter.VAR_POSITIONAL
        names += [f"{name}_{position}" for position in range(len(args))] if is_variadic else [name]
    leaves, structure = pytree.tree_flatten((args, kwargs))
    signature = _signature(leaves, structure, names)
    arguments, order = dict(signature.arguments), names[: len(args)]
    order += [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD and name not in order]
    optional = [x for x in signature.optional if x in implied or _is_default(arguments[x], parameters.get(x))]
    absent = [name for name, p in parameters.items() if p.default is None and name not in arguments]
    return dataclasses.replace(signature, order=tuple(order), optional=tuple(optional), absent=tuple(absent))


def program_signature(program: ExportedProgram, leaves: Sequence[Any] | None = None) -> Signature:
    """Without the output. By default, for the inputs that the program declares."""
    if leaves is None:
        inputs = (spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT)
        leaves = [arg.value if isinstance(arg, ConstantArgument) else np.empty(0) for arg in inputs]
    names = program.module_call_graph[0].signature.forward_arg_names or []
    return _signature(leaves, program.call_spec.in_spec, names)


def with_output(signature: Signature, leaves: Sequence[Any], structure: pytree.TreeSpec) -> Signature:
    signature = dataclasses.replace(signature, output=_tree(structure, iter(leaves)))
    _require_distinct("outputs", signature.output_names)
    return signature


def _signature(leaves: Sequence[Any], structure: pytree.TreeSpec, names: Sequence[str]) -> Signature:
    (_, args), (_, kwargs) = _tree(structure, iter(leaves)).children
    names = [*names, *(f"arg{position}" for position, _ in args.children[len(names) :])]
    arguments = (*((names[position], tree) for position, tree in args.children), *kwargs.children)
    constants = tuple(name for name, tree in arguments if not any(tree.paths(name)))
    signature = Signature(arguments, len(args.children), tuple(dict(arguments)), constants, (), Tree("constant"))
    _require_distinct("inputs", signature.input_names)
    return signature


def _require_distinct(kind: str, paths: Sequence[str]) -> None:
    for path, count in collections.Counter(paths).items():
        if count > 1:
            raise CompileError(f"{count} {kind} have the name `{path}`: rename a key")


def _is_default(tree: Tree, parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and tree.kind == "constant" and same_constant(parameter.default, tree.value)


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        leaf = next(leaves)
        return (
            Tree("tensor")
            if isinstance(leaf, torch.Tensor | np.ndarray | Node)
            else Tree("constant", value=_scalar(leaf))
        )
    children = [_tree(child, leaves) for child in spec.children()]
    if spec.type is collections.defaultdict:
        keys = spec.context[1]
    elif isinstance(spec.type, type) and issubclass(spec.type, Mapping):
        keys = spec.context
    elif dataclasses.is_dataclass(spec.type):
        filled, empty = spec.context
        keys, children = [*filled, *empty], children + [Tree("constant")] * len(empty)
    else:
        return Tree("list" if spec.type is list else "tuple", tuple(enumerate(children)))
    return Tree("dict", tuple(zip(map(_scalar, keys), children, strict=True)))


def _scalar(value: object) -> object:
    if not isinstance(value, _SCALARS):
        raise CompileError(
            f"a {type(value).__name__} cannot be a key, an argument or a result: only tensors, numbers, strings and "
            "None can, in tuples, lists, dicts, and dataclasses registered with torch.export.register_dataclass"
        )
    return value
