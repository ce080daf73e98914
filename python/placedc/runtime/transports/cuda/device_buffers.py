"""An input, output or state of a plan that has a GPU. The caller's arrays may be on the host or on any GPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from placedc.plan.manifest import PlacedTensor
from placedc.runtime.buffers import Buffer
from placedc.runtime.io_buffers import IoBuffers, ShardBuffer
from placedc.runtime.transports.cuda.blas import OPERAND_ALIGNMENT
from placedc.runtime.transports.cuda.dlpack import DeviceArray, can_make, empty_like, gpu_of

if TYPE_CHECKING:
    from placedc.runtime.transports.cuda.machine import CudaMachine

# From this size on, kernels use the caller's memory. A graph holds addresses, and below it a copy is far cheaper than
# another graph.
IN_PLACE_BYTES = 1 << 20


class DeviceBuffers(IoBuffers):
    """On a cuda placement, a shard's buffer is on its rank's GPU, and `own` is the copy that goes to and from there."""

    def __init__(self, tensor: PlacedTensor, is_written: bool, machine: "CudaMachine") -> None:
        self._machine, self._is_state = machine, tensor.name in machine.manifest.states
        self._gpus = machine.gpu_of_rank if tensor.layout.placement.device == "cuda" else {}
        super().__init__(tensor, is_written, False, machine.world)
        self.is_prepared = True
        self._target: DeviceArray | None = None  # the caller's array that the result is for
        self._wanted = self._distinct  # the shards that `fetch` brings
        self._is_output = False

    def resize(self, tensor: PlacedTensor) -> None:
        super().resize(tensor)
        self._is_direct &= bool(self._gpus)
        self.whole = None

    def write(self, value: Any) -> None:
        if isinstance(value, DeviceArray) and self._is_direct and value.is_dense:
            for shard in self._shards:
                if not self._use_in_place(shard, value):
                    gpu = self._gpus[shard.rank]
                    gpu.copy((gpu, shard.home), (value.gpu, value.address + shard.start), shard.own.nbytes)
            return
        super().write(value.read() if isinstance(value, DeviceArray) else value)
        for shard in self._shards if self._gpus else ():
            shard.buffer.pointer.value = shard.home
            self._gpus[shard.rank].upload(shard.home, shard.own)
        if self._is_state:
            self._machine.synchronize()

    def prepare(self, inputs: Sequence[Any], sharded: bool) -> None:
        """An output that the plan leaves on a GPU stays on one, if the library of an argument there can make it."""
        self._is_output, self._wanted, self._target = True, self._shards if sharded else self._distinct, None
        models = [x for x in inputs if isinstance(x, DeviceArray) and can_make(x.owner, self.dtype)]
        if models and not sharded and self.layout.placement.device == "cuda":
            self._target = self._borrowed(empty_like(models[0].owner, self.shape, self.dtype), models[0].gpu.ordinal)
        for shard in self._distinct:
            shard.buffer.pointer.value = shard.home
            if self._target and self._reaches(self._target):
                self._use_in_place(shard, self._target)

    def fetch(self) -> None:
        """Starts to copy the result to the caller's array, or else to the host."""
        for shard in self._wanted if self._gpus else ():
            gpu, target = self._gpus[shard.rank], self._target
            if not (target and self._reaches(target)):
                gpu.download(shard.own, shard.home)
            elif shard.buffer.address == shard.home:
                gpu.copy((target.gpu, target.address + shard.start), (gpu, shard.home), shard.own.nbytes)

    def read(self) -> Any:
        if not self._is_output:  # the schedule fetches those
            self.fetch()
            self._machine.synchronize()
        target, self._target = self._target, None
        if target is None:
            return super().read()
        if not self._reaches(target):
            target.copy_(super().read())
        return target.owner

    def copy_to(self, given: Any, accepted: Any) -> None:
        self._target = accepted if isinstance(accepted, DeviceArray) else None
        if self._target:
            self.read()
        else:
            super().copy_to(given, accepted)

    def overlap(self, a: Any, b: Any) -> bool:
        if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return max(a.span.start, b.span.start) < min(a.span.stop, b.span.stop)
        return super().overlap(a, b)

    def _reaches(self, array: DeviceArray) -> bool:
        """Whether a result gets there without going by the host, which is where processes gather it."""
        return self._is_direct and array.is_dense and not self._world.job

    def _use_in_place(self, shard: ShardBuffer, array: DeviceArray) -> bool:
        address = array.address + shard.start
        fits = (
            array.gpu is self._gpus[shard.rank]
            and shard.own.nbytes >= IN_PLACE_BYTES
            and not address % OPERAND_ALIGNMENT
        )
        shard.buffer.pointer.value = address if fits else shard.home
        return fits

    def _borrowed(self, owner: Any, ordinal: int) -> DeviceArray:
        array = DeviceArray(owner, self._machine.open(ordinal))
        if len(self._machine.gpus) > 1:  # only its own GPU has been told to wait for its owner
            array.gpu.synchronize()
        return array

    def _sharers(self, rank: int) -> object:
        return self._gpus.get(rank), super()._sharers(rank)

    def _allocate(self, rank: int) -> tuple[np.ndarray, Buffer]:
        own, on_host = super()._allocate(rank)
        if (gpu := self._gpus.get(rank)) and not self._is_state:  # which seldom comes to the host
            own = gpu.allocate_pinned(own.nbytes).view(own.dtype).reshape(own.shape)
        return own, gpu.allocate(own.nbytes) if gpu else on_host

    def _view(self, value: Any) -> Any:
        return super()._view(value) if (ordinal := gpu_of(value)) is None else self._borrowed(value, ordinal)
