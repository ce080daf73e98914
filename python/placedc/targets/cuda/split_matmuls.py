"""Share out the depth of a GPU's matmul that has too few tiles to keep all multiprocessors busy.

Before:  %y = matmul %x, %w : tensor<128x3072xbf16>, tensor<3072x768xbf16> -> tensor<128x768xbf16>
After:   %parts = matmul ... : tensor<4x128x768xbf16>, tensor<4x768x768xbf16> -> tensor<4x128x768xf32>
         %y = cast (the sum of the four parts)

The parts are added in a fixed order by ordinary ops. So if a norm follows, as in a transformer, they take no launch.
"""

import functools
from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.rewrite import before, clean_up, replace, users
from placedc.ir.types import dtype_of, shape_of, tensor_type
from placedc.sizes import ceil_div, is_static, span
from placedc.targets.cuda.factors import Factor, factors_of
from placedc.targets.cuda.gemm import extents_of, is_tiled, problem_of, suits_library
from placedc.targets.cuda.matvec_tiles import depth_parts
from placedc.targets.cuda.tiling import PART_MULTIPLE, choose_parts

if TYPE_CHECKING:
    from placedc.passes.options import Options

FEW_PARTS = 8  # are added one by one, which a norm may do in each of its passes
NEARBY = 6  # ops between a matmul and a norm


def split_matmuls(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.MatmulOp) and (parts := _count_parts(op)) > 1:
                with before(op):
                    replace(op, _in_parts(op, parts))
        clean_up(function)


def _count_parts(op: placed.MatmulOp) -> int:
    if op.groups is not None or not dtypes.is_float(dtype_of(op.result)) or suits_library(op):
        return 1
    is_fixed = is_static(shape_of(op.lhs)[-1])
    if not is_tiled(op):
        return depth_parts(extents_of(op)) if is_fixed else 1
    # Padding is a view too, where it cuts no vector in two.
    may_pad = all(factor.vector_direction() for factor in factors_of(op))
    free_parts = FEW_PARTS if _is_reduced(op.result, NEARBY) else 1
    return choose_parts(problem_of(op), free_parts, may_pad) if may_pad or is_fixed else 1


def _is_reduced(value: ir.Value, steps: int) -> bool:
    """Whether a kernel that reduces rows of this value comes next anyway."""
    for user, _ in users(value) if steps else ():
        if isinstance(user, placed.ReduceOp) and list(user.dims) == [len(shape_of(value)) - 1]:
            return True
        if isinstance(user, placed.ElementwiseOp | placed.ReshapeOp) and _is_reduced(user.result, steps - 1):
            return True
    return False


def _split(factor: Factor, parts: int) -> ir.Value:
    """With the parts as the first batch dimension."""
    shape = shape_of(factor.value)
    dim = len(shape) - (1 if factor.is_left else 2)
    length = ceil_div(factor.depth, parts * PART_MULTIPLE) * PART_MULTIPLE
    padded = build.pad(factor.narrow, dim, 0, parts * length - factor.depth)
    split = build.reshape(padded, build.resized(shape, dim, parts, length))
    order = [dim, *(other for other in range(len(shape) + 1) if other != dim)]
    return build.cast(build.transpose(split, order), dtype_of(factor.value))


def _in_parts(op: placed.MatmulOp, parts: int) -> ir.Value:
    shape, dtype = shape_of(op.result), dtype_of(op.result)
    factors = (_split(factor, parts) for factor in factors_of(op))
    products = placed.MatmulOp(tensor_type((parts, *shape), dtypes.accumulator(dtype)), *factors).result
    if parts > FEW_PARTS:
        return build.cast(build.reduce("sum", products, [0]), dtype)
    terms = (build.reshape(build.slice_(products, 0, span(part, part + 1)), shape) for part in range(parts))
    return build.cast(functools.reduce(functools.partial(build.elementwise, "add"), terms), dtype)
