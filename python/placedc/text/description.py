"""What a plan that generates text keeps beside its entries."""

import msgspec

from placedc.errors import PlanError
from placedc.plan.manifest import Manifest

ATTACHMENT = "text"


class Description(msgspec.Struct):
    """Each entry takes `input_ids` and the position of the first of them, and gives the logits that follow the last."""

    cache_length: int
    entries: dict[int, str]  # by the most tokens that each takes; one takes a single token
    stop_tokens: list[int]
    tokenizer: str  # the JSON of the `tokenizers` library
    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    # Plans of format 1 lack the fields from here on.
    template_names: list[str] = []  # if there are several; `chat_template` is then the one named "default"
    split_special_tokens: bool = False  # whether a prompt that spells out a special token is encoded as plain text
    control_tokens: list[str] | None = None  # those that are plain text in a message; None unless the tokenizer asks
    clean_up_spaces: bool = False  # whether decoding takes out the space before a full stop, and the like
    fill_token: str | None = None  # a prompt that has it is refused
    # A text that is longer than one of these has other keys at all its positions, as under LongRoPE.
    # If there are any, each entry takes a third input: the length of the whole text.
    length_switches: list[int] = []

    def attach_to(self, manifest: Manifest) -> None:
        manifest.attachments[ATTACHMENT] = msgspec.json.encode(self).decode()

    @staticmethod
    def of(manifest: Manifest) -> "Description":
        if ATTACHMENT not in manifest.attachments:
            raise PlanError("this plan does not generate text: make one with `placedc compile hf:MODEL`")
        try:
            return msgspec.json.decode(manifest.attachments[ATTACHMENT], type=Description)
        except msgspec.DecodeError as error:
            raise PlanError(
                f"the plan's description of its language model is malformed ({error}): compile it again"
            ) from None
