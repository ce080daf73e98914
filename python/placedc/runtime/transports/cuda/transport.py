"""One order for all the workers of this process, in a plan that has a GPU.

Every program starts its exchanges in ascending order, so taking them in that order suits all, and the sends and the
receives of each meet. Ranks on one GPU share its stream, and their pieces are copies within its graph. Any other piece
ends the graphs of the GPUs that it touches, and the stretch that the cpu workers run together. Only what NCCL moves is
still under way after that, and so has to be awaited. A release has nothing to do, because pieces are copied.
"""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from placedc.plan.program import Await, Check, Receive, Release, Run, Send, Step
from placedc.runtime.buffers import Binding
from placedc.runtime.transports.cuda.crossing import Crossing, End, Move
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.segment import Segment

if TYPE_CHECKING:
    from placedc.runtime.transports.cuda.machine import CudaMachine

Action = Callable[[], str | None]  # one that runs cpu workers gives the message of a check that failed


class CudaSchedule:
    """`fetches` start to copy the outputs, before the one wait for the GPUs that ends a run."""

    def __init__(self, bindings: Sequence[Binding], fetches: Sequence[Action], machine: "CudaMachine") -> None:
        self._bindings, self._machine, self._workers = (
            {x.worker: x for x in bindings},
            machine,
            machine.manifest.workers,
        )
        self._actions: list[Action] = []
        self._flags: list[tuple[np.ndarray, str]] = []  # where each check on a GPU leaves its condition
        # What has not become an action yet.
        self._on_gpus: dict[Gpu, list[Callable[[], None]]] = defaultdict(list)
        self._on_cpus: dict[int, list[Step]] = defaultdict(list)
        self._under_way: dict[int, tuple[Gpu, int]] = {}  # by exchange, the event that ends NCCL's part of it
        self._order()
        self._actions += fetches

    def run(self, may_cancel: bool) -> str | None:
        """Returns when the GPUs are done, so that the caller may use its arrays on any stream."""
        try:
            failures = [action() for action in self._actions]
        except BaseException:
            if not self._machine.nccl:  # what that has under way may never end, and is left for `close` to abort
                self._machine.synchronize()  # the GPUs may be using memory that is about to go
            raise
        self._machine.synchronize()
        return next(filter(None, [*failures, *(message for flag, message in self._flags if not flag[0])]), None)

    def _order(self) -> None:
        starting: dict[int, list[tuple[Binding, Send | Receive]]] = defaultdict(list)  # by exchange
        following: dict[int, list[tuple[Binding, Run | Check | Await]]] = defaultdict(list)
        for binding in self._bindings.values():
            latest = -1
            for step in binding.program.steps:
                if isinstance(step, Send | Receive):
                    starting[latest := step.exchange].append((binding, step))
                elif not isinstance(step, Release):
                    following[latest].append((binding, step))
        for exchange in sorted({-1, *starting}):
            self._start(exchange, [move for move in self._moves(starting[exchange]) if move.size])
            for binding, step in following[exchange]:
                self._add(binding, step)
        self._flush(list(self._on_gpus), cpus=True)
        for exchange in list(self._under_way):
            self._await(exchange)

    def _add(self, binding: Binding, step: Run | Check | Await) -> None:
        device, rank = self._workers[binding.worker]
        if device == "cpu":
            self._on_cpus[binding.worker] += [] if isinstance(step, Await) else [step]
            return
        gpu = self._machine.gpu_of_rank[rank]
        if isinstance(step, Await):
            self._await(step.exchange)
        elif isinstance(step, Check):
            flag, (buffer, offset) = gpu.allocate_pinned(1), binding.locate(step.condition)
            self._flags.append((flag, step.message))
            self._on_gpus[gpu].append(lambda: gpu.download(flag, buffer.address + offset))
        else:
            kernel, operands = self._machine.kernels[gpu][step.kernel], list(map(binding.locate, step.operands))
            self._on_gpus[gpu].append(lambda: kernel([buffer.address + offset for buffer, offset in operands]))

    def _await(self, exchange: int) -> None:
        if exchange in self._under_way:
            gpu, event = self._under_way.pop(exchange)
            self._flush([gpu], cpus=False)
            self._actions.append(partial(gpu.wait_for, event))

    def _moves(self, commands: Sequence[tuple[Binding, Send | Receive]]) -> Iterator[Move]:
        sent: dict[tuple[int, int], deque[End]] = defaultdict(deque)  # by source and target, both in this process
        for binding, command in sorted(commands, key=lambda each: isinstance(each[1], Receive)):
            for place, size, peers, _ in command.pieces:
                peer, own = peers[binding.position], End(self._workers[binding.worker], *binding.locate(place))
                if peer not in self._bindings:
                    other = End(self._workers[peer])
                    yield Move(own, other, size) if isinstance(command, Send) else Move(other, own, size)
                elif isinstance(command, Send):
                    sent[binding.worker, peer].append(own)
                else:
                    yield Move(sent[peer, binding.worker].popleft(), own, size)

    def _start(self, exchange: int, moves: Sequence[Move]) -> None:
        crossing = []
        for move in moves:
            if move.source.gpu and move.source.gpu is move.target.gpu:
                self._on_gpus[move.source.gpu].append(move.copy)
            else:
                crossing.append(move)
        if crossing:
            ends = [end for move in crossing for end in (move.source, move.target)]
            self._flush([end.gpu for end in ends if end.gpu], cpus=any(end.worker.device == "cpu" for end in ends))
            self._actions.append(action := Crossing(crossing, self._machine))
            if action.under_way:
                self._under_way[exchange] = action.under_way

    def _flush(self, gpus: Iterable[Gpu], cpus: bool) -> None:
        """The GPUs come first, so that they are at work while the cpus are."""
        bindings = self._bindings.values()
        movable = [buffer for x in bindings for buffer in (*x.buffers.get("argument", ()), *x.buffers["result"])]
        for gpu in gpus:
            if steps := self._on_gpus.pop(gpu, None):
                self._actions.append(Segment(gpu, steps, [x for x in movable if getattr(x, "gpu", None) is gpu]))
        if cpus and any(self._on_cpus.values()):
            stretch = [
                dataclasses.replace(x, program=msgspec.structs.replace(x.program, steps=self._on_cpus.pop(x.worker)))
                for x in bindings
                if x.worker in self._on_cpus
            ]
            self._actions.append(partial(self._machine.cpu_schedule(stretch).run, False))
