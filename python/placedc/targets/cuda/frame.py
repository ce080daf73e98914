"""What a GPU kernel's generator works with."""

import itertools
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, gpu, memref

from placedc.arrays import round_up
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer, as_index
from placedc.codegen.nest import Nest
from placedc.codegen.register import Register, integer_type, long
from placedc.dtypes import BOOL, DType
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.kernels import body_of
from placedc.ir.source import current_location
from placedc.ir.types import dtype_of
from placedc.targets.cuda.buffer import DeviceBuffer, memory_type
from placedc.targets.cuda.overlap import wait_for_previous, weights_of
from placedc.targets.cuda.target import STATIC_SHARED_BYTES, VECTOR_BYTES

DYNAMIC_SHARED = "dynamic_shared"  # the symbol of the shared memory that a launch asks for


def _shared_type(size: int, element: ir.Type) -> ir.MemRefType:
    return ir.MemRefType.get([size], element, memory_space=ir.Attribute.parse("#gpu.address_space<workgroup>"))


def declare_dynamic_shared() -> None:
    """Once in each module."""
    memref.GlobalOp(DYNAMIC_SHARED, _shared_type(0, integer_type(8)), alignment=1024)


class Frame:
    """A kernel's buffers, its shared memory, and the grid that it is launched on."""

    def __init__(self, kernel: placed.KernelOp, block: ir.Block, alignments: Sequence[int]) -> None:
        self.kernel, self.nest, self._block = kernel, Nest(), block
        values = [*body_of(kernel).arguments, *kernel.results]
        self.buffers: dict[ir.Value, Buffer] = {
            value: DeviceBuffer(self.nest, memory, dtype_of(value), alignment=alignment)
            for value, memory, alignment in zip(values, block.arguments, alignments, strict=True)
        }
        self.results = [self.buffers.pop(value) for value in kernel.results]
        self.result = self.results[0]  # for the kinds that have only one
        # Lanes in a vector: a whole access of the narrowest type, unless that takes too many registers.
        self.width = VECTOR_BYTES // max(2, min(dtype_of(value).itemsize for value in values))
        self.weights = set[ir.Value](itertools.compress(values, weights_of(kernel)))
        self._has_waited = False
        self.blocks = self.threads = 0
        self._static_bytes = self.dynamic_bytes = 0  # of shared memory
        self.resident_blocks: int | None = None  # that a multiprocessor's registers must hold; else ptxas chooses

    def launch(self, blocks: int, threads: int) -> tuple[Index, Index]:
        """Sets the grid, and gives the block's number in it and the thread's in the block."""
        self.blocks, self.threads = blocks, threads

        def number(op: type, count: int) -> Index:
            value = op(gpu.Dimension.x, upper_bound=ir.IntegerAttr.get(ir.IndexType.get(), count)).result
            return self.nest.bind(Register(value).convert(arith.index_cast, integer_type()), count)

        return number(gpu.BlockIdOp, blocks), number(gpu.ThreadIdOp, threads)

    def wait(self) -> None:
        """Waits for the earlier kernels. A generator that reads `weights` first calls this, outside all loops and
        conditions. Any other kernel waits at its start.
        """
        if not self._has_waited:
            wait_for_previous()
        self._has_waited = True

    def shared(self, size: int, dtype: DType) -> Buffer:
        memory, needed = _shared_type(size, memory_type(dtype)), round_up(size * dtype.itemsize, VECTOR_BYTES)
        if self._static_bytes + needed <= STATIC_SHARED_BYTES:
            self._static_bytes += needed
            return DeviceBuffer(self.nest, self._block.add_argument(memory, current_location()), dtype)
        whole = memref.get_global(_shared_type(0, integer_type(8)), DYNAMIC_SHARED)
        part = memref.view(memory, whole, as_index(long(self.dynamic_bytes)), [])
        self.dynamic_bytes += needed
        return DeviceBuffer(self.nest, part, dtype)

    def clamped(self, index: Index, count: int) -> tuple[Index, Register]:
        """`index`, or the last of `count` where it is past them, and whether it was not."""
        if index.bounds[1] < count:  # LLVM cannot tell, in a loop whose bounds are read from memory
            return index, elements.number(1, BOOL, index.lanes)
        value = self.nest.compute(index)
        return self.nest.bind(value.at_most(count - 1), count), value < count
