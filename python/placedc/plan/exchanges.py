"""Where the commands of each exchange go in a program, and where its pieces arrive.

`lower-exchanges` applies this to IR, and the migration to the programs of version 1.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from placedc.arrays import round_up

Verb = Literal["send", "receive", "await send", "await receive", "release"]
Command = tuple[Verb, int]  # with the id of its exchange


class Exchange(NamedTuple):
    """One worker's side of it. Positions count through the worker's program."""

    id: int
    position: int
    sends: bool
    reclaims: Sequence[int]  # earlier exchanges, whose sent pieces may be overwritten after this one
    sizes: Sequence[int]  # of the pieces that it receives
    needed_at: int  # the position before which they must have arrived
    last_reads: Sequence[int]  # of each of them; `position` if there is none


def order_commands(exchanges: Sequence[Exchange], has_inbox: bool) -> dict[int, list[Command]]:
    """By position, the commands that come just before it."""
    commands: dict[int, list[Command]] = defaultdict(list)
    for exchange in (x for x in exchanges if x.sizes):
        commands[exchange.needed_at].append(("await receive", exchange.id))
        if (done := max(exchange.last_reads) + 1) > exchange.needed_at:
            commands[done].insert(0, ("release", exchange.id))  # before any wait, so that no sender is held up
        else:
            commands[exchange.needed_at].append(("release", exchange.id))
    for exchange in (x for x in exchanges if x.sends):
        commands[exchange.position].append(("send", exchange.id))
    for position, exchange in _receive_starts(exchanges, has_inbox):
        commands[position].append(("receive", exchange.id))
    for exchange in exchanges:
        commands[exchange.position] += [("await send", earlier) for earlier in exchange.reclaims]
    return commands


def inbox_offsets(exchanges: Sequence[Exchange]) -> dict[int, list[int]]:
    """By exchange, where each piece arrives: in the smallest stretch that fits it and that no other still needs."""
    offsets: dict[int, list[int]] = defaultdict(list)
    end = 0
    free: list[tuple[int, int]] = []  # sizes and offsets, in order
    taken: list[tuple[int, tuple[int, int]]] = []  # the same, after their last reads
    for start, exchange in _receive_starts(exchanges, has_inbox=True):
        free = sorted([*free, *(stretch for last, stretch in taken if last < start)])
        taken = [(last, stretch) for last, stretch in taken if last >= start]
        for size, last in zip(exchange.sizes, exchange.last_reads, strict=True):
            if (fitting := bisect.bisect_left(free, (size, 0))) < len(free):
                stretch = free.pop(fitting)
            else:
                stretch, end = (size, end), end + round_up(size)
            taken.append((last, stretch))
            offsets[exchange.id].append(stretch[1])
    return offsets


def _receive_starts(exchanges: Sequence[Exchange], has_inbox: bool) -> Iterator[tuple[int, Exchange]]:
    """A receive into the inbox starts one receiving exchange early, so that its pieces can arrive while kernels run."""
    receiving = [exchange for exchange in exchanges if exchange.sizes]
    positions = (exchange.position for exchange in receiving)
    return zip(itertools.chain([0] if has_inbox else [], positions), receiving, strict=False)
