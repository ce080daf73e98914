"""Decide which values share memory, and copy where they cannot.

Before:  %new = kernel scatter (%cache, ...);  return %x, %new
After:   %new = kernel scatter (%cache, ...);  %copy = kernel rows (%x) {placed.result = [0]};  return %copy, %new

A scatter works in place, so its operand is copied unless it may be overwritten. A result is written straight to its
place by the kernel marked `placed.result`; the next value of a state is, if the old one is no longer needed. Only
memory that stays as it is until the peers have read it may be sent.
"""

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import DEVICE, IN_PLACE, RESULT
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, device_of, functions, result_ports, terminator
from placedc.ir.kernels import body_of, copy_kernel, reduces
from placedc.ir.memory import is_scatter, is_temporary, last_uses, set_destination, storage_of
from placedc.ir.rewrite import before, users
from placedc.ir.types import size_of
from placedc.passes.options import Options


def bufferize(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        updated = {port.name for port in result_ports(function) if port.role == "state"}
        states = {port.name: x for x, port in arguments_of(function) if port.role == "state" and port.name in updated}
        _protect_sent(function, set(states.values()))
        _protect_scattered(function, set(states.values()))
        _place_results(function, states)


def _protect_sent(function: func.FuncOp, states: set[ir.Value]) -> None:
    for op in body_ops(function):
        if isinstance(op, placed.ExchangeOp):
            copies: dict[ir.Value, ir.Value] = {}
            for position, piece in enumerate(op.pieces):
                storage, _ = storage_of(piece)
                if storage in states or isinstance(producer(storage), placed.ExchangeOp):
                    with before(op):
                        op.operands[position] = copies[piece] = copies[piece] if piece in copies else copy_kernel(piece)


def _protect_scattered(function: func.FuncOp, states: set[ir.Value]) -> None:
    ops = body_ops(function)
    # Before scatters share memory: each one's result counts as new.
    last = last_uses(function, through_scatters=False)
    sent = {storage_of(x, False)[0] for op in ops if isinstance(op, placed.ExchangeOp) for x in op.pieces}
    for time, op in enumerate(ops):
        if is_scatter(op):
            target, *others = op.inputs
            version, _ = storage_of(target, False)
            is_ours = (is_temporary(version) or version in states) and size_of(version) == size_of(target)
            is_needed = (
                last[version] > time or version in sent or any(storage_of(x, False)[0] == version for x in others)
            )
            if is_needed or not is_ours:
                with before(op):
                    op.operands[0] = copy_kernel(target)


def _is_on_gpu(kernel: placed.KernelOp) -> bool:
    function = kernel.parent.opview
    return DEVICE in function.attributes and device_of(function) == "cuda"


def _may_overwrite(
    kernel: placed.KernelOp, state: ir.Value, last: dict[ir.Value, int], times: dict[ir.Value, int]
) -> bool:
    """Whether the state is dead by then, or the kernel reads each of its elements only to store the same element."""
    time = times[kernel.results[0]]
    if last[state] != time:
        return last[state] < time
    pairs = zip(kernel.inputs, body_of(kernel).arguments, strict=True)
    pending = [argument for value, argument in pairs if storage_of(value)[0] == state]
    # Where a GPU reduces, a team's threads read while one of them stores. Where a CPU does, it stores a row of one
    # result before it computes that of the next.
    if kernel.kind.value != "rows" or (reduces(kernel) and (_is_on_gpu(kernel) or len(kernel.results) > 1)):
        return False
    seen = set(pending)
    while pending:
        for op, _ in users(pending.pop()):
            if not isinstance(op, placed.ElementwiseOp | placed.ReshapeOp | placed.YieldOp):
                return False
            pending += set(op.results) - seen
            seen.update(op.results)
    return True


def _place_results(function: func.FuncOp, states: dict[str, ir.Value]) -> None:
    end, last = terminator(function), last_uses(function)
    ops = body_ops(function)
    times = {x: time for time, op in enumerate(ops) for x in op.results}  # an op's hash changes with its attributes
    waiting = []
    for number, port in enumerate(result_ports(function)):
        value = end.operands[number]
        storage, _ = storage_of(value)
        state = states.get(port.name) if port.role == "state" else None
        is_whole = size_of(storage) == size_of(value)
        if state is not None and storage == state:
            continue
        is_free = state is None or (is_temporary(storage) and _may_overwrite(storage.owner.opview, state, last, times))
        if not is_free and is_temporary(storage) and last[state] < len(ops):
            with ir.InsertionPoint.after(ops[max(last[state], times[value])]), value.location:
                storage = end.operands[number] = copy_kernel(value)
            is_whole = is_free = True
        if not (is_whole and is_temporary(storage) and is_free):
            # States change last, and from copies if need be: other results may still be read from them.
            if state is None or storage in states.values():
                with ir.InsertionPoint(end), value.location:
                    storage = end.operands[number] = copy_kernel(value)
            if state is not None:
                waiting.append(number)
                continue
        set_destination(storage, RESULT, number)
        if state is not None and any(storage_of(x)[0] == state for x in storage.owner.operands):
            storage.owner.attributes[IN_PLACE] = ir.UnitAttr.get()
    for number in waiting:
        with ir.InsertionPoint(end), end.operands[number].location:
            end.operands[number] = copy_kernel(end.operands[number])
        set_destination(end.operands[number], RESULT, number)
