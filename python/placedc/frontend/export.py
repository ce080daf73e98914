"""From what the user gives to a functional graph of the ATen ops that have lowerings."""

import contextlib
import importlib
import inspect
import io
import logging
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils import _pytree as pytree

from placedc.errors import CompileError, PlacedError
from placedc.frontend.frames import error_location
from placedc.frontend.structure import signature_of
from placedc.frontend.tracing import decomposed, trace_module, trace_program
from placedc.ir.source import SourceError

Model: TypeAlias = torch.nn.Module | ExportedProgram

_CACHE_ARGUMENTS = ("cache", "past_key_values")
_TRANSFORMERS_TYPE = re.compile(rb'\\"type\\": ?\\"(transformers(?:\.\w+)*)\.\w+\\"')


def load_program(path: str | os.PathLike[str]) -> ExportedProgram:
    """Reads a file that `torch.export.save` wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".json"))
        # An output class can be read back only once its module has registered it.
        for module in set(_TRANSFORMERS_TYPE.findall(graphs)):
            importlib.import_module(module.decode())
        with _quiet(), open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise CompileError(f"cannot load {os.fspath(path)} as a torch.export program (.pt2): {error}") from error


def as_model(model: object) -> Model:
    if isinstance(model, str | os.PathLike):
        return load_program(model)
    if not isinstance(model, Model):
        raise CompileError(
            f"a model is an nn.Module, an ExportedProgram or the path of a .pt2 file, not a {type(model).__name__}"
        )
    return model


def implied_arguments(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What a Hugging Face model needs besides: left alone, it returns a cache, which cannot be exported."""
    if isinstance(model, ExportedProgram):
        return {}
    parameters = inspect.signature(model.forward).parameters
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    caches = [name for name in _CACHE_ARGUMENTS if name in parameters]
    if "use_cache" in given or any(given.get(name) is not None for name in _CACHE_ARGUMENTS):
        return {}
    # Some of them take the flag only through **kwargs.
    passes_it_on = caches and any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {"use_cache": False} if "use_cache" in parameters or passes_it_on else {}


def export(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any], entry: str | None = None) -> ExportedProgram:
    """The program for these arguments, with static shapes, no mutation, and only ops that do not decompose."""
    tracer = "torch.export" if entry is None else f"torch.export of the entry {entry!r}"
    with guarded(type(model).__name__, tracer), torch.no_grad():
        return decomposed(exported(model, args, kwargs))


def exported(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ExportedProgram:
    if isinstance(model, torch.nn.Module):
        return trace_module(model, args, kwargs)
    return trace_program(model, *_inputs_of(model, args, kwargs))


def _inputs_of(program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The arguments, arranged as they were when the program was exported. If there are none, its own."""
    placeholders = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    inputs = [(spec.arg, node.meta.get("val")) for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    if args or kwargs:
        variable = signature_of(program, program, ()).flatten(args, kwargs)
    elif program.example_inputs is not None:
        return program.example_inputs
    else:
        variable = [example for arg, example in inputs if not isinstance(arg, ConstantArgument)]
        if has_free_symbols(variable):
            raise CompileError("the program has dynamic shapes and no example inputs, so it needs `args`")
    remaining = iter(variable)
    leaves = [arg.value if isinstance(arg, ConstantArgument) else next(remaining) for arg, _ in inputs]
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)


@contextlib.contextmanager
def guarded(model: str, tracer: str = "torch.export") -> Iterator[None]:
    """Tracing runs the user's code, so it can raise anything."""
    try:
        with _quiet():
            yield
    except Exception as error:
        if isinstance(error, PlacedError):
            message = str(error)
        else:
            # What follows the first line is for debugging PyTorch.
            cause = str(error).strip().partition("\n")[0]
            message = f"{tracer} failed: {type(error).__name__}: {cause}"
        raise SourceError(error_location(error, model), message) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs, and prints a partial graph for, errors that it also raises."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logging.disable(disabled)
