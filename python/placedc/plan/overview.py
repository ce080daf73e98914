"""What the cost model expects of an entry, module by module."""

import re
from typing import NamedTuple

from msgspec import Struct


class ModuleCost(NamedTuple):
    """The ops of one module on one placement. `sbp` and `op` are those of the slowest."""

    module: str
    placement: str
    sbp: str
    op: str
    seconds: float


class Replicated(NamedTuple):
    """An op that every rank of a mesh axis repeats, on an operand that was split until it was gathered."""

    op: str
    module: str
    source: str
    tensor: str
    before: str


class Span(NamedTuple):
    placement: str
    start: float
    seconds: float
    is_boxing: bool
    label: str


class Overview(Struct):
    seconds: float  # of one call
    parts: list[ModuleCost]
    replicated: list[Replicated]
    spans: list[Span]


def layer_of(module: str) -> str:
    """The path up to its first number."""
    return re.sub(r"(?<![^.])(\d+)\..*", r"\1", module)
