"""Give every temporary a fixed offset in its worker's arena.

Before:  %a = kernel ...;  %b = kernel (%a);  %c = kernel (%b)
After:   %a {placed.offset = [0]};  %b {placed.offset = [4096]};  %c {placed.offset = [0]}

A value whose size varies has room for its bound, and a call uses the start of that.

Peers read a sent piece where it lies, so it stays until the first exchange by which all of them are done with it. That
exchange `reclaims` the earlier one: it waits for those peers, which by then they rarely make it do. In a plan with
a GPU, pieces are copied instead, and each that is received gets an offset too.
"""

import bisect
import math
from collections import defaultdict
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import func

from placedc.arrays import round_up
from placedc.ir.attributes import ARENA, DEVICE, OFFSET, RECEIVE_OFFSETS, RECLAIMS, STREAMED
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, device_of, entry_of, functions
from placedc.ir.memory import is_scatter, is_temporary, last_uses, most_bytes, set_destination, storage_of
from placedc.ir.types import bytes_of, integer, integers
from placedc.passes.options import Options
from placedc.sizes import lower

# To write a line that a peer has read, a core must first take it back. Past the caches it need not: on an EPYC, that
# made all-reduces of 256 KiB and of 16 MiB a third quicker. Smaller pieces are better off in the caches.
STREAMED_BYTES = 128 * 1024


class Lifetime(NamedTuple):
    first: int
    last: int
    size: int


def plan_memory(module: ir.Module, options: Options) -> None:
    done_by = _retirements(module)
    has_gpu = any(device_of(function) == "cuda" for function in functions(module) if DEVICE in function.attributes)
    for function in functions(module):
        ops = body_ops(function)
        last = last_uses(function)
        _keep_sent(ops, last, done_by[entry_of(function)])
        temporaries = [
            (x, Lifetime(time, last[x], _room(x)))
            for time, op in enumerate(ops)
            for x in op.results
            if is_temporary(x) and not is_scatter(op)
        ]
        exchanges = _exchanges(ops) if has_gpu else []
        runs = {op: _side_by_side(op) for _, op in exchanges}
        pieces = [
            Lifetime(time, max(last[x] for x in run), sum(map(_room, run)))
            for time, op in exchanges
            for run in runs[op]
        ]
        offsets, size = _allocate([*(lifetime for _, lifetime in temporaries), *pieces])
        unused = iter(offsets)
        for value, _ in temporaries:
            set_destination(value, OFFSET, next(unused))
        for _, op in exchanges:
            starts = (accumulate(map(_room, run[:-1]), initial=next(unused)) for run in runs[op])
            op.attributes[RECEIVE_OFFSETS] = integers(chain.from_iterable(starts))
        if not has_gpu:
            _stream_sent(ops)
        function.attributes[ARENA] = integer(size)


def _room(value: ir.Value) -> int:
    return round_up(most_bytes(value))


def _side_by_side(exchange: placed.ExchangeOp) -> list[list[ir.Value]]:
    """The pieces that it receives, in runs that lie together. NCCL's all-gather needs all of them in one."""
    pieces = list[ir.Value](exchange.received)
    is_gather = len(pieces) == len(exchange.pieces) and len(set(exchange.pieces)) == 1
    return [pieces] if is_gather else [[piece] for piece in pieces]


def _exchanges(ops: list[ir.OpView]) -> list[tuple[int, placed.ExchangeOp]]:
    return [(time, op) for time, op in enumerate(ops) if isinstance(op, placed.ExchangeOp)]


def _retirements(module: ir.Module) -> dict[str | None, dict[int, float]]:
    """For each entry and exchange, the id of the exchange before which every receiver is done with what it got."""
    done_by: dict[str | None, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    function: func.FuncOp
    for function in functions(module):
        last, exchanges = last_uses(function), _exchanges(body_ops(function))
        times, ids = [time for time, _ in exchanges], [*(op.id.value for _, op in exchanges), math.inf]
        entry = done_by[entry_of(function)]
        for _, op in exchanges:
            for piece in op.received:
                entry[op.id.value] = max(entry[op.id.value], ids[bisect.bisect_right(times, last[piece])])
    return done_by


def _keep_sent(ops: list[ir.OpView], last: dict[ir.Value, int], done_by: dict[int, float]) -> None:
    exchanges = _exchanges(ops)
    ids = [op.id.value for _, op in exchanges]
    reclaims: dict[int, list[int]] = defaultdict(list)
    for _, op in exchanges:
        if op.pieces:
            later = bisect.bisect_left(ids, done_by[op.id.value])
            reclaims[later].append(op.id.value)
            for piece in op.pieces:
                storage, _ = storage_of(piece)
                last[storage] = max(last[storage], exchanges[later][0] if later < len(ids) else len(ops))
    for position, (_, op) in enumerate(exchanges):
        if reclaims[position]:
            op.attributes[RECLAIMS] = integers(reclaims[position])


def _stream_sent(ops: list[ir.OpView]) -> None:
    """Only rows kernels, because they write each line once and never read it."""
    for piece in (
        piece for _, op in _exchanges(ops) for piece in op.pieces if lower(bytes_of(piece)) >= STREAMED_BYTES
    ):
        kernel = producer(storage_of(piece)[0])
        if isinstance(kernel, placed.KernelOp) and kernel.kind.value == "rows" and OFFSET in kernel.attributes:
            kernel.attributes[STREAMED] = ir.UnitAttr.get()


def _allocate(lifetimes: list[Lifetime]) -> tuple[list[int], int]:
    """Largest first, each at the lowest offset that is free for its whole life."""
    first, last, size = np.array(lifetimes, np.int64).reshape(-1, 3).T
    offsets = np.full(len(lifetimes), -1)
    for number in np.argsort(-size, kind="stable"):
        rivals = np.flatnonzero((offsets >= 0) & (first <= last[number]) & (last >= first[number]))
        rivals = rivals[offsets[rivals].argsort()]
        floors = np.maximum.accumulate(np.append(0, offsets[rivals] + size[rivals]))
        offsets[number] = floors[np.append(floors[:-1] + size[number] <= offsets[rivals], True).argmax()]
    return offsets.tolist(), int((offsets + size).max(initial=0))
