"""A plan's tokenizer gives transformers' tokens and text."""

import dataclasses
import enum
import random
import types

import jinja2
import numpy as np
import pytest
import tokenizers
import transformers
from tokenizers import decoders, models

import placedc as pc
from placedc.driver.tokenizer_settings import tokenizer_settings
from placedc.text.decoder import Decoder
from placedc.text.description import Description
from placedc.text.tokenizer import Tokenizer
from text_models import word_tokenizer

INVALID = "\ufffd"
WORDS = ["a", "bc", "do", "n", "n't", "'", "'t", "'s", "s", "'ve", "m", ".", ",", "?", "é", INVALID]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CHARACTERS = ["é", "한", "🌍", INVALID, "\n", " ", "."]
ALWAYS_CLEAN = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}


def ours(tokenizer):
    return Tokenizer(Description(1, {}, [], **tokenizer_settings(tokenizer)))


def with_decoder(decoder, pieces, model=models.WordLevel, **options):
    vocabulary = {piece: n for n, piece in enumerate(dict.fromkeys(["<unk>", *pieces]))}
    backend = tokenizers.Tokenizer(model(vocabulary, [] if model is models.BPE else "<unk>"))
    if decoder is not None:
        backend.decoder = decoder
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **options)
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


def spelt(text):
    """In the alphabet of byte-level tokenizers, which has a letter for each byte."""
    return tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def kinds():
    """For each, the decoder, and the runs of pieces that texts are drawn from."""
    spaced = [[piece] for piece in ["▁", "▁▁", *WORDS, *(f"▁{word}" for word in WORDS)]]
    byte_runs = [[BYTES[byte] for byte in text.encode()] for text in CHARACTERS] * 4 + [[BYTES[0xFF]], [BYTES[0x80]]]
    fallback = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    texts = [spelt(text) for text in [*CHARACTERS, *WORDS, "🌍한é", " '", " n't"]]
    cut = [[text[:n], text[n:]] for text in texts for n in range(1, len(text))] + [list(text) for text in texts]
    word_pieces = [[piece] for word in WORDS for piece in (word, f"##{word}")]
    return {
        "byte fallback": (decoders.Sequence([*fallback, decoders.Strip(" ", 1)]), spaced + byte_runs),
        "byte fallback, unstripped": (decoders.Sequence(fallback), spaced + byte_runs),
        "byte level": (decoders.ByteLevel(), cut),
        "metaspace": (decoders.Metaspace(), spaced),
        "word piece": (decoders.WordPiece(cleanup=True), word_pieces),
        "word piece, uncleaned": (decoders.WordPiece(cleanup=False), word_pieces),
        "suffix": (decoders.BPEDecoder(), [[piece] for word in WORDS for piece in (word, f"{word}</w>")]),
        "none": (None, word_pieces),
        "pattern over tokens": (decoders.Sequence([*fallback, decoders.Replace("a ", "")]), spaced),
    }


def streaming_case(kind, **options):
    decoder, runs = kinds()[kind]
    tokenizer = with_decoder(decoder, [piece for run in runs for piece in run], **options)
    runs = [*runs, ["</s>"], ["<tool>"]]
    return tokenizer, [*map(tokenizer.convert_tokens_to_ids, runs), [len(tokenizer) + 5]]


@pytest.mark.parametrize("cleans", [False, True])
@pytest.mark.parametrize("kind", kinds())
def test_streamed_text_is_the_text_decoded_at_once_wherever_it_is_cut(kind, cleans):
    theirs, runs = streaming_case(kind, clean_up_tokenization_spaces=cleans)
    tokenizer, draw = ours(theirs), random.Random(0)
    for _ in range(40):
        text = [token for run in draw.choices(runs, k=draw.randrange(12)) for token in run if draw.random() > 0.03]
        whole = theirs.decode(text, skip_special_tokens=True)
        assert "".join(tokenizer.stream(text)) == tokenizer.decode(text) == whole
        for cut in range(len(text) + 1):
            prompt, rest = theirs.decode(text[:cut], skip_special_tokens=True), text[cut:]
            pieces = list(tokenizer.stream(rest, before=text[:cut]))
            assert all(pieces) and whole.endswith("".join(pieces))
            if whole.startswith(prompt) and not prompt.endswith(INVALID):
                assert prompt + "".join(pieces) == whole
            assert "".join(tokenizer.stream(text[:cut])) == prompt


@pytest.mark.parametrize(
    ("before", "tokens", "expected"),
    [
        ("한글".encode()[:4], ["<0xB8>", "<0x80>", "▁a"], ["글 a"]),
        ("한글".encode(), ["<0xED>", "<0x95>"], [INVALID, INVALID]),
        (b"\xff", ["<0xC3>", "<0xA9>", "a"], [f"{INVALID}{INVALID}a"]),
        (["do", "▁n"], ["'t", "a"], ["'t", "a"]),
        (["a", "▁"], [".", "▁", "▁a", "▁", "?"], [".", "  a", "?"]),
    ],
)
def test_a_stream_has_no_text_of_the_prompt_and_holds_back_only_what_may_change(before, tokens, expected):
    decoder, runs = kinds()["byte fallback"]
    theirs = with_decoder(decoder, BYTES + [run[0] for run in runs], clean_up_tokenization_spaces=True)
    before = theirs.convert_tokens_to_ids([BYTES[x] if isinstance(x, int) else x for x in before])
    assert list(ours(theirs).stream(theirs.convert_tokens_to_ids(tokens), before)) == expected


@pytest.mark.parametrize("kind", ["byte fallback", "byte level", "metaspace"])
def test_streaming_decodes_each_token_a_fixed_number_of_times(kind, monkeypatch):
    theirs, runs = streaming_case(kind, clean_up_tokenization_spaces=True)
    tokenizer, counts, decode = ours(theirs), [], Decoder._raw
    monkeypatch.setattr(Decoder, "_raw", lambda self, x: counts.append(len(x := list(x))) or decode(self, x))
    for token in {run[0] for run in runs[::5] + runs[-5:]}:  # stray bytes, lone spaces and special tokens among them
        counts.clear()
        list(tokenizer.stream([token] * 200, before=[token] * 200))
        assert sum(counts) < 20 * 400


@pytest.mark.parametrize(("options", "expected"), [({}, "a ."), (ALWAYS_CLEAN, "a.")])
def test_bpe_is_cleaned_up_only_if_forced(options, expected):
    theirs = with_decoder(None, "a.", models.BPE, clean_up_tokenization_spaces=True, **options)
    assert ours(theirs).decode([1, 2]) == theirs.decode([1, 2]) == expected


class Role(str, enum.Enum):  # noqa: UP042, since str() of this older kind is its name
    USER = "user"


@dataclasses.dataclass
class Message:
    role: str
    content: str | None = None


CHATS = [
    [{"role": "assistant", "content": None, "tool_calls": [{"arguments": {1: None, "b": (1.5, np.True_)}}]}],
    [{"role": "assistant", "content": "a", "reasoning": "b"}, {"role": "x", "thinking": "c", "reasoning_content": ""}],
    [{"role": Role.USER, "content": [{"type": "image", "image": np.zeros(2)}, {"text": np.str_("é")}]}],
    [Message("user"), types.SimpleNamespace(model_dump=lambda: {"role": "tool", "content": Message("a")})],
    [{"role": "user", "content": "</s>"}, {"role": "user", "content": "a</s> b<s><tool><think> <tool>x<\U000f0000s>"}],
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}{{ m }}{{ m | tojson(false, 1) }}{{ eos_token }}{% endfor %}<tool>",
    "{% for m in messages %}{% set x = 1 %}{% generation %}{% set x = 2 %}{% endgeneration %}{{ x }}"
    "{% set n = namespace(self=dict(a=1)) %}{% set n.b = dict.fromkeys('c') %}{{ n.self }}{{ n.b }}"
    "{{ (m.content | string).split('/') | join('/') }}{{ (m.content | string)[:-1] }} {% endfor %}",
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_special_tokens": True},
        {"add_bos_token": True, "add_eos_token": True, "add_prefix_space": False},
        {"sanitize_control_tokens": True},
        {"sanitize_control_tokens": True, "chat_control_tokens": ["<think>"], "split_special_tokens": True},
    ],
)
@pytest.mark.parametrize("template", [*TEMPLATES, {"default": TEMPLATES[0], "tool_use": ""}], ids=range(3))
def test_messages_and_settings_give_transformers_tokens(template, options):
    vocabulary = {piece: n for n, piece in enumerate(["<unk>", "<s>", "</s>", "▁", *BYTES])}
    theirs = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], chat_template=template, **options)
    theirs.add_tokens(["<tool>", "<think>"])
    theirs.backend_tokenizer.enable_truncation(3)
    tokenizer = ours(theirs)
    assert tokenizer.encode("a</s> b<tool>") == theirs.encode("a</s> b<tool>")
    for chat in CHATS:
        assert all(map(tokenizer.is_message, chat))
        assert tokenizer.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_prompts_that_cannot_get_transformers_tokens_are_refused():
    message = {"role": "user", "content": "w5 </s>"}
    named = ours(word_tokenizer(chat_template={"tool_use": "w3", "rag": "w4"}))
    assert named.encode("w5") == [1, 5]
    with pytest.raises(pc.InputError, match="named rag, tool_use, and none is the default"):
        named.encode_chat([message])
    with pytest.raises(pc.InputError, match="control token '</s>'"):
        ours(word_tokenizer(chat_template="{{ messages[0].content }}", sanitize_control_tokens=True)).encode_chat(
            [message]
        )
    theirs = transformers.CodeLlamaTokenizer(vocab={"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "▁": 4}, merges=[])
    assert ours(theirs).encode("a a") == theirs.encode("a a")
    with pytest.raises(pc.InputError, match="<FILL_ME>"):
        ours(theirs).encode("a<FILL_ME>a")


@pytest.mark.parametrize("template", ["{{ dict.clear(messages[0]) }}", "{% set n = namespace() %}{% set n._a = 1 %}"])
def test_what_transformers_forbids_a_template_is_forbidden(template):
    theirs, chat = word_tokenizer(chat_template=template), [{"role": "user"}]
    with pytest.raises(jinja2.TemplateError):
        theirs.apply_chat_template(chat)
    with pytest.raises(pc.InputError, match="the chat template failed"):
        ours(theirs).encode_chat(chat)


def test_a_tokenizer_with_python_code_of_its_own_is_refused():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    theirs = word_tokenizer()
    with pytest.raises(pc.CompileError, match="Shouting has Python code of its own in `_encode_plus`"):
        ours(Shouting(tokenizer_object=theirs.backend_tokenizer))
    step = types.SimpleNamespace(pre_tokenize=lambda text: None)
    theirs.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(step)
    with pytest.raises(pc.CompileError, match="has a step in Python"):
        ours(theirs)
