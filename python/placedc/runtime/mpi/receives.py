"""When a process starts to receive each piece, and into what memory.

A receive starts one receiving exchange early, so that the piece can arrive while kernels run.
"""

import bisect
from collections.abc import Mapping

from placedc.plan.program import Exchange, Program
from placedc.runtime.memory import Cell
from placedc.runtime.schedule import places_of

BEFORE_ALL_STEPS = -1


def receive_starts(program: Program) -> dict[int, Exchange]:
    """By the number of a step, the later exchange whose receives start there."""
    receiving = {n: step for n, step in enumerate(program.steps) if isinstance(step, Exchange) and step.received}
    return dict(zip([BEFORE_ALL_STEPS, *receiving], receiving.values(), strict=False))


def receive_buffers(program: Program, starts: Mapping[int, Exchange]) -> list[Cell]:
    """For each received piece, the smallest buffer that fits it and that no earlier piece still needs."""
    last_uses: list[int] = []
    for moment, step in enumerate(program.steps):
        if isinstance(step, Exchange):
            last_uses += [moment] * len(step.received)
        else:
            for place in places_of(step):
                if place.space == "received":
                    last_uses[place.number] = moment
    buffers: list[Cell] = []
    free: list[Cell] = []
    taken: list[int] = []
    for moment, exchange in starts.items():
        free += [buffers[number] for number in taken if last_uses[number] < moment]
        free.sort(key=_capacity)
        taken = [number for number in taken if last_uses[number] >= moment]
        for piece in exchange.received:
            fitting = bisect.bisect_left(free, piece.size, key=_capacity)
            taken.append(len(buffers))
            buffers.append(free.pop(fitting) if fitting < len(free) else Cell.of_size(piece.size))
    return buffers


def _capacity(buffer: Cell) -> int:
    return buffer.array.size
