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
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.frontend.aten import lowering_of
from placedc.frontend.frames import error_location
from placedc.frontend.tensors import from_numpy
from placedc.ir.source import SourceError

Model = torch.nn.Module | ExportedProgram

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
    if "use_cache" in given or given.get("past_key_values") is not None:
        return {}
    # Some of them take the flag only through **kwargs.
    return {"use_cache": False} if "use_cache" in parameters or _passes_on_cache_flag(model, parameters) else {}


def _passes_on_cache_flag(model: torch.nn.Module, parameters: Mapping[str, inspect.Parameter]) -> bool:
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_any and "past_key_values" in parameters


def export(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ExportedProgram:
    """The program for these arguments, with static shapes, no mutation, and only ops that do not decompose."""
    with _reported(type(model).__name__), _quiet(), torch.no_grad():
        if isinstance(model, torch.nn.Module):
            program = _trace(model, args, kwargs)
        elif args or kwargs:
            program = _trace(model.module(), args, kwargs)
        elif _is_dynamic(model):
            if model.example_inputs is None:
                raise CompileError("the program has dynamic shapes and no example inputs: give `args`")
            program = _trace(model.module(), *model.example_inputs)
        else:
            program = model
        return program.run_decompositions(_decompositions())


def _trace(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ExportedProgram:
    devices = {weight.device for weight in (*module.parameters(), *module.buffers())}

    def example(leaf: Any) -> Any:
        """A fresh dense tensor: the trace must not depend on the example's strides, or on two examples being one."""
        if isinstance(leaf, np.ndarray):
            return from_numpy(leaf).to(next(iter(devices)) if len(devices) == 1 else "cpu")
        if isinstance(leaf, torch.Tensor):
            device = "meta" if devices == {torch.device("meta")} else leaf.device
            return torch.empty(leaf.shape, dtype=leaf.dtype, device=device) if leaf.layout == torch.strided else leaf
        return leaf

    return torch.export.export(module, *pytree.tree_map(example, (tuple(args), dict(kwargs))), strict=False)


def _is_dynamic(program: ExportedProgram) -> bool:
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = [size for x in inputs for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _decompositions() -> dict[Any, Any]:
    """Every decomposition that PyTorch has, of the ops that have no lowering."""
    table = {
        op: decomposition
        for op, decomposition in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
    }
    table.update(torch.export.default_decompositions().materialize())
    return {op: decomposition for op, decomposition in table.items() if lowering_of(op) is None}


@contextlib.contextmanager
def _reported(model: str) -> Iterator[None]:
    """Tracing runs the user's code, so it can raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CompileError):
            message = str(error)
        else:
            # What follows the first paragraph is advice on debugging PyTorch.
            cause = str(error).strip().partition("\n\n")[0]
            message = f"torch.export failed: {type(error).__name__}: {cause}"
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
