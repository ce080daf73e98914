"""What a GPU kernel's generator works with."""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, gpu

from placedc.codegen import elements
from placedc.codegen.buffer import Buffer
from placedc.codegen.nest import Nest
from placedc.codegen.register import Register, integer_type
from placedc.dtypes import BOOL, DType
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.kernels import body_of
from placedc.ir.source import current_location
from placedc.ir.types import dtype_of
from placedc.targets.cuda.buffer import DeviceBuffer, memory_type
from placedc.targets.cuda.target import VECTOR_BYTES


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
        self.blocks = self.threads = 0
        self.resident_blocks: int | None = None  # that a multiprocessor's registers must hold; else ptxas chooses

    def launch(self, blocks: int, threads: int) -> tuple[Index, Index]:
        """Sets the grid, and gives the block's number in it and the thread's in the block."""
        self.blocks, self.threads = blocks, threads

        def number(op: type, count: int) -> Index:
            value = op(gpu.Dimension.x, upper_bound=ir.IntegerAttr.get(ir.IndexType.get(), count)).result
            return self.nest.bind(Register(value).convert(arith.index_cast, integer_type()), count)

        return number(gpu.BlockIdOp, blocks), number(gpu.ThreadIdOp, threads)

    def shared(self, size: int, dtype: DType) -> Buffer:
        space = ir.Attribute.parse("#gpu.address_space<workgroup>")
        memory = ir.MemRefType.get([size], memory_type(dtype), memory_space=space)
        return DeviceBuffer(self.nest, self._block.add_argument(memory, current_location()), dtype)

    def clamped(self, index: Index, count: int) -> tuple[Index, Register]:
        """`index`, or the last of `count` where it is past them, and whether it was not."""
        if index.bounds[1] < count:  # LLVM cannot tell, in a loop whose bounds are read from memory
            return index, elements.number(1, BOOL, index.lanes)
        value = self.nest.compute(index)
        return self.nest.bind(value.at_most(count - 1), count), value < count
