"""Identical kernels compile once."""

from collections.abc import Hashable

from placedc.ir.attributes import IN_PLACE, STREAMED
from placedc.ir.dialect import placed
from placedc.ir.kernels import body_of
from placedc.ir.rewrite import block_recipe


def kernel_key(kernel: placed.KernelOp) -> Hashable:
    """Equal for kernels whose bodies differ only in their source locations."""
    return block_recipe(body_of(kernel)), STREAMED in kernel.attributes, IN_PLACE in kernel.attributes
