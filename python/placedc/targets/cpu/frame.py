"""What a CPU kernel's generator works with, and what it tells the executor."""

from typing import NamedTuple

from mlir import ir
from mlir.dialects import memref

from placedc.arrays import round_up
from placedc.codegen.buffer import Buffer, as_index, buffer_type
from placedc.codegen.nest import Nest
from placedc.codegen.register import Register, long
from placedc.dtypes import DType
from placedc.ir.attributes import STREAMED
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index
from placedc.ir.kernels import body_of, size_arguments
from placedc.ir.types import dtype_of
from placedc.targets.cpu.emitter import CpuEmitter
from placedc.targets.cpu.target import CpuTarget


class Work(NamedTuple):
    tasks: int  # which threads share out; a call of the kernel does a range of them
    cost: float  # roughly, the instructions of all of them


class Frame:
    """The arguments of a kernel's function: its inputs, its results, a thread's scratch memory and a range of tasks."""

    def __init__(self, kernel: placed.KernelOp, arguments: list[ir.Value], target: CpuTarget) -> None:
        *memories, self._scratch, begin, end = arguments
        inputs, results = memories[: len(kernel.inputs)], memories[len(kernel.inputs) :]
        self.kernel, self.target, self.nest = kernel, target, Nest()
        self.begin, self.end = Register(begin), Register(end)
        self.results = [
            Buffer(self.nest, memory, dtype_of(value), STREAMED in kernel.attributes)
            for value, memory in zip(kernel.results, results, strict=True)
        ]
        self.result = self.results[0]  # for the kinds that have only one
        self.scratch_bytes = 0
        values = body_of(kernel).arguments
        buffers: dict[ir.Value, Buffer] = {
            value: Buffer(self.nest, memory, dtype_of(value)) for value, memory in zip(values, inputs, strict=True)
        }
        self.nest.sizes = {symbol: buffers[value][Index()] for symbol, value in size_arguments(kernel).items()}
        module = downcast(downcast(begin, ir.BlockArgument).owner.owner.parent, ir.Operation)
        self.emitter = CpuEmitter(self.nest, buffers, target, module)

    def scratch(self, size: int, dtype: DType) -> Buffer:
        memory = memref.view(buffer_type(size, dtype), self._scratch, as_index(long(self.scratch_bytes)), [])
        self.scratch_bytes += round_up(size * dtype.itemsize)
        return Buffer(self.nest, memory, dtype)
