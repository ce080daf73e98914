"""The signature of an exported program: how its arguments and results nest, and what they are called."""

import collections
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.plan.signature import Signature, Tree, same_constant

_SCALARS = (bool, int, float, str, type(None))


def signature_of(program: ExportedProgram, model: object, implied: Collection[str]) -> Signature:
    """`model` is what the program was exported from, and `implied` the arguments that the user did not give."""
    specs = program.graph_signature
    inputs = (spec.arg for spec in specs.input_specs if spec.kind == InputKind.USER_INPUT)
    outputs = (spec.arg for spec in specs.output_specs if spec.kind == OutputKind.USER_OUTPUT)
    (_, args), (_, kwargs) = _tree(program.call_spec.in_spec, inputs).children
    named = model if isinstance(model, ExportedProgram) else program
    forward_names = named.module_call_graph[0].signature.forward_arg_names or []
    names = [*forward_names, *(f"arg{position}" for position, _ in args.children[len(forward_names) :])]
    arguments = (*((names[position], tree) for position, tree in args.children), *kwargs.children)
    order = [name for name, _ in arguments]
    constants = {name: tree for name, tree in arguments if not any(tree.paths(name))}
    optional, absent = list(constants), []
    if isinstance(model, torch.nn.Module):
        parameters = inspect.signature(model.forward).parameters
        order = order[: len(args.children)]
        order += [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD and name not in order]
        optional = [name for name in constants if name in implied or _is_default(constants[name], parameters.get(name))]
        absent = [name for name, p in parameters.items() if p.default is None and name not in dict(arguments)]
    output = _tree(program.call_spec.out_spec, outputs)
    signature = Signature(arguments, len(args.children), tuple(order), tuple(optional), tuple(absent), output)
    for kind, paths in (("inputs", signature.input_names), ("outputs", signature.output_names)):
        for path, count in collections.Counter(paths).items():
            if count > 1:
                raise CompileError(f"{count} {kind} have the name `{path}`: rename a key")
    return signature


def _is_default(tree: Tree, parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and tree.kind == "constant" and same_constant(parameter.default, tree.value)


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        leaf = next(leaves)
        return Tree("constant", value=_scalar(leaf.value)) if isinstance(leaf, ConstantArgument) else Tree("tensor")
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
        raise CompileError(f"{value!r} cannot be a key, argument or result: only numbers, strings and None can")
    return value
