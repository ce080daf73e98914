"""Global and shared memory. A GPU faults on a misaligned access, so each one states the alignment that it can prove."""

import math
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import memref, vector

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer, as_index
from placedc.codegen.register import Register, shaped
from placedc.codegen.scalars import lane_of
from placedc.dtypes import DType
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.memory import storage_of
from placedc.ir.types import element_type
from placedc.targets.cuda.target import VECTOR_BYTES


def memory_type(dtype: DType) -> ir.Type:
    """Unlike a CPU, a GPU converts to bf16 in one instruction."""
    return element_type(dtype) if dtypes.is_float(dtype) else elements.memory_type(dtype)


def alignments_of(kernel: placed.KernelOp) -> tuple[int, ...]:
    """Of the inputs and the results, in bytes. The runtime aligns whole buffers; an alias may start anywhere in one."""
    return tuple(math.gcd(VECTOR_BYTES, storage_of(value)[1]) for value in (*kernel.inputs, *kernel.results))


def from_lanes(lanes: list[Register]) -> Register:
    return Register(vector.from_elements(shaped(lanes[0].element, len(lanes)), [lane.value for lane in lanes]))


@dataclass(frozen=True)
class DeviceBuffer(Buffer):
    alignment: int = VECTOR_BYTES  # of the first element, in bytes

    def __getitem__(self, offset: Index) -> Register:
        return self.widened(self.stored(offset))

    def stored(self, offset: Index) -> Register:
        """In the type that memory holds. Until it is `widened`, the thread does not wait for it."""
        return self._load(offset)

    def widened(self, loaded: Register) -> Register:
        if dtypes.is_float(self.dtype):
            return loaded.resize(elements.register_type(self.dtype))
        return elements.from_memory(loaded, self.dtype)

    def __setitem__(self, offset: Index, value: Register) -> None:
        is_float = dtypes.is_float(self.dtype)
        stored = value.resize(memory_type(self.dtype)) if is_float else elements.to_memory(value, self.dtype)
        start = self._dense_start(offset) if offset.lanes else offset
        assert start is not None
        indices, store = [as_index(self.nest.compute(start))], (vector if offset.lanes else memref).store
        store(stored.splat(offset.lanes).value, self.memory, indices, alignment=self._alignment_at(start))

    def _alignment_at(self, start: Index) -> int:
        return math.gcd(self.alignment, start.alignment * self.dtype.itemsize)

    def _load(self, offset: Index) -> Register:
        start = self._dense_start(offset) if offset.lanes else None
        if start is not None and not self.nest.mask:
            result, indices = shaped(memory_type(self.dtype), offset.lanes), [as_index(self.nest.compute(start))]
            return Register(vector.load(result, self.memory, indices, alignment=self._alignment_at(start)))
        # Under a mask, a lane that does not want its value reads any that exists.
        address = self._clamped(offset) if self.nest.mask else self.nest.compute(offset)
        if not offset.lanes:
            return self._load_one(address)
        return from_lanes([self._load_one(lane_of(address, lane)) for lane in range(offset.lanes)])

    def _load_one(self, address: Register) -> Register:
        return Register(memref.load(self.memory, [as_index(address)], alignment=self.dtype.itemsize))
