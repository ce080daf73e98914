"""Whose memory a value of a fused function is in, and until when it is needed."""

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import IN_PLACE, RESULT
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import written_back
from placedc.ir.types import bytes_of, dtype_of, integers
from placedc.sizes import upper

MAX_GROWTH = 2  # a folded constant is stored only if it is at most this many times as large as its sources


def destination_of(value: ir.Value, name: str) -> int | None:
    """What RESULT or OFFSET says of one result of a kernel."""
    result = downcast(value, ir.OpResult)
    number = _destinations(result.owner.opview, name)[result.result_number]
    return None if number < 0 else number


def set_destination(value: ir.Value, name: str, number: int) -> None:
    result = downcast(value, ir.OpResult)
    numbers = _destinations(result.owner.opview, name)
    numbers[result.result_number] = number
    result.owner.attributes[name] = integers(numbers)


def _destinations(kernel: ir.OpView, name: str) -> list[int]:
    if name not in kernel.attributes:
        return [-1] * len(kernel.results)
    return list(downcast(kernel.attributes[name], ir.DenseI64ArrayAttr))


def most_bytes(value: ir.Value) -> int:
    """The room that is set aside for a value."""
    return upper(bytes_of(value))


def is_temporary(value: ir.Value) -> bool:
    """Whether a kernel writes the value, and not to a result of the function."""
    return isinstance(producer(value), placed.KernelOp) and destination_of(value, RESULT) is None


def has_exclusive_buffers(kernel: placed.KernelOp) -> bool:
    """Whether LLVM may take the results to overlap no input. In place, that does no harm to a single result: its
    store waits for the load that it overwrites. The store of one result among several need not.
    """
    return IN_PLACE not in kernel.attributes or len(kernel.results) == 1


def is_scatter(op: ir.OpView | None) -> bool:
    return isinstance(op, placed.KernelOp) and op.kind.value == "scatter"


def storage_of(value: ir.Value, through_scatters: bool = True) -> tuple[ir.Value, int]:
    """The value that owns the memory, and the offset into it in bytes."""
    offset = 0
    while (op := producer(value)) is not None:
        if isinstance(op, placed.AliasOp):
            offset += op.start.value * dtype_of(value).itemsize
        elif not (through_scatters and is_scatter(op)):
            break
        value = op.operands[0]
    return value, offset


def replaced_states(function: func.FuncOp) -> dict[ir.Value, ir.Value]:
    """By the owner of the memory in which a state's next value is computed, its old value."""
    changes = (change for change in written_back(function) if change[0].role == "state")
    return {storage_of(new)[0]: old for _, old, new in changes}


def first_uses(function: func.FuncOp) -> dict[ir.Value, int]:
    """For each owner of memory that is read, the position of the first op that reads it."""
    first: dict[ir.Value, int] = {}
    for time, op in enumerate(function.entry_block.operations):
        for value in op.operands if not isinstance(op, placed.AliasOp) else ():
            first.setdefault(storage_of(value)[0], time)
    return first


def last_uses(function: func.FuncOp, through_scatters: bool = True) -> dict[ir.Value, int]:
    """For each owner of memory, the position of the last op that touches it; -1 for an argument that none does."""
    last: dict[ir.Value, int] = dict.fromkeys(function.arguments, -1)
    for time, op in enumerate(function.entry_block.operations):
        if not isinstance(op, placed.AliasOp):
            last.update((storage_of(value, through_scatters)[0], time) for value in [*op.operands, *op.results])
    return last
