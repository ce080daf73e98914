"""`range`, for ends that may vary."""

from dataclasses import dataclass

from placedc.sizes.arithmetic import ceil_div, is_static
from placedc.sizes.extent import Size


@dataclass(frozen=True)
class Span:
    """Unlike a range's, its stop may never lie before its start: whoever makes one clamps it."""

    start: Size
    stop: Size
    step: int = 1


type Positions = range | Span


def span(start: Size, stop: Size, step: int = 1) -> Positions:
    return range(start, stop, step) if is_static(start, stop) else Span(start, stop, step)


def length(positions: Positions) -> Size:
    if isinstance(positions, range):
        return len(positions)
    distance = positions.stop - positions.start
    return ceil_div(distance if positions.step > 0 else -distance, abs(positions.step))
