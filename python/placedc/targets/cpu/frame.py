"""What a CPU kernel's generator works with, and what it tells the executor."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import memref

from placedc.arrays import round_up
from placedc.codegen.buffer import Buffer, as_index, buffer_type
from placedc.codegen.register import Register, long
from placedc.dtypes import DType
from placedc.ir.attributes import STREAMED
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index
from placedc.ir.kernels import body_of, size_arguments
from placedc.ir.types import dtype_of, size_of
from placedc.sizes import Size, estimate, is_static, static, upper
from placedc.targets.cpu.emitter import CpuEmitter
from placedc.targets.cpu.nest import CpuNest
from placedc.targets.cpu.target import CpuTarget

# A further thread pays for the cache lines that it makes travel once it has about a microsecond of work.
COST_PER_THREAD = 6000
# The tasks that a kernel declares if its work varies. They are so many that a range of them tells which of how many
# threads has it.
SHARES = 2**32


class Frame:
    """The arguments of a kernel's function: its inputs, its results, a thread's scratch memory and a range of tasks."""

    def __init__(self, kernel: placed.KernelOp, arguments: list[ir.Value], target: CpuTarget) -> None:
        *memories, self._scratch, begin, end = arguments
        inputs, results = memories[: len(kernel.inputs)], memories[len(kernel.inputs) :]
        self.kernel, self.target, self.nest = kernel, target, CpuNest()
        self._begin, self._end = Register(begin), Register(end)
        self.tasks, self.threads = 0, 1  # for the executor: what it shares out, and among how many at most
        self.results = [
            Buffer(self.nest, memory, dtype_of(value), STREAMED in kernel.attributes)
            for value, memory in zip(kernel.results, results, strict=True)
        ]
        self.result = self.results[0]  # for the kinds that have only one
        self.scratch_bytes = 0
        values = body_of(kernel).arguments
        buffers: dict[ir.Value, Buffer] = {
            value: Buffer(self.nest, memory, dtype_of(value), size=size_of(value))
            for value, memory in zip(values, inputs, strict=True)
        }
        self.nest.sizes = {symbol: buffers[value][Index()] for symbol, value in size_arguments(kernel).items()}
        module = downcast(downcast(begin, ir.BlockArgument).owner.owner.parent, ir.Operation)
        self.emitter = CpuEmitter(self.nest, buffers, target, module)

    def scratch(self, size: Size, dtype: DType) -> Buffer:
        memory = memref.view(buffer_type(size, dtype), self._scratch, as_index(long(self.scratch_bytes)), [])
        self.scratch_bytes += round_up(upper(size) * dtype.itemsize)
        return Buffer(self.nest, memory, dtype)

    @contextmanager
    def own_tasks(self, tasks: Size, cost: Size) -> Iterator[tuple[Register, Register]]:
        """The start and the end of this thread's tasks. `cost` is roughly the instructions of all threads."""
        self.threads = max(1, min(upper(tasks), estimate(cost) // COST_PER_THREAD))
        if is_static(tasks, cost):
            self.tasks = static(tasks)
            yield self._begin, self._end
            return
        self.tasks, share, live = SHARES, self._end - self._begin, self.nest.compute(tasks)
        members = (share / 2 + SHARES) / share
        member = (self._begin * members + SHARES // 2) / SHARES
        threads = (self.nest.compute(cost) / COST_PER_THREAD).at_most(members).at_least(1).at_most(live)
        with self.nest.only_if(member < threads):
            yield live * member / threads, live * (member + 1) / threads

    @contextmanager
    def each_task(self, tasks: Size, cost: Size) -> Iterator[Index]:
        with self.own_tasks(tasks, cost) as (begin, end), self.nest.loop(tasks, begin, end) as task:
            yield task

    @contextmanager
    def each_row(self, rows: Size, tasks: Size, cost: Size) -> Iterator[tuple[Index, Register, Register]]:
        """Of rows of `tasks` each: every row that this thread has a part of, and where that part starts and ends."""
        with self.own_tasks(rows * tasks, cost) as (begin, end):
            nest, length = self.nest, self.nest.compute(tasks)
            with nest.loop(rows, begin / length, (end + length - 1) / length) as row:
                skipped = nest.compute(row) * length
                yield row, (begin - skipped).at_least(0), (end - skipped).at_most(length)
