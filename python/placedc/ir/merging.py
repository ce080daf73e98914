"""Putting one kernel in the place of several."""

from collections.abc import Sequence
from typing import TypeGuard

from mlir import ir

from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.kernels import empty_kernel, unpack
from placedc.ir.memory import storage_of
from placedc.ir.rewrite import before, users
from placedc.ir.types import shape_of

NO_WORK = (placed.AliasOp, placed.ParameterOp, placed.FoldedOp, placed.PerWorkerOp)


def is_rows(op: ir.OpView) -> TypeGuard[placed.KernelOp]:
    return isinstance(op, placed.KernelOp) and op.kind.value == "rows"


def final_users(value: ir.Value) -> list[ir.OpView]:
    """The ops that use the value or an alias of it."""
    readers = (user for user, _ in users(value))
    return [x for user in readers for x in (final_users(user.result) if isinstance(user, placed.AliasOp) else [user])]


def is_sent(value: ir.Value) -> bool:
    return any(isinstance(user, placed.ExchangeOp) for user in final_users(value))


def joined(first: placed.KernelOp, second: placed.KernelOp) -> placed.KernelOp:
    """A rows kernel with the results of both. The second may read those of the first, but only whole."""
    outside = (x for x in (*first.inputs, *second.inputs) if storage_of(x)[0] not in set(first.results))
    inputs, results = list(dict.fromkeys(outside)), [*first.results, *second.results]
    merged, block = empty_kernel("rows", inputs, results)
    inner: dict[ir.Value, ir.Value] = dict(zip(inputs, block.arguments, strict=True))
    with ir.InsertionPoint(block):
        for kernel in (first, second):
            given = [
                inner[x] if x in inner else build.reshape(inner[storage_of(x)[0]], shape_of(x)) for x in kernel.inputs
            ]
            inner.update(zip(kernel.results, unpack(kernel, given), strict=True))
        placed.YieldOp([inner[x] for x in results])
    return merged


def substitute(new: placed.KernelOp, old: Sequence[placed.KernelOp]) -> None:
    """`new` has the results of all the old kernels, in order."""
    for value, result in zip([x for kernel in old for x in kernel.results], new.results, strict=True):
        value.replace_all_uses_with(result)
    for kernel in reversed(old):
        kernel.operation.erase()
    for result in new.results:
        move_aliases_after(result)


def move_aliases_after(value: ir.Value) -> None:
    for user, _ in users(value):
        if isinstance(user, placed.AliasOp):
            user.operation.move_after(build.defining_op(value).operation)
            move_aliases_after(user.result)


def drop_unused_results(kernel: placed.KernelOp) -> None:
    """What one of the joined kernels only handed to the other need not be stored. This leaves a dead kernel."""
    used = [number for number, result in enumerate(kernel.results) if final_users(result)]
    if len(used) in (0, len(kernel.results)):
        return
    with before(kernel):
        lean, block = empty_kernel("rows", list(kernel.inputs), [kernel.results[number] for number in used])
        with ir.InsertionPoint(block):
            stored = unpack(kernel, list(block.arguments))
            placed.YieldOp([stored[number] for number in used])
    for number, result in zip(used, lean.results, strict=True):
        kernel.results[number].replace_all_uses_with(result)
