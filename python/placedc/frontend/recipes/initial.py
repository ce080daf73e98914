"""The values that a model on the meta device lacks: from `init`, from transformers, or from its constructor."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from placedc.errors import CompileError, PlacedError
from placedc.frontend.recipes import build
from placedc.frontend.recipes.tracer import Tracer, is_constant, value_of
from placedc.frontend.tensors import element_of, storage_of
from placedc.plan.recipe import Recipe

Init = Callable[[Any], object]

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, its buffers, and the attributes of its modules that are tensors."""
    return {name: table[key] for name, table, key in _slots(model)}


def pretrained_parts(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """The outermost models from transformers, by the prefix of their tensors' names."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    if isinstance(model, library.PreTrainedModel):
        return {prefix: model}
    children = (pretrained_parts(child, f"{prefix}{name}.") for name, child in model.named_children())
    return {path: part for parts in children for path, part in parts.items()}


def initial_recipes(model: nn.Module, init: Init | None) -> dict[str, Recipe]:
    """By name, for the tensors that are written, perhaps with gaps. The model is unchanged."""
    if init is not None and not callable(init):
        raise CompileError(f"`init` must be a function that takes the model and fills its weights, not {init!r}")
    before = tensors_of(model)
    tracer = Tracer(before.values())
    # transformers must not initialise what has values, such as a trained backbone under a new head.
    stand_ins = {id(x): torch.empty_like(x, device="meta") for x in before.values() if not x.is_meta}
    edited = [x for part in pretrained_parts(model).values() for x in _edited_constants(part)]
    with _restored(model):
        try:
            with replaced_tensors(model, stand_ins), tracer.tracing():
                for part in pretrained_parts(model).values():
                    _initialise_pretrained(part)
        except Exception:  # a model that is given its weights must compile, whatever its own initialisation does
            tracer = Tracer(before.values())
        for constant in edited:
            tracer.write(constant, build.unset(constant.shape, "a write after the model was built"))
        if init is not None:
            _run_init(init, model, tracer)
        after = tensors_of(model)
    recipes = {}
    for name, old in before.items():
        new = after.get(name, old)
        if new.shape != old.shape:
            raise CompileError(f"`init` changes the shape of `{name}`, and may only fill the model's tensors")
        if (new is not old or tracer.is_written(old)) and (old.is_meta or init is not None):
            recipe = tracer.read(new)
            cast = (
                recipe if new.dtype == old.dtype else build.apply("copy", recipe.shape, element_of(old, name), recipe)
            )
            recipes[name] = cast
    return recipes


def meta_constants(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors on the meta device that no state_dict brings."""
    held = tensors_of(model)
    modules = model.named_modules(remove_duplicate=False)
    buffers = (
        x
        for _, module in modules
        for key, x in module._buffers.items()
        if key not in module._non_persistent_buffers_set
    )
    saved = {storage_of(x) for x in (*model.parameters(), *buffers) if x is not None and x.is_meta}
    return {name: x for name, x in held.items() if x.is_meta and storage_of(x) not in saved}


@contextmanager
def real_constants(model: nn.Module, recipes: dict[str, Recipe]) -> Iterator[None]:
    """Meanwhile the model's constants have values, where the recipes or its constructor give them."""
    constants = meta_constants(model)
    if unknown := [name for name in constants if name not in recipes or "" in build.gaps(recipes[name])]:
        recipes = recipes | {name: x for name, x in _constructed(model).items() if name in unknown}
    known = {name: x for name, x in constants.items() if name in recipes and is_constant(recipes[name])}
    with replaced_tensors(model, {id(x): value_of(recipes[name], x) for name, x in known.items()}):
        yield


@contextmanager
def replaced_tensors(model: nn.Module, replacements: dict[int, torch.Tensor]) -> Iterator[None]:
    """Meanwhile the model has these in place of the tensors with their ids."""
    slots = [(table, key, table[key]) for _, table, key in _slots(model) if id(table[key]) in replacements]
    for table, key, old in slots:
        table[key] = replacements[id(old)]
    try:
        yield
    finally:
        for table, key, old in slots:
            table[key] = old


def _slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (module._parameters, module._buffers, vars(module)):
            names = (key for key, value in table.items() if isinstance(value, torch.Tensor))
            yield from ((f"{path}.{key}".lstrip("."), table, key) for key in names)


@contextmanager
def _restored(model: nn.Module) -> Iterator[None]:
    tables = [(x, dict(x)) for module in model.modules() for x in (vars(module), module._parameters, module._buffers)]
    versioned = tuple(x for x in tensors_of(model).values() if not x.is_inference())
    try:
        with torch.autograd._unsafe_preserve_version_counter(versioned):
            yield
    finally:
        for table, contents in tables:
            table.clear()
            table.update(contents)


def _edited_constants(model: Any) -> list[torch.Tensor]:
    """Those of a model from transformers that were written to more often than its constructor does."""
    written = {name: x for name, x in meta_constants(model).items() if not x.is_inference() and x._version}
    built = {}
    if written:
        with suppress(Exception), torch.device("meta"):
            built = tensors_of(type(model)(copy.deepcopy(model.config)))
    return [x for name, x in written.items() if name not in built or x._version > built[name]._version]


def _initialise_pretrained(model: Any) -> None:
    """As transformers' constructors do, which tie weights only afterwards."""
    tied = [name.rpartition(".") for name in model.all_tied_weights_keys]
    slots = [(model.get_submodule(path)._parameters, key) for path, _, key in tied]
    originals = [(table, key, table[key]) for table, key in slots if table.get(key) is not None]
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    try:
        for table, key, original in originals:
            table[key] = nn.Parameter(torch.empty_like(original))
        model.initialize_weights()
    finally:
        for table, key, original in originals:
            table[key] = original


def _run_init(init: Init, model: nn.Module, tracer: Tracer) -> None:
    ties = _ties(model)
    try:
        with tracer.tracing():
            init(model)
    except PlacedError as error:
        raise CompileError(f"`init` cannot be traced: {error}") from error
    except Exception as error:
        raise CompileError(f"`init` raised {type(error).__name__}: {error}") from error
    for name in (name for name, first in _ties(model).items() if ties.get(name) != first):
        raise CompileError(f"`init` adds, ties or unties `{name}`, and may only fill it: do that before compiling")


def _ties(model: nn.Module) -> dict[str, str]:
    """By each name of a parameter, its first name."""
    firsts: dict[int, str] = {}
    return {name: firsts.setdefault(id(x), name) for name, x in model.named_parameters(remove_duplicate=False)}


def _constructed(model: nn.Module) -> dict[str, Recipe]:
    """Builds the model again, if it has kept all its constructor's arguments and the twin comes out like it."""
    parameters = list(inspect.signature(type(model).__init__).parameters.values())[1:]
    if any(x.kind not in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) or x.name not in vars(model) for x in parameters):
        return {}
    tracer = Tracer()
    with suppress(Exception):  # then the constants are asked for at load
        arguments = copy.deepcopy({x.name: vars(model)[x.name] for x in parameters})
        with torch.random.fork_rng([]), tracer.tracing():
            twin = type(model)(**arguments)
        if _settings(twin) == _settings(model):
            own = tensors_of(model)
            # A higher version is a write since the model was built.
            same = {
                n: x for n, x in tensors_of(twin).items() if x.shape == own[n].shape and x._version >= own[n]._version
            }
            return {name: tracer.read(same[name]) for name in meta_constants(model) if name in same}
    return {}


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, _PLAIN)


def _settings(model: nn.Module) -> list[tuple[str, type, dict[str, object]]]:
    def plain(module: nn.Module) -> dict[str, object]:
        return {key: x for key, x in vars(module).items() if _is_plain(x) and key != "training"}

    return [(path, type(module), plain(module)) for path, module in model.named_modules()]
