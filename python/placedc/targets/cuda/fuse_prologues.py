"""Have a GPU's kernels compute their small operands themselves, where that takes less time than a launch.

Before:  %n = kernel rows (%x, %gain) { rms norm };  %y = kernel matmul (%n, %w)
After:   %y = kernel matmul (%x, %gain, %w)

Such operands are the few rows of a matmul, the few queries of an attention, and the updates of a scatter. Every block
of a matmul repeats the work, so it takes only cheap arithmetic, and reductions of whole rows. This runs after `fuse`,
so what can be the epilogue of an earlier kernel already is.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeGuard

from mlir import ir

from placedc.ir import build
from placedc.ir.access import is_static_view, reads, view_chain
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, cuda_functions
from placedc.ir.index import Index, Variable, unflatten
from placedc.ir.kernels import body_of, outline, reduces, stored_value, unpack
from placedc.ir.memory import storage_of
from placedc.ir.rewrite import before, clean_up, users
from placedc.ir.types import shape_of, size_of
from placedc.sizes import Size, is_static, upper
from placedc.targets.cuda.gemm import FEW_ROWS, extents_of
from placedc.targets.cuda.split_keys import FEW_QUERIES

if TYPE_CHECKING:
    from placedc.passes.options import Options

MAX_ELEMENTS = 2**15
MAX_OPS = 16  # for each element, in each block of a matmul
_CHEAP = {"add", "sub", "mul", "div", "neg", "cast", "select", "max", "min"}


def fuse_prologues(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        # Read later than it was, a state might have to be copied before it is overwritten.
        states = {value for value, port in arguments_of(function) if port.role == "state"}
        for op in body_ops(function)[::-1]:
            if _is_small(op) and states.isdisjoint(storage_of(x)[0] for x in op.inputs):
                readers = list(_readers(op.result))
                if all(_can_compute(reader, position, op) for reader, position in readers):
                    for reader in dict.fromkeys(reader for reader, _ in readers):
                        _inline(op, reader)
        clean_up(function)


def _is_small(op: ir.OpView) -> TypeGuard[placed.KernelOp]:
    is_rows = isinstance(op, placed.KernelOp) and op.kind.value == "rows" and len(op.results) == 1
    return is_rows and 0 < upper(size_of(op.result)) <= MAX_ELEMENTS


def _readers(value: ir.Value) -> Iterator[tuple[ir.OpView, int]]:
    for user, position in users(value):
        if isinstance(user, placed.AliasOp) and size_of(user.result) == size_of(value):
            yield from _readers(user.result)
        else:
            yield user, position


def _can_compute(reader: ir.OpView, position: int, kernel: placed.KernelOp) -> bool:
    if not isinstance(reader, placed.KernelOp) or reader.kind.value not in ("matmul", "attention", "scatter"):
        return False
    found = users(argument := body_of(reader).arguments[position])
    while len(found) == 1 and is_static_view(view := found[0][0]):
        found = users(view.result)
    if len(found) != 1:
        return False
    ((op, operand),) = found
    if size_of(op.operands[operand]) != size_of(argument):
        return False
    if isinstance(op, placed.MatmulOp):
        batches, rows, depth, columns = extents_of(op)
        is_few = is_static(rows, depth) and batches == 1 and rows <= FEW_ROWS and columns != 1
        is_in_order = all(isinstance(x, placed.ReshapeOp) for x in view_chain(op.lhs).views)
        return operand == 0 and is_few and is_in_order and _suits_matmul(stored_value(kernel), rows, depth)
    if isinstance(op, placed.AttentionOp):
        return operand == 0 and upper(shape_of(op.query)[1]) <= FEW_QUERIES and not reduces(kernel)
    return isinstance(op, placed.ScatterOp) and operand == 1 and not reduces(kernel)


def _suits_matmul(value: ir.Value, rows: Size, depth: Size) -> bool:
    column = Variable(depth)
    pending = [(value, unflatten(Index.of(Variable(rows)) * depth + Index.of(column), shape_of(value)))]
    seen, count = set(pending), 0
    while pending:
        value, position = pending.pop()
        if (op := build.producer(value)) is None:
            continue
        is_for_each = any(column in index.variables for index in position)
        if isinstance(op, placed.ReduceOp):
            if is_for_each or size_of(op.input) != rows * depth or size_of(op.result) != rows:
                return False
        elif isinstance(op, placed.ElementwiseOp):
            count += is_for_each
            if is_for_each and op.fn.value not in _CHEAP:
                return False
        elif len(op.operands) and not is_static_view(op):
            return False
        more = {(read.operand, read.position) for read in reads(op, position)} - seen
        pending += more
        seen |= more
    return count <= MAX_OPS


def _inline(kernel: placed.KernelOp, reader: ir.OpView) -> None:
    assert isinstance(reader, placed.KernelOp)
    with before(reader):
        (value,) = unpack(kernel)
        is_own = [storage_of(x, through_scatters=False)[0] == kernel.result for x in reader.inputs]
        inputs = [build.reshape(value, shape_of(x)) if own else x for x, own in zip(reader.inputs, is_own, strict=True)]
        merged = outline(reader.kind.value, unpack(reader, inputs))
    for old, new in zip(reader.results, merged.results, strict=True):
        old.replace_all_uses_with(new)
    reader.operation.erase()
