"""The largest meshes and tensors. docs/limits.md states them, and lib/Dialect checks the IR against the same."""

import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

MAX_RANKS = 4096
MAX_MESH_AXES = 8
# Lowerings and boxing add dimensions of their own, and some of NumPy stops at 32.
MAX_DIMENSIONS = 24
MAX_ELEMENTS = 2**56  # so that no offset in bytes overflows

# A number of bytes or of things in a file. JSON's own integers have no bounds.
Count = Annotated[int, Meta(ge=0, le=2**62)]


def shape_problem(shape: Sequence[int]) -> str | None:
    """To follow the tensor's name."""
    if len(shape) > MAX_DIMENSIONS:
        return f"has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}"
    if min(shape, default=0) < 0:
        return "has a negative size"
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        return "has more elements than the limit of 2^56"
    return None
