"""The renamings and conversions with which transformers loads a checkpoint, as recipes."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from placedc.frontend.recipes import build
from placedc.frontend.recipes.tracer import Tracer
from placedc.plan.recipe import Conversions, Recipe, Saved

Shapes = Mapping[str, tuple[int, ...]]


class Converted(NamedTuple):
    recipes: dict[str, Recipe]  # by name in the state_dict
    unassembled: list[str]  # the weights whose parts do not fit together
    transforms: list[Any]  # those that were used


def convert(model: Any, saved: Shapes) -> Converted:
    """From a checkpoint that has these tensors. A recipe has gaps if its conversion cannot be traced."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    tracer, jobs, result = Tracer(), dict[str, Any](), Converted({}, [], [])
    for key in sorted(saved, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state and pattern is None:
            result.recipes.setdefault(name, Saved(saved[key], key))
        elif name in state:
            if name not in jobs:
                jobs[name] = copy.deepcopy(by_pattern[pattern])
            part = torch.empty(saved[key], dtype=state[name].dtype, device="meta")
            jobs[name].add_tensor(name, key, pattern, tracer.write(part, Saved(saved[key], key)))
    for name, job in jobs.items():
        try:
            with tracer.tracing():
                made = job.convert(name, model=model, config=model.config)
        except Exception:
            result.unassembled.append(name)
        else:
            result.recipes.update({key: tracer.read(x[0] if isinstance(x, list) else x) for key, x in made.items()})
    result.transforms.extend(x for x in transforms if x.was_used())
    return result


def conversions_of(model: Any, path: str) -> Conversions:
    """For each way in which transformers saves the model, whose tensors' names start with `path` in the plan."""
    recipes: dict[str, list[Recipe]] = {}
    for saved in _saved_forms(model):
        for name, recipe in convert(model, saved).recipes.items():
            is_new = recipe != Saved(recipe.shape, path + name) and recipe not in recipes.get(path + name, ())
            if is_new and not build.gaps(recipe):
                recipes.setdefault(path + name, []).append(recipe)
    return Conversions(recipes, f"{model.base_model_prefix}." if model.base_model_prefix else "", path)


def _saved_forms(model: Any) -> Iterator[Shapes]:
    """As it was loaded, as it is saved by default, and with the names of old checkpoints."""
    state = {name: x.to("meta") for name, x in model.state_dict().items() if isinstance(x, torch.Tensor)}
    usual, legacy = (get_model_conversion_mapping(model, add_legacy=add) for add in (False, True))
    loaded, seen = getattr(model, "_weight_conversions", None), list[Shapes]()
    for transforms in ([] if loaded is None else [loaded]) + [usual, legacy]:
        twin = copy.copy(model)
        twin._weight_conversions = [x for x in transforms if transforms is loaded or not isinstance(x, PrefixChange)]
        try:
            saved = {name: tuple(x.shape) for name, x in revert_weight_conversion(twin, state).items()}
        except Exception:  # not every conversion has an inverse
            continue
        if saved not in seen:
            seen.append(saved)
            yield saved
