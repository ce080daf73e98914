"""A loaded plan's memory on the GPUs: one arena for each rank, and one copy of each weight for each GPU."""

from collections.abc import Mapping, Sequence

import numpy as np

from placedc.compiled import Plan
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.plan.program import Program
from placedc.plan.weights import Stored
from placedc.runtime.cuda.devices import Devices
from placedc.runtime.cuda.gpu import DeviceCell, Gpu
from placedc.runtime.cuda.mirror import Mirror
from placedc.runtime.cuda.schedule import CudaSchedule
from placedc.runtime.machine import Machine, Runnable
from placedc.runtime.memory import Addressed
from placedc.runtime.ports import Port
from placedc.runtime.schedule import Binding, Schedule
from placedc.runtime.thread_schedule import ThreadSchedule
from placedc.runtime.world import World


class CudaMachine(Machine):
    def __init__(self, plan: Plan, threads: int, world: World, wanted: object) -> None:
        self.devices, self.mirrors = Devices(world), dict[Port, Mirror]()
        self._copies: list[dict[Gpu, DeviceCell]] = [{} for _ in plan.manifest.shards]
        self._inits: dict[str, Runnable] = {}
        self._is_connected = False
        try:
            self.devices.assign(plan, wanted)
            super().__init__(plan, threads, world)
            # All that can fail for want of memory or of a kernel does so now, before other processes count on this one.
            self._inits = {entry.name: Machine._link_init(self, entry) for entry in plan.manifest.entries}
        except BaseException:
            self.devices.close()
            raise

    def port(self, tensor: PlacedTensor, is_written: bool) -> Port:
        if tensor.layout.placement.device == "cpu":
            return super().port(tensor, is_written)
        gpus = self.devices.of_rank
        # State seldom comes to the host, so it is not worth pinning memory for.
        if gpus and tensor.name not in self.manifest.states:
            port = self.world.port(tensor, is_written, next(iter(gpus.values())).allocate_pinned)
        else:
            port = super().port(tensor, is_written)
        self.mirrors[port] = Mirror(port, gpus)
        return port

    def read_state(self, port: Port) -> np.ndarray:
        if port in self.mirrors:
            self.mirrors[port].download()
            self.devices.synchronize()
        return port.read()

    def write_state(self, port: Port, value: np.ndarray) -> None:
        port.write(value)
        if port in self.mirrors:
            self.mirrors[port].upload()
            self.devices.synchronize()

    def set_weights(self, stored: Stored) -> None:
        if not self._is_connected:
            self.devices.connect()
            self._is_connected = True
        super().set_weights(stored)
        self.devices.synchronize()

    def close(self) -> None:
        super().close()
        self.mirrors, self._inits = {}, {}
        if not self.is_inherited:
            self.devices.close()

    def _link_init(self, entry: Entry) -> Runnable:
        return self._inits[entry.name]

    def _link(self, programs: Sequence[Program], bindings: Mapping[int, Binding]) -> Runnable:
        return CudaSchedule(programs, bindings, self.manifest.workers, self.devices, self.world, self._link_cpus)

    def _link_cpus(self, bindings: Mapping[int, Binding]) -> Schedule:
        assert self._processors is not None
        return ThreadSchedule(bindings, self._processors)

    def _gpu(self, worker: int) -> Gpu:
        return self.devices.of_rank[self.manifest.workers[worker].rank]

    def _allocate(self, worker: int, size: int) -> Addressed:
        return super()._allocate(worker, size) if self._is_cpu(worker) else self._gpu(worker).allocate(size)

    def _init_arena(self, worker: int, init: Program) -> Addressed:
        return self._arenas[worker]

    def _constant(self, worker: int, value: np.ndarray) -> Addressed:
        if self._is_cpu(worker):
            return super()._constant(worker, value)
        cell = self._gpu(worker).allocate(value.nbytes)
        cell.gpu.upload(cell.address, value)
        cell.gpu.synchronize()
        return cell

    def _shard_cell(self, worker: int, number: int) -> Addressed:
        if self._is_cpu(worker):
            return super()._shard_cell(worker, number)
        copies, gpu = self._copies[number], self._gpu(worker)
        if gpu not in copies:
            copies[gpu] = gpu.allocate(self.manifest.shards[number].stored_bytes)
        return copies[gpu]

    def _set_shard(self, number: int, memory: np.ndarray) -> None:
        super()._set_shard(number, memory)
        for gpu, cell in self._copies[number].items():
            gpu.upload(cell.address, memory)

    def _port_cell(self, worker: int, port: Port) -> Addressed:
        cells = port.cells if self._is_cpu(worker) else self.mirrors[port].cells
        return cells[self.manifest.workers[worker].rank]
