"""Let a training step compute while its gradients travel.

Before:  %p = exchange (%g0);  %sum = kernel rows (%p);  %g1 = kernel matmul ...;  exchange (%g1)
After:   %p = exchange (%g0);  %g1 = kernel matmul ...;  %sum = kernel rows (%p);  exchange (%g1)

A worker waits for pieces only where it first reads them. So the light ops that read them, such as the sum and the
second half of an all-reduce, are put off until the next exchange, or until real work needs them. Exchanges keep their
order, and memory grows by at most what one of them holds.
"""

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.functions import functions
from placedc.ir.training import settings_of
from placedc.passes.options import Options


def overlap_exchanges(module: ir.Module, options: Options) -> None:
    for function in filter(settings_of, functions(module)):
        late: set[ir.Value] = set()  # pieces under way, and what is made from them
        put_off: list[ir.OpView] = []
        for op in list(function.entry_block.operations):
            is_late, is_exchange = not late.isdisjoint(op.operands), isinstance(op, placed.ExchangeOp)
            if is_late and _can_wait(op):
                put_off.append(op)
                late.update(op.results)
            elif is_late or is_exchange:
                for earlier in put_off:
                    earlier.operation.move_before(op.operation)
                late, put_off = set(op.results if is_exchange else ()), []


def _can_wait(op: ir.OpView) -> bool:
    if isinstance(op, placed.ExchangeOp):
        return bool(op.results)  # one that only sends has another stage waiting for it
    return isinstance(op, placed.AliasOp) or (isinstance(op, placed.KernelOp) and op.kind.value == "rows")
