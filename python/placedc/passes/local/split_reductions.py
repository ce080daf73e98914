"""Do a long reduction with few results in two steps, so that threads can share the first.

Before:  %s = reduce sum %x over [0, 1] : tensor<1000x1000> -> tensor<>
After:   %r = reduce sum %x over [1] -> tensor<1000>;  %s = reduce sum %r over [0]

A GPU has far more threads to fill. It also splits long columns, and takes as many steps as it needs.
"""

import math
from typing import TypeGuard

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, is_on_gpu
from placedc.ir.markers import pin
from placedc.ir.rewrite import before, replace
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.passes.options import Options
from placedc.sizes import estimate, span
from placedc.targets.cuda.partial_reductions import in_steps

FEW_RESULTS = 16
LONG = 2**17  # elements, which keep a second thread busy for longer than it takes to start
BLOCK = 2**12


def split_reductions(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        for op in body_ops(function):
            if is_on_gpu(function):
                with before(op):
                    if isinstance(op, placed.ReduceOp) and (total := in_steps(op)) is not None:
                        replace(op, total)
            # A 16-bit result between the steps would be rounded.
            elif is_lopsided(op, op) and dtypes.accumulator(dtype_of(op.result)) == dtype_of(op.result):
                with before(op):
                    replace(op, _in_two_steps(op.combiner.value, op.input, list(op.dims)))


def is_lopsided(op: ir.OpView, root: ir.OpView) -> TypeGuard[placed.ReduceOp]:
    """Whether a kernel that stores the result of `root` has too few tasks for the reduction `op`."""
    is_long = isinstance(op, placed.ReduceOp) and estimate(size_of(op.input)) >= LONG
    return is_long and estimate(size_of(root.result)) < FEW_RESULTS


def _in_two_steps(combiner: str, x: ir.Value, dims: list[int]) -> ir.Value:
    shape = shape_of(x)
    lengths = [estimate(shape[dim]) for dim in dims]
    cut = next((n for n in range(1, len(dims)) if math.prod(lengths[:n]) >= FEW_RESULTS), None)
    if cut is not None:
        return build.reduce(combiner, build.reduce(combiner, x, dims[cut:]), dims[:cut])
    dim = dims[-1]
    blocks = lengths[-1] // BLOCK
    if not blocks:
        return build.reduce(combiner, x, dims)
    block, rest = divmod(shape[dim], blocks)
    whole = build.reshape(build.slice_(x, dim, span(0, blocks * block)), build.resized(shape, dim, blocks, block))
    partials = build.reduce(combiner, whole, [dim + 1])
    if not rest:
        return build.reduce(combiner, partials, dims)
    # What is left goes to the first blocks, an element to each. A second kernel that read it would need `x` stored.
    left = build.slice_(x, dim, span(blocks * block, shape[dim]))
    left = build.pad(left, dim, 0, blocks - rest, dtypes.identity(combiner, dtype_of(x)))
    partials = build.elementwise(build.COMBINERS[combiner], partials, left)
    total = build.reduce(combiner, partials, dims)
    pin(partials)
    return total
