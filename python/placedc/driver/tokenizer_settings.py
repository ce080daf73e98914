"""Reads from a transformers tokenizer all that a plan needs to give the same tokens and text without transformers."""

from typing import Any

import tokenizers
import transformers

from placedc.errors import CompileError

# What turns text or messages to tokens, and tokens to text. A plan can follow only transformers' own code for these.
_METHODS = (
    *("__call__", "encode", "_encode_plus", "apply_chat_template", "get_chat_template"),
    *("decode", "_decode", "clean_up_tokenization"),
)
# These add to it only when given an argument that a generator has not got, or a prompt with the `fill_token`.
_OPTIONAL_EXTRAS = ("CodeGenTokenizer.decode", "CodeLlamaTokenizer._encode_plus")


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    """The tokenizer's fields of a `Description`."""
    _require_reproducible(tokenizer)
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    template = named.get("default") if named else tokenizer.chat_template or None
    is_sanitized = template is not None and tokenizer.sanitize_control_tokens
    return {
        "tokenizer": _backend_json(tokenizer),
        "chat_template": template,
        "template_names": sorted(named),
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "control_tokens": list(tokenizer._get_control_tokens(template)) if is_sanitized else None,
        "clean_up_spaces": _cleans_up_spaces(tokenizer),
        "fill_token": tokenizer.fill_token if isinstance(tokenizer, transformers.CodeLlamaTokenizer) else None,
    }


def _require_reproducible(tokenizer: Any) -> None:
    if tokenizer is None:
        raise CompileError("a loaded model needs its tokenizer: pass transformers.AutoTokenizer.from_pretrained(...)")
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise _needs_transformers(f"a {type(tokenizer).__name__} is not backed by the `tokenizers` library")
    for name in _METHODS:
        method = getattr(tokenizer, name)
        is_standard = getattr(method, "__func__", None) is getattr(transformers.TokenizersBackend, name)
        if not is_standard and getattr(method, "__qualname__", "") not in _OPTIONAL_EXTRAS:
            raise _needs_transformers(f"{type(tokenizer).__name__} has Python code of its own in `{name}`")
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # what transformers makes of missing files
        raise CompileError("the tokenizer has no vocabulary: the model's folder needs the tokenizer's files too")


def _backend_json(tokenizer: transformers.TokenizersBackend) -> str:
    tokenizer("")  # some set their backend up for a prompt only when they are called
    try:
        return tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # the library has no narrower class
        raise _needs_transformers(f"{type(tokenizer).__name__} has a step in Python ({error})") from error


def _cleans_up_spaces(tokenizer: transformers.TokenizersBackend) -> bool:
    is_bpe = isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE)
    is_forced = tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    return bool(tokenizer.clean_up_tokenization_spaces and (is_forced or not is_bpe))


def _needs_transformers(cause: str) -> CompileError:
    return CompileError(
        f"{cause}, so a plan cannot give its tokens without transformers: "
        "pass a transformers.PreTrainedTokenizerFast that is made from the model's tokenizer.json"
    )
