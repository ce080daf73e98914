"""Turn each exchange into the commands that a transport carries out.

Before:  %p = exchange 1(%a) {placed.reclaims = [0]};  %b = kernel ...;  %c = kernel (%p)
After:   %p = receive 1 at [0] ... send 1(%a);  await send 0;  %b = kernel ...;
         await receive 1;  %c = kernel (%p);  release 1

A worker waits for pieces only where it first reads them, and releases them after the last read. They arrive in its
inbox, and the receive starts one exchange early. In a plan with a GPU they arrive in the arena, where `plan-memory` has
given them room from their exchange on.
"""

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import RECEIVE_OFFSETS, RECLAIMS
from placedc.ir.dialect import placed
from placedc.ir.functions import functions
from placedc.ir.memory import first_uses, last_uses, most_bytes
from placedc.ir.types import integers_from
from placedc.passes.options import Options
from placedc.plan.exchanges import Exchange, Verb, inbox_offsets, order_commands


def lower_exchanges(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        ops = list(function.entry_block.operations)
        if exchanges := {time: op for time, op in enumerate(ops) if isinstance(op, placed.ExchangeOp)}:
            _lower(function, ops, exchanges)


def _lower(function: func.FuncOp, ops: list[ir.OpView], exchanges: dict[int, placed.ExchangeOp]) -> None:
    first, last = first_uses(function), last_uses(function)
    timings = [
        Exchange(
            id=op.id.value,
            position=time,
            sends=bool(op.pieces),
            reclaims=integers_from(op.attributes[RECLAIMS]) if RECLAIMS in op.attributes else [],
            sizes=[most_bytes(piece) for piece in op.received],
            # The memory of a piece that nothing reads is free at once, so it must have arrived at once.
            needed_at=min((first.get(piece, time + 1) for piece in op.received), default=time + 1),
            last_reads=[last[piece] for piece in op.received],
        )
        for time, op in exchanges.items()
    ]
    by_id = {op.id.value: op for op in exchanges.values()}
    has_inbox = not any(RECEIVE_OFFSETS in op.attributes for op in by_id.values())
    offsets = (
        inbox_offsets(timings)
        if has_inbox
        else {n: integers_from(op.attributes[RECEIVE_OFFSETS]) for n, op in by_id.items()}
    )
    for position, commands in sorted(order_commands(timings, has_inbox).items()):
        for verb, number in commands:
            with ir.InsertionPoint(ops[min(position, len(ops) - 1)]), by_id[number].location:
                _build(verb, by_id[number], offsets[number], has_inbox)
    for op in by_id.values():
        op.operation.erase()


def _build(verb: Verb, exchange: placed.ExchangeOp, offsets: list[int], has_inbox: bool) -> None:
    if verb == "send":
        placed.SendOp(list(exchange.pieces), exchange.id, exchange.targets)
    elif verb == "receive":
        types = [piece.type for piece in exchange.received]
        receive = placed.ReceiveOp(types, exchange.id, exchange.sources, offsets, in_arena=not has_inbox)
        for old, new in zip(exchange.received, receive.received, strict=True):
            old.replace_all_uses_with(new)
    elif verb == "release":
        placed.ReleaseOp(exchange.id)
    else:
        placed.AwaitOp(ir.StringAttr.get(verb.removeprefix("await ")), exchange.id)
