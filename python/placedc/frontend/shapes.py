"""Python's slices and NumPy's broadcasting, for sizes that may vary."""

import itertools
import operator
from collections.abc import Sequence
from typing import TypeGuard

from placedc.layout import Shape
from placedc.sizes import Extent, Size, ceil_div, is_static, lower, maximum, minimum, upper

# PyTorch writes the largest integer for a slice without an end.
_FAR = 2**62


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """Sizes that vary are taken to be equal, which tracing has made sure of."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first and is_static(size, first) for size in others):
            raise ValueError(f"the shapes {', '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(first)
    return tuple(reversed(result))


def shared_length(a: Sequence[Size], b: Sequence[Size]) -> int:
    """How many sizes both begin with."""
    return sum(itertools.takewhile(bool, map(operator.eq, a, b)))


def sliced(size: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """The first position of a slice, and their number. The sign of each end must not vary."""
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def position(given: Size | None, default: Size) -> Size:
        if given is None:
            return default
        return maximum(given + size, first) if given < 0 else last if given >= _FAR else minimum(given, last)

    if step > 0:
        start = position(start, first)
        return start, ceil_div(maximum(position(stop, last) - start, 0), step)
    start = position(start, last)
    return start, ceil_div(maximum(start - position(stop, first), 0), -step)


def has_known_sign(index: object) -> TypeGuard[Size]:
    """Whether it is clear from which end of a dimension an index counts. That of a tensor's value is not."""
    return isinstance(index, int | Extent) and not lower(index) < 0 <= upper(index)
