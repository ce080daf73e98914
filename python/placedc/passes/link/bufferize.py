"""Decide which values share memory, and copy where they cannot.

Before:  %new = kernel scatter (%cache, ...);  return %x, %new
After:   %new = kernel scatter (%cache, ...);  %copy = kernel rows (%x) {placed.result = [0]};  return %copy, %new

Four things write to memory that another value may hold, or read it late:

- A peer reads a sent piece some time after the exchange. So a piece of a state, or of a received piece, is sent from a
  copy.
- Kernels read a size long after its `set_size`. So a size that lies in a state, or in a scatter's target, is copied.
- A scatter overwrites its operand. So the operand is copied, unless it is ours and nothing needs it afterwards.
- A kernel writes a result of the function straight to its place. The place of a state's next value holds the old one,
  so that write must wait until the old one has been read.
"""

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import IN_PLACE, RESULT
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, functions, is_on_gpu, result_ports, terminator, written_back
from placedc.ir.kernels import body_of, copy_kernel, reduces, stored_values
from placedc.ir.memory import is_scatter, is_temporary, last_uses, set_destination, storage_of
from placedc.ir.rewrite import before, users
from placedc.ir.types import size_of
from placedc.passes.options import Options


def bufferize(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        states = {port.name: old for port, old, _ in written_back(function) if port.role == "state"}
        _protect_sizes(function, set(states.values()))
        _protect_sent(function, set(states.values()))
        _protect_scattered(function, set(states.values()))
        _ResultWriter(function, states).run()


def _protect_sizes(function: func.FuncOp, states: set[ir.Value]) -> None:
    ops = body_ops(function)
    overwritten = states | {storage_of(op.results[0])[0] for op in ops if is_scatter(op)}
    for op in ops:
        if isinstance(op, placed.SetSizeOp) and storage_of(op.value)[0] in overwritten:
            with before(op):
                op.operands[0] = copy_kernel(op.value)


def _protect_sent(function: func.FuncOp, states: set[ir.Value]) -> None:
    def may_change(piece: ir.Value) -> bool:
        storage, _ = storage_of(piece)
        return storage in states or isinstance(producer(storage), placed.ExchangeOp)

    for op in body_ops(function):
        if isinstance(op, placed.ExchangeOp):
            with before(op):
                copies = {piece: copy_kernel(piece) for piece in dict.fromkeys(op.pieces) if may_change(piece)}
            for position, piece in enumerate(op.pieces):
                op.operands[position] = copies.get(piece, piece)


def _protect_scattered(function: func.FuncOp, states: set[ir.Value]) -> None:
    def version_of(value: ir.Value) -> ir.Value:
        """Like its storage, but a scatter's result counts as new: whether it may share memory is the question here."""
        return storage_of(value, through_scatters=False)[0]

    ops, last = body_ops(function), last_uses(function, through_scatters=False)
    sent = {version_of(piece) for op in ops if isinstance(op, placed.ExchangeOp) for piece in op.pieces}
    for time, op in enumerate(ops):
        if not is_scatter(op):
            continue
        target, *others = op.operands
        version = version_of(target)
        is_writable = is_temporary(version) or version in states  # an input or a weight is not
        is_whole = size_of(version) == size_of(target)
        is_read_later = last[version] > time or version in sent
        is_read_meanwhile = version in map(version_of, others)
        if not is_writable or not is_whole or is_read_later or is_read_meanwhile:
            with before(op):
                op.operands[0] = copy_kernel(target)


class _ResultWriter:
    """Gives each result of a function a kernel that writes it: its own if that is safe, and else a copy."""

    def __init__(self, function: func.FuncOp, states: dict[str, ir.Value]) -> None:
        self.function, self.states = function, states
        self.ops, self.end = body_ops(function), terminator(function)
        self.last_use = last_uses(function)
        # By value, since an op's hash changes with its attributes.
        self.made_at: dict[ir.Value, int] = {x: time for time, op in enumerate(self.ops) for x in op.results}
        self.deferred: list[int] = []  # states that are written last of all

    def run(self) -> None:
        for number, port in enumerate(result_ports(self.function)):
            if port.role == "state" and port.name in self.states:
                self._write_state(number, self.states[port.name])
            else:
                self._write_output(number)
        for number in self.deferred:
            set_destination(self._copy(number, ir.InsertionPoint(self.end)), RESULT, number)

    def _write_output(self, number: int) -> None:
        value = self.end.operands[number]
        storage, _ = storage_of(value)
        if not is_temporary(storage) or size_of(storage) != size_of(value):
            storage = self._copy(number, ir.InsertionPoint(self.end))
        set_destination(storage, RESULT, number)

    def _write_state(self, number: int, old: ir.Value) -> None:
        new = self.end.operands[number]
        storage, _ = storage_of(new)
        if storage == old:  # unchanged, or changed in place by scatters
            return
        if not is_temporary(storage):
            if storage in self.states.values():  # another state's old value, which a deferred write may replace
                self._copy(number, ir.InsertionPoint(self.end))
            self.deferred.append(number)
            return
        kernel, last_read = downcast(producer(storage), placed.KernelOp), self.last_use[old]
        is_dead = last_read < self.made_at[storage]
        is_in_place = last_read == self.made_at[storage] and _can_work_in_place(kernel, old, storage)
        is_returned = last_read == len(self.ops)
        if (is_dead or is_in_place) and size_of(storage) == size_of(new):
            set_destination(storage, RESULT, number)
            if is_in_place:
                kernel.attributes[IN_PLACE] = ir.UnitAttr.get()
        elif is_dead or is_in_place or is_returned:
            self.deferred.append(number)
        else:  # as soon as the old value has been read, which frees the temporary
            ready = self.ops[max(last_read, self.made_at[new])]
            set_destination(self._copy(number, ir.InsertionPoint.after(ready)), RESULT, number)

    def _copy(self, number: int, where: ir.InsertionPoint) -> ir.Value:
        """Has the function return a copy in place of this result."""
        with where, self.end.operands[number].location:
            copy = self.end.operands[number] = copy_kernel(self.end.operands[number])
        return copy


def _can_work_in_place(kernel: placed.KernelOp, state: ir.Value, result: ir.Value) -> bool:
    """Whether the kernel reads each element of the state only to store the element of `result` at the same place."""
    pairs = zip(kernel.inputs, body_of(kernel).arguments, strict=True)
    from_state: set[ir.Value] = {argument for value, argument in pairs if storage_of(value)[0] == state}
    if kernel.kind.value == "combo":
        writer = defining_op(stored_values(kernel)[downcast(result, ir.OpResult).result_number])
        readers = {user for argument in from_state for user, _ in users(argument)}
        kernel = downcast(writer, placed.KernelOp)
        pairs = zip(kernel.inputs, body_of(kernel).arguments, strict=True)
        from_state = {argument for value, argument in pairs if value in from_state}
        if readers != {kernel} or reduces(kernel):
            return False
    if kernel.kind.value != "rows":
        return False
    # Where a GPU reduces, a team's threads read while one of them stores. Where a CPU does, it stores a row of one
    # result before it computes that of the next.
    if reduces(kernel) and (_is_on_gpu(kernel) or len(kernel.results) > 1):
        return False
    for op in body_of(kernel).operations:
        if not from_state.isdisjoint(op.operands):
            if not isinstance(op, placed.ElementwiseOp | placed.ReshapeOp | placed.YieldOp):
                return False
            from_state.update(op.results)
    return True


def _is_on_gpu(kernel: placed.KernelOp) -> bool:
    return is_on_gpu(downcast(downcast(kernel.parent, ir.Operation).opview, func.FuncOp))
