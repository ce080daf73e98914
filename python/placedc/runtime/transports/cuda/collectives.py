"""Finds the exchanges between GPUs that are collectives, which NCCL can route so that a piece crosses a network once.

It reads the programs of all ranks, so that every process comes to the same answer.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from placedc.layout import Worker
from placedc.plan.program import Piece, Program, Receive, Send

Pieces = dict[int, list[tuple[int, Piece]]]  # by rank, each with the rank at its other end


class Collective(NamedTuple):
    """In `broadcasts`, each rank that sends at all gives one piece to all the others."""

    kind: Literal["all-gather", "broadcasts"]
    ranks: tuple[int, ...]


def find_collectives(programs: Sequence[Program], workers: Sequence[Worker]) -> dict[tuple[int, int], Collective]:
    """By exchange and rank."""
    found: dict[tuple[int, int], Collective] = {}
    all_received = _between_gpus(programs, Receive, workers)
    for exchange, sent in _between_gpus(programs, Send, workers).items():
        for ranks in _connected(sent):
            if _is_all_gather(ranks, sent, all_received[exchange]):
                found |= {(exchange, rank): Collective("all-gather", ranks) for rank in ranks}
            elif len(ranks) > 2 and all(_broadcasts(rank, ranks, sent[rank]) for rank in ranks):
                found |= {(exchange, rank): Collective("broadcasts", ranks) for rank in ranks}
    return found


def _between_gpus(
    programs: Iterable[Program], side: type[Send] | type[Receive], workers: Sequence[Worker]
) -> dict[int, Pieces]:
    """By exchange."""
    pieces: dict[int, Pieces] = defaultdict(lambda: defaultdict(list))
    for program in programs:
        for step in (step for step in program.steps if isinstance(step, side)):
            for piece in (piece for piece in step.pieces if piece.size):
                for own, peer in zip(program.workers, piece.peers, strict=True):
                    if workers[own].device == workers[peer].device == "cuda":
                        pieces[step.exchange][workers[own].rank].append((workers[peer].rank, piece))
    return pieces


def _connected(sent: Pieces) -> set[tuple[int, ...]]:
    """The groups of two or more ranks that pieces join."""
    group_of: dict[int, set[int]] = {}
    for rank, pieces in sent.items():
        group = set[int]().union(*(group_of.get(x, {x}) for x in {rank, *(peer for peer, _ in pieces)}))
        group_of |= dict.fromkeys(group, group)
    return {tuple(sorted(group)) for group in group_of.values() if len(group) > 1}


def _broadcasts(rank: int, ranks: Sequence[int], sent: Sequence[tuple[int, Piece]]) -> bool:
    away = [(peer, piece) for peer, piece in sent if peer != rank]
    reaches_all = sorted([rank, *(peer for peer, _ in away)]) == list(ranks)
    return not away or (reaches_all and len({(x.place, x.size, x.extent) for _, x in away}) == 1)


def _is_all_gather(ranks: Sequence[int], sent: Pieces, received: Pieces) -> bool:
    """NCCL needs pieces of one size, which arrive side by side in the order of the ranks."""
    pieces = [piece for rank in ranks for _, piece in sent[rank]]
    if any(piece.extent or piece.size != pieces[0].size for piece in pieces):
        return False
    for rank in ranks:
        if len({piece.place for _, piece in sent[rank]}) != 1 or [peer for peer, _ in received[rank]] != list(ranks):
            return False
        if len({piece.place.offset - slot * piece.size for slot, (_, piece) in enumerate(received[rank])}) != 1:
            return False
    return True
