"""Verify that only kernels compute, and that each suits its device.

A function now holds kernels, aliases, exchanges and checks of one byte, and the weights and constants that they read.
No value has a layout. No kernel reads an empty tensor. A CPU's matmuls are packed, and a GPU's are not.
"""

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import CLASS, DEVICE, WORKER_NAMES
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, class_of, device_of, functions, values_by_type, workers_of
from placedc.ir.kernels import IN_MEMORY, kind_for
from placedc.ir.source import SourceError, kind_of
from placedc.ir.types import shape_of, size_of, where_of
from placedc.passes.extents import require_extents
from placedc.passes.options import Options
from placedc.passes.verification import nested_ops, require_declared

_FOREIGN = {
    "cpu": (placed.MatmulOp, placed.KernelOp, placed.AttentionStatisticsOp),
    "cuda": (placed.PackedMatmulOp, placed.QuantizeOp),
}


def verify_local(module: ir.Module, options: Options) -> None:
    require_declared(module, "local")
    require_extents(module)
    for function in functions(module):
        if WORKER_NAMES in module.operation.attributes:
            _require_class(function, [worker.device for worker in workers_of(module)])
        for value in values_by_type(function):
            if where_of(value) is not None:
                raise SourceError(value.location, "a shard has neither a placement nor a layout")
        foreign = _FOREIGN[device_of(function)] if DEVICE in function.attributes else ()
        for op in body_ops(function):
            if isinstance(op, placed.KernelOp):
                _require_kernel(op, foreign)
            elif not isinstance(op, (*IN_MEMORY, placed.AliasOp)):
                raise SourceError(op.location, f"{kind_of(op)} must be in a kernel")
            elif isinstance(op, placed.CheckOp) and shape_of(op.condition):
                raise SourceError(op.location, "a check must be of a scalar")


def _require_class(function: func.FuncOp, devices: list[str]) -> None:
    if CLASS not in function.attributes or DEVICE not in function.attributes:
        raise SourceError(function.location, f"a function must have `{CLASS}` and `{DEVICE}`")
    suitable = {number for number, device in enumerate(devices) if device == device_of(function)}
    if not suitable.issuperset(class_of(function)):
        raise SourceError(function.location, f"its workers must be {device_of(function)} workers of the module")


def _require_kernel(kernel: placed.KernelOp, foreign: tuple[type, ...]) -> None:
    if not all(map(size_of, kernel.inputs)):
        raise SourceError(kernel.location, "a kernel cannot read an empty tensor")
    if placed.MatmulOp in foreign and kernel.kind.value == "rows" and len(set(map(size_of, kernel.results))) > 1:
        raise SourceError(kernel.location, "a CPU's rows kernel must have results of one size")
    kinds = set()
    for op in nested_ops(kernel):
        if isinstance(op, (*foreign, *IN_MEMORY)):
            raise SourceError(op.location, f"this device has no kernel that can hold a {kind_of(op)}")
        if isinstance(op, placed.AttentionGradientOp) and placed.PackedMatmulOp in foreign and not len(op.saved):
            raise SourceError(op.location, "a GPU needs what attention saved for its gradient: run save-softmax")
        kinds.add(kind_for(op))
    needed = sorted(kinds - ({"rows", "quantize"} if "matmul" in kinds else {"rows"})) or ["rows"]
    if needed != [{"gemm": "matmul", "combo": "rows"}.get(kernel.kind.value, kernel.kind.value)]:
        raise SourceError(kernel.location, f"a {kernel.kind.value} kernel has the body of {' and '.join(needed)}")
