"""Where a plan's weights come from, if not from the model: a checkpoint, or `init`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import msgspec
import torch

from placedc.compiled import Plan, Unread
from placedc.driver.progress import watching
from placedc.errors import CompileError
from placedc.formatting import first_names
from placedc.frontend.recipes import build
from placedc.frontend.recipes.initial import (
    Init,
    initial_recipes,
    meta_constants,
    pretrained_parts,
    real_constants,
    tensors_of,
)
from placedc.plan.recipe import Recipe
from placedc.plan.storing import shards_filled_by
from placedc.plan.weights import CONVERSIONS, INIT, UNASKED_INIT, Weights
from placedc.runtime.state.weights import find_weights


class Supply:
    """The model is compiled within `constants`, and its plan is then given to `complete`."""

    def __init__(self, model: object, init: Init | None, weights: Weights | None) -> None:
        # A module that only wraps a model, and has its tensors under their own names, says so.
        model = getattr(model, "__wrapped_model__", model)
        self._model, self._init, self._weights = model if isinstance(model, torch.nn.Module) else None, init, weights
        is_meta = self._model is not None and any(x.is_meta for x in tensors_of(self._model).values())
        if init is not None and not is_meta:
            raise CompileError("`init` is for an nn.Module on the meta device: build it within torch.device('meta')")
        if init is not None and weights is not None:
            raise CompileError("give either `init` or `weights`, not both")
        self._recipes: dict[str, Recipe] = {}
        if self._model is not None and is_meta and (weights is None or meta_constants(self._model)):
            self._recipes = initial_recipes(self._model, init)
        self._is_meta = is_meta

    @contextmanager
    def constants(self) -> Iterator[None]:
        with real_constants(self._model, self._recipes) if self._model is not None and self._is_meta else nullcontext():
            yield

    def complete(self, plan: Plan, progress: bool | None, trains: bool = False) -> Plan:
        manifest = plan.manifest
        named = {key: names for key, names in manifest.weights.items() if names}
        if self._model is not None and len(parts := pretrained_parts(self._model)) == 1:
            # A model that the library cannot save must still compile. `weights` then needs the module's own names.
            with suppress(Exception):
                from placedc.frontend.recipes.conversions import conversions_of

                ((path, part),) = parts.items()
                manifest.attachments[CONVERSIONS] = msgspec.json.encode(conversions_of(part, path)).decode()
        if self._weights is not None:
            plan.unread = Unread(find_weights(self._weights, manifest, named, CompileError), watching(progress))
            supplied = list(named)
        else:
            supplied = self._attach_recipes(plan, named)
            if supplied and self._init is None and not trains:
                manifest.attachments[UNASKED_INIT] = ""
        for number in shards_filled_by(manifest, supplied):
            plan.stored[number] = None
        return plan

    def _attach_recipes(self, plan: Plan, named: dict[str, list[str]]) -> list[str]:
        """Gives the keys that they fill."""
        recipes = {key: self._recipes[name] for key, names in named.items() for name in names if name in self._recipes}
        gaps = {key: build.gaps(recipe) for key, recipe in recipes.items()}
        without_values = (key for key in named if plan.stored[plan.manifest.shards_of[key][0]] is None)
        unfilled = [key for key in without_values if key not in recipes] + [key for key in gaps if gaps[key]]
        if self._init is not None:
            for key, op in ((x, op) for x, ops in gaps.items() for op in ops if op):
                raise CompileError(
                    f"`init` fills {key} by way of {op}, which a rank cannot compute for its own shard alone. "
                    "Use random draws and elementwise ops, or make the weights beforehand and give them as `weights`."
                )
            if unfilled:
                raise CompileError(
                    f"`init` does not fill all of {first_names(unfilled)}. On the meta device a tensor has no values "
                    "of its own: a module's reset_parameters() gives it the usual ones."
                )
        if unfilled or not recipes:
            return []
        plan.manifest.attachments[INIT] = msgspec.json.encode(recipes).decode()
        return list(recipes)
