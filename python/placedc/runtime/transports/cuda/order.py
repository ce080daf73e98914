"""One order for all the workers of this process, in a plan that has a GPU.

Every program starts its exchanges in ascending order, so taking them in that order suits all, and the sends and the
receives of each meet. Ranks on one GPU share its stream, and their pieces are copies on it. Any other piece ends the
segments of the GPUs that it touches, and the stretch that the cpu workers run together. Only what NCCL moves is still
under way after that, and so has to be awaited. A release has nothing to do, because pieces are copied.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from placedc.plan.program import Await, Check, Program, Receive, Release, Run, Send, Step
from placedc.runtime.buffers import Binding
from placedc.runtime.transports.cuda.checks import Checks
from placedc.runtime.transports.cuda.collectives import find_collectives
from placedc.runtime.transports.cuda.exchanges import End, HostMoves, Move, NcclMoves, PeerCopies
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.graphs import Action, Segment
from placedc.runtime.transports.cuda.piece_sizes import PieceSizes

if TYPE_CHECKING:
    from placedc.runtime.transports.cuda.machine import CudaMachine


class Order:
    """`programs` are those of all workers, and `bindings` of those that are here."""

    def __init__(self, programs: Sequence[Program], bindings: Sequence[Binding], machine: "CudaMachine") -> None:
        self._bindings, self._machine = {x.worker: x for x in bindings}, machine
        self._workers = machine.manifest.workers
        self._collectives = find_collectives(programs, self._workers) if machine.uses_nccl else {}
        machine.groups |= {collective.ranks for collective in self._collectives.values()}
        self.actions, self.checks, self.piece_sizes = list[Action](), Checks(), PieceSizes(programs)
        # What has not become an action yet.
        self._on_gpus: dict[Gpu, list[Callable[[], None]]] = defaultdict(list)
        self._on_cpus: dict[int, list[Step]] = defaultdict(list)
        self._under_way: dict[int, NcclMoves] = {}  # by exchange

        starting: dict[int, list[tuple[Binding, Send | Receive]]] = defaultdict(list)  # by exchange
        following: dict[int, list[tuple[Binding, Run | Check | Await]]] = defaultdict(list)
        for binding in bindings:
            latest = -1
            for step in binding.program.steps:
                if isinstance(step, Send | Receive):
                    starting[latest := step.exchange].append((binding, step))
                elif not isinstance(step, Release):
                    following[latest].append((binding, step))
        for exchange in sorted({-1, *starting}):
            self._start(exchange, [move for move in self._moves(starting[exchange]) if move.size.most])
            for binding, step in following[exchange]:
                self._add(binding, step)
        self._end_segments(list(self._on_gpus))
        self._turn_to_host()

    def _add(self, binding: Binding, step: Run | Check | Await) -> None:
        device, rank = self._workers[binding.worker]
        if device == "cpu":
            self._on_cpus[binding.worker] += [] if isinstance(step, Await) else [step]
            return
        gpu = self._machine.gpu_of_rank[rank]
        if isinstance(step, Await):
            self._await(step.exchange)
        elif isinstance(step, Check):
            self.checks.add(gpu, *binding.locate(step.condition), step.message, self._on_gpus[gpu])
        else:
            kernel, operands = self._machine.kernels[gpu][step.kernel], list(map(binding.locate, step.operands))
            self._on_gpus[gpu].append(lambda: kernel([buffer.address + offset for buffer, offset in operands]))

    def _await(self, exchange: int) -> None:
        if moves := self._under_way.pop(exchange, None):
            self._end_segments(moves.gpus)
            self.actions.append(moves.wait)

    def _moves(self, commands: Sequence[tuple[Binding, Send | Receive]]) -> Iterator[Move]:
        sent: dict[tuple[int, int], deque[End]] = defaultdict(deque)  # by source and target, both in this process
        for binding, command in sorted(commands, key=lambda each: isinstance(each[1], Receive)):
            for piece in command.pieces:
                own = End(self._workers[binding.worker], *binding.locate(piece.place))
                peer, size = piece.peers[binding.position], self.piece_sizes.of(piece)
                if peer not in self._bindings:
                    other = End(self._workers[peer])
                    yield Move(own, other, size) if isinstance(command, Send) else Move(other, own, size)
                elif isinstance(command, Send):
                    sent[binding.worker, peer].append(own)
                else:
                    yield Move(sent[peer, binding.worker].popleft(), own, size)

    def _start(self, exchange: int, moves: Sequence[Move]) -> None:
        by_host, by_peer, by_nccl = list[Move](), list[Move](), list[Move]()
        for move in moves:
            if "cpu" in (move.source.worker.device, move.target.worker.device):
                by_host.append(move)
            elif move.source.gpu is move.target.gpu:
                self._on_gpus[move.source.gpu].append(move.copy)
            else:
                (by_peer if move.source.gpu and move.target.gpu else by_nccl).append(move)
        self._end_segments(end.gpu for move in (*by_host, *by_peer, *by_nccl) for end in (move.source, move.target))
        if by_peer:
            self.actions.append(PeerCopies(by_peer))
        if by_nccl and (nccl := self._machine.nccl):
            self._under_way[exchange] = NcclMoves(by_nccl, self._collectives.get((exchange, nccl.rank)), nccl)
            self.actions.append(self._under_way[exchange])
        if by_host:
            self._turn_to_host()
            self.actions.append(HostMoves(by_host, self._machine))

    def _end_segments(self, gpus: Iterable[Gpu]) -> None:
        self.actions += [Segment(gpu, steps) for gpu in gpus if (steps := self._on_gpus.pop(gpu, None))]

    def _turn_to_host(self) -> None:
        """A graph ends here, and NCCL's stream must have joined it. The GPUs are at work while the cpus are."""
        for exchange in list(self._under_way):
            self._await(exchange)
        if any(self._on_cpus.values()):
            stretch = [
                dataclasses.replace(x, program=msgspec.structs.replace(x.program, steps=self._on_cpus.pop(x.worker)))
                for x in self._bindings.values()
                if x.worker in self._on_cpus
            ]
            self.actions.append(partial(self._machine.cpu_schedule(stretch).run, False))
