"""Prove that the workers cannot deadlock, by running their exchanges.

Sends never block. A worker passes an exchange once each sender has reached it, and each receiver of the pieces that it
reclaims is done with them. Kernels always end, and passing an exchange never holds up another worker, so if one order
of events gets every worker to its end, all do. The order that is tried keeps the workers of a class in step, so that
the proof costs the same for any number of them.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, class_of, entry_of, functions, workers_of
from placedc.ir.memory import RECLAIMS, last_uses
from placedc.ir.source import SourceError
from placedc.layout import Worker
from placedc.passes.options import Options

Class = tuple[int, ...]  # its workers
Wait = tuple[Class, int]  # until that class has reached this time


class Piece(NamedTuple):
    type: ir.Type
    peers: ir.Attribute  # one for each worker of the class


class Exchange(NamedTuple):
    op: placed.ExchangeOp
    time: int
    sent: tuple[Piece, ...]
    received: tuple[Piece, ...]
    last_uses: list[int]  # of the received pieces


def verify_schedule(module: ir.Module, options: Options) -> None:
    entries: dict[str | None, dict[Class, list[Exchange]]] = defaultdict(dict)
    for function in filter(entry_of, functions(module)):
        entries[entry_of(function)][tuple(class_of(function))] = _exchanges(function)
    for programs in entries.values():
        _require_matching(programs, workers_of(module))
        _simulate(programs, _waits(programs), workers_of(module))


def _exchanges(function: func.FuncOp) -> list[Exchange]:
    last = last_uses(function)
    return [
        Exchange(
            op,
            time,
            tuple(Piece(piece.type, peers) for piece, peers in zip(op.pieces, op.targets, strict=True)),
            tuple(Piece(piece.type, peers) for piece, peers in zip(op.received, op.sources, strict=True)),
            [last[piece] for piece in op.received],
        )
        for time, op in enumerate(body_ops(function))
        if isinstance(op, placed.ExchangeOp)
    ]


def _require_matching(programs: dict[Class, list[Exchange]], names: Sequence[Worker]) -> None:
    """What is sent is what is received. Repeated layers repeat their exchanges, which are checked once."""
    by_id: dict[int, list[tuple[Class, Exchange]]] = defaultdict(list)
    for workers, exchanges in programs.items():
        for exchange in exchanges:
            by_id[exchange.op.id.value].append((workers, exchange))
    distinct = {tuple((workers, x.sent, x.received) for workers, x in sides): sides for sides in by_id.values()}
    for sides in distinct.values():
        sent: dict[tuple[int, int], list[ir.Type]] = defaultdict(list)
        received: dict[tuple[int, int], list[ir.Type]] = defaultdict(list)
        for workers, exchange in sides:
            for piece in exchange.sent:
                for pair in zip(workers, piece.peers, strict=True):
                    sent[pair].append(piece.type)
            for piece in exchange.received:
                for pair in zip(piece.peers, workers, strict=True):
                    received[pair].append(piece.type)
        for source, target in sorted(sent.keys() | received.keys()):
            if sent[source, target] != received[source, target]:
                message = f"{names[target]} does not receive what {names[source]} sends it"
                raise SourceError(sides[-1][1].op.location, message)


def _waits(programs: dict[Class, list[Exchange]]) -> dict[Class, list[list[Wait]]]:
    """What each exchange waits for."""
    classes = {worker: workers for workers in programs for worker in workers}
    senders = functools.cache(lambda peers: {classes[peer] for peer in peers})
    reached = {(x.op.id.value, workers): x.time for workers, exchanges in programs.items() for x in exchanges}
    readers: dict[tuple[int, Class], list[Wait]] = defaultdict(list)  # by exchange and sender
    for workers, exchanges in programs.items():
        for exchange in exchanges:
            for piece, last in zip(exchange.received, exchange.last_uses, strict=True):
                for sender in senders(piece.peers):
                    readers[exchange.op.id.value, sender].append((workers, last + 1))

    def of(workers: Class, exchange: Exchange) -> list[Wait]:
        op, sources = exchange.op, {sender for piece in exchange.received for sender in senders(piece.peers)}
        reclaimed = list(op.attributes[RECLAIMS]) if RECLAIMS in op.attributes else []
        arrivals = [(sender, reached[op.id.value, sender]) for sender in sorted(sources)]
        return arrivals + [wait for earlier in reclaimed for wait in readers[earlier, workers]]

    return {workers: [of(workers, exchange) for exchange in exchanges] for workers, exchanges in programs.items()}


def _simulate(
    programs: dict[Class, list[Exchange]], waits: dict[Class, list[list[Wait]]], names: Sequence[Worker]
) -> None:
    passed = dict.fromkeys(programs, 0)

    def is_running(workers: Class) -> bool:
        return passed[workers] < len(programs[workers])

    def blockers(workers: Class) -> list[Class]:
        needed = waits[workers][passed[workers]]
        return [peer for peer, time in needed if is_running(peer) and programs[peer][passed[peer]].time < time]

    while running := list(filter(is_running, programs)):
        before = sum(passed.values())
        for workers in running:
            while is_running(workers) and not blockers(workers):
                passed[workers] += 1
        if sum(passed.values()) == before:
            stuck = ", ".join(f"{names[workers[0]]} waits for {names[blockers(workers)[0][0]]}" for workers in running)
            raise SourceError(programs[running[0]][passed[running[0]]].op.location, f"deadlock: {stuck}")
