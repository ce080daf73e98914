"""A function in the vector dialect for each kernel."""

from collections.abc import Callable

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.codegen.buffer import buffer_type
from placedc.codegen.kernel_cost import kernel_cost
from placedc.codegen.register import integer_type
from placedc.ir.dialect import placed
from placedc.ir.functions import update_type
from placedc.ir.kernels import find_op
from placedc.ir.memory import has_exclusive_buffers
from placedc.ir.types import dtype_of, size_of
from placedc.plan.program import CpuKernel
from placedc.targets.cpu.attention import generate_attention
from placedc.targets.cpu.attention_gradient import generate_attention_gradient
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.integer_matmul import IntegerMatmul
from placedc.targets.cpu.matmul import Matmul
from placedc.targets.cpu.quantize import generate_quantize
from placedc.targets.cpu.rows import generate_rows, generate_scatter, generate_serial
from placedc.targets.cpu.sort import generate_sort
from placedc.targets.cpu.target import CpuTarget


def generate_matmul(frame: Frame) -> None:
    has_blocks = find_op(frame.kernel, placed.PackedMatmulOp).format is not None
    (IntegerMatmul if has_blocks else Matmul)(frame).generate()


_GENERATORS: dict[str, Callable[[Frame], None]] = {
    "rows": generate_rows,
    "matmul": generate_matmul,
    "attention": generate_attention,
    "attention_gradient": generate_attention_gradient,
    "quantize": generate_quantize,
    "scan": generate_serial,
    "sort": generate_sort,
    "scatter": generate_scatter,
}


def generate_kernel(kernel: placed.KernelOp, symbol: str, target: CpuTarget) -> CpuKernel:
    """Adds `func @symbol(inputs..., results..., scratch, first task, end of tasks)` at the insertion point."""
    buffers = [buffer_type(size_of(value), dtype_of(value)) for value in (*kernel.inputs, *kernel.results)]
    buffers.append(buffer_type(0, dtypes.INT8))
    function = func.FuncOp(symbol, ([*buffers, integer_type(), integer_type()], []))
    # Inputs may overlap each other, which is allowed of memory that is only read.
    exclusive = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()} if has_exclusive_buffers(kernel) else {})
    function.arg_attrs = ir.ArrayAttr.get([exclusive] * len(buffers) + [ir.DictAttr.get()] * 2)
    with ir.InsertionPoint(function.add_entry_block()):
        frame = Frame(kernel, list(function.arguments), target)
        _GENERATORS[kernel.kind.value](frame)
        func.ReturnOp([])
    function.arguments[len(buffers) - 1].set_type(buffer_type(frame.scratch_bytes, dtypes.INT8))
    update_type(function)
    return CpuKernel(symbol, frame.tasks, frame.threads, frame.scratch_bytes, kernel_cost(kernel))
