"""A dense array in memory, read and written at offsets from the index algebra."""

import math
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import arith, memref, vector

from placedc.arrays import ALIGNMENT
from placedc.codegen import elements
from placedc.codegen.nest import Nest
from placedc.codegen.register import Register, constant, integer_type, shaped
from placedc.dtypes import DType
from placedc.ir.downcast import downcast
from placedc.ir.index import Index
from placedc.sizes import Size, upper


def buffer_type(size: Size, dtype: DType) -> ir.Type:
    return ir.MemRefType.get([max(upper(size), 1)], elements.memory_type(dtype))


def as_index(offset: Register) -> ir.Value:
    return arith.index_cast(ir.IndexType.get(), offset.value)


@dataclass(frozen=True)
class Buffer:
    nest: Nest
    memory: ir.Value
    dtype: DType
    is_streamed: bool = False  # it is aligned, and whole cache lines of it are written past the caches
    size: Size | None = field(default=None, kw_only=True)  # of the elements that a call has; by default, the type's

    @property
    def type(self) -> ir.MemRefType:
        return downcast(self.memory.type, ir.MemRefType)

    def __getitem__(self, offset: Index) -> Register:
        """A scalar, a dense vector or a gathered one, whichever the offset is."""
        return elements.from_memory(self._load(offset), self.dtype)

    def __setitem__(self, offset: Index, value: Register) -> None:
        """The offset must be a scalar or dense."""
        stored = elements.to_memory(value, self.dtype).splat(offset.lanes)
        start = self._dense_start(offset) if offset.lanes else offset
        assert start is not None
        where = [as_index(self.nest.compute(start))]
        is_whole_lines = offset.lanes and not math.gcd(offset.lanes, start.alignment) * self.dtype.itemsize % ALIGNMENT
        if live := self.nest.live_lanes(offset):
            vector.maskedstore(self.memory, where, live.value, stored.value)
        elif self.is_streamed and is_whole_lines:
            vector.store(stored.value, self.memory, where, nontemporal=True, alignment=ALIGNMENT)
        else:
            (vector if offset.lanes else memref).store(stored.value, self.memory, where)

    def prefetch(self, offset: Register) -> None:
        """Into the second-level cache. Any address will do."""
        memref.prefetch(self.memory, [as_index(offset)], False, 2, True)

    def _clamped(self, offset: Index) -> Register:
        """Some element that exists, for a lane that does not want its value."""
        size, address = self.type.shape[0] if self.size is None else self.size, self.nest.compute(offset)
        return address.at_most(self.nest.compute(size - 1)).at_least(0)

    def _dense_start(self, offset: Index) -> Index | None:
        lane = self.nest.lane_variable(offset)
        return offset - Index.of(lane) if lane and offset.stride(lane) == 1 else None

    def _load(self, offset: Index) -> Register:
        mask, size, element = self.nest.mask_at(offset), self.type.shape[0], elements.memory_type(self.dtype)
        if not offset.lanes:
            address = self._clamped(offset) if mask else self.nest.compute(offset)
            return Register(memref.load(self.memory, [as_index(address)]))
        result = shaped(element, offset.lanes)
        start = self._dense_start(offset)
        if start is not None and not mask:
            return Register(vector.load(result, self.memory, [as_index(self.nest.compute(start))]))
        enabled = (mask or constant(1, integer_type(1), offset.lanes)).value
        zeros = constant(0, element, offset.lanes).value
        if start is not None:
            return Register(
                vector.maskedload(result, self.memory, [as_index(self.nest.compute(start))], enabled, zeros)
            )
        offsets = self.nest.compute(offset).resize(integer_type(32 if size < 2**31 else 64))
        return Register(
            vector.gather(result, self.memory, [as_index(self.nest.compute(0))], offsets.value, enabled, zeros)
        )
