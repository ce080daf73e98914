"""Loads a language model from transformers, and refuses one that a plan would hold only a part of."""

import os
import re
import traceback
from typing import Any

import transformers

from placedc.errors import CompileError

Name = str | os.PathLike[str]

_MEDIA_CONFIG = re.compile(r"vision|visual|image|audio|speech|vq")
_CROSS_ATTENTION = re.compile(r"(?:^|\.)(?:encoder_attn|cross_?att\w*)$")
_NAMES_SHOWN = 5


def load_model(name: Name, text_only: bool) -> transformers.PreTrainedModel:
    """In fp32, with every weight from the checkpoint. Left alone, transformers makes up the others at random."""
    # The config comes first: a class for the decoder alone rewrites it to say that there is no encoder.
    _require_no_encoder(_load(name, transformers.AutoConfig), os.fspath(name), text_only)
    options = {"dtype": "float32", "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _load(name, transformers.AutoModelForCausalLM, **options)
    if missing := report["missing_keys"]:
        raise _incomplete(name, f"lacks {_listed(missing)}, which {type(model).__name__} needs")
    if shapes := [f"{key} is {list(has)} and not {list(needs)}" for key, has, needs in report["mismatched_keys"]]:
        raise _incomplete(name, f"has other shapes than its config.json says: {_listed(shapes)}")
    return model


def load_tokenizer(name: Name) -> Any:
    return _load(name, transformers.AutoTokenizer)


def require_causal_model(model: object, text_only: bool) -> None:
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise CompileError(
            f"a language model is a hub id, a folder or a model from transformers.AutoModelForCausalLM, not a {kind}"
        )
    _require_no_encoder(model.config, kind, text_only)
    if layers := [name for name, _ in model.named_modules() if _CROSS_ATTENTION.search(name)]:
        raise _needs_encoder(f"{kind} attends to an encoder's output in {layers[0]}")
    if model.training:
        raise CompileError("the model is in training mode, and would generate with dropout: call model.eval()")


def _require_no_encoder(config: transformers.PreTrainedConfig, name: str, text_only: bool) -> None:
    if config.is_encoder_decoder:
        raise _needs_encoder(f"{name} is an encoder-decoder model")
    media = [key for key in config.sub_configs if _MEDIA_CONFIG.search(key) and getattr(config, key, None)]
    if media and not text_only:
        raise CompileError(
            f"{name} has an encoder for images or sound ({media[0]}), and a generator's plan would drop the encoder: "
            "if all your prompts are text, pass text_only=True (--text-only)"
        )


def _needs_encoder(cause: str) -> CompileError:
    return CompileError(
        f"{cause}, and a generator's plan would drop the encoder: "
        "use a decoder-only model, or compile the whole model's forward with pc.compile"
    )


def _load(name: Name, loader: Any, **options: Any) -> Any:
    """From the hub or a folder. No code that comes with the model is run."""
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        if weights := _unassembled(error):
            raise _incomplete(name, f"lacks a part of {_listed(weights)}, or has one of another shape") from error
        cause = str(error).strip().partition("\n")[0]
        raise CompileError(
            f"{loader.__name__} cannot load {os.fspath(name)}: {cause}\n"
            "Give the hub id or the folder of a decoder-only language model that transformers loads without its code."
        ) from error


def _unassembled(error: Exception) -> set[str]:
    """The weights, such as all experts of a layer, that could not be joined from their parts. The error omits them."""
    reports = (frame.f_locals.get("loading_info") for frame, _ in traceback.walk_tb(error.__traceback__))
    return {name for report in reports for name in getattr(report, "conversion_errors", ())}


def _incomplete(name: Name, fault: str) -> CompileError:
    return CompileError(
        f"the checkpoint {os.fspath(name)} {fault}. Download or save it again, from a model with a language-model head"
    )


def _listed(names: set[str] | list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
