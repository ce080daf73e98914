"""Loops and branches, as `capture/loops.py` records them."""

import itertools

import torch
from mlir import ir

import placedc.frontend.loop_ops  # noqa: F401 (defines the ops)
from placedc.frontend.aten.table import Call, lowers
from placedc.frontend.value import Value
from placedc.ir import build
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.rewrite import before
from placedc.ir.types import dtype_of, shape_of, tensor_type

ours = torch.ops.placedc


@lowers(ours.carry)
def carry(call: Call, first: Value, loop: str, slot: int) -> Value:
    return Value(_carry(first.ir, loop, slot))


@lowers(ours.end_loop)
def end_loop(call: Call, carried: list[Value], nexts: list[Value], is_branch: bool) -> list[Value]:
    start = downcast(defining_op(carried[0].ir), placed.CarryOp)
    loop, body = start.loop.value, _ops_after(start)
    if is_branch:
        _enclose(body, start, len(carried))
    checks = [op for op in body if isinstance(op, placed.CheckOp)]
    for op in checks:  # so that none is made before the loop, which may not run at all
        with before(op):
            running = build.expand(start.result, shape_of(op.condition))
            op.operands[0] = build.elementwise("and", op.condition, running)
    done = start.result
    for slot, value in enumerate(nexts):
        done = placed.CarryNextOp(_type(done), value.ir, done, loop, slot).result
    if checks:  # they are made even if no result is used
        build.check(done, "")
    return [Value(placed.CarriedOp(_type(x.ir), x.ir, done, loop, slot).result) for slot, x in enumerate(carried)]


@lowers(ours.row)
def row(call: Call, x: Value, position: Value) -> Value:
    return Value(build.gather(x.ir, [position.ir]))


@lowers(ours.with_row)
def with_row(call: Call, x: Value, position: Value, value: Value) -> Value:
    return Value(build.scatter("set", x.ir, [position.ir], value.ir))


def _type(like: ir.Value) -> ir.Type:
    return tensor_type(shape_of(like), dtype_of(like))


def _carry(first: ir.Value, loop: str, slot: int) -> ir.Value:
    return placed.CarryOp(_type(first), first, loop, slot).result


def _ops_after(op: ir.OpView) -> list[ir.OpView]:
    ops = [op]
    while (following := ir.InsertionPoint.after(ops[-1]).ref_operation) is not None:
        ops.append(following.opview)
    return ops[1:]


def _enclose(body: list[ir.OpView], start: placed.CarryOp, first_slot: int) -> None:
    """What depends on no slot is computed before a loop. So a branch gets a slot for each activation that it reads."""
    inside = {result for op in (start, *body) for result in op.results}
    slots, entered = itertools.count(first_slot), dict[ir.Value, ir.Value]()
    for op in (op for op in body if not (isinstance(op, placed.CarryOp) and op.loop.value == start.loop.value)):
        for position, x in enumerate(op.operands):
            if x not in inside and not isinstance(producer(x), placed.ParameterOp | placed.ConstantOp):
                if x not in entered:
                    with before(op):
                        entered[x] = _carry(x, start.loop.value, next(slots))
                op.operands[position] = entered[x]
