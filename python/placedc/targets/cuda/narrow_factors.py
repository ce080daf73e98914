"""Widen the operands of a GPU's matmul last, and no further than the kernel needs.

Before:  matmul (cast %x : bf16 -> f32), (transpose (cast %w : i8 -> f32)) : f32
After:   matmul %x, (cast (transpose %w) : i8 -> bf16) -> f32

Kernels widen int8 and f16 as they read them. Where 16 bits can hold both operands, tensor cores multiply them. The
products are exact either way, and are summed in f32. Many rows and dequantised blocks are both rounded to bf16.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import views_from_memory
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.rewrite import before, clean_up
from placedc.ir.types import dtype_of, shape_of
from placedc.targets.cuda.gemm import is_tiled
from placedc.targets.cuda.quantized_runs import quantized_runs

if TYPE_CHECKING:
    from placedc.passes.options import Options


def narrow_factors(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.MatmulOp) and dtype_of(op.lhs) == dtypes.FLOAT32:
                with before(op):
                    _narrow(op)
        clean_up(function)


def _narrow(op: placed.MatmulOp) -> None:
    if is_tiled(op) and quantized_runs(op.rhs, len(shape_of(op.rhs)) - 2):
        op.operands[0], op.operands[1] = _rounded(op.lhs), build.cast(op.rhs, dtypes.BFLOAT16)
        return
    factors = [_before_widening(operand) for operand in (op.lhs, op.rhs)]
    floats = {dtype_of(factor) for factor in factors} - {dtypes.INT8}
    is_narrow = is_tiled(op) and floats in ({dtypes.BFLOAT16}, {dtypes.FLOAT16})
    for position, factor in enumerate(factors):
        if is_narrow or dtype_of(factor) in (dtypes.INT8, dtypes.FLOAT16):
            op.operands[position] = build.cast(factor, next(iter(floats)) if is_narrow else dtypes.FLOAT32)


def _rounded(value: ir.Value) -> ir.Value:
    """Ahead of its views, so that a convolution stores no patches."""
    chain = views_from_memory(_before_widening(value))
    return chain.applied_to(build.cast(chain.source, dtypes.BFLOAT16))


def _before_widening(value: ir.Value) -> ir.Value:
    chain = views_from_memory(value)
    op = build.producer(chain.source)
    return chain.applied_to(op.inputs[0]) if op is not None and build.widens(op) else value
