"""`pc.compile_generator`."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import numpy as np

from placedc import layout
from placedc.compiled import Plan
from placedc.driver.compile import compile
from placedc.errors import CompileError
from placedc.text.description import Description

try:
    import transformers

    from placedc.frontend.language_model import CachedDecoder, load_pretrained, static_experts, tensor_parallel_splits
except ImportError as error:
    raise CompileError(f"compiling a Hugging Face model needs the extra placedc[hf]: {error}") from None

CACHE_LENGTH = 2048
# Each costs an export. Chunks may overlap, so a few sizes cover any prompt well.
CHUNK_SIZES = (8, 32, 128)


def compile_generator(
    model: Any,
    tokenizer: Any = None,
    *,
    cache_length: int | None = None,
    chunk_sizes: Sequence[int] = CHUNK_SIZES,
    sbp: Any = None,
    **options: Any,
) -> Plan:
    """Compiles a causal language model from transformers to a plan for `pc.load_generator`.

    `model` is a hub id or a folder, which is loaded in fp32; or a loaded model, which keeps its dtype and needs its
    `tokenizer`. `cache_length` is the most tokens in one text: by default 2048, or fewer if the model allows no more.
    There is an entry for single tokens and one for each of `chunk_sizes`. On a mesh, the weights that `sbp` does not
    name are split as the model's own tensor-parallel plan says. The other options are those of `pc.compile`.
    """
    if isinstance(model, str | os.PathLike):
        name, model = model, load_pretrained(model, transformers.AutoModelForCausalLM, dtype="float32")
        tokenizer = load_pretrained(name, transformers.AutoTokenizer) if tokenizer is None else tokenizer
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise CompileError(f"a language model is a hub id, a folder or a causal model, not a {type(model).__name__}")
    if model.config.is_encoder_decoder:
        raise CompileError(f"{type(model).__name__} has an encoder, and only causal language models are supported")
    if model.training:
        raise CompileError("the model is in training mode, and would generate with dropout: call model.eval()")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CompileError(
            f"the tokenizer must be backed by the `tokenizers` library, not a {type(tokenizer).__name__}"
        )
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what transformers makes of missing files
        raise CompileError("the tokenizer has no vocabulary: the model's folder needs the tokenizer's files too")
    length = _cache_length(cache_length, model.config.get_text_config())
    if not isinstance(chunk_sizes, Sequence) or not all(isinstance(n, Integral) and n > 0 for n in chunk_sizes):
        raise CompileError(f"`chunk_sizes` must be a list of positive whole numbers, not {chunk_sizes!r}")
    # Decoding comes first, because the first entry settles layouts and stages.
    names = {1: "decode"} | {int(size): f"prefill_{size}" for size in sorted(chunk_sizes) if 1 < size <= length}
    entries = {name: ((np.zeros((1, size), np.int64), np.zeros((), np.int64)), None) for size, name in names.items()}
    if isinstance(sbp, Mapping | None) and not any(map(options.get, ("auto", "layout", "ranks"))):
        sbp = _with_own_splits(model, sbp or {}, options)
    with static_experts(model):
        plan = compile(CachedDecoder(model, length), entries=entries, sbp=sbp, **options)
    stops = model.generation_config.eos_token_id
    Description(
        cache_length=length,
        entries=names,
        stop_tokens=[] if stops is None else np.ravel(stops).tolist(),
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.get_chat_template() if tokenizer.chat_template else None,
        special_tokens={key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    ).attach_to(plan.manifest)
    return plan


def _cache_length(asked: int | None, config: Any) -> int:
    most = getattr(config, "max_position_embeddings", None)
    if asked is None:
        return min(CACHE_LENGTH, most or CACHE_LENGTH)
    if not isinstance(asked, Integral) or asked < 1:
        raise CompileError(f"the cache length must be a positive whole number, not {asked!r}")
    if most and asked > most:
        raise CompileError(f"the cache length is {asked}, and the model has only {most} positions")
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
