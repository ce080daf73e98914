"""The ops with which a loop is recorded in a flat graph. They can only be traced."""

import torch
from torch import Tensor


@torch.library.custom_op("placedc::carry", mutates_args=())
def carry(first: Tensor, loop: str, slot: int) -> Tensor:
    """What a slot of the loop holds at the start of an iteration."""
    raise NotImplementedError


@torch.library.custom_op("placedc::end_loop", mutates_args=())
def end_loop(carried: list[Tensor], nexts: list[Tensor], is_branch: bool) -> list[Tensor]:
    """What each slot holds at the end, given how an iteration changes it. A branch runs once at the most."""
    raise NotImplementedError


@torch.library.custom_op("placedc::row", mutates_args=())
def row(x: Tensor, position: Tensor) -> Tensor:
    """`x[position]`, which is known to be in range."""
    raise NotImplementedError


@torch.library.custom_op("placedc::with_row", mutates_args=())
def with_row(x: Tensor, position: Tensor, value: Tensor) -> Tensor:
    raise NotImplementedError


carry.register_fake(lambda first, loop, slot: first.new_empty(first.shape))
end_loop.register_fake(lambda carried, nexts, is_branch: [x.new_empty(x.shape) for x in carried])
row.register_fake(lambda x, position: x.new_empty(x.shape[1:]))
with_row.register_fake(lambda x, position, value: x.new_empty(x.shape))
