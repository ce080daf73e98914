"""Compute only the rows of a value that are ever read.

Before:  %y = tanh (matmul %x, %w);  %first = slice %y dim 0
After:   %first = tanh (matmul (slice %x dim 0), %w)

A classifier that reads one token, or a prompt of which only the last position predicts, then skips most of its last
layer. The SBP rules tell where a slice can go: what one rank could compute alone needs nothing of the other rows.
"""

from mlir import ir

from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.factors import Dim, Factor
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, clean_up, copy_op, replace, users
from placedc.ir.rules import factors_of
from placedc.ir.types import dtype_of, shape_of, size_from, size_of, tensor_type
from placedc.passes.options import Options
from placedc.sizes import Positions, estimate, length, span

# Not a scatter, whose indices count from the start of the dimension.
CROSSED = (
    placed.ElementwiseOp,
    placed.ReduceOp,
    placed.MatmulOp,
    placed.AttentionOp,
    placed.GatherOp,
    placed.ReshapeOp,
    placed.TransposeOp,
    placed.BroadcastOp,
)


def hoist_slices(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        # Last first, so that each op's users have already become slices if they can.
        for op in reversed([op for op in body_ops(function) if isinstance(op, CROSSED)]):
            if wanted := _only_slice(op.result):
                _hoist(op, *wanted)
    clean_up(module)


def _only_slice(value: ir.Value) -> tuple[int, Positions] | None:
    """The dimension and the positions, if all users pick the same ones, and at most half."""
    readers = [user for user, _ in users(value)]
    slices = [user for user in readers if isinstance(user, placed.SliceOp) and size_of(user.result)]
    if not readers or len(slices) < len(readers):
        return None
    (dim, picked), *others = {(user.dim.value, _picked(user)) for user in slices}
    return (dim, picked) if not others and 2 * estimate(length(picked)) <= estimate(shape_of(value)[dim]) else None


def _picked(op: placed.SliceOp) -> Positions:
    start, step = size_from(op.start), op.step.value
    return span(start, start + step * shape_of(op.result)[op.dim.value], step)


def _sole_factor(dim: Dim) -> Factor | None:
    factors = [factor for factor in dim if factor.size != 1]
    return factors[0] if len(factors) == 1 and factors[0].splittable else None


def _hoist(op: ir.OpView, dim: int, picked: Positions) -> None:
    factors = factors_of(op)
    factor = _sole_factor(factors.result[dim])
    holders = {n: d for n, dims in enumerate(factors.operands) for d, each in enumerate(dims) if factor in each}
    if factor is None or any(_sole_factor(factors.operands[n][d]) != factor for n, d in holders.items()):
        return
    if isinstance(op, placed.MatmulOp) and 1 in holders:  # a part of a weight could not be stored packed
        return
    with before(op):
        operands = [build.slice_(x, holders[n], picked) if n in holders else x for n, x in enumerate(op.operands)]
        shape = build.resized(shape_of(op.result), dim, length(picked))
        part = copy_op(op, operands, [tensor_type(shape, dtype_of(op.result))]).result
    for user, _ in users(op.result):
        replace(user, part)
    op.operation.erase()
