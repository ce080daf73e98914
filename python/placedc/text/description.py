"""What a plan that generates text keeps beside its entries."""

import msgspec

from placedc.errors import PlanError
from placedc.plan.manifest import Manifest

ATTACHMENT = "text"


class Description(msgspec.Struct):
    """Each entry takes `input_ids` and the position of the first of them, and gives the logits that follow the last."""

    cache_length: int
    entries: dict[int, str]  # by the number of tokens that each takes; one takes a single token
    stop_tokens: list[int]
    tokenizer: str  # the JSON of the `tokenizers` library
    chat_template: str | None
    special_tokens: dict[str, str]  # the template's variables, such as bos_token

    def attach_to(self, manifest: Manifest) -> None:
        manifest.attachments[ATTACHMENT] = msgspec.json.encode(self).decode()

    @staticmethod
    def of(manifest: Manifest) -> "Description":
        if ATTACHMENT not in manifest.attachments:
            raise PlanError("this plan does not generate text: make one with `placedc compile hf:MODEL`")
        try:
            return msgspec.json.decode(manifest.attachments[ATTACHMENT], type=Description)
        except msgspec.DecodeError as error:
            raise PlanError(f"the plan's description of its language model is malformed: {error}") from None
