"""From tokens to text, at once or as they come. Both ways give the same text.

A later token can change the text of earlier ones in three ways, so a stream holds that text back until it is settled:
- A token can complete a character. Until then, the text ends in U+FFFD.
- Under byte fallback, one stray byte turns its whole run of byte tokens to U+FFFD.
- The clean-up of spaces removes the space before a full stop, and the like.
"""

import collections
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers

_INVALID = "\N{REPLACEMENT CHARACTER}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# What loses its spaces in transformers' clean-up, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# A token's text depends on the few before it: a character has up to four bytes, and a text's first space is dropped.
_CONTEXT = 8


class Decoder:
    def __init__(self, backend: tokenizers.Tokenizer, cleans_up_spaces: bool) -> None:
        self._backend, self._spaced = backend, _SPACED if cleans_up_spaces else ()
        self._special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        steps = [] if backend.decoder is None else _steps(json.loads(backend.decoder.__getstate__()))
        self._has_byte_fallback = any(step["type"] == "ByteFallback" for step in steps)
        self._rewrites_joined_text = _rewrites_joined_text(steps)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._cleaned(self._raw(tokens))

    def stream(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text that `tokens` add to `before`, in pieces of whole characters."""
        prompt = list(filter(self._has_text, before))
        run = list(itertools.takewhile(self._is_byte, reversed(prompt)))[::-1]
        settled = prompt[: len(prompt) - len(run)]
        groups = self._groups(itertools.chain(run, filter(self._has_text, tokens)))
        first = next(groups, [])
        pieces = self._raw_pieces(settled, itertools.chain([first], groups))
        for spaced in self._spaced:
            pieces = _replaced(pieces, spaced, spaced.strip())
        prompt_text = self._cleaned(self._prompt_text(settled, first, len(run)))
        yield from filter(None, _after(prompt_text, pieces))

    def _raw(self, tokens: Iterable[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=True)

    def _cleaned(self, text: str) -> str:
        for spaced in self._spaced:
            text = text.replace(spaced, spaced.strip())
        return text

    def _has_text(self, token: int) -> bool:
        """A model may have more logits than its tokenizer has tokens."""
        return 0 <= token < 2**32 and token not in self._special and self._backend.id_to_token(token) is not None

    def _piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def _is_byte(self, token: int) -> bool:
        return self._has_byte_fallback and bool(_BYTE_TOKEN.fullmatch(self._piece(token)))

    def _byte(self, token: int) -> int:
        return int(self._piece(token).strip("<>"), 16)

    def _groups(self, tokens: Iterable[int]) -> Iterator[list[int]]:
        """Single tokens, but a run of bytes goes with the token that ends it."""
        group = []
        for token in tokens:
            group.append(token)
            if not self._is_byte(token) and not self._rewrites_joined_text:
                yield group
                group = []
        yield group

    def _raw_pieces(self, prompt: list[int], groups: Iterable[list[int]]) -> Iterator[str]:
        """The whole text, with the prompt's. Each group is decoded a fixed number of times."""
        if self._rewrites_joined_text:
            yield self._raw(itertools.chain(prompt, *groups))
            return
        context = collections.deque(([token] for token in prompt[-_CONTEXT:]), _CONTEXT)
        held = self._raw(prompt)
        for group in groups:
            old, new = self._raw(itertools.chain(*context)), self._raw(itertools.chain(*context, group))
            same = len(os.path.commonprefix([old, new]))  # noqa: RUF071, for these are no paths
            text = held[: len(held) - len(old[same:])] + new[same:]
            context.append(group)
            piece, held = (text[:-1], _INVALID) if text.endswith(_INVALID) else (text, "")
            yield piece
        yield held

    def _prompt_text(self, settled: list[int], group: list[int], count: int) -> str:
        """The prompt ends with `count` bytes of the group's run, whose text depends on the rest of the run."""
        run = bytes(map(self._byte, itertools.takewhile(self._is_byte, group)))
        try:
            run.decode()
        except UnicodeDecodeError:
            return self._raw(settled) + _INVALID * count
        whole_characters = run[:count].decode(errors="ignore").encode()
        return self._raw(settled + group[: len(whole_characters)])


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for part in decoder["decoders"] for step in _steps(part)]


def _rewrites_joined_text(steps: list[dict[str, Any]]) -> bool:
    """Whether a pattern may match across any number of tokens. No text is then settled before the last of them."""

    def goes_by_character(step: dict[str, Any]) -> bool:
        is_one_character = step["type"] == "Replace" and len(step["pattern"].get("String", "")) == 1
        return is_one_character or step["type"] in ("Fuse", "Strip", "Metaspace")

    joins = [n for n, step in enumerate(steps) if step["type"] in ("Fuse", "ByteLevel")]
    return bool(joins) and not all(map(goes_by_character, steps[joins[0] + 1 :]))


def _replaced(pieces: Iterable[str], old: str, new: str) -> Iterator[str]:
    """`str.replace`, for a text in pieces. What could be the start of a match waits for the next piece."""
    held = ""
    for piece in pieces:
        *done, rest = (held + piece).split(old)
        held = next(old[:size] for size in reversed(range(len(old))) if rest.endswith(old[:size]))
        yield new.join([*done, rest.removesuffix(held)])
    yield held


def _after(prompt: str, pieces: Iterator[str]) -> Iterator[str]:
    """The pieces, less the prompt that they start with. It may have lost spaces, or had its last character finished."""
    position = 0
    for piece in pieces:
        for offset, character in enumerate(piece):
            while character != " " and prompt.startswith(" ", position):
                position += 1
            if not prompt.startswith(character, position):
                yield piece[offset:]
                yield from pieces
                return
            position += 1
