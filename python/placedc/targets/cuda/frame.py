"""What a GPU kernel's generator works with."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack

from mlir import ir
from mlir.dialects import arith, gpu, memref, scf

from placedc.arrays import round_up
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer, as_index
from placedc.codegen.nest import Nest
from placedc.codegen.register import Register, integer_type, long
from placedc.dtypes import BOOL, DType
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.kernels import body_of, size_arguments
from placedc.ir.source import current_location
from placedc.ir.types import dtype_of, size_of
from placedc.sizes import Size, is_static, lower, upper
from placedc.targets.cuda.buffer import DeviceBuffer, memory_type
from placedc.targets.cuda.overlap import wait_for_previous, weights_of
from placedc.targets.cuda.target import BUSY_THREADS, STATIC_SHARED_BYTES, VECTOR_BYTES

DYNAMIC_SHARED = "dynamic_shared"  # the symbol of the shared memory that a launch asks for


def _shared_type(size: int, element: ir.Type) -> ir.MemRefType:
    return ir.MemRefType.get([size], element, memory_space=ir.Attribute.parse("#gpu.address_space<workgroup>"))


def declare_dynamic_shared() -> None:
    """Once in each module."""
    memref.GlobalOp(DYNAMIC_SHARED, ir.TypeAttr.get(_shared_type(0, integer_type(8))), alignment=1024)


class Frame:
    """A kernel's buffers, its shared memory, and the grid that it is launched on."""

    def __init__(
        self, kernel: placed.KernelOp, block: ir.Block, alignments: Sequence[int], memories: Sequence[ir.Value] = ()
    ) -> None:
        """The operands are the block's arguments, unless `memories` has them."""
        self.kernel, self.nest, self._block = kernel, Nest(), block
        values = [*body_of(kernel).arguments, *kernel.results]
        self.buffers: dict[ir.Value, Buffer] = {
            value: DeviceBuffer(self.nest, memory, dtype_of(value), alignment=alignment, size=size_of(value))
            for value, memory, alignment in zip(values, memories or block.arguments, alignments, strict=True)
        }
        self._grid_loop = ExitStack()
        self.results = [self.buffers.pop(value) for value in kernel.results]
        self.result = self.results[0]  # for the kinds that have only one
        # Lanes in a vector: a whole access of the narrowest type, unless that takes too many registers.
        self.width = VECTOR_BYTES // max(2, min(dtype_of(value).itemsize for value in values))
        self.weights = set[ir.Value](itertools.compress(values, weights_of(kernel)))
        self._has_waited = False
        self.blocks = self.threads = 0
        self.is_persistent = False  # whether any number of blocks does all the work
        self._static_bytes = self.dynamic_bytes = 0  # of shared memory
        self.resident_blocks: int | None = None  # that a multiprocessor's registers must hold; else ptxas chooses
        for symbol, value in size_arguments(kernel).items():
            self.wait()  # an earlier kernel may have computed the size
            self.nest.sizes[symbol] = self.buffers[value][Index()]

    def launch(self, blocks: Size, threads: int, live: Register | None = None) -> tuple[Index, Index]:
        """Sets the grid, and gives the block's number in it and the thread's in the block.

        A graph holds its grids. So where the number of blocks varies, as many as the GPU holds take turns at being
        them, and all that is emitted from here on is the body of their loop. `live` may say that a call needs fewer.
        """
        self.threads, self.is_persistent = threads, live is not None or not is_static(blocks)
        self.blocks = min(upper(blocks), 2 * BUSY_THREADS // threads) if self.is_persistent else upper(blocks)

        def number(op: type, count: int) -> Register:
            value = op(gpu.Dimension.x, upper_bound=ir.IntegerAttr.get(ir.IndexType.get(), count)).result
            return Register(value).convert(arith.index_cast, integer_type())

        block, thread = number(gpu.BlockIdOp, self.blocks), number(gpu.ThreadIdOp, threads)
        if self.is_persistent:
            block = self._take_turns(block, number(gpu.GridDimOp, self.blocks), self.nest.compute(live or blocks))
        return self.nest.bind(block, blocks), self.nest.bind(thread, threads)

    def _take_turns(self, block: Register, grid: Register, count: Register) -> Register:
        """Every other turn is dealt in reverse, which evens out tasks that come longest first."""
        loop = scf.ForOp(long(0).value, count.value, grid.value, [block.value])
        self._grid_loop.enter_context(ir.InsertionPoint(loop.body))
        place = Register(loop.inner_iter_args[0])
        number, mirrored = Register(loop.induction_variable) + place, grid - 1 - place
        self._grid_loop.callback(scf.YieldOp, [mirrored.value])
        self._grid_loop.enter_context(ir.InsertionPoint(scf.IfOp((number < count).value).then_block))
        self._grid_loop.callback(self._end_turn)
        return number

    def close(self) -> None:
        """After the generator's last op."""
        self._grid_loop.close()

    def _end_turn(self) -> None:
        if self._static_bytes or self.dynamic_bytes:  # the next turn overwrites them
            gpu.barrier()
        scf.YieldOp([])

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
        return self.overlay(self.dynamic_bytes, size, dtype)

    def overlay(self, start: int, size: int, dtype: DType) -> Buffer:
        """Dynamic shared memory from this byte on, which may also be that of another buffer."""
        whole = memref.get_global(_shared_type(0, integer_type(8)), DYNAMIC_SHARED)
        part = memref.view(_shared_type(size, memory_type(dtype)), whole, as_index(long(start)), [])
        self.dynamic_bytes = max(self.dynamic_bytes, start + round_up(size * dtype.itemsize, VECTOR_BYTES))
        return DeviceBuffer(self.nest, part, dtype)

    def clamped(self, index: Index, count: Size) -> tuple[Index, Register]:
        """`index`, or the last of `count` where it is past them, and whether it was not."""
        if index.is_within(count):  # LLVM cannot tell, in a loop whose bounds are read from memory
            return index, elements.number(1, BOOL, index.lanes)
        value, end = self.nest.compute(index), self.nest.compute(count)
        last = end - 1 if lower(count) else (end - 1).at_least(0)  # there is always room for one
        return self.nest.bind(value.at_most(last), count), value < end
