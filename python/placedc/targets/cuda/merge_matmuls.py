"""Make one matmul of consecutive ones that multiply the same input by different weights, on GPUs.

Before:  %q = add (matmul %x, (transpose %wq)), %bq;  %k = add (matmul %x, (transpose %wk)), %bk
After:   %m = add (matmul %x, (transpose (concat %wq, %wk))), (concat %bq, %bk);  %q = slice %m;  %k = slice %m

What follows each product in the same way, such as a bias or a scale, is merged too. The concatenations cost neither
time nor memory: the runtime loads their weights side by side.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from mlir import ir

from placedc.ir import build
from placedc.ir.build import defining_op, is_cast, producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.markers import pinned
from placedc.ir.quantized import dequantize, format_from
from placedc.ir.rewrite import before, clean_up, copy_op, users
from placedc.ir.types import dtype_of, shape_of, tensor_type
from placedc.sizes import span

if TYPE_CHECKING:
    from placedc.passes.options import Options


def merge_matmuls(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        # Only neighbours, since all the results are then in memory at once.
        ops = [op for op in body_ops(function) if isinstance(op, placed.MatmulOp | placed.ExchangeOp)]
        for run in [list(run) for _, run in itertools.groupby(ops, _partner_key)]:
            if len(run) > 1:
                with before(run[0]):
                    _merge(run)
        clean_up(function)


def _is_weight(value: ir.Value) -> bool:
    op = producer(value)
    return _is_weight(op.inputs[0]) if is_cast(op) else isinstance(op, placed.ParameterOp)


def _blocks_of(weight: ir.Value) -> placed.DequantizeOp | None:
    op = producer(weight)
    return op if isinstance(op, placed.DequantizeOp) and op.dim.value == 1 and _is_weight(op.input) else None


def _weight_of(op: ir.OpView) -> ir.Value | None:
    """The [columns, depth] weight whose transpose, perhaps widened, is the right operand."""
    source = producer(op.rhs) if isinstance(op, placed.MatmulOp) else None
    source = producer(source.inputs[0]) if is_cast(source) else source
    if isinstance(source, placed.TransposeOp) and list(source.order) == [1, 0]:
        return source.input if _is_weight(source.input) or _blocks_of(source.input) else None
    return None


def _partner_key(op: ir.OpView) -> Hashable:
    if (weight := _weight_of(op)) is None:
        return op
    blocks = _blocks_of(weight)
    return op.operands[0], format_from(blocks.format) if blocks else dtype_of(weight), dtype_of(op.result)


def _stacked(weights: Sequence[ir.Value]) -> ir.Value:
    def here(value: ir.Value) -> ir.Value:
        op = defining_op(value)
        return copy_op(op, [here(operand) for operand in op.operands]).result

    if blocks := list(filter(None, map(_blocks_of, weights))):
        return dequantize(_stacked([op.input for op in blocks]), 1, format_from(blocks[0].format))
    return pinned(build.concat([here(weight) for weight in weights], 0))


def _merge(ops: Sequence[ir.OpView]) -> None:
    lhs, rhs = ops[0].operands
    weights = _stacked([weight for op in ops if (weight := _weight_of(op)) is not None])
    shape = (*shape_of(lhs)[:-1], shape_of(weights)[0])

    def like(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.Value:
        return copy_op(op, operands, [tensor_type(shape, dtype_of(op.result))]).result

    merged = like(ops[0], [lhs, build.cast(build.transpose(weights, [1, 0]), dtype_of(rhs))])
    while followers := _followers(ops):
        vectors = [_vector_of(op, earlier.result) for op, earlier in zip(followers, ops, strict=True)]
        stack = [x for x in vectors if x is not None]
        term = build.broadcast(_stacked(stack), shape, [len(shape) - 1]) if stack else merged
        merged = like(followers[0], [merged if x == ops[0].result else term for x in followers[0].operands])
        ops = followers
    ends = itertools.accumulate((shape_of(op.result)[-1] for op in ops), initial=0)
    for op, (start, stop) in zip(ops, itertools.pairwise(ends), strict=True):
        op.result.replace_all_uses_with(build.slice_(merged, len(shape) - 1, span(start, stop)))


def _vector_of(op: ir.OpView, value: ir.Value) -> ir.Value | None:
    """If the op's other operand has a weight for each column: those weights."""
    others = [producer(operand) for operand in op.operands if operand != value]
    if len(others) != 1 or not isinstance(other := others[0], placed.BroadcastOp):
        return None
    return other.input if list(other.dims) == [len(shape_of(value)) - 1] and _is_weight(other.input) else None


def _followers(ops: Sequence[ir.OpView]) -> list[ir.OpView]:
    """The one user of each op, if all are the same cast, or the same function of a weight for each column."""
    found, kinds = list[ir.OpView](), set[Hashable]()
    for op in ops:
        (user, position), *others = users(op.result) or [(op, 0)]
        if others or user == op or not isinstance(user, placed.ElementwiseOp):
            return []
        if not is_cast(user) and (len(user.inputs) != 2 or _vector_of(user, op.result) is None):
            return []
        found.append(user)
        kinds.add((user.fn.value, position, dtype_of(user.result)))
    return found if len(kinds) == 1 else []
