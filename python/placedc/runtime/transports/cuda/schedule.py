"""Runs an entry on this process's GPUs and cpus: first by issuing its actions, and later by replaying graphs."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from placedc.plan.program import Program
from placedc.runtime.buffers import Binding
from placedc.runtime.transports.cuda.device_buffers import DeviceBuffers
from placedc.runtime.transports.cuda.graphs import Action, GpuWork, in_graphs, in_segment_graphs
from placedc.runtime.transports.cuda.library import CudaError
from placedc.runtime.transports.cuda.order import Order

if TYPE_CHECKING:
    from placedc.runtime.transports.cuda.machine import CudaMachine

Key = tuple[tuple[int, ...], ...]  # what a graph holds that can change: the sizes of pieces, and the ports' addresses
MAX_GRAPHS = 128  # none is ever dropped, so that no pattern of calls can make each of them capture one
MAX_IN_PLACE_GRAPHS = 16
STEP_BYTES = 8 << 20  # that a GPU copies in about the time in which Python issues one step


class CudaSchedule:
    def __init__(
        self,
        programs: Sequence[Program],
        bindings: Sequence[Binding],
        inputs: Sequence[DeviceBuffers],
        outputs: Sequence[DeviceBuffers],
        machine: "CudaMachine",
    ) -> None:
        self._machine, self._inputs, self._outputs = machine, inputs, outputs
        self._order = order = Order(programs, bindings, machine)
        self._tables = [(x.buffers["size"][0], x.program.sizes) for x in bindings if x.program.sizes]
        # A piece may be moved at more than its live size. And NCCL needs all processes to capture in the same call.
        may_lend = not (order.piece_sizes.vary or machine.uses_nccl)
        self._lenders = [port for port in (*inputs, *outputs) if may_lend and port.may_lend]
        self._early = [*inputs, *self._lenders]  # whose arrays the first action may touch
        self._most_copied = STEP_BYTES * sum(len(binding.program.steps) for binding in bindings)
        self._issued = [self._watched(action) for action in order.actions]
        self._replays: dict[Key, Sequence[Action]] = {}
        self._recent: list[Key] = []  # of arrays that were lent, and have no graph
        self._has_run, self._in_place_graphs = False, 0
        self._context = next(iter(machine.gpus.values()), nullcontext())

    def resize(self, sizes: Mapping[str, int]) -> None:
        for table, names in self._tables:
            values = np.array([sizes[name] for name in names], np.int64)
            if gpu := getattr(table, "gpu", None):
                gpu.upload(table.address, values)
            else:
                table.array.view(np.int64)[:] = values
        if self._order.piece_sizes.vary:
            self._order.piece_sizes.resize(sizes)

    def run(self, may_cancel: bool) -> str | None:
        """Returns when the GPUs are done, so that the caller may use its arrays on any stream."""
        machine, failure = self._machine, None
        with self._context:  # entering it again within costs no call of the driver
            try:
                actions = self._choose()
                machine.wait_for_callers(self._early)
                for port in self._inputs:
                    port.stage()
                for action in actions:
                    message = action()
                    failure = failure or message
                for port in self._outputs:
                    port.make_result()
                machine.wait_for_callers(self._outputs)
                for port in self._outputs:
                    port.fetch()
            except BaseException:
                if not machine.nccl:  # what that has under way may never end, and is left for `close` to abort
                    machine.synchronize()  # the GPUs may be using memory that is about to go
                raise
            machine.synchronize()
        return failure or self._order.checks.failure()

    def _choose(self) -> Sequence[Action]:
        """A graph holds addresses. So the caller's arrays get a graph of their own once they come again.

        Until then they are copied, unless that takes longer than issuing the steps.
        """
        key, lent = self._point(in_place=True)
        if key in self._replays:
            return self._replays[key]
        is_first, self._has_run = not self._has_run, True
        if lent and (key not in self._recent or self._in_place_graphs == MAX_IN_PLACE_GRAPHS):
            self._recent = [key, *self._recent[: MAX_IN_PLACE_GRAPHS - 1]]
            if is_first or lent > self._most_copied:
                return self._issued
            key, lent = self._point(in_place=False)
        if key not in self._replays and not is_first and len(self._replays) < MAX_GRAPHS:
            self._replays[key] = self._capture()  # not in the first run, in which libraries set themselves up
            self._in_place_graphs += bool(lent)
        return self._replays.get(key, self._issued)

    def _point(self, in_place: bool) -> tuple[Key, int]:
        """The key for where the ports' buffers then are, and the bytes that are lent."""
        key, lent = [self._order.piece_sizes.buckets], 0
        for port in self._lenders:
            lent += port.point(in_place)
            key.append(port.addresses)
        return tuple(key), lent

    def _capture(self) -> Sequence[Action]:
        if (graphs := self._capture_whole()) is not None:
            return graphs
        return [self._watched(action) for action in in_segment_graphs(self._order.actions)]

    def _capture_whole(self) -> Sequence[Action] | None:
        machine, actions = self._machine, self._order.actions
        try:
            graphs = machine.nccl.watched(partial(in_graphs, actions)) if machine.nccl else in_graphs(actions)
        except CudaError:
            graphs = None
        if machine.uses_nccl and machine.world.job:  # both ends of a transfer are in a graph, or neither is
            return graphs if all(machine.world.job.group.gather(graphs is not None, bool)) else None
        return graphs

    def _watched(self, action: Action) -> Action:
        """Even a kernel's launch can block behind a transfer that never ends."""
        nccl = self._machine.nccl
        return partial(nccl.watched, action) if nccl and isinstance(action, GpuWork) else action
