"""The tokenizer and the chat template that a GGUF file describes."""

from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from placedc.plan.gguf.file import GgufFile

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
# The file only names the way in which text is cut into words. Each pattern cuts the pieces that the last one left.
_SPLITS: dict[str, list[str]] = {
    **{name: [pattern] for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()},
    **{key: [_WORDS] for key in ("gpt-2", "phi-2", "mpt", "olmo")},
    **{key: [r"\p{N}", _WORDS] for key in ("smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b")},
    "default": [r"[\p{P}$+<=>^~|]+", _WORDS, r"\p{N}+", "[0-9]{3}"],
}
# These take a word that is in the vocabulary whole, whatever the merges say, and start a text with a token.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")
# The models' own tokenizers join a letter and its accents first, which a file has no setting for.
_COMPOSING = ("qwen2", "qwen35", "mpt", "olmo")
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has one id for the end of a text, and a chat model may end its turn with another token.
_ENDS_OF_TURNS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"),
)
_REMEDY = "pass the model's own tokenizer as `tokenizer`"


def tokenizer_of(file: GgufFile) -> transformers.TokenizersBackend:
    kind, split = _setting(file, "model", str, "none"), _setting(file, "pre", str, "default")
    if kind not in ("gpt2", "llama"):
        raise file.unsupported(f"a tokenizer of the kind {kind!r}", _REMEDY)
    if kind == "gpt2" and split not in _SPLITS:
        raise file.unsupported(f"the pre-tokenizer {split!r}", _REMEDY)
    tokens, types = _setting(file, "tokens", list), _setting(file, "token_type", list, [])
    try:
        backend = _byte_level(file, tokens, split) if kind == "gpt2" else _sentencepiece(file, tokens)
        backend.add_tokens(_added_tokens(file, tokens, types))
        ids = {name: _setting(file, f"{key}_token_id", int, None) for name, key in _SPECIAL_TOKENS.items()}
        special = {name: tokens[number] for name, number in ids.items() if number is not None}
    except Exception as error:  # the library has no narrower class
        raise file.damaged(f"its tokenizer's settings do not agree ({error})") from None
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        chat_template=file.setting("tokenizer.chat_template", str, None),
        add_bos_token=_setting(file, "add_bos_token", bool, kind == "llama" or split in _LIKE_LLAMA3),
        add_eos_token=_setting(file, "add_eos_token", bool, False),
        **special,
    )


def stop_tokens_of(file: GgufFile) -> list[int]:
    stated = (_setting(file, f"{key}_token_id", int, None) for key in ("eos", "eot", "eom"))
    named = (number for number, token in enumerate(_setting(file, "tokens", list, [])) if token in _ENDS_OF_TURNS)
    return sorted({*stated, *named} - {None})


def _setting(file: GgufFile, key: str, kind: type, *default: object) -> Any:
    return file.setting(f"tokenizer.ggml.{key}", kind, *default)


def _byte_level(file: GgufFile, tokens: list[str], split: str) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in _setting(file, "merges", list, [])]
    backend = Tokenizer(models.BPE(_vocabulary(tokens), merges, ignore_merges=split in _LIKE_LLAMA3))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    if split in _COMPOSING:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(file: GgufFile, tokens: list[str]) -> Tokenizer:
    """The pair that makes the piece with the best score is merged first."""
    vocabulary, unknown = _vocabulary(tokens), tokens[_setting(file, "unknown_token_id", int, 0)]
    merges = generate_merges(vocabulary, dict(zip(tokens, _setting(file, "scores", list), strict=True)))
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _setting(file, "add_space_prefix", bool, True):
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _added_tokens(file: GgufFile, tokens: list[str], types: list[int]) -> list[AddedToken]:
    """Those that are never cut. Phi-3's swallow the white space that follows, which the file has no setting for."""
    is_phi3 = file.architecture == "phi3" and _setting(file, "model", str) == "llama"

    def added(token: str, kind: int) -> AddedToken:
        swallows = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED, rstrip=swallows)

    whole = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    return [added(token, kind) for token, kind in zip(tokens, types, strict=False) if kind in whole]
