"""Makes transformers' rotary embeddings traceable where their frequencies depend on the text's length.

LongRoPE and dynamic RoPE pick their frequencies with Python branches, and keep them in plain attributes. Here the
choice is made with tensors, and the module's own forward does the rest.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

TextLength = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Scaling:
    """One set of frequencies that changes with the length. A module may have a set for each type of layer."""

    module: Any
    layer_type: str | None
    kind: str

    @property
    def is_dynamic(self) -> bool:
        return self.kind != "longrope"

    @property
    def trained_length(self) -> int:
        """The longest text that has the original frequencies."""
        if self.is_dynamic:
            return self.module.original_max_seq_len
        parameters = self.module.config.rope_parameters
        return (parameters[self.layer_type] if self.layer_type else parameters)["original_max_position_embeddings"]

    def name(self, attribute: str) -> str:
        return f"{self.layer_type}_{attribute}" if self.layer_type else attribute

    def get(self, attribute: str) -> Any:
        return getattr(self.module, self.name(attribute))


def scalings_of(model: object) -> list[Scaling]:
    modules = filter(_updates_its_frequencies, model.modules()) if isinstance(model, torch.nn.Module) else ()
    return [
        Scaling(module, layer_type, kind)
        for module in modules
        for layer_type, kind in _kinds(module).items()
        if kind == "longrope" or "dynamic" in kind
    ]


@contextmanager
def traceable_rotary(model: object, text_length: TextLength | None = None) -> Iterator[None]:
    """Meanwhile, the model's rotary embeddings can be traced.

    A caller that feeds a text in chunks gives its whole `text_length`, and keeps it within dynamic RoPE's trained
    length. For other callers the length follows from each call's positions, as in transformers.
    """
    scalings = scalings_of(model)
    with ExitStack() as undo:
        for module in {scaling.module for scaling in scalings}:
            own = {scaling.layer_type: scaling for scaling in scalings if scaling.module is module}
            # transformers' own update leaves the default type alone.
            constant = "default" if None in own else module.rope_type | dict.fromkeys(own, "default")
            undo.callback(setattr, module, "rope_type", module.rope_type)
            module.rope_type = constant
            undo.callback(delattr, module, "forward")
            module.forward = functools.partial(_forward, module, own, text_length)
        for scaling in scalings:
            if scaling.is_dynamic and text_length is None:
                scaling.module.register_buffer(scaling.name("excess_length"), _excess(scaling), persistent=False)
                undo.callback(delattr, scaling.module, scaling.name("excess_length"))
        yield


def _updates_its_frequencies(module: torch.nn.Module) -> bool:
    def is_update(function: Any) -> bool:
        return inspect.isfunction(function) and function.__code__.co_qualname.startswith("dynamic_rope_update.")

    return "forward" not in vars(module) and is_update(inspect.unwrap(type(module).forward, stop=is_update))


def _kinds(module: Any) -> dict[str | None, str]:
    return module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}


def _excess(scaling: Scaling) -> torch.Tensor:
    """By how much the longest text since the last short one was longer than the trained length."""
    longest = getattr(scaling.module, scaling.name("max_seq_len_cached"), scaling.module.max_seq_len_cached)
    return torch.tensor(int(longest) - scaling.trained_length, device=scaling.get("inv_freq").device)


def _forward(
    module: torch.nn.Module,
    scalings: dict[str | None, Scaling],
    text_length: TextLength | None,
    x: torch.Tensor,
    position_ids: torch.Tensor,
    layer_type: str | None = None,
) -> Any:
    stand_in = copy.copy(module)
    if scaling := scalings.get(layer_type):
        if not scaling.is_dynamic:
            frequencies = _longrope(scaling, text_length() if text_length else position_ids.max() + 1)
        elif text_length:
            frequencies = scaling.get("original_inv_freq")
        else:
            frequencies = _dynamic(scaling, position_ids.max() + 1)
        stand_in._buffers = {**module._buffers, scaling.name("inv_freq"): frequencies}
    return type(module).forward(stand_in, x, position_ids, layer_type)


def _longrope(scaling: Scaling, length: torch.Tensor) -> torch.Tensor:
    short, long = scaling.get("original_inv_freq"), _scaled(scaling, scaling.trained_length + 1)
    return torch.where(length > scaling.trained_length, long.to(short.dtype), short)


def _dynamic(scaling: Scaling, length: torch.Tensor) -> torch.Tensor:
    """The frequencies are those of the longest text so far, until a text below the trained length resets them."""
    excess, trained = scaling.get("excess_length"), scaling.trained_length
    excess.copy_(torch.where(length < trained, 0, torch.maximum(excess, length - trained)))
    return torch.where(excess > 0, _scaled(scaling, trained + excess), scaling.get("original_inv_freq"))


def _scaled(scaling: Scaling, length: torch.Tensor | int) -> torch.Tensor:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # optional, but it made this module

    config, device = scaling.module.config, scaling.get("inv_freq").device
    return ROPE_INIT_FUNCTIONS[scaling.kind](config, device, seq_len=length, layer_type=scaling.layer_type)[0]
