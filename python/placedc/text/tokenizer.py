"""From text and conversations to tokens and back, as the model's tokenizer in transformers does it."""

from collections.abc import Iterable, Iterator, Sequence

import tokenizers

from placedc.errors import InputError, PlanError
from placedc.text.chat import ChatTemplate, fields_of
from placedc.text.control_tokens import ControlTokens
from placedc.text.decoder import Decoder
from placedc.text.description import Description


class Tokenizer:
    def __init__(self, description: Description) -> None:
        self._description, self._backend = description, _backend(description)
        self._decoder = Decoder(self._backend, description.clean_up_spaces)
        template, control = description.chat_template, description.control_tokens
        self._template = None if template is None else ChatTemplate(template, description.special_tokens)
        self._control_tokens = None if control is None else ControlTokens(self._backend, control)

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None or bool(self._description.template_names)

    @staticmethod
    def is_message(item: object) -> bool:
        return "role" in (fields_of(item) or ())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._backend.encode(self._checked(text), add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[object]) -> list[int]:
        """The conversation, up to where the assistant's next reply begins."""
        template = self._chat_template()
        if self._control_tokens is None:
            return self.encode(template.render(list(messages)), add_special_tokens=False)
        return self._control_tokens.encode(self._checked(template.render(list(messages), self._control_tokens.escape)))

    def decode(self, tokens: Sequence[int]) -> str:
        """Without the special tokens."""
        return self._decoder.decode(tokens)

    def stream(self, tokens: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `before`, piece by piece. No piece ends in the middle of a character."""
        return self._decoder.stream(tokens, before)

    def _chat_template(self) -> ChatTemplate:
        if self._template is not None:
            return self._template
        if names := self._description.template_names:
            raise InputError(
                f"this model's chat templates are named {', '.join(names)}, and none is the default: give it plain "
                "text (--raw), or set tokenizer.chat_template to one of them and compile again"
            )
        raise InputError("this model has no chat template: give it plain text")

    def _checked(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error.reason} at position {error.start}") from None
        if (fill := self._description.fill_token) and fill in text:
            raise InputError(
                f"the prompt has {fill}, which asks for infilling, and only transformers' tokenizer can arrange that: "
                "encode the prompt with it, and give the tokens"
            )
        return text


def _backend(description: Description) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(description.tokenizer)
    except Exception as error:  # the library has no narrower class
        raise PlanError(
            f"tokenizers {tokenizers.__version__} cannot read the plan's tokenizer ({error}): "
            "upgrade that library, or compile the plan again"
        ) from None
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = description.split_special_tokens
    return backend
