"""From text and conversations to tokens, and from tokens back to text as they come."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import tokenizers

from placedc.errors import InputError
from placedc.text.description import Description

Messages = Sequence[Mapping[str, Any]]
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, description: Description) -> None:
        self._description = description
        self._backend = tokenizers.Tokenizer.from_str(description.tokenizer)
        self._backend.no_truncation()
        self._backend.no_padding()

    @property
    def has_chat_template(self) -> bool:
        return self._description.chat_template is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error.reason} at position {error.start}") from None
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation, up to where the assistant's next reply begins."""
        if self._description.chat_template is None:
            raise InputError("this model has no chat template: give it plain text")
        try:
            # Through JSON, so that the template can reach no object of the caller's.
            variables = {**self._description.special_tokens, "messages": json.loads(json.dumps(messages))}
            template = _sandbox().from_string(self._description.chat_template)
            text = template.render(variables, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template failed on these messages: {error}") from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True)

    def stream(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `before`, piece by piece. No piece ends in the middle of a character."""
        # A token's text can depend on its predecessor, so the last piece's tokens are decoded with it.
        context, waiting = list(before), []
        for token in tokens:
            waiting.append(token)
            if (piece := self._added(context, waiting)) and not piece.endswith(_INCOMPLETE):
                yield piece
                context, waiting = waiting, []
        if piece := self._added(context, waiting):
            yield piece

    def _added(self, context: list[int], tokens: list[int]) -> str:
        return self.decode(context + tokens)[len(self.decode(context)) :]


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> jinja2.Environment:
    """With the settings and the names that chat templates are written against."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    extensions = [_GenerationBlock, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=time.strftime)
    return sandbox
