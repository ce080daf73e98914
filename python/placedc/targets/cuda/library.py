"""Decides which matmul kernels are calls of cuBLASLt, and describes those calls."""

import math

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.kernels import body_of, find_op, stored_value
from placedc.ir.types import dtype_of
from placedc.plan.program import Gemm, Matrix
from placedc.sizes import static, static_shape
from placedc.targets.cuda.buffer import alignments_of
from placedc.targets.cuda.epilogue import ALIGNMENT, match_epilogue
from placedc.targets.cuda.gemm import Strided, as_matrices, extents_of, suits_library


def epilogue_inputs(op: placed.MatmulOp, result: ir.Value) -> list[ir.Value] | None:
    """What the library reads to go on from the product to `result`, or None if it has no such epilogue."""
    epilogue = match_epilogue(op, result)
    return None if epilogue is None else [x.source for x in (epilogue.bias, epilogue.addend) if x is not None]


def library_call(kernel: placed.KernelOp) -> Gemm | None:
    """The call that does all that a kernel with a matmul does, if there is one."""
    op, alignments = find_op(kernel, placed.MatmulOp), alignments_of(kernel)
    if not suits_library(op):
        return None
    (lhs, rhs), epilogue = as_matrices(op), match_epilogue(op, stored_value(kernel))
    if lhs is None or rhs is None or epilogue is None:
        return None
    arguments, dtype = list[ir.Value](body_of(kernel).arguments), dtype_of(op.lhs)
    if any(x is not None and x.source not in arguments for x in (lhs, rhs, epilogue.bias, epilogue.addend)):
        return None

    def matrix(x: Strided) -> Matrix:
        operand, offset = arguments.index(x.source), static(x.start) * dtype.itemsize
        batch, row, column = static_shape(x.strides)
        return Matrix(operand, offset, math.gcd(alignments[operand], offset), batch, row, column)

    bias, addend = (None if x is None else matrix(x) for x in (epilogue.bias, epilogue.addend))
    if bias is not None and bias.alignment < ALIGNMENT:
        return None
    names = dtype.name, dtype_of(op.result).name
    batches, rows, depth, columns = static_shape(extents_of(op))
    return Gemm(*names, batches, rows, depth, columns, matrix(lhs), matrix(rhs), bias, addend, epilogue.has_gelu)
