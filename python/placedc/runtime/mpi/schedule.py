"""Exchanges between ranks that are processes.

Each piece is a non-blocking message. A send starts at its exchange, and nothing waits for it until its memory is
reclaimed, or the call is finished. A receive is awaited where its exchange's pieces are first read.
"""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence

from placedc.plan.program import Exchange
from placedc.plan.receives import BEFORE_ALL_STEPS, receive_buffers, receive_starts
from placedc.runtime import native
from placedc.runtime.memory import Cell
from placedc.runtime.mpi.group import SCHEDULE_TAG, Group, message_spans
from placedc.runtime.mpi.tables import Mailbox, Message, Transfer, Transport
from placedc.runtime.schedule import Binding, Processors, Schedule, arrivals_of


class MpiSchedule(Schedule):
    """`ranks` has each worker's process. `share_verdict` makes a check that fails in one process fail in all."""

    def __init__(
        self,
        bindings: Mapping[int, Binding],
        processors: Processors,
        group: Group,
        ranks: Sequence[int],
        share_verdict: Callable[[str | None], None] | None,
    ) -> None:
        self._group, self._watchdog, self._ranks, self._share_verdict = group, group.watchdog, ranks, share_verdict
        self._messages: list[Message] = []
        self._transfers: list[Transfer] = []
        self._buffers: list[Cell] = []
        super().__init__(bindings, processors)
        self._mailbox = Mailbox(
            ctypes.pointer(Transport.of(group.comm, SCHEDULE_TAG)),
            native.array(Message, self._messages),
            native.array(Transfer, self._transfers),
        )
        self._table.mailbox = ctypes.addressof(self._mailbox)

    def run(self, may_cancel: bool = False) -> None:
        try:
            # Whatever interrupts this ends the job, so there is no state left to protect by finishing the call.
            status = self._executor.run(self, may_cancel=True)
        except BaseException:
            cells = (cell for x in self._bindings.values() for space in x.cells.values() for cell in space)
            self._watchdog.keep(self, [cell.array for cell in cells if isinstance(cell, Cell)])
            raise
        self._report(status)

    def start(self, series: object) -> None:
        self._group.work_while_waiting(self._executor)
        super().start(series)

    def _report(self, status: int) -> None:
        if self._share_verdict:
            self._share_verdict(None if status == native.DONE else self._check_messages[status])

    def watch(self) -> None:
        box = self._mailbox
        if box.error:
            self._watchdog.fail(f"rank {box.peer} cannot be reached: MPI gave the error code {box.error}")
        if box.waiting_since:
            self._watchdog.watch((time.monotonic_ns() - box.waiting_since) / 1e9, [box.peer])
        else:
            self._watchdog.watch(0, [])

    def _steps(self, worker: int, binding: Binding) -> list[native.Step]:
        program, position = binding.program, binding.position
        starts, arrivals = receive_starts(program), arrivals_of(program)
        buffers = receive_buffers(program)
        self._buffers = [Cell.of_size(size) for size in buffers.sizes]
        binding.received += [native.Operand(self._buffers[number].address, 0) for number in buffers.of_piece]
        steps: list[native.Step] = []
        # By exchange, its messages that are under way.
        arriving: dict[int, list[int]] = {}
        leaving: dict[int, list[int]] = {}
        reclaimed: list[int] = []
        unstarted = iter(binding.received)

        def start_receives(moment: int) -> None:
            if exchange := starts.get(moment):
                arriving[exchange.id] = [
                    number
                    for piece in exchange.received
                    for number in self._add(next(unstarted), piece.size, piece.sources[position], is_sent=False)
                ]

        def transfer(awaited: list[int]) -> None:
            if awaited or len(self._messages) > (self._transfers[-1].start_end if self._transfers else 0):
                steps.append(native.Step(native.TRANSFER, worker, len(steps), number=len(self._transfers)))
                numbers = native.array(ctypes.c_int64, awaited)
                self._transfers.append(Transfer(len(self._messages), numbers, len(awaited)))

        def await_arrivals(moment: int) -> None:
            transfer([*(number for exchange in arrivals[moment] for number in arriving.pop(exchange.id)), *reclaimed])
            reclaimed.clear()

        start_receives(BEFORE_ALL_STEPS)
        for moment, step in enumerate(program.steps):
            await_arrivals(moment)
            if not isinstance(step, Exchange):
                steps.append(self._computation(worker, binding, step, len(steps)))
                continue
            leaving[step.id] = [
                number
                for piece in step.sent
                for number in self._add(binding.operand(piece.place), piece.size, piece.targets[position], is_sent=True)
            ]
            start_receives(moment)
            reclaimed += [number for earlier in step.reclaims for number in leaving.pop(earlier)]
        await_arrivals(len(program.steps))
        return steps

    def _add(self, place: native.Operand, size: int, worker: int, is_sent: bool) -> range:
        """The numbers of a piece's messages. Two ranks start theirs in the same order, so one tag serves all."""
        first = len(self._messages)
        for span in message_spans(size):
            part = native.Operand(place.base, place.offset + span.start)
            self._messages.append(Message(part, len(span), self._ranks[worker], is_sent))
        return range(first, len(self._messages))
