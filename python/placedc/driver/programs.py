"""Writes the functions that the passes leave as the plan's programs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from mlir import ir
from mlir.dialects import func
from msgspec.structs import replace

from placedc.codegen.kernel_key import kernel_key
from placedc.driver.shards import ShardTable
from placedc.ir.attributes import ARENA, CONTROL, GLOBAL_TYPE, INIT, OFFSET, RESULT, VARIABLES
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import (
    argument_ports,
    body_ops,
    class_of,
    device_of,
    entry_of,
    functions,
    result_ports,
    terminator,
    workers_of,
)
from placedc.ir.kernels import body_of, stored_value
from placedc.ir.memory import destination_of, storage_of
from placedc.ir.source import module_of, portable_source
from placedc.ir.symbols import worker_symbols
from placedc.ir.types import (
    bytes_of,
    dtype_in,
    dtype_of,
    entries_from,
    integer_from,
    integers_from,
    items_from,
    layout_in,
    shape_in,
    size_from,
    string_from,
    symbol_from,
)
from placedc.passes.local.outline_loops import block_name
from placedc.plan.manifest import Control, Entry, Loop, PlacedTensor, ReadSize
from placedc.plan.packing import Packing
from placedc.plan.program import Await, Check, Piece, Place, Program, Receive, Release, Run, Send, Side, Slot
from placedc.sizes import Size, evaluate, is_static, size_text, upper
from placedc.targets.cuda.buffer import alignments_of
from placedc.targets.cuda.overlap import weights_of


class ProgramWriter:
    def __init__(self, module: ir.Module, shards: ShardTable) -> None:
        self._functions = {function.name.value: function for function in functions(module)}
        self._workers, self._shards, self._attributes = workers_of(module), shards, module.operation.attributes
        self._numbers: dict[Hashable, int] = {}
        self.kernels: dict[str, list[placed.KernelOp]] = {"cpu": [], "cuda": []}  # the distinct ones

    def complete(self, entry: Entry) -> None:
        """Gives it its programs, and the order of its blocks."""
        if CONTROL in self._attributes and (order := entries_from(self._attributes[CONTROL]).get(entry.name)):
            types = entries_from(entries_from(self._attributes[VARIABLES])[entry.name])
            entry.control = list(map(_control, items_from(order)))
            entry.variables = [_tensor(name, type_) for name, type_ in types.items()]
        for block in _blocks(entry.control or [0]):
            own = (x for x in self._functions.values() if entry_of(x) == block_name(entry.name, block))
            entry.programs += [replace(self._program(x, members), block=block) for x in own for members in _members(x)]

    def _program(self, function: func.FuncOp, members: "_Members") -> Program:
        arguments, results = (
            [Slot(port.role, port.name, upper(members.bytes_of(x))) for port, x in zip(ports, values, strict=True)]
            for ports, values in (
                (argument_ports(function), function.arguments),
                (result_ports(function), terminator(function).operands),
            )
        )
        workers = members.pick(class_of(function))
        program = Program(workers, integer_from(function.attributes[ARENA]), arguments, results, [], [], [])
        homes: dict[ir.Value, Place] = {x: Place("argument", number, 0) for number, x in enumerate(function.arguments)}
        parameters: dict[ir.Value, placed.ParameterOp] = {}
        received, is_gpu_init = 0, entry_of(function) is None and device_of(function) == "cuda"

        def place(value: ir.Value) -> Place:
            storage, offset = storage_of(value)
            if storage in parameters:  # numbered when first read, so that weights are stored in the order of their use
                homes[storage] = Place("parameter", len(program.parameters), 0)
                program.parameters.append(self._shard_numbers(parameters.pop(storage), program.workers))
            return homes[storage]._replace(offset=homes[storage].offset + offset)

        for op in body_ops(function):
            if isinstance(op, placed.ParameterOp):
                parameters[op.result] = op
            elif isinstance(op, placed.FoldedOp):
                homes[op.result] = Place("folded", op.number.value, 0)
            elif isinstance(op, placed.PerWorkerOp):
                homes[op.result] = Place("table", len(program.tables), 0)
                program.tables.append(members.pick(list(op.values)))
            elif isinstance(op, placed.SizeOp):
                homes[op.result] = Place("size", 0, dtype_of(op.result).itemsize * len(program.sizes))
                program.sizes.append(str(size_from(op.extent)))
            elif weights := _stacked_weights(op) if is_gpu_init else []:
                stack, first = downcast(destination_of(op.result, RESULT), int), len(program.parameters)
                program.parameters += [self._shard_numbers(weight, program.workers) for weight in weights]
                program.stacks[stack] = list(range(first, len(program.parameters)))
                homes[op.result] = Place("result", stack, 0)
            elif isinstance(op, placed.KernelOp):
                for value in op.results:
                    if (slot := destination_of(value, RESULT)) is not None:
                        homes[value] = Place("result", slot, 0)
                    elif (offset := destination_of(value, OFFSET)) is not None:
                        homes[value] = Place("arena", 0, offset)
                operands = [place(value) for value in (*op.inputs, *op.results)]
                number = self._kernel_number(op, device_of(function))
                program.steps.append(Run(number, operands, portable_source(op.location), module_of(op.location)))
            elif isinstance(op, placed.CheckOp):
                program.steps.append(Check(place(op.condition), op.message.value))
            elif isinstance(op, placed.SendOp):
                pieces = list(map(members.piece, map(place, op.pieces), op.pieces, op.targets))
                program.steps.append(Send(op.id.value, pieces))
            elif isinstance(op, placed.ReceiveOp):
                places = [Place("arena" if op.in_arena else "inbox", 0, offset) for offset in op.offsets]
                program.steps.append(Receive(op.id.value, list(map(members.piece, places, op.received, op.sources))))
                for value, arrival in zip(op.received, places, strict=True):
                    homes[value] = arrival if op.in_arena else Place("received", received, 0)
                    received += 1
            elif isinstance(op, placed.AwaitOp):
                program.steps.append(Await(op.id.value, cast(Side, op.side.value)))
            elif isinstance(op, placed.ReleaseOp):
                program.steps.append(Release(op.id.value))
        if INIT in function.attributes:
            program.init = self._program(self._functions[symbol_from(function.attributes[INIT])], members)
        return program

    def _kernel_number(self, kernel: placed.KernelOp, device: str) -> int:
        kernels, memory = (
            self.kernels[device],
            (alignments_of(kernel), weights_of(kernel)) if device == "cuda" else None,
        )
        number = self._numbers.setdefault((kernel_key(kernel), memory), len(kernels))
        if number == len(kernels):
            kernels.append(kernel)
        return number

    def _shard_numbers(self, op: placed.ParameterOp, workers: list[int]) -> list[int]:
        tensor = _tensor(op.key.value, op.attributes[GLOBAL_TYPE])
        packing = None if op.packing is None else Packing.from_integers(list(op.packing))
        return [self._shards.number(tensor, self._workers[worker].rank, packing) for worker in workers]


class _Members(NamedTuple):
    """The workers of a function's class that one program is for."""

    positions: Sequence[int]
    symbols: dict[str, int]  # that they set from a table

    def pick(self, table: list[int]) -> list[int]:
        return [table[position] for position in self.positions]

    def bytes_of(self, value: ir.Value) -> Size:
        return evaluate(bytes_of(value), self.symbols)

    def piece(self, place: Place, value: ir.Value, peers: ir.Attribute) -> Piece:
        size = self.bytes_of(value)
        return Piece(place, upper(size), self.pick(integers_from(peers)), "" if is_static(size) else size_text(size))


def _members(function: func.FuncOp) -> list[_Members]:
    """Workers whose pieces differ in size share their kernels, but not a program."""
    alike = defaultdict(list)
    for position, symbols in enumerate(worker_symbols(function)):
        alike[tuple(symbols.items())].append(position)
    return [_Members(positions, dict(symbols)) for symbols, positions in alike.items()]


def _stacked_weights(op: ir.OpView) -> list[placed.ParameterOp]:
    """The weights that the op only copies to a result, one after another. Loading them there does the same."""
    if not isinstance(op, placed.KernelOp) or len(op.results) > 1 or destination_of(op.result, RESULT) is None:
        return []
    concat = producer(stored_value(op))
    if not isinstance(concat, placed.ConcatOp) or concat.dim.value:
        return []
    sources = dict[ir.Value, ir.OpView | None](zip(body_of(op).arguments, map(producer, op.inputs), strict=True))
    weights = [weight for part in concat.inputs if isinstance(weight := sources.get(part), placed.ParameterOp)]
    return weights if len(weights) == len(concat.inputs) else []


def _tensor(name: str, attribute: ir.Attribute) -> PlacedTensor:
    type_ = downcast(downcast(attribute, ir.TypeAttr).value, ir.RankedTensorType)
    return PlacedTensor.of(name, shape_in(type_), dtype_in(type_), layout_in(type_))


def _control(item: ir.Attribute) -> Control:
    if isinstance(item, ir.ArrayAttr):
        return Loop(string_from(item[0]), list(map(_control, items_from(item)[1:])))
    if isinstance(item, ir.DictAttr):
        ((symbol, variable),) = entries_from(item).items()
        return ReadSize(symbol, string_from(variable))
    return integer_from(item)


def _blocks(control: Sequence[Control]) -> list[int]:
    nested = [block for step in control if isinstance(step, Loop) for block in _blocks(step.body)]
    return [*(step for step in control if isinstance(step, int)), *nested]
