"""Brings the index of a version 1 plan up to date. Its code and weights need no change.

Version 1 had one step for a whole exchange, where version 2 has commands. The executor that each such plan carries in
its shared object is not used.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from placedc.layout.limits import Count
from placedc.plan import exchanges
from placedc.plan.program import Await, Check, Piece, Place, Receive, Release, Run, Send, Step, places_of


class _Received(NamedTuple):
    size: Count
    sources: list[int]
    place: Place | None = None  # in the arena, in a plan with a GPU


class _Exchange(msgspec.Struct, tag="Exchange", array_like=True):
    id: int
    sent: list[Piece]
    received: list[_Received]
    reclaims: list[int]
    needed_at: int


def migrate(text: bytes) -> bytes:
    """From the JSON of a version 1 index to that of version 2. Raises msgspec.DecodeError if it is malformed."""
    index = msgspec.json.decode(text)
    try:
        has_inbox = not index["manifest"].get("cuda")
        for entry in index["manifest"]["entries"]:
            for program in entry["programs"]:
                for part in filter(None, (program, program.get("init"))):
                    _migrate_program(part, has_inbox)
    except (AttributeError, LookupError, TypeError) as error:  # it is JSON of any form
        raise msgspec.DecodeError(f"its programs are not those of version 1 ({error!r})") from None
    return msgspec.json.encode(index)


def _migrate_program(program: dict[str, Any], has_inbox: bool) -> None:
    steps = msgspec.convert(program["steps"], list[Run | Check | _Exchange])
    old = {step.id: step for step in steps if isinstance(step, _Exchange)}
    timings = list(_timings(steps))
    commands, offsets = exchanges.order_commands(timings, has_inbox), exchanges.inbox_offsets(timings)

    def step_for(verb: exchanges.Verb, exchange: _Exchange) -> Step:
        if verb == "send":
            return Send(exchange.id, exchange.sent)
        if verb == "receive":
            pieces = zip(exchange.received, offsets[exchange.id], strict=True)
            return Receive(
                exchange.id, [Piece(x.place or Place("inbox", 0, at), x.size, x.sources) for x, at in pieces]
            )
        if verb == "release":
            return Release(exchange.id)
        return Await(exchange.id, "send" if verb == "await send" else "receive")

    program["steps"] = []
    for position, step in enumerate([*steps, None]):
        program["steps"] += [step_for(verb, old[number]) for verb, number in commands[position]]
        program["steps"] += [step] if isinstance(step, Run | Check) else []


def _timings(steps: list[Run | Check | _Exchange]) -> Iterator[exchanges.Exchange]:
    last_reads = {
        place.number: position
        for position, step in enumerate(steps)
        if not isinstance(step, _Exchange)
        for place in places_of(step)
        if place.space == "received"
    }
    count = 0
    for position, step in enumerate(steps):
        if isinstance(step, _Exchange):
            sizes = [piece.size for piece in step.received]
            reads = [last_reads.get(number, position) for number in range(count, count + len(sizes))]
            yield exchanges.Exchange(step.id, position, bool(step.sent), step.reclaims, sizes, step.needed_at, reads)
            count += len(sizes)
