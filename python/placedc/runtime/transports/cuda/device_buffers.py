"""An input, output or state of a plan that has a GPU. The caller's arrays may be on the host or on any GPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from placedc.arrays import why_unwritable_strides
from placedc.layout import broadcast
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.manifest import PlacedTensor
from placedc.runtime.buffers import Buffer
from placedc.runtime.io_buffers import IoBuffers, ShardBuffer
from placedc.runtime.transports.cuda.blas import OPERAND_ALIGNMENT
from placedc.runtime.transports.cuda.device_arrays import DeviceArray, device_array

if TYPE_CHECKING:
    from placedc.runtime.transports.cuda.machine import CudaMachine

# From this size on, kernels may use the caller's memory. Below it, a copy is far cheaper than another graph.
IN_PLACE_BYTES = 1 << 20


class DeviceBuffers(IoBuffers):
    """On a cuda placement, a shard's buffer is on its rank's GPU, and `own` is the copy that goes to and from there.

    `write` and `prepare` only note the caller's array. The schedule decides whether kernels use it where it lies, and
    has it copied by `stage` and `fetch`.
    """

    def __init__(self, tensor: PlacedTensor, is_written: bool, may_borrow: bool, machine: "CudaMachine") -> None:
        self._machine, self._is_state = machine, tensor.name in machine.manifest.states
        self._gpus = machine.gpu_of_rank if tensor.layout.placement.device == "cuda" else {}
        job, layout = machine.world.job, tensor.layout
        self._is_all_here = not job or (len(layout.placement.ranks) == job.group.size and {*layout.sbp} == {broadcast})
        self._pinned: dict[int, np.ndarray] = {}  # by rank
        super().__init__(tensor, is_written, False, machine.world)
        self.may_lend = may_borrow and bool(self._gpus) and tensor.bytes >= IN_PLACE_BYTES
        self.array: DeviceArray | None = None  # the caller's, that the value comes from or is for
        self._moving: Sequence[ShardBuffer] = ()  # the shards that the schedule is to copy
        self._inputs: Sequence[Any] = ()  # of the call that a result is yet to be made for
        self.is_prepared, self._is_output = True, False

    def resize(self, tensor: PlacedTensor) -> None:
        super().resize(tensor)
        self._is_direct &= bool(self._gpus)
        self.whole, self._is_pinned = None, False

    def write(self, value: Any) -> None:
        self._moving, self.array = self._shards if self._gpus else (), None
        if isinstance(value, DeviceArray):
            if self._is_direct and (dense := value.dense()).is_dense:
                self.array = dense
                return
            value = value.read()
        self._pin()
        super().write(value)
        if self._is_state:
            self.stage()
            self._machine.synchronize()

    def prepare(self, inputs: Sequence[Any], sharded: bool) -> None:
        self._is_output, self.array, self._inputs = True, None, () if sharded else inputs
        self._moving = (self._shards if sharded else self._distinct) if self._gpus else ()
        if self.may_lend:  # others can wait until the GPUs are at work
            self.make_result()

    def make_result(self) -> None:
        """An output that the plan leaves on a GPU stays on one, if the library of an argument there can make it."""
        inputs, self._inputs = self._inputs, ()
        for value in inputs if self.layout.placement.device == "cuda" else ():
            if isinstance(value, DeviceArray) and (made := value.new(self.shape, self.dtype)):
                self.array = made
                break

    def point(self, in_place: bool) -> int:
        """Points the buffers at the caller's array where they can be, or else home. Gives the bytes that are lent."""
        lent, array = 0, self.array if in_place and self._reaches_array else None
        for shard in self._shards:
            shard.buffer.pointer.value = shard.home
        if array is None:
            return 0
        for shard in self._moving:
            address, size = array.address + shard.start, shard.own.nbytes
            if array.gpu is self._gpus[shard.rank] and size >= IN_PLACE_BYTES and not address % OPERAND_ALIGNMENT:
                shard.buffer.pointer.value, lent = address, lent + size
        return lent

    @property
    def addresses(self) -> tuple[int, ...]:
        return tuple([shard.buffer.address for shard in self._shards])

    def stage(self) -> None:
        """Starts to copy an input to the GPUs."""
        array, self.array = self.array, None
        for shard in self._moving:
            if array is None:
                self._gpus[shard.rank].upload(shard.home, shard.own)
            elif shard.buffer.address == shard.home:
                self._gpus[shard.rank].copy(shard.home, array.address + shard.start, shard.own.nbytes)
        self._moving = ()

    def fetch(self) -> None:
        """Starts to copy a result to the caller's array, or else to the host."""
        array = self.array if self._reaches_array else None
        if self._moving and array is None:
            self._pin()
        for shard in self._moving:
            if array is None:
                self._gpus[shard.rank].download(shard.own, shard.home)
            elif shard.buffer.address == shard.home:
                self._gpus[shard.rank].copy(array.address + shard.start, shard.home, shard.own.nbytes)
        self._moving = ()

    def collect(self, inputs: Sequence[Any], sharded: bool) -> None:
        self.prepare(inputs, sharded)
        self.make_result()
        self._fetch_now()

    def read(self) -> Any:
        if not self._is_output:  # the schedule fetches those
            self._moving = self._distinct if self._gpus else ()
            self._fetch_now()
        has_arrived, array, self.array = self._reaches_array, self.array, None
        if array is None:
            return super().read()
        if not has_arrived:
            array.copy_(super().read())
        return array.owner

    def held_shards(self) -> GlobalTensor:
        self._moving = self._shards if self._gpus else ()
        self._fetch_now()
        return super().held_shards()

    def copy_to(self, given: Any, accepted: Any) -> None:
        self.array = accepted if isinstance(accepted, DeviceArray) else None
        if self.array:
            self.read()
            return
        if isinstance(accepted, GlobalTensor) and accepted.job:  # it takes shards, which `read` does not fetch for it
            self._moving = self._shards if self._gpus else ()
            self._fetch_now()
        super().copy_to(given, accepted)

    def why_unwritable(self, value: Any) -> str:
        if isinstance(value, DeviceArray):
            return why_unwritable_strides(value.shape, value.strides)
        return super().why_unwritable(value)

    def overlap(self, a: Any, b: Any) -> bool:
        if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return max(a.span.start, b.span.start) < min(a.span.stop, b.span.stop)
        return super().overlap(a, b)

    @property
    def _reaches_array(self) -> bool:
        """Whether the value need not go by the host, which is where processes gather a result."""
        return self.array is not None and self._is_direct and self.array.is_dense and self._is_all_here

    def _fetch_now(self) -> None:
        self._machine.wait_for_callers([self])
        self.fetch()
        self._machine.synchronize()

    def _pin(self) -> None:
        """Only once a value goes by the host, and only as much as the values so far have needed."""
        if self._is_pinned or self._is_state:  # which seldom comes to the host
            return
        for shard in self._shards if self._gpus else ():
            if shard.rank not in self._pinned or self._pinned[shard.rank].size < shard.own.nbytes:
                size = min(2 * shard.own.nbytes, shard.memory.nbytes)
                self._pinned[shard.rank] = self._gpus[shard.rank].allocate_pinned(size)
            shard.own = np.ndarray(shard.own.shape, self.dtype, self._pinned[shard.rank])
        self._is_pinned = True

    def _sharers(self, rank: int) -> object:
        return self._gpus.get(rank), super()._sharers(rank)

    def _allocate(self, rank: int) -> tuple[np.ndarray, Buffer]:
        own, on_host = super()._allocate(rank)  # which takes no pages until it is used
        return own, self._gpus[rank].allocate(own.nbytes) if rank in self._gpus else on_host

    def _view(self, value: Any) -> Any:
        return device_array(value, self._machine.open) or super()._view(value)
