"""Loads a language model from transformers, and refuses one that a plan would hold only a part of."""

import os
import re
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

from placedc.errors import CompileError
from placedc.formatting import first_names
from placedc.frontend.gguf.model import model_of
from placedc.frontend.gguf.tokenizer import tokenizer_of
from placedc.frontend.recipes import build
from placedc.frontend.recipes.conversions import convert
from placedc.frontend.tensors import element_of
from placedc.plan.gguf.file import GgufFile
from placedc.plan.lazy_array import LazyArray, are_equal, read_whole
from placedc.plan.model_files import find_tensors, finder
from placedc.plan.paths import is_gguf
from placedc.plan.recipe import Inputs, Made
from placedc.plan.safetensors_file import FileTensor

Name = str | os.PathLike[str]

_MEDIA_CONFIG = re.compile(r"vision|visual|image|audio|speech|vq")
_PACKED_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "bitsandbytes": "bitsandbytes"}
_CROSS_ATTENTION = re.compile(r"(?:^|\.)(?:encoder_attn|cross_?att\w*)$")


def load_model(
    name: Name, text_only: bool, with_weights: bool = True
) -> tuple[transformers.PreTrainedModel, dict[str, LazyArray] | None]:
    """In fp32, on the meta device, and its unread weights. Only what is not in plain safetensors is loaded whole."""
    if is_gguf(name):
        return model_of(GgufFile(name))
    # The config comes first: a class for the decoder alone rewrites it to say that there is no encoder.
    _require_no_encoder(config := _load(name, transformers.AutoConfig), os.fspath(name), text_only)
    _require_unpacked(config, os.fspath(name))
    if not with_weights:
        return _structure(name, config), None
    if _is_plain(name, config) and (tensors := find_tensors(name, CompileError)) is not None:
        model = _structure(name, config)
        if (weights := _weights(name, model, tensors)) is not None:
            return model, weights
    options = {"dtype": "float32", "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _load(name, transformers.AutoModelForCausalLM, **options)
    _require_complete(name, model, report["missing_keys"], report["mismatched_keys"])
    return model, None


def _is_plain(name: Name, config: transformers.PreTrainedConfig) -> bool:
    if any(getattr(config, key, None) for key in ("quantization_config", "transformers_weights", "extra_files")):
        return False
    return (find := finder(name, CompileError)) is not None and not find(transformers.utils.ADAPTER_CONFIG_NAME)


def _structure(name: Name, config: transformers.PreTrainedConfig) -> transformers.PreTrainedModel:
    loader = transformers.AutoModelForCausalLM
    with _explained(name, loader), torch.device("meta"), meta_device_safe_creation_ops():
        model = loader.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
    with _explained(name, transformers.GenerationConfig), suppress(OSError):  # most checkpoints have one
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model


def _weights(name: Name, model: Any, tensors: Mapping[str, FileTensor]) -> dict[str, LazyArray] | None:
    """By name in the state_dict. None if only transformers itself can make them."""
    saved = dict(tensors)
    recipes, unassembled, transforms = convert(model, {key: x.shape for key, x in saved.items()})
    if unassembled:
        raise _unassembled(name, unassembled)
    if any(map(build.gaps, recipes.values())):
        return None
    model._weight_conversions, state = transforms, model.state_dict(keep_vars=True)
    filled = {id(state[key]) for key in recipes if key in state}
    missing = [key for key, x in state.items() if id(x) not in filled]
    if any(re.search(pattern, key) for key in missing for pattern in model._keys_to_ignore_on_load_missing or ()):
        return None
    shapes = ((key, recipe.shape, tuple(state[key].shape)) for key, recipe in recipes.items() if key in state)
    _require_complete(name, model, missing, [(key, has, needs) for key, has, needs in shapes if has != needs])
    weights: dict[str, LazyArray] = {}
    firsts: dict[int, LazyArray] = {}
    for key, tensor in (item for item in state.items() if item[0] in recipes):
        rounded = build.apply("copy", recipes[key].shape, element_of(tensor, key), recipes[key])
        weights[key] = Made(rounded, Inputs(saved))
        first = firsts.setdefault(id(tensor), weights[key])
        if first is not weights[key] and not are_equal(first, weights[key]):  # the config is wrong to tie them
            path, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(path), attribute, torch.nn.Parameter(torch.empty_like(tensor)))
    return weights


def _require_complete(name: Name, model: Any, missing: Collection[str], mismatched: Iterable[Any]) -> None:
    """Left alone, transformers makes up at random the weights that a checkpoint does not give."""
    if missing:
        raise _incomplete(name, f"lacks {first_names(sorted(missing))}, which {type(model).__name__} needs")
    if shapes := sorted(f"{key} is {list(has)} and not {list(needs)}" for key, has, needs in mismatched):
        raise _incomplete(name, f"has other shapes than its config.json says: {first_names(shapes)}")


def load_tokenizer(name: Name) -> Any:
    return tokenizer_of(GgufFile(name)) if is_gguf(name) else _load(name, transformers.AutoTokenizer)


def load_reference(name: Name) -> transformers.PreTrainedModel:
    """With all its weights in memory as fp32, for PyTorch to run."""
    model, weights = load_model(name, text_only=True)
    if weights is None:
        return model
    values = {key: torch.tensor(read_whole(weight)) for key, weight in weights.items()}
    return type(model).from_pretrained(None, config=model.config, state_dict=values, dtype=torch.float32)


def require_causal_model(model: object, text_only: bool) -> None:
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise CompileError(
            f"a language model is a hub id, a folder or a model from transformers.AutoModelForCausalLM, not a {kind}"
        )
    _require_no_encoder(model.config, kind, text_only)
    _require_unpacked(model.config, kind)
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


def _require_unpacked(config: transformers.PreTrainedConfig, name: str) -> None:
    """These methods multiply with kernels of their own. transformers turns some others back into floats."""
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    settings = found if isinstance(found, Mapping) else found.to_dict() if found else {}
    is_old = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # from before they were named
    method = "bitsandbytes" if is_old else settings.get("quant_method")
    if method := next((shown for key, shown in _PACKED_METHODS.items() if method == key), None):
        raise CompileError(
            f"{name} is quantised with {method}, which is not supported: "
            "compile the original model with precision='int4' (--precision int4), or a GGUF file of it"
        )


def _needs_encoder(cause: str) -> CompileError:
    return CompileError(
        f"{cause}, and a generator's plan would drop the encoder: "
        "use a decoder-only model, or compile the whole model's forward with pc.compile"
    )


def _load(name: Name, loader: Any, **options: Any) -> Any:
    """From the hub or a folder. No code that comes with the model is run."""
    with _explained(name, loader):
        return loader.from_pretrained(name, trust_remote_code=False, **options)


@contextmanager
def _explained(name: Name, loader: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The error omits the weights that could not be joined from their parts.
        reports = (frame.f_locals.get("loading_info") for frame, _ in traceback.walk_tb(error.__traceback__))
        if weights := {key for report in reports for key in getattr(report, "conversion_errors", ())}:
            raise _unassembled(name, weights) from error
        cause = str(error).strip().partition("\n")[0]
        raise CompileError(
            f"{loader.__name__} cannot load {os.fspath(name)}: {cause}\n"
            "Give the hub id or the folder of a decoder-only language model that transformers loads without its code."
        ) from error


def _unassembled(name: Name, weights: Collection[str]) -> CompileError:
    """For weights, such as all the experts of a layer, that a checkpoint has in parts."""
    return _incomplete(name, f"lacks a part of {first_names(sorted(weights))}, or has one of another shape")


def _incomplete(name: Name, fault: str) -> CompileError:
    return CompileError(
        f"the checkpoint {os.fspath(name)} {fault}. Download or save it again, from a model with a language-model head"
    )
