"""For a tokenizer with `sanitize_control_tokens`: a control token that a message spells out is encoded as text.

Before the template runs, such spellings are put in brackets. The brackets are the private-use characters that
transformers uses, since a template that measures, cuts or escapes a message must come to the same text.
"""

import re
from collections.abc import Callable, Iterable

import tokenizers

from placedc.errors import InputError

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_BRACKET = re.compile(f"[{_OPEN}{_CLOSE}]")


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, tokens: Iterable[str]) -> None:
        self._backend, self._token = backend, re.compile(_any_of(tokens))
        added = _any_of(token.content for token in backend.get_added_tokens_decoder().values())
        # A template can part two brackets. One alone still keeps the text around it from joining to a token.
        self._cut = re.compile(f"{_OPEN}({added}){_CLOSE}|{_BRACKET.pattern}")

    def escape(self, text: str) -> str:
        return self._token.sub(lambda token: _OPEN + token[0] + _CLOSE, _BRACKET.sub("", text))

    def encode(self, chat: str) -> list[int]:
        """The tokens of a chat that was rendered from escaped messages."""
        first, *rest = self._cut.split(chat)
        tokens = self._with_added_tokens(first)
        for escaped, text in zip(rest[::2], rest[1::2], strict=True):
            if escaped:
                tokens += self._spelled_out(escaped)
            if text:
                tokens += self._in_mid_text(text, self._with_added_tokens)
        return tokens

    def _spelled_out(self, token: str) -> list[int]:
        tokens = self._in_mid_text(token, self._without_added_tokens)
        if self._backend.token_to_id(token) in tokens:
            raise InputError(
                f"a message holds the control token {token!r}, which this tokenizer cannot encode as plain text: "
                "take it out of the message"
            )
        return tokens

    def _in_mid_text(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Some tokenizers add a space at the start of a text. A newline in front takes it, and is then dropped."""
        newline, tokens = self._with_added_tokens("\n"), encode("\n" + text)
        return tokens[len(newline) :] if tokens[: len(newline)] == newline else encode(text)

    def _with_added_tokens(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _without_added_tokens(self, text: str) -> list[int]:
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        normal = text if normalizer is None else normalizer.normalize_str(text)
        words = [(normal, None)] if splitter is None else splitter.pre_tokenize_str(normal)
        return [token.id for word, _ in words for token in self._backend.model.tokenize(word)]


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern that prefers the longest, and matches nothing if there are none."""
    return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True)) or "(?!)"
