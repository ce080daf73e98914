"""Verify that every value has its memory, and that no exchange is left.

Each result of a kernel is a result of its function, or lies inside the arena. A scatter works in its operand's memory.
Each result of a function is written, or is a state that has been changed in place.
Values that are needed at the same time do not overlap, in the arena or in the inbox.
"""

import bisect
from collections.abc import Iterator

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import ARENA, OFFSET, RESULT
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, result_ports, terminator, written_back
from placedc.ir.memory import destination_of, is_scatter, last_uses, most_bytes, storage_of
from placedc.ir.source import SourceError
from placedc.ir.types import integer_from, integers_from
from placedc.passes.options import Options
from placedc.passes.verification import require_declared


def verify_link(module: ir.Module, options: Options) -> None:
    require_declared(module, "link")
    for function in functions(module):
        if ARENA not in function.attributes:
            raise SourceError(function.location, f"a function must have `{ARENA}`")
        arena = integer_from(function.attributes[ARENA])
        written: dict[int, ir.Value] = {}
        for op in body_ops(function):
            if isinstance(op, placed.KernelOp) and not is_scatter(op):
                _require_memory(op, arena, written)
        _require_results(function, written)
        _require_apart(function)


def _require_memory(kernel: placed.KernelOp, arena: int, written: dict[int, ir.Value]) -> None:
    for name in (RESULT, OFFSET):
        if name in kernel.attributes and len(integers_from(kernel.attributes[name])) != len(kernel.results):
            raise SourceError(kernel.location, f"`{name}` must have a number for each result of the kernel")
    for value in kernel.results:
        number, offset = destination_of(value, RESULT), destination_of(value, OFFSET)
        if (number is None) == (offset is None):
            raise SourceError(kernel.location, f"each result of a kernel needs either `{RESULT}` or `{OFFSET}`")
        if offset is not None and offset + most_bytes(value) > arena:
            raise SourceError(kernel.location, f"the kernel writes past the end of its arena of {arena} bytes")
        if number is not None and written.setdefault(number, value) != value:
            raise SourceError(kernel.location, f"another kernel writes result {number} too")


def _require_apart(function: func.FuncOp) -> None:
    ops, last = body_ops(function), last_uses(function)
    sent = {op.id.value: op.pieces for op in ops if isinstance(op, placed.SendOp)}
    for time, op in enumerate(ops):
        if isinstance(op, placed.AwaitOp) and op.side.value == "send":  # until then, peers read the pieces
            for storage, _ in map(storage_of, sent.get(op.id.value, ())):
                last[storage] = max(last.get(storage, time), time)
    # For each space, the latest values to have been given memory: start, end and last use, sorted and disjoint.
    spaces: dict[str, list[tuple[int, int, int]]] = {"arena": [], "inbox": []}
    for time, op in enumerate(ops):
        for space, value, start in _places(op):
            taken, end = spaces[space], start + most_bytes(value)
            first = bisect.bisect_right(taken, start, key=lambda span: span[1])
            stop = bisect.bisect_left(taken, end, key=lambda span: span[0])
            if any(needed_until >= time for _, _, needed_until in taken[first:stop]):
                raise SourceError(op.location, f"offset {start} of the {space} overlaps a value that is still needed")
            taken[first:stop] = [(start, end, last.get(value, time))]


def _places(op: ir.OpView) -> Iterator[tuple[str, ir.Value, int]]:
    """The space and the offset of each result that takes up memory there."""
    if isinstance(op, placed.ReceiveOp):
        pieces = zip(op.received, integers_from(op.offsets), strict=True)
        yield from (("arena" if op.in_arena else "inbox", x, offset) for x, offset in pieces if most_bytes(x))
    elif isinstance(op, placed.KernelOp) and not is_scatter(op):
        offsets = ((x, destination_of(x, OFFSET)) for x in op.results)
        yield from (("arena", x, offset) for x, offset in offsets if offset is not None and most_bytes(x))


def _require_results(function: func.FuncOp, written: dict[int, ir.Value]) -> None:
    end = terminator(function)
    states = {port: old for port, old, _ in written_back(function) if port.role == "state"}
    for number, (port, value) in enumerate(zip(result_ports(function), end.operands, strict=True)):
        home = written.pop(number, states.get(port))
        if home is None or storage_of(value) != (home, 0):
            raise SourceError(end.location, f"no kernel writes result {number}")
    for number, value in written.items():
        raise SourceError(value.location, f"the function has no result {number}")
