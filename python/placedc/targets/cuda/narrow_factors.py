"""Multiply on tensor cores where both operands of a GPU's f32 matmul were widened from what 16 bits can hold.

Before:  matmul (cast %x : bf16 -> f32), (cast %w : i8 -> f32) : f32
After:   matmul %x, (cast %w : i8 -> bf16) -> f32

The products are exact either way, and are summed in f32.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, device_of, functions
from placedc.ir.rewrite import before, clean_up
from placedc.ir.types import dtype_of
from placedc.targets.cuda.gemm import is_tiled

if TYPE_CHECKING:
    from placedc.passes.options import Options


def narrow_factors(module: ir.Module, options: "Options") -> None:
    for function in (x for x in functions(module) if device_of(x) == "cuda"):
        for op in body_ops(function):
            if isinstance(op, placed.MatmulOp) and is_tiled(op) and dtype_of(op.lhs) == dtypes.FLOAT32:
                factors = [_before_widening(operand) for operand in op.operands]
                floats = {dtype_of(factor) for factor in factors} - {dtypes.INT8}
                if floats in ({dtypes.BFLOAT16}, {dtypes.FLOAT16}):
                    with before(op):
                        for position, factor in enumerate(factors):
                            op.operands[position] = build.cast(factor, *floats)
    clean_up(module)


def _before_widening(value: ir.Value) -> ir.Value:
    op = build.producer(value)
    return op.inputs[0] if op is not None and build.widens(op) else value
