"""Puts the weights and the states of cpu ranks on their NUMA nodes.

Arenas and folded constants get there by themselves, because a rank's own threads are the first to write to them.
"""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Callable, Mapping

import numpy as np

from placedc.arrays import address_of, reserve, round_up
from placedc.runtime.affinity import Affinity, bound_to
from placedc.runtime.buffers import HOST, Buffer, Memory
from placedc.runtime.capacity import memory_capacity

MPOL_MF_MOVE = 2
PAGES_AT_ONCE = 1 << 16

Stack = tuple[int, ...]  # the numbers of the shards in a buffer


class NodeMemory(Memory):
    def __init__(self, node: int, cores: frozenset[int]) -> None:
        self.node, self._cores = node, cores

    def claim(self, unwritten: np.ndarray) -> None:
        with bound_to(self._cores):
            unwritten.view(np.uint8)[:: mmap.PAGESIZE] = 0

    def copy_in(self, buffers: list[Buffer]) -> None:
        """To one block, in the order in which they lay, so that prefetching still runs from one into the next."""
        buffers = sorted(buffers, key=lambda buffer: buffer.address)
        *starts, total = itertools.accumulate((round_up(buffer.array.nbytes) for buffer in buffers), initial=0)
        with bound_to(self._cores):
            block = reserve(total)
            for buffer, start in zip(buffers, starts, strict=True):
                copy = block[start : start + buffer.array.nbytes]
                copy[:] = buffer.array
                buffer.hold(copy)


def node_memories(affinities: Mapping[int, Affinity]) -> dict[int, NodeMemory]:
    """By rank, for those that have a node. The ranks of a node share its memory."""
    memories = {x.node: NodeMemory(x.node, x.cores) for x in affinities.values() if x.node is not None}
    return {rank: memories[x.node] for rank, x in affinities.items() if x.node is not None}


def place_weights(
    buffers: Mapping[tuple[Memory, Stack], Buffer], shards: dict[int, np.ndarray], bytes_needed: int
) -> None:
    """The first node that reads a weight gets its pages, and each other one a copy, as long as there is room.

    Where pages cannot be moved, the first node gets a copy too, which takes the place of the one in `shards`.
    """
    hosts = dict.fromkeys(memory for memory, _ in buffers if memory is HOST or isinstance(memory, NodeMemory))
    room, homes = (memory_capacity().size - bytes_needed) // 2, dict[Stack, Memory]()
    replaced: dict[int, np.ndarray] = {}
    for memory in (memory for memory in hosts if isinstance(memory, NodeMemory)):
        own = {stack: buffer for (reader, stack), buffer in buffers.items() if reader is memory}
        first = {stack for stack in own if homes.setdefault(stack, memory) is memory}
        moved = {stack for stack in first if move_pages(own[stack].array, memory.node)}
        copied = [stack for stack in own if stack not in moved]
        size = sum(own[stack].array.nbytes for stack in copied)
        # A process that keeps to one node has read its weights while it was bound there.
        if len(hosts) > 1 and size <= room:
            room -= size
            memory.copy_in([own[stack] for stack in copied])
            replaced |= {stack[0]: own[stack].array for stack in first - moved if len(stack) == 1}
    # Shards lie in one block, which is freed only when the last has left it.
    rest = {number: shard for number, shard in shards.items() if number not in replaced}
    if sum(x.nbytes for x in rest.values()) < min(room, sum(x.nbytes for x in replaced.values())):
        replaced |= {number: _copy(shard) for number, shard in rest.items()}
    shards.update(replaced)


def _copy(shard: np.ndarray) -> np.ndarray:
    copy = reserve(shard.nbytes)
    copy[:] = shard
    return copy


def move_pages(array: np.ndarray, node: int) -> bool:
    """False without libnuma, or where a container forbids it. Pages that other processes share stay where they are."""
    if (move := _move_pages()) is None:
        return False
    start, step = address_of(array), mmap.PAGESIZE
    addresses = range(start - start % step, start + array.nbytes, step)
    for first in range(0, len(addresses), PAGES_AT_ONCE):
        part = addresses[first : first + PAGES_AT_ONCE]
        pages = np.arange(part.start, part.stop, step, dtype=np.uintp)
        nodes, statuses = np.full(len(pages), node, np.intc), np.empty(len(pages), np.intc)
        if move(0, len(pages), address_of(pages), address_of(nodes), address_of(statuses), MPOL_MF_MOVE) < 0:
            return False
    return True


@functools.cache
def _move_pages() -> Callable[..., int] | None:
    try:
        function = ctypes.CDLL("libnuma.so.1").move_pages
    except OSError:
        return None
    function.argtypes = ctypes.c_int, ctypes.c_ulong, *[ctypes.c_void_p] * 3, ctypes.c_int
    function.restype = ctypes.c_long
    return function
