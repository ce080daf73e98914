"""`nn.Transformer` reads its masks to choose a path. These give its results without doing so."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def trust_the_hint(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """In place of finding out whether a mask is causal. Applying the mask gives the same result."""
    return is_causal is True


def encoder_forward(
    forward: Callable[..., Tensor],
    wants_gradients: Callable[[], bool],
    encoder: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Where eager PyTorch would pack the batch into a nested tensor, the layers give zeros for the padding."""
    first = encoder.layers[0]
    is_packed = (
        src_key_padding_mask is not None
        and mask is None
        and src.ndim == 3
        and torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not first.training
        and not torch.is_autocast_enabled()
        and not (wants_gradients() and any(x.requires_grad for x in (src, *first.parameters())))
    )
    if not is_packed or src_key_padding_mask is None:
        return forward(encoder, src, mask, src_key_padding_mask, is_causal)
    without_norm = copy.copy(encoder)
    without_norm._modules = {**encoder._modules, "norm": None}
    output, is_padding = forward(without_norm, src, mask, src_key_padding_mask, is_causal), src_key_padding_mask != 0
    is_at_the_ends = (is_padding[:, 1:] >= is_padding[:, :-1]).all()
    output = output.masked_fill((is_padding & is_at_the_ends)[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)
