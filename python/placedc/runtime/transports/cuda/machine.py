"""A loaded plan that has cuda workers: which rank runs on which of this process's GPUs."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from placedc.compiled import Plan
from placedc.errors import InputError, PlanError
from placedc.plan.manifest import PlacedTensor
from placedc.plan.program import Program
from placedc.runtime.affinity import Threads
from placedc.runtime.buffers import Binding, Memory
from placedc.runtime.io_buffers import IoBuffers
from placedc.runtime.machine import Machine, Tensors
from placedc.runtime.schedule import Schedule
from placedc.runtime.transports.cuda.device_buffers import DeviceBuffers
from placedc.runtime.transports.cuda.driver import Driver
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.kernels import Kernels
from placedc.runtime.transports.cuda.nccl import Nccl
from placedc.runtime.transports.cuda.schedule import CudaSchedule
from placedc.runtime.transports.threads import ThreadTransport
from placedc.runtime.world import World


class CudaMachine(Machine):
    """Each rank has an arena, and each GPU one copy of each weight."""

    def __init__(
        self, plan: Plan, shards: dict[int, np.ndarray], threads: Threads, world: World, driver: Driver, wanted: object
    ) -> None:
        self._driver, self._process, self.gpus = driver, os.getpid(), dict[int, Gpu]()  # by ordinal
        ranks = sorted(worker.rank for worker in plan.manifest.workers if worker.device == "cuda")
        with ExitStack() as self._resources:
            held = list(filter(world.holds, ranks))
            places = {rank: world.place_on_host(rank) for rank in held}
            self.gpu_of_rank = {x: self.open(_ordinal(wanted, x, places[x], driver.gpu_count)) for x in held}
            self.kernels = {gpu: Kernels(gpu, plan) for gpu in self.gpus.values()}
            for gpu, peer in itertools.permutations(self.kernels, 2):
                gpu.connect(peer)
            self.nccl = None
            # The ranks of each NCCL communicator that is yet to be joined. Processes without a GPU know them too.
            self.groups = {tuple(ranks)} if world.job and len(ranks) > 1 else set()
            self.uses_nccl = bool(self.groups)
            if world.job and self.uses_nccl and held:
                self.nccl = Nccl(self.gpu_of_rank[held[0]], tuple(ranks), held[0], world.job.group.wait_until)
                self._resources.callback(self.nccl.close)
            super().__init__(plan, shards, threads, world)
            self._resources = self._resources.pop_all()

    def open(self, ordinal: int) -> Gpu:
        if ordinal not in self.gpus:
            self.gpus[ordinal] = Gpu(self._driver, ordinal)
            self._resources.callback(self.gpus[ordinal].close)
        return self.gpus[ordinal]

    def fold_constants(self) -> None:
        """The first time, it also joins NCCL."""
        if self.world.job and self.groups:
            groups, self.groups = sorted(self.groups), set()
            own = [self.nccl.invitation(ranks) if self.nccl else b"" for ranks in groups]
            invitations = map(max, zip(*self.world.job.group.gather(own, list[bytes]), strict=True))
            if self.nccl:
                self.nccl.join(dict(zip(groups, invitations, strict=True)))
        super().fold_constants()

    def wait_for_callers(self, ports: Iterable[DeviceBuffers]) -> None:
        """Later work on every GPU waits for what the caller has under way on the arrays that these have."""
        for source, stream in {(port.array.gpu, port.array.stream) for port in ports if port.array}:
            if stream is not None and source.is_idle(stream):  # asking is quicker than an event, and mostly enough
                continue
            for gpu in self.gpus.values():
                if stream is not None or gpu is not source:
                    gpu.follow(source, stream)

    def synchronize(self) -> None:
        """With NCCL, that depends on other processes, which may have failed."""
        for gpu in self.gpus.values():
            if self.nccl:
                self.nccl.wait_until(gpu.is_idle)
            else:
                gpu.synchronize()

    def io_buffers(self, tensor: PlacedTensor, is_written: bool, may_borrow: bool = False) -> IoBuffers:
        return DeviceBuffers(tensor, is_written, may_borrow, self)

    def cpu_schedule(self, bindings: Sequence[Binding]) -> Schedule:
        """For programs without commands."""
        assert self.executor
        return Schedule(bindings, ThreadTransport(bindings), self.executor, self._teams)

    def close(self) -> None:
        super().close()
        if os.getpid() == self._process:  # a forked child must not call CUDA
            self._resources.close()

    def _memory(self, worker: int) -> Memory:
        device, rank = self.manifest.workers[worker]
        return super()._memory(worker) if device == "cpu" else self.gpu_of_rank[rank]

    def _schedule(
        self, programs: Sequence[Program], bindings: Sequence[Binding], arguments: Tensors, results: Tensors
    ) -> CudaSchedule:
        inputs, outputs = (
            [x for (role, _), x in tensors.items() if role == wanted and isinstance(x, DeviceBuffers)]
            for tensors, wanted in ((arguments, "input"), (results, "output"))
        )
        return CudaSchedule(programs, bindings, inputs, outputs, self)


def _ordinal(wanted: object, rank: int, place: int, count: int) -> int:
    """By default the ranks on a host take its GPUs in turn."""
    if wanted is None:
        return place % count
    if isinstance(wanted, Sequence) and not isinstance(wanted, str):
        wanted = dict(enumerate(wanted))
    if not isinstance(wanted, Mapping):
        raise InputError(f"`devices` must map cuda ranks to GPUs, as in {{0: 0, 1: 0}}, not be {wanted!r}")
    if not isinstance(wanted.get(rank), int | np.integer):
        raise InputError(f"`devices` must give the number of a GPU for rank {rank}, not {wanted.get(rank)!r}")
    if not 0 <= wanted[rank] < count:
        raise PlanError(f"rank {rank} is to run on GPU {wanted[rank]}, and this machine has GPUs 0 to {count - 1}")
    return int(wanted[rank])
