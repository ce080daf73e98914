"""Renders a conversation with the model's chat template, to the text that transformers gives."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
import numpy as np

from placedc.errors import InputError

Escape = Callable[[str], str] | None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    def render(self, messages: object, escape: Escape = None) -> str:
        """The conversation, up to where the assistant's next reply begins. `escape` is applied to its strings."""
        try:
            conversation = [_with_standard_fields(message) for message in _plain(messages, escape)]
            options = {"add_generation_prompt": True, "tools": None, "documents": None}
            return self._template.render(self._special_tokens, messages=conversation, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(
                f"the chat template failed on these messages: {error}. Change them, or give the prompt as plain text"
            ) from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        return _sandbox().from_string(self._source)


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Those of a mapping, a dataclass or a pydantic model, such as the messages that OpenAI's client returns."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if callable(getattr(value, "model_dump", None)) else None


def _plain(value: Any, escape: Escape) -> Any:
    """A copy made of built-in types alone, so that the template can reach no method of the caller's objects."""
    match value:
        case None | bool():
            return value
        case str():
            text = str.__str__(value)  # an enum's value, and not its name
            return escape(text) if escape else text
        case int():
            return int(value)
        case float():
            return float(value)
        case np.generic():
            return _plain(value.item(), escape)
        case list() | tuple():
            items = [_plain(item, escape) for item in value]
            return items if escape or isinstance(value, list) else tuple(items)  # as transformers' prints them
    if (fields := fields_of(value)) is None:
        return f"<{type(value).__name__}>"
    return {_plain(key, None): _plain(item, escape) for key, item in fields.items()}


def _with_standard_fields(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect an unset field to be absent, and look for reasoning under either of two names."""
    given = {key: value for key, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in given:
            return {"thinking": given[name]} | given | {"reasoning_content": given[name]}
    return given


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _DictMaker:
    """Stands in for the class `dict`, whose unbound methods would get round the sandbox's checks on a dict's."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(jinja2.utils.Namespace):
    """Has no private attributes, since Python itself looks some of those up, and calls them."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"the attribute {name!r} of a namespace is unsafe")
        super().__setitem__(name, value)


def _sandbox() -> jinja2.Environment:
    """With the settings and the names that chat templates are written against."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    def strftime_now(format: str) -> str:
        return datetime.now().strftime(format)

    extensions = [_GenerationBlock, jinja2.ext.loopcontrols]
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=raise_exception, strftime_now=strftime_now)
    sandbox.globals.update(dict=_DictMaker(), namespace=_Namespace)
    return sandbox
