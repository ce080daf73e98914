"""One order for all the workers of this process, in a plan that has a GPU.

Every program holds its exchanges in ascending order, so taking them in that order suits all. Ranks on one GPU share its
stream, and their exchanges are copies within its graph. Any other exchange ends the graphs of the GPUs that it touches,
and the stretch that the cpu workers run together. What NCCL moves is awaited only where it is read, or its memory is
reclaimed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import msgspec
import numpy as np

from placedc.errors import InputError
from placedc.layout import Worker
from placedc.plan.program import Check, Exchange, Place, Program, Run, Step
from placedc.runtime.cuda.devices import Devices
from placedc.runtime.cuda.gpu import DeviceCell, Gpu
from placedc.runtime.cuda.segment import Segment
from placedc.runtime.cuda.transfer import End, Move, Transfer
from placedc.runtime.schedule import Binding, Schedule
from placedc.runtime.world import World

Action = Callable[[], None]


class CudaSchedule:
    """`programs` are those of all workers, and `bindings` those of the ones in this process."""

    def __init__(
        self,
        programs: Sequence[Program],
        bindings: Mapping[int, Binding],
        workers: Sequence[Worker],
        devices: Devices,
        world: World,
        link_cpus: Callable[[Mapping[int, Binding]], Schedule],
    ) -> None:
        self._bindings, self._workers, self._devices, self._world = bindings, workers, devices, world
        self._link_cpus = link_cpus
        self._has_checks = any(isinstance(step, Check) for program in programs for step in program.steps)
        self._actions: list[Action] = []
        self._flags: list[tuple[np.ndarray, str]] = []  # where each check on a GPU leaves its condition
        self._failures: list[str] = []  # of checks on a cpu, in this call
        # What has not become an action yet.
        self._on_gpus: dict[Gpu, list[Action]] = defaultdict(list)
        self._on_cpus: dict[int, list[Step]] = defaultdict(list)
        # By worker and exchange: the step that needs NCCL's part of it, and the GPU and the event to wait for.
        self._under_way: dict[int, dict[int, tuple[int, Gpu, int]]] = defaultdict(dict)
        self._order()

    def start(self) -> None:
        """Runs the cpu workers, and issues the work of the GPUs."""
        self._failures.clear()
        for action in self._actions:
            action()

    def finish(self) -> None:
        """Waits for the GPUs. Raises InputError if one of the program's checks failed."""
        self._devices.synchronize()
        if self._has_checks:
            failures = [*self._failures, *(message for flag, message in self._flags if not flag[0])]
            self._world.share_verdict(failures[0] if failures else None)

    def run(self, may_cancel: bool = False) -> None:
        self.start()
        self.finish()

    def _order(self) -> None:
        remaining = {worker: enumerate(binding.program.steps) for worker, binding in self._bindings.items()}
        waiting = {worker: self._advance(worker, steps) for worker, steps in remaining.items()}
        while ids := [exchange.id for exchange in waiting.values() if exchange]:
            meeting = {worker: x for worker, x in waiting.items() if x and x.id == min(ids)}
            self._add_exchange(meeting)
            waiting |= {worker: self._advance(worker, remaining[worker]) for worker in meeting}
        self._close(list(self._on_gpus), cpus=True)
        for worker, exchanges in self._under_way.items():
            self._await(worker, list(exchanges))

    def _advance(self, worker: int, steps: Iterator[tuple[int, Step]]) -> Exchange | None:
        """Takes a worker's steps up to its next exchange."""
        for number, step in steps:
            reclaims = step.reclaims if isinstance(step, Exchange) else []
            under_way = self._under_way[worker].items()
            self._await(worker, [x for x, (needed_at, *_) in under_way if needed_at <= number or x in reclaims])
            if isinstance(step, Exchange):
                return step
            if self._workers[worker].device == "cpu":
                self._on_cpus[worker].append(step)
            else:
                gpu = self._devices.of_rank[self._workers[worker].rank]
                self._on_gpus[gpu].append(self._gpu_step(gpu, worker, step))
        return None

    def _await(self, worker: int, exchanges: list[int]) -> None:
        for _, gpu, event in map(self._under_way[worker].pop, exchanges):
            self._close([gpu], cpus=False)
            self._actions.append(partial(gpu.wait_for, event))

    def _gpu_step(self, gpu: Gpu, worker: int, step: Run | Check) -> Action:
        if isinstance(step, Check):
            flag, condition = gpu.allocate_pinned(1), self._end(worker, step.condition)
            self._flags.append((flag, step.message))
            return lambda: gpu.download(flag, condition.on_gpu().address)
        kernel, cells = self._devices.kernels[gpu][step.kernel], self._bindings[worker].cells
        operands = [(cells[space][number], offset) for space, number, offset in step.operands]
        return lambda: kernel([cell.address + offset for cell, offset in operands])

    def _end(self, worker: int, place: Place | None) -> End:
        assert place is not None
        return End(self._workers[worker], self._bindings[worker].cells[place.space][place.number], place.offset)

    def _moves(self, meeting: Mapping[int, Exchange]) -> Iterator[Move]:
        queues: dict[tuple[int, int], deque[End]] = defaultdict(deque)
        for worker, exchange in meeting.items():
            for place, size, targets in exchange.sent:
                target = targets[self._bindings[worker].position]
                if target in self._bindings:
                    queues[worker, target].append(self._end(worker, place))
                else:
                    yield Move(self._end(worker, place), End(self._workers[target]), size)
        for worker, exchange in meeting.items():
            for size, sources, landing in exchange.received:
                source = sources[self._bindings[worker].position]
                start = queues[source, worker].popleft() if source in self._bindings else End(self._workers[source])
                yield Move(start, self._end(worker, landing), size)

    def _add_exchange(self, meeting: Mapping[int, Exchange]) -> None:
        moves = [move for move in self._moves(meeting) if move.size]
        for move in moves:
            if move.stays:
                self._on_gpus[move.source.on_gpu().gpu].append(move.copy)
        if crossing := [move for move in moves if not move.stays]:
            ends = [end for move in crossing for end in (move.source, move.target)]
            self._close([end.gpu for end in ends if end.gpu], cpus=any(end.worker.device == "cpu" for end in ends))
            self._actions.append(transfer := Transfer(crossing, self._devices, self._world))
            for worker, exchange in meeting.items():
                if transfer.under_way and self._workers[worker].device == "cuda":
                    self._under_way[worker][exchange.id] = exchange.needed_at, *transfer.under_way

    def _close(self, gpus: Iterable[Gpu], cpus: bool) -> None:
        """The GPUs come first, so that they are at work while the cpus are."""
        spaces = [binding.cells for binding in self._bindings.values()]
        cells = [
            cell for x in spaces for cell in (*x.get("argument", ()), *x["result"]) if isinstance(cell, DeviceCell)
        ]
        for gpu in gpus:
            if steps := self._on_gpus.pop(gpu, None):
                self._actions.append(Segment(gpu, steps, [cell for cell in cells if cell.gpu is gpu]))
        if cpus and self._on_cpus:
            stretch = {
                worker: Binding(
                    msgspec.structs.replace(x.program, steps=self._on_cpus.pop(worker)), x.position, x.cells
                )
                for worker, x in self._bindings.items()
                if worker in self._on_cpus
            }
            self._actions.append(partial(self._run_cpus, self._link_cpus(stretch)))

    def _run_cpus(self, schedule: Schedule) -> None:
        try:
            schedule.run()
        except InputError as error:  # the step still runs to its end
            self._failures.append(str(error))
