"""When a rank that is a process starts to receive each piece, and into what memory.

A receive starts one receiving exchange early, so that the piece can arrive while kernels run.
"""

import bisect
from typing import NamedTuple

from placedc.plan.program import Exchange, Program, places_of

BEFORE_ALL_STEPS = -1


class ReceiveBuffers(NamedTuple):
    sizes: list[int]
    of_piece: list[int]  # a position in `sizes`


def receive_starts(program: Program) -> dict[int, Exchange]:
    """By the number of a step, the later exchange whose receives start there."""
    receiving = {n: step for n, step in enumerate(program.steps) if isinstance(step, Exchange) and step.received}
    return dict(zip([BEFORE_ALL_STEPS, *receiving], receiving.values(), strict=False))


def receive_buffers(program: Program) -> ReceiveBuffers:
    """For each received piece, the smallest buffer that fits it and that no earlier piece still needs."""
    last_uses = _last_uses(program)
    sizes, of_piece = buffers = ReceiveBuffers([], [])
    free: list[int] = []
    taken: list[int] = []
    for moment, exchange in receive_starts(program).items():
        free += [of_piece[number] for number in taken if last_uses[number] < moment]
        free.sort(key=sizes.__getitem__)
        taken = [number for number in taken if last_uses[number] >= moment]
        for piece in exchange.received:
            taken.append(len(of_piece))
            if (fitting := bisect.bisect_left(free, piece.size, key=sizes.__getitem__)) < len(free):
                of_piece.append(free.pop(fitting))
            else:
                of_piece.append(len(sizes))
                sizes.append(piece.size)
    return buffers


def _last_uses(program: Program) -> list[int]:
    """For each piece, the last step that reads it."""
    last_uses: list[int] = []
    for moment, step in enumerate(program.steps):
        if isinstance(step, Exchange):
            last_uses += [moment] * len(step.received)
        else:
            for place in places_of(step):
                if place.space == "received":
                    last_uses[place.number] = moment
    return last_uses
