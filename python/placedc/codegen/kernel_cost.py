"""The least that a kernel has to compute and to move: the two sides of its roofline."""

from placedc import dtypes
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.kernels import body_of, stored_values
from placedc.ir.types import bytes_of, dtype_of, shape_of, size_of
from placedc.plan.program import KernelCost
from placedc.sizes import Size, estimate, extent_texts, minimum


def kernel_cost(kernel: placed.KernelOp) -> KernelCost:
    flops: Size = 0
    looks_up = False
    for op in body_of(kernel).operations:
        if isinstance(op, placed.MatmulOp | placed.PackedMatmulOp):
            # In units of f32: an instruction does twice as many products of bf16, and half as many of f64.
            products = size_of(op.result) * shape_of(op.lhs)[-1]
            flops += 2 * products * dtype_of(op.lhs).itemsize // dtypes.FLOAT32.itemsize
        elif isinstance(op, placed.AttentionOp):
            flops += 2 * (size_of(op.query) + size_of(op.result)) * shape_of(op.key)[1]
        elif isinstance(op, placed.AttentionGradientOp):
            # Of all three.
            flops = 2 * (3 * size_of(op.query) + 2 * size_of(op.gradient)) * shape_of(op.key)[1]
        looks_up |= isinstance(op, placed.GatherOp | placed.ScatterOp)
    sizes = [bytes_of(value) for value in (*kernel.inputs, *kernel.results)]
    if looks_up:  # of a table, only as much is touched as there is to pick or to write
        last = defining_op(stored_values(kernel)[0])
        touched = bytes_of(last.updates if isinstance(last, placed.ScatterOp) else kernel.results[0])
        sizes = sizes if flops else [minimum(size, touched) for size in sizes]
    return KernelCost(estimate(flops), list(map(estimate, sizes)), extent_texts(flops, *sizes))
