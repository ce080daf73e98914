"""Turn the global program into what each rank runs.

Before:  func @main:    %y = matmul ... : tensor<8x6, [P]>;  %z = boxing %y to [B]
After:   func @main.0:  %y = matmul ... : tensor<8x6>;  %a, %b = exchange (%y, %y) ...;  %z = add %a, %b

Workers whose shards have equal shapes share one function, so code grows with the number of distinct shapes and not
with the number of ranks.
"""

from collections import defaultdict
from collections.abc import Hashable

from mlir import ir
from mlir.dialects import func

from placedc.ir import build
from placedc.ir.attributes import ENTRY, GLOBAL_TYPE, WORKER_NAMES
from placedc.ir.build import anchor_of
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import (
    Port,
    argument_ports,
    body_ops,
    finish_function,
    functions,
    new_function,
    result_ports,
    set_class,
    terminator,
    values_by_type,
)
from placedc.ir.rewrite import clean_up
from placedc.ir.shrink import shrunk_copy
from placedc.ir.training import set_settings, settings_of
from placedc.ir.types import dtype_of, layout_of, shape_of, tensor_type
from placedc.layout import Layout, Shape, Worker
from placedc.passes.local.coordinates import Coordinates
from placedc.passes.local.lower_boxing import MAX_STEPS, Boxing, lower_boxing, per_worker
from placedc.passes.options import Options
from placedc.sizes import is_static


def partition(module: ir.Module, options: Options) -> None:
    entries = functions(module)
    workers = sorted({worker for function in entries for x in values_by_type(function) for worker in _workers(x)})
    module.operation.attributes[WORKER_NAMES] = ir.ArrayAttr.get([ir.StringAttr.get(str(w)) for w in workers])
    numbers = {worker: number for number, worker in enumerate(workers)}
    for function in entries:
        for position, members in enumerate(_classes(function)):
            with ir.InsertionPoint(function), function.location:
                _Localiser(members, numbers).localise(function, f"{function.name.value}.{position}")
        function.operation.erase()
    clean_up(module)


def _workers(value: ir.Value) -> tuple[Worker, ...]:
    return layout_of(value).placement.workers


def _boxing(op: placed.BoxingOp) -> Boxing:
    return Boxing(shape_of(op.result), layout_of(op.input), layout_of(op.result))


def _classes(function: func.FuncOp) -> list[list[Worker]]:
    tensors = list({(shape_of(value), layout_of(value)): None for value in values_by_type(function)})
    boxings = list({_boxing(op): None for op in body_ops(function) if isinstance(op, placed.BoxingOp)})
    classes: dict[Hashable, list[Worker]] = defaultdict(list)
    for worker in sorted({worker for _, layout in tensors for worker in layout.placement.workers}):
        shapes = (_shard_key(shape, layout, worker) for shape, layout in tensors)
        classes[(*shapes, *(boxing.recipe(worker) for boxing in boxings))].append(worker)
    return list(classes.values())


def _shard_key(shape: Shape, layout: Layout, worker: Worker) -> Hashable:
    """A share that is the same in every call, such as an empty one, is kept apart from those that vary."""
    if worker not in layout.placement:
        return None
    own = layout.local_shape(shape, worker.rank)
    if is_static(*own):
        return own
    general = Coordinates().local_shape(layout, shape, worker.rank)
    return tuple(size if is_static(size) else other for size, other in zip(own, general, strict=True))


class _Localiser:
    """Writes the function of one class of workers."""

    def __init__(self, workers: list[Worker], numbers: dict[Worker, int]) -> None:
        self.workers, self.numbers, self.coordinates = workers, numbers, Coordinates(workers)
        self.shards: dict[ir.Value, ir.Value] = {}  # of the values that live on these workers
        self.types: dict[ir.Type, ir.Type] = {}  # of the shards, by the whole's
        self.next_id = 0

    def localise(self, function: func.FuncOp, name: str) -> None:
        arguments = [
            pair for pair in zip(argument_ports(function), function.arguments, strict=True) if self._holds(pair[1])
        ]
        local = new_function(name, [(Port(port.role, port.name), self._type(value)) for port, value in arguments])
        local.attributes[ENTRY] = function.name
        if settings := settings_of(function):
            set_settings(local, settings)
        set_class(local, self.workers[0].device, [self.numbers[worker] for worker in self.workers])
        self.shards.update(zip((value for _, value in arguments), local.arguments, strict=True))
        with ir.InsertionPoint(local.entry_block):
            for op in body_ops(function):
                with op.location:
                    self._localise_op(op)
        results = zip(result_ports(function), terminator(function).operands, strict=True)
        finish_function(local, [(port, self.shards[value]) for port, value in results if self._holds(value)])
        with ir.InsertionPoint.at_block_begin(local.entry_block):
            self.coordinates.set_symbols()

    def _holds(self, value: ir.Value) -> bool:
        return self.workers[0] in layout_of(value).placement

    def _type(self, value: ir.Value) -> ir.Type:
        if (known := self.types.get(value.type)) is None:
            shape = self.coordinates.local_shape(layout_of(value), shape_of(value), self.workers[0].rank)
            known = self.types[value.type] = tensor_type(shape, dtype_of(value))
        return known

    def _localise_op(self, op: ir.OpView) -> None:
        if isinstance(op, placed.BoxingOp):
            old, dtype = self.shards.get(op.input), dtype_of(op.result)
            new = lower_boxing(_boxing(op), old, dtype, self.coordinates, self.numbers.__getitem__, self.next_id)
            self.next_id += MAX_STEPS
            if new is not None:
                self.shards[op.result] = new
        elif not self._holds(anchor_of(op)):
            return
        elif isinstance(op, placed.ToLocalOp | placed.FromLocalOp | placed.RelabelOp):
            self.shards[op.result] = next(self.shards[operand] for operand in op.operands if self._holds(operand))
        else:
            copy = shrunk_copy(op, self._operands(op), [self._type(result) for result in op.results])
            self.shards.update(zip(op.results, copy.results, strict=True))
            if isinstance(op, placed.ParameterOp):
                _note_weight(op, downcast(copy, placed.ParameterOp))

    def _operands(self, op: ir.OpView) -> list[ir.Value]:
        operands = [self.shards[operand] for operand in op.operands]
        for table, dim, position in _lookups(op):  # indices count from the start of the rank's own rows
            cuts = (self.coordinates.cuts(layout_of(table), shape_of(table), worker.rank) for worker in self.workers)
            if any(starts := [sum(cut.kept.start for cut in own if cut.dim == dim) for own in cuts]):
                start = build.expand(per_worker(starts), shape_of(operands[position]))
                operands[position] = build.elementwise("sub", operands[position], start)
        return operands


def _lookups(op: ir.OpView) -> list[tuple[ir.Value, int, int]]:
    """Each is a table, a dimension of it, and the position of the operand that has indices for that."""
    if isinstance(op, placed.GatherOp | placed.ScatterOp):
        first = len(op.operands) - len(op.indices)
        return [(op.input, op.batch.value + number, first + number) for number in range(len(op.indices))]
    if isinstance(op, placed.GroupedOuterOp):
        return [(op.like, 0, 2)]
    return [(op.rhs, 0, 2)] if isinstance(op, placed.MatmulOp) and op.groups is not None else []


def _note_weight(op: placed.ParameterOp, shard: placed.ParameterOp) -> None:
    shard.attributes[GLOBAL_TYPE] = ir.TypeAttr.get(op.result.type)
    if op.sbp is not None:
        del shard.attributes["sbp"]
