"""The buffers of one input, output or state, and how values get into and out of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from placedc import arrays
from placedc.errors import InputError
from placedc.formatting import tensor_text
from placedc.layout.global_tensor import GlobalTensor, gathered, moved_shards
from placedc.layout.shards import dense_start, shard_index, take_shard
from placedc.plan.manifest import PlacedTensor
from placedc.runtime.buffers import Buffer
from placedc.runtime.world import World

# From this size on, kernels use the caller's memory; below it, a copy is quicker than finding an array's address.
IN_PLACE_BYTES = 32 * 1024
DENSE = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED


@dataclass(slots=True)
class ShardBuffer:
    """A shard. Each call sets the pointer of its buffer: to `home`, or into the caller's array."""

    rank: int
    own: ndarray  # on the host, and the start of `memory`
    buffer: Buffer
    home: int
    memory: ndarray  # for the largest shape
    region: tuple[Any, ...] = ()  # in the whole array
    start: Any = 0  # the same in bytes, or None if the shard is not one run of them


@lru_cache(maxsize=4096)
def _geometry(tensor: PlacedTensor, rank: int) -> tuple[tuple[int, ...], tuple[Any, ...], int | None]:
    where = tensor.layout, tensor.shape, rank
    return tensor.local_shape(rank), shard_index(*where), dense_start(*where, tensor.dtype.itemsize)


class IoBuffers:
    """Ranks that only read can share a replica; ranks that write each have their own."""

    def __init__(self, tensor: PlacedTensor, is_written: bool, may_borrow: bool, world: World) -> None:
        self.tensor, self.name, self.dtype, self.layout = tensor, tensor.name, tensor.dtype, tensor.layout
        self._world, self.is_prepared = world, may_borrow and (tensor.bytes >= IN_PLACE_BYTES or bool(tensor.extents))
        self._may_borrow = self.is_prepared
        self.declared = tensor  # with its extents, whereas `tensor` has the sizes of a call
        self._is_partial = self.layout.combiner is not None
        self.of_rank: dict[int, ShardBuffer] = {}
        shards: dict[object, ShardBuffer] = {}
        for rank in filter(world.holds, self.layout.placement.ranks):
            if (key := rank if is_written else self._sharers(rank)) not in shards:
                own, buffer = self._allocate(rank)
                shards[key] = ShardBuffer(rank, own, buffer, buffer.address, own.reshape(-1))
            self.of_rank[rank] = shards[key]
        self._shards = list(shards.values())
        self._distinct = list({self.layout.part(x.rank): x for x in reversed(self._shards)}.values())
        self.resize(tensor)

    def resize(self, tensor: PlacedTensor) -> None:
        """To the shape that it has in a call. A size that is not known yet counts as its least."""
        if tensor.extents:
            tensor = tensor.sized({symbol.name: symbol.low for symbol in tensor.symbols})
        self.tensor, self.shape, self.layout, self._bytes = tensor, tensor.shape, tensor.layout, tensor.bytes
        for shard in self._shards:
            shape, shard.region, shard.start = _geometry(tensor, shard.rank)
            shard.own, shard.buffer.pointer.value = ndarray(shape, self.dtype, shard.memory), shard.home
        self._result: ndarray | None = None
        self._is_direct = not self._is_partial and all(shard.start is not None for shard in self._shards)
        self._borrows = self._may_borrow and self._is_direct and self._bytes >= IN_PLACE_BYTES
        # The commonest case, in which Python is most of a call's time: one small buffer has the whole value.
        self.whole = self._shards[0].own if len(self._shards) == 1 and not (self._borrows or self._world.job) else None

    def view(self, value: Any) -> Any:
        """The value as an array or a GlobalTensor."""
        try:
            return self._view(value)
        except (BufferError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"`{self.name}` cannot be read: {error}") from None

    def accept(self, value: Any) -> Any:
        """Its view, if it has this tensor's shape and dtype."""
        value = self.view(value)
        if value.shape != self.shape or (value.dtype != self.dtype and value.dtype.newbyteorder("=") != self.dtype):
            wanted, given = (tensor_text(x.shape, x.dtype.name) for x in (self, value))
            what = "shape" if value.shape != self.shape else "dtype"
            raise InputError(f"`{self.name}` has the wrong {what}: the plan was compiled for {wanted}, and got {given}")
        return value

    def write(self, value: Any) -> None:
        """Takes an accepted value, which must last until the call has ended."""
        if self._borrows and type(value) is ndarray and value.dtype.isnative and value.flags.num & DENSE == DENSE:
            address = arrays.address_of(value)
            for shard in self._shards:
                shard.buffer.pointer.value = address + shard.start
            return
        if isinstance(value, GlobalTensor) and value.layout != self.layout:
            value = GlobalTensor(moved_shards(value, self.layout, self._world.job), self.layout, self.shape, self.dtype)
        for shard in self._shards:
            shard.buffer.pointer.value = shard.home
            if isinstance(value, GlobalTensor):
                shard.own[...] = value.to_local(shard.rank)
            else:
                shard.own[...] = take_shard(value, self.layout, shard.rank) if self._is_partial else value[shard.region]

    def prepare(self, inputs: Sequence[Any], sharded: bool) -> None:
        """For an output that `is_prepared`: has the kernels write straight into the array that `read` will give."""
        if not self._borrows:
            return
        self._result, address = (None, 0) if sharded else arrays.empty(self.shape, self.dtype, self._bytes)
        for shard in self._distinct:
            shard.buffer.pointer.value = shard.home if sharded else address + shard.start

    def collect(self, inputs: Sequence[Any], sharded: bool) -> None:
        """In place of `prepare`, for an output whose shape is known only after the run."""

    def read(self) -> Any:
        """A new array with the whole value. Processes read together."""
        whole, self._result = self._result, None
        if whole is None:
            if self._is_partial:
                return gathered(self.read_shards(copy=False), self._world.job)
            whole = np.empty(self.shape, self.dtype)
            for shard in self._distinct:
                whole[shard.region] = shard.own
        if self._world.job:
            self._world.job.fill_in(whole, self.tensor)
        return whole

    def read_shards(self, copy: bool = True) -> GlobalTensor:
        shards = {rank: np.array(shard.own, copy=copy) for rank, shard in self.of_rank.items()}
        job = self._world.job
        return GlobalTensor(shards, self.layout, self.shape, self.dtype, job.communicator if job else None)

    def held_shards(self) -> GlobalTensor:
        """Of a state, on the host, and good until the next call."""
        return self.read_shards(copy=False)

    def copy_to(self, given: Any, accepted: Any) -> None:
        """Overwrites an argument that the model mutates."""
        if arrays.is_torch_tensor(given):
            given.detach().copy_(arrays.numpy_to_torch(self.read()))
        elif isinstance(accepted, ndarray):
            accepted[...] = self.read()
        elif accepted.job and self._world.job:
            for rank, shard in moved_shards(self.read_shards(copy=False), accepted.layout, self._world.job).items():
                accepted.to_local(rank)[...] = shard
        else:
            accepted.copy_(self.read())

    def why_unwritable(self, value: Any) -> str:
        """Empty if the model may change this accepted value in place."""
        return arrays.why_unwritable(value) if isinstance(value, ndarray) else ""

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether two accepted values share memory."""
        return np.shares_memory(a, b) if isinstance(a, ndarray) and isinstance(b, ndarray) else a is b

    def _sharers(self, rank: int) -> object:
        """Equal for the ranks that can read one buffer."""
        return self.layout.part(rank)

    def _allocate(self, rank: int) -> tuple[ndarray, Buffer]:
        own = arrays.reserve(self.tensor.local_bytes(rank)).view(self.dtype)
        return own, Buffer(own)

    def _view(self, value: Any) -> Any:
        if not isinstance(value, GlobalTensor):
            return arrays.as_host_array(value, self.name)
        if value.layout == self.layout and (missing := self.of_rank.keys() - value.local_ranks):
            raise InputError(f"`{self.name}` lacks the shard of rank {min(missing)}")
        return value
