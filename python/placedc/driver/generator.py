"""`pc.compile_generator`."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import numpy as np
from torch.export import Dim

from placedc import layout
from placedc.compiled import Plan
from placedc.driver.compile import compile
from placedc.driver.weights import Supply
from placedc.errors import CompileError
from placedc.frontend.rotary import Scaling, scalings_of
from placedc.plan.encoding import narrow_forms, rounds_activations
from placedc.text.description import Description

try:
    from placedc.driver.tokenizer_settings import tokenizer_settings
    from placedc.frontend.language_model import CachedDecoder, experts_by, tensor_parallel_splits
    from placedc.frontend.pretrained import load_model, load_tokenizer, require_causal_model
except ImportError as error:
    raise CompileError(f"compiling a Hugging Face model needs the extra placedc[hf]: {error}") from None

CACHE_LENGTH = 2048
CHUNK_SIZES = (8, 32, 128)


def compile_generator(
    model: Any,
    tokenizer: Any = None,
    *,
    cache_length: int | None = None,
    chunk_sizes: Sequence[int] = CHUNK_SIZES,
    text_only: bool = False,
    sbp: Any = None,
    **options: Any,
) -> Plan:
    """Compiles a causal language model from transformers to a plan for `pc.load_generator`.

    `model` is a hub id or a folder, whose weights are read as fp32 only when the plan is saved or loaded; a .gguf
    file, whose weights stay as it has them; or a loaded model, which keeps its dtype and needs its `tokenizer`.
    `cache_length` is the most tokens in one text: by default 2048, or fewer if the model allows no more.
    There is an entry for single tokens, and one for any number up to the largest of `chunk_sizes`. A model whose own
    code fixes that number gets an entry for each of them instead.
    On a mesh, the weights that `sbp` does not name are split as the model's own tensor-parallel plan says.
    `text_only` takes a model that also reads images or sound, and leaves out its encoders for them.
    The other options are those of `pc.compile`.
    """
    if isinstance(model, str | os.PathLike):
        is_supplied = options.get("weights") is not None or options.get("init") is not None
        name, (model, weights) = model, load_model(model, text_only, with_weights=not is_supplied)
        options = options if is_supplied else options | {"weights": weights}
        tokenizer = load_tokenizer(name) if tokenizer is None else tokenizer
    require_causal_model(model, text_only)
    settings, scalings = tokenizer_settings(tokenizer), scalings_of(model)
    length = _cache_length(cache_length, model.config.get_text_config(), scalings)
    switches = sorted({scaling.trained_length for scaling in scalings if scaling.trained_length < length})
    if not isinstance(chunk_sizes, Sequence) or not all(isinstance(n, Integral) and n > 0 for n in chunk_sizes):
        raise CompileError(f"`chunk_sizes` must be a list of positive whole numbers, not {chunk_sizes!r}")
    sizes = sorted({min(int(size), length) for size in chunk_sizes} - {1})
    scalars = [np.zeros((), np.int64)] * (2 if switches else 1)  # the start, and the text's length
    if isinstance(sbp, Mapping | None) and not any(map(options.get, ("auto", "layout", "ranks"))):
        sbp = _with_own_splits(model, sbp or {}, options)
    supply = Supply(model, options.get("init"), options.get("weights"))
    with supply.constants(), experts_by(model, "batched_mm"):
        is_rounded = rounds_activations(options.get("precision"), narrow_forms(options.get("weights")))
        decoder = CachedDecoder(model, length, narrow_cache=is_rounded)
        with decoder.traceable():
            plan, names = _compile_entries(functools.partial(compile, decoder, sbp=sbp, **options), sizes, scalars)
    stops = model.generation_config.eos_token_id
    stop_tokens = [] if stops is None else np.ravel(stops).tolist()
    Description(length, names, stop_tokens, length_switches=switches, **settings).attach_to(plan.manifest)
    return plan


def _compile_entries(
    compile_decoder: Callable[..., Plan], sizes: list[int], scalars: list[np.ndarray]
) -> tuple[Plan, dict[int, str]]:
    """Also gives the entries' names, by the most tokens that each takes."""

    def attempt(prefills: dict[int, str], varies: object = None) -> tuple[Plan, dict[int, str]]:
        names = {1: "decode"} | prefills  # the first entry settles layouts and stages
        entries = {
            name: ((np.zeros((1, size), np.int64), *scalars), None, varies if size > 1 else None)
            for size, name in names.items()
        }
        return compile_decoder(entries=entries), names

    if sizes:
        # Some models' code fixes the number of tokens. Any other error will come again.
        with suppress(CompileError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*the plan takes tokens from")  # the generator keeps within them
            return attempt({sizes[-1]: "prefill"}, [{1: Dim("tokens", min=1, max=sizes[-1])}, *[None] * len(scalars)])
    return attempt({size: f"prefill_{size}" for size in sizes})


def _cache_length(asked: int | None, config: Any, scalings: list[Scaling]) -> int:
    dynamic = min((scaling.trained_length for scaling in scalings if scaling.is_dynamic), default=None)
    most = dynamic or getattr(config, "max_position_embeddings", None)
    if asked is None:
        return min(CACHE_LENGTH, most or CACHE_LENGTH)
    if not isinstance(asked, Integral) or asked < 1:
        raise CompileError(f"the cache length must be a positive whole number, not {asked!r}")
    if most and asked > most:
        limit = "dynamic RoPE changes every cached key with each token past" if dynamic else "the model has only"
        raise CompileError(f"the cache length is {asked}, and {limit} {most} positions: ask for {most} or fewer")
    return int(asked)


def _with_own_splits(model: Any, given: Mapping[str, object], options: Mapping[str, Any]) -> dict[str, object]:
    """The model's plan goes along the last mesh axis."""
    stages = options.get("stages")
    places = stages if isinstance(stages, list | tuple) and stages else [options.get("placement") or "cpu:0"]
    meshes = [layout.placement(place).mesh for place in places]
    if all(mesh[-1] == 1 for mesh in meshes):
        return dict(given)
    weights = dict(model.named_parameters(remove_duplicate=False))
    claimed = {weight for name, weight in weights.items() if any(fnmatchcase(name, str(glob)) for glob in given)}
    splits = {
        name: [layout.broadcast] * (len(meshes[0]) - 1) + [layout.split(dim)]
        for name, dim in tensor_parallel_splits(model).items()
        if weights[name] not in claimed
    }
    if not splits and not given:
        raise CompileError(
            f"{type(model).__name__} has no tensor-parallel plan, so every rank would do all the work: "
            "name the weights to split with `sbp` (--sbp 'GLOB=S(1)')"
        )
    return {**splits, **given}
