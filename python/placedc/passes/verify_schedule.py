"""Prove that the workers cannot deadlock, by running their exchanges.

Sends never block. A worker passes an exchange once each sender has reached it, and each receiver of the pieces that it
reclaims is done with them. Kernels always end, and passing an exchange never holds up another worker, so if one order
of events gets every worker to its end, all do.
"""

from collections import defaultdict
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, class_of, entry_of, functions, workers_of
from placedc.ir.memory import RECLAIMS, last_uses
from placedc.ir.source import SourceError
from placedc.layout import Worker
from placedc.passes.options import Options


class Exchange(NamedTuple):
    op: placed.ExchangeOp
    id: int
    time: int
    sent: list[tuple[ir.Type, list[int]]]  # each with its peer for each worker of the class
    received: list[tuple[ir.Type, list[int], int]]  # and with the time of its last use
    reclaims: list[int]


class Member(NamedTuple):
    exchanges: list[Exchange]
    position: int  # in its class


def verify_schedule(module: ir.Module, options: Options) -> None:
    entries: dict[str | None, dict[int, Member]] = defaultdict(dict)
    for function in filter(entry_of, functions(module)):
        exchanges = _exchanges(function)
        entries[entry_of(function)].update({w: Member(exchanges, at) for at, w in enumerate(class_of(function))})
    for members in entries.values():
        _simulate(members, workers_of(module))


def _exchanges(function: func.FuncOp) -> list[Exchange]:
    last = last_uses(function)
    return [
        Exchange(
            op,
            op.id.value,
            time,
            [(piece.type, list(peers)) for piece, peers in zip(op.pieces, op.targets, strict=True)],
            [(piece.type, list(peers), last[piece]) for piece, peers in zip(op.received, op.sources, strict=True)],
            list(op.attributes[RECLAIMS]) if RECLAIMS in op.attributes else [],
        )
        for time, op in enumerate(body_ops(function))
        if isinstance(op, placed.ExchangeOp)
    ]


def _simulate(members: dict[int, Member], names: list[Worker]) -> None:
    reached = {
        (exchange.id, worker): exchange.time for worker, member in members.items() for exchange in member.exchanges
    }
    readers = _match(members, names)
    passed = dict.fromkeys(members, 0)

    def has_reached(worker: int, time: int) -> bool:
        exchanges = members[worker].exchanges
        return passed[worker] == len(exchanges) or exchanges[passed[worker]].time >= time

    def blocker(worker: int) -> int | None:
        exchanges, position = members[worker]
        exchange = exchanges[passed[worker]]
        waits = [(peers[position], reached[exchange.id, peers[position]]) for _, peers, _ in exchange.received]
        waits += [wait for earlier in exchange.reclaims for wait in readers[earlier, worker]]
        return next((peer for peer, time in waits if not has_reached(peer, time)), None)

    while running := [worker for worker, member in members.items() if passed[worker] < len(member.exchanges)]:
        before = sum(passed.values())
        for worker in running:
            while passed[worker] < len(members[worker].exchanges) and blocker(worker) is None:
                passed[worker] += 1
        if sum(passed.values()) == before:
            waits = ", ".join(f"{names[worker]} waits for {names[blocker(worker) or 0]}" for worker in running)
            raise SourceError(members[running[0]].exchanges[passed[running[0]]].op.location, f"deadlock: {waits}")


def _match(members: dict[int, Member], names: list[Worker]) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Checks that what is sent is what is received. By exchange and sender: each receiver, and when it is done."""
    sent: dict[tuple[int, int, int], list[ir.Type]] = defaultdict(list)
    received: dict[tuple[int, int, int], list[ir.Type]] = defaultdict(list)
    readers: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    ops = {}
    for worker, (exchanges, position) in members.items():
        for exchange in exchanges:
            ops[exchange.id] = exchange.op
            for type_, peers in exchange.sent:
                sent[exchange.id, worker, peers[position]].append(type_)
            for type_, peers, last in exchange.received:
                received[exchange.id, peers[position], worker].append(type_)
                readers[exchange.id, peers[position]].append((worker, last + 1))
    for key in sorted(sent.keys() | received.keys()):
        if sent[key] != received[key]:
            number, source, target = key
            raise SourceError(ops[number].location, f"{names[target]} does not receive what {names[source]} sends it")
    return readers
