"""An ExportedProgram as a model: reading one, checking the inputs against what it was exported for, and running it."""

import importlib
import math
import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch._export.utils import _check_input_constraints_for_graph
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.export.pt2_archive._package import is_pt2_package, load_pt2
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, has_free_symbols
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from placedc.errors import CompileError
from placedc.frontend.capture.failures import quiet
from placedc.frontend.capture.origins import Origins
from placedc.frontend.capture.structure import program_signature
from placedc.frontend.dynamic_shapes import Variable, Varying, linear_dimension, symbol_name
from placedc.frontend.tensors import from_numpy
from placedc.plan.signature import Signature

_TRANSFORMERS_TYPE = re.compile(rb'\\"type\\": ?\\"(transformers(?:\.\w+)*)\.\w+\\"')
_MISSING_OP = re.compile(r"resolve (?:torch\.ops\.)?([\w.]+)")
_MISSING_CLASS = re.compile(r"Deserializing ([\w.]+) in pytree is not registered")
_EXPORT_AGAIN = "Export the model again with such an example, or pass the module itself."


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads a file that `torch.export.save` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        # An output class can be read back only once its module has registered it.
        for module in set(_TRANSFORMERS_TYPE.findall(graphs)):
            importlib.import_module(module.decode())
        with quiet(), open(path, "rb") as file:
            # For an archive of today's kind, torch.export.load would only log why it cannot be read.
            is_current = is_pt2_package(os.fspath(path))
            programs = load_pt2(file).exported_programs if is_current else {"model": _load_legacy(file)}
    except Exception as error:
        raise CompileError(f"cannot load {os.fspath(path)} as a torch.export program (.pt2): {_why(error)}") from error
    if len(programs) != 1:
        raise CompileError(
            f"{os.fspath(path)} holds {len(programs)} exported programs ({', '.join(programs)}), and not one. "
            "Save the one to compile with torch.export.save."
        )
    return next(iter(programs.values()))


def _load_legacy(file: Any) -> ExportedProgram:
    with zipfile.ZipFile(file) as archive:
        if "version" not in archive.namelist():
            raise ValueError("torch.export.save did not write it. A file from torch.save holds no program")
    return torch.export.load(file)


def _why(error: BaseException) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) is not None:
        causes.append(cause)
    text = "\n".join(map(str, causes))
    if op := _MISSING_OP.search(text):
        return f"it uses the op {op[1]}, which this process lacks. Import the module that defines it first."
    if kind := _MISSING_CLASS.search(text):
        return f"it takes or returns a {kind[1]}, which this process lacks. Import the module that registers it first."
    return getattr(error, "strerror", None) or str(causes[-1]).strip().partition("\n")[0]


def program_inputs(program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The arguments, arranged and laid out in memory as when the program was exported. If there are none, its own."""
    signature, placeholders = program_signature(program), _user_inputs(program)
    variable = [node for node, arg in placeholders.items() if not isinstance(arg, ConstantArgument)]
    if args or kwargs:
        given = signature.flatten(args, kwargs)
    elif program.example_inputs is not None:
        given = signature.flatten(*program.example_inputs)
    elif has_free_symbols(given := [node.meta["val"] for node in variable]):
        raise CompileError("the program has dynamic shapes and no example inputs, so it needs `args`")
    examples = dict(zip(variable, map(_as_exported, signature.input_names, given, variable), strict=True))
    leaves = [arg.value if isinstance(arg, ConstantArgument) else examples[node] for node, arg in placeholders.items()]
    inputs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    _require_separate_examples(program, signature, variable)
    _require_ranges(program, signature, examples)
    _require_guards(program, *inputs)
    return inputs


def program_dimensions(program: ExportedProgram, args: Any, kwargs: Any, max_sizes: Mapping[str, int]) -> Varying:
    """The program's own dynamic sizes. A file does not keep their names, so each is called after its first input."""
    names, leaves = iter(program_signature(program).input_names), pytree.tree_leaves((args, kwargs))
    varying: Varying = {}
    found: dict[Any, str] = {}
    for position, node in enumerate(_user_inputs(program)):
        if not isinstance(traced := node.meta.get("val"), torch.Tensor):
            continue
        name = next(names)
        for dim, size in enumerate(traced.shape):
            if has_free_symbols(size) and (given := leaves[position].shape[dim]):
                root, scale, offset = _as_linear(size.node.expr)
                limits = program.range_constraints.get(root, ValueRanges(1, int_oo))
                low, high = int(limits.lower), None if limits.upper == int_oo else int(limits.upper)
                found.setdefault(root, symbol_name(f"{name}_{dim}"))
                varying.setdefault(position, {})[dim] = linear_dimension(found[root], low, high, given, scale, offset)
    bounds = _by_our_names(max_sizes, found)
    return {
        position: {dim: x._replace(variable=_bounded(x.variable, bounds)) for dim, x in dims.items()}
        for position, dims in varying.items()
    }


def _as_linear(size: Any) -> tuple[Any, int, int]:
    """As a root, a scale and an offset. Any other function of symbols is a root of its own."""
    offset, rest = size.as_coeff_Add()
    scale, root = rest.as_coeff_Mul()
    return (root, int(scale), int(offset)) if scale.is_Integer and scale > 0 else (size, 1, 0)


def _by_our_names(max_sizes: Mapping[str, int], found: Mapping[Any, str]) -> dict[str, int]:
    """A size also answers to PyTorch's symbol for it, and if it is the only one, to the name that its Dim had."""
    names = {str(root): name for root, name in found.items()} | {name: name for name in found.values()}
    if len(found) == len(max_sizes) == 1:
        names |= dict.fromkeys(max_sizes, *found.values())
    for name in (name for name in max_sizes if name not in names):
        known = f"its sizes that vary are {', '.join(found.values())}" if found else "none of its sizes varies"
        raise CompileError(f"the program has no size called {name!r}. A file does not keep the names of Dims: {known}")
    return {names[name]: bound for name, bound in max_sizes.items()}


def _bounded(variable: Variable, bounds: Mapping[str, int]) -> Variable:
    high = bounds.get(variable.name, variable.high or variable.example)
    if type(high) is not int or not variable.example <= high <= (variable.high or high):
        limit = f", and at most the {variable.high} that it was exported for" if variable.high else ""
        raise CompileError(f"the bound of {variable.name} must be at least the example's {variable.example}{limit}")
    return replace(variable, high=high)


def _user_inputs(program: ExportedProgram) -> dict[Node, Any]:
    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return {node: spec.arg for node, spec in placeholders if spec.kind == InputKind.USER_INPUT}


def _as_exported(name: str, given: Any, placeholder: Node) -> Any:
    """The program's views and branches were chosen for the dtype and the strides of its example."""
    traced, given = placeholder.meta["val"], from_numpy(given) if isinstance(given, np.ndarray) else given
    if not isinstance(traced, torch.Tensor):
        return given
    if not isinstance(given, torch.Tensor):
        raise CompileError(f"`{name}` must be a tensor, not a {type(given).__name__}")
    if given.dtype != traced.dtype or given.ndim != traced.ndim:
        found, expected = (f"{x.dtype} of {x.ndim} dimensions" for x in (given, traced))
        raise CompileError(f"`{name}` is {found}, and the program was exported for {expected}. {_EXPORT_AGAIN}")
    if not has_free_symbols(traced):
        return torch.empty_strided(given.shape, traced.stride(), dtype=given.dtype, device="meta")
    hints = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in traced.stride()]
    order = sorted(range(given.ndim), key=lambda dim: -hints[dim])
    return torch.empty_permuted(given.shape, order, dtype=given.dtype, device="meta")


def _require_separate_examples(program: ExportedProgram, signature: Signature, placeholders: list[Node]) -> None:
    """Given one tensor for two inputs, export reads both from one of them."""
    examples = signature.flatten(*program.example_inputs) if program.example_inputs else []
    inputs = [x for x in zip(signature.input_names, examples, placeholders, strict=False) if torch.is_tensor(x[1])]
    read = {id(example): name for name, example, placeholder in inputs if placeholder.users}
    for name, example, placeholder in inputs:
        if not placeholder.users and id(example) in read:
            raise CompileError(
                f"the program was exported with one tensor for both `{name}` and `{read[id(example)]}`, and so ignores "
                f"`{name}`. Export the model again with a tensor for each, or pass the module itself."
            )


def _require_ranges(program: ExportedProgram, signature: Signature, examples: Mapping[Node, Any]) -> None:
    named = dict(zip(signature.input_names, examples.items(), strict=True))
    paths = [((pytree.SequenceKey(1), pytree.MappingKey(name)), x) for name, (_, x) in named.items()]
    try:
        _check_input_constraints_for_graph(list(examples), paths, program.range_constraints)
    except RuntimeError as error:
        cause = str(error).partition(". If you")[0].replace("*args[1]", "").replace("**kwargs", "")
        raise CompileError(f"the program was not exported for these sizes: {cause}. {_EXPORT_AGAIN}") from None
    # PyTorch lets 0 and 1 pass, though a branch on such a size was decided without a guard.
    for name, (placeholder, given) in named.items():
        for dim, size in enumerate(getattr(placeholder.meta["val"], "shape", ())):
            bounds = program.range_constraints.get(size.node.expr) if isinstance(size, torch.SymInt) else None
            if bounds is not None and given.shape[dim] < bounds.lower:
                raise CompileError(
                    f"dimension {dim} of `{name}` is {given.shape[dim]}, and the program was exported for "
                    f"{bounds.lower} or more. {_EXPORT_AGAIN}"
                )


def _require_guards(program: ExportedProgram, args: Any, kwargs: Any) -> None:
    """Guards are Python expressions over `L`, forward's local variables. On traced inputs, they become our own."""
    leaves = pytree.tree_leaves((args, kwargs))
    variables = _Locals(zip(program_signature(program).order, args, strict=False), **kwargs, flat_args=leaves)
    for guard in program._guards_code:
        if not eval(guard, {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": variables}):
            condition = re.sub(r"L\['(\w+)'\]", r"\1", guard)
            raise CompileError(f"the program was exported for inputs with `{condition}`. {_EXPORT_AGAIN}")


class _Locals(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        """`*args`, whose items a signature calls args_0 and so on, or else `**kwargs`."""
        return [x for key, x in self.items() if re.fullmatch(rf"{name}_\d+", key)] or self


def run_program(program: ExportedProgram, origins: Origins, args: Any, kwargs: Any) -> Any:
    _require_guards(program, args, kwargs)
    given, held = iter(pytree.tree_leaves((args, kwargs))), {**program.state_dict, **program.constants}
    specs = program.graph_signature
    values = {
        spec.arg.name: next(given) if spec.kind == InputKind.USER_INPUT else held.get(spec.target)
        for spec in specs.input_specs
    }
    results = _Interpreter(program.graph_module, origins).run(*values.values(), enable_io_processing=False)
    results = list(zip(specs.output_specs, results, strict=True))
    targets = {
        OutputKind.BUFFER_MUTATION: held,
        OutputKind.PARAMETER_MUTATION: held,
        OutputKind.USER_INPUT_MUTATION: values,
    }
    # A result may be the old value of a tensor that is about to be written.
    copies = [x.clone() if isinstance(x, torch.Tensor) else x for _, x in results]
    for (spec, _), copy in zip(results, copies, strict=True):
        if spec.kind in targets:
            targets[spec.kind][spec.target].copy_(copy)
    outputs = [x for (spec, _), x in zip(results, copies, strict=True) if spec.kind == OutputKind.USER_OUTPUT]
    return pytree.tree_unflatten(outputs, program.call_spec.out_spec)


class _Interpreter(torch.fx.Interpreter):
    """The ops that a node gives keep its source line, its module and its marks."""

    def __init__(self, module: torch.fx.GraphModule, origins: Origins) -> None:
        super().__init__(module)
        self.extra_traceback, self._origins = False, origins

    def run_node(self, node: Node) -> Any:
        if node.op == "call_function":
            self._origins.inherited = node
        result = super().run_node(node)
        return _Interpreter(result, self._origins).run if isinstance(result, torch.fx.GraphModule) else result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.with_effects:
            return None, args[1](*args[2:], **kwargs)
        # These ask for the device of the program's example. The dtype is checked with the inputs.
        return None if target is torch.ops.aten._assert_tensor_metadata.default else target(*args, **kwargs)
