"""Describes a matmul kernel as a call of cuBLASLt, if it is one."""

import math
from collections.abc import Sequence

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.kernels import body_of, find_op, stored_value
from placedc.ir.types import dtype_of
from placedc.plan.program import Gemm, Matrix
from placedc.targets.cuda.epilogue import ALIGNMENT, match_epilogue
from placedc.targets.cuda.gemm import Strided, as_matrices, extents_of, suits_library


def library_call(kernel: placed.KernelOp, alignments: Sequence[int]) -> Gemm | None:
    if kernel.kind.value != "matmul" or not suits_library(op := find_op(kernel, placed.MatmulOp)):
        return None
    (lhs, rhs), epilogue = as_matrices(op), match_epilogue(op, stored_value(kernel))
    if lhs is None or rhs is None or epilogue is None:
        return None
    arguments, dtype = list[ir.Value](body_of(kernel).arguments), dtype_of(op.lhs)
    if any(x is not None and x.source not in arguments for x in (lhs, rhs, epilogue.bias, epilogue.addend)):
        return None

    def matrix(x: Strided) -> Matrix:
        operand, offset, (batch, row, column) = arguments.index(x.source), x.start * dtype.itemsize, x.strides
        return Matrix(operand, offset, math.gcd(alignments[operand], offset), batch, row, column)

    bias, addend = (None if x is None else matrix(x) for x in (epilogue.bias, epilogue.addend))
    if bias is not None and bias.alignment < ALIGNMENT:
        return None
    names = dtype.name, dtype_of(op.result).name
    return Gemm(*names, *extents_of(op), matrix(lhs), matrix(rhs), bias, addend, epilogue.has_gelu)
