"""Which elements of its operands an op reads to give the element at a position."""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from mlir import ir

from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, Variable, flatten, shared_variable, unflatten
from placedc.ir.quantized import field_at, format_from
from placedc.ir.rewrite import copy_op
from placedc.ir.table import OpTable
from placedc.ir.types import dtype_of, shape_of, size_from, size_of, tensor_type
from placedc.sizes import Extent, Positions, estimate, product, span

# Views of one operand, whose index map is known at compile time.
StaticView: TypeAlias = (
    placed.ReshapeOp
    | placed.TransposeOp
    | placed.BroadcastOp
    | placed.SliceOp
    | placed.WindowsOp
    | placed.BarrierOp
    | placed.PinOp
)
view: OpTable[Callable[[Any, Position], Position]] = OpTable()


@view(placed.ReshapeOp)
def _reshape(op: placed.ReshapeOp, position: Position) -> Position:
    return unflatten(flatten(position, shape_of(op.result)), shape_of(op.input))


@view(placed.TransposeOp)
def _transpose(op: placed.TransposeOp, position: Position) -> Position:
    order = list(op.order)
    return tuple(position[order.index(dim)] for dim in range(len(order)))


@view(placed.BroadcastOp)
def _broadcast(op: placed.BroadcastOp, position: Position) -> Position:
    return tuple(position[dim] for dim in op.dims)


@view(placed.SliceOp)
def _slice(op: placed.SliceOp, position: Position) -> Position:
    return moved(position, op.dim.value, position[op.dim.value] * op.step.value + size_from(op.start))


@view(placed.WindowsOp)
def _windows(op: placed.WindowsOp, position: Position) -> Position:
    dim = op.dim.value
    window, tap = position[dim : dim + 2]
    return (*position[:dim], window * op.stride.value + tap * op.dilation.value, *position[dim + 2 :])


@view(placed.BarrierOp, placed.PinOp)
def _identity(op: ir.OpView, position: Position) -> Position:
    return position


def moved(position: Position, dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])


def is_static_view(op: ir.OpView | None) -> TypeGuard[StaticView]:
    return op in view


def is_view(op: ir.OpView | None) -> bool:
    """Whether the op only rearranges elements."""
    return op in view or isinstance(op, placed.ConcatOp | placed.DynamicSliceOp)


class ViewChain(NamedTuple):
    """A value as views of another."""

    source: ir.Value
    views: list[StaticView]  # in the order in which they apply to the source

    def position(self, position: Position) -> Position:
        """In the source, of the value's element at this position."""
        for op in reversed(self.views):
            position = view[op](op, position)
        return position

    def offset(self, position: Position) -> Index:
        return flatten(self.position(position), shape_of(self.source))

    def applied_to(self, value: ir.Value) -> ir.Value:
        """The same views of another value, which has the source's shape."""
        for op in self.views:
            value = copy_op(op, [value], [tensor_type(shape_of(op.result), dtype_of(value))]).result
        return value


def view_chain(value: ir.Value, kinds: type | tuple[type, ...] = ir.OpView) -> ViewChain:
    """Follows static views of these kinds as far back as they go."""
    views: list[StaticView] = []
    while is_static_view(op := producer(value)) and isinstance(op, kinds):
        views.append(op)
        value = op.input
    return ViewChain(value, views[::-1])


def views_from_memory(value: ir.Value) -> ViewChain:
    """As `view_chain`, but it ends at a pin, whose result is stored."""
    chain = view_chain(value)
    for number, op in reversed(list(enumerate(chain.views, 1))):
        if isinstance(op, placed.PinOp):
            return ViewChain(op.result, chain.views[number:])
    return chain


def any_position(value: ir.Value) -> Position:
    """A new variable for each dimension."""
    return tuple(Index.of(Variable(size)) for size in shape_of(value))


def concat_parts(op: placed.ConcatOp) -> list[tuple[ir.Value, Positions]]:
    """Each operand, with the positions that it fills."""
    ends = itertools.accumulate((shape_of(part)[op.dim.value] for part in op.inputs), initial=0)
    return [(part, span(*pair)) for part, pair in zip(op.inputs, itertools.pairwise(ends), strict=True)]


def reduced_position(op: placed.ReduceOp, position: Position, steps: Sequence[Index]) -> Position:
    """Where a reduction reads, with `steps` along the reduced dimensions."""
    kept, reduced, dims = iter(position), iter(steps), list(op.dims)
    return tuple(next(reduced if dim in dims else kept) for dim in range(len(shape_of(op.input))))


def indexed_position(op: placed.GatherOp | placed.ScatterOp, position: Position, indices: Sequence[Index]) -> Position:
    """Where a gather reads, or a scatter writes, for the element of its result or updates at `position`."""
    return (*position[: op.batch.value], *indices, *position[len(shape_of(op.indices[0])) :])


class Read(NamedTuple):
    operand: ir.Value
    position: Position
    loops: tuple[Variable, ...] = ()  # that the op adds around the read
    share: float = 1.0  # of the op's elements that make this read


def reads(op: ir.OpView, position: Position) -> Iterator[Read]:
    """The reads of an op that can be computed element by element. An index that comes from data is a new variable."""
    if is_static_view(op):
        yield Read(op.input, view[op](op, position))
    elif isinstance(op, placed.ElementwiseOp | placed.QuantizeOp):  # whose positions are those of its input
        yield from (Read(operand, position) for operand in op.operands)
    elif isinstance(op, placed.ReduceOp):
        loops = tuple(Variable(shape_of(op.input)[dim]) for dim in op.dims)
        yield Read(op.input, reduced_position(op, position, [Index.of(loop) for loop in loops]), loops)
    elif isinstance(op, placed.DequantizeOp):
        yield from (Read(op.input, field_at(op, field, position)[0]) for field in format_from(op.format).fields)
    elif isinstance(op, placed.MaskedSumOp):
        yield Read(op.enabled, ())
        k = Variable(shape_of(op.mask)[-1])
        yield Read(op.mask, (*position[:-1], Index.of(k)), (k,), share=0)
        yield Read(op.input, (*position[:-2], Index.of(k), position[-1]), (k,), share=0)
    elif isinstance(op, placed.RepairProductOp):
        yield Read(op.estimate, position)
        k = Variable(shape_of(op.lhs)[-1])
        yield from (Read(operand, (*position[:-1], Index.of(k)), (k,), share=0) for operand in (op.lhs, op.padding))
        yield Read(op.rhs, (Index.of(k), position[-1]), (k,), share=0)
    elif isinstance(op, placed.ConcatOp):
        dim = op.dim.value
        for part, filled in concat_parts(op):
            share = max(estimate(size_of(part)), 1) / max(estimate(size_of(op.result)), 1)
            yield Read(part, moved(position, dim, position[dim] - filled.start), share=share)
    elif isinstance(op, placed.DynamicSliceOp):
        yield Read(op.start, ())
        yield Read(op.input, moved(position, op.dim.value, position[op.dim.value] + Index.of(start_variable(op))))
    elif isinstance(op, placed.GatherOp):
        picks = position[: len(shape_of(op.indices[0]))]
        yield from (Read(index, picks) for index in op.indices)
        lanes = max((index.lanes for index in picks), default=0)
        sizes = shape_of(op.input)[op.batch.value :][: len(op.indices)]
        yield Read(op.input, indexed_position(op, position, [Index.of(Variable(size, lanes)) for size in sizes]))


def all_reads(
    elements: Sequence[tuple[ir.Value, Position]], sources: Container[ir.Value] = ()
) -> Iterator[tuple[ir.Value, Position]]:
    """These elements of a kernel's body, and all that they are computed from, as far back as `sources`."""
    pending, seen = list(elements), set(elements)
    while pending:
        value, position = pending.pop()
        yield value, position
        for read in reads(op, position) if value not in sources and (op := producer(value)) is not None else ():
            if (element := (read.operand, read.position)) not in seen:
                pending.append(element)
                seen.add(element)


class Reach(IntEnum):
    """How far from the place of the element that it computes an op reads another tensor of the same size."""

    NOWHERE, ELEMENT, ROW, ANYWHERE = range(4)


def reach_into(values: Sequence[ir.Value], sources: Container[ir.Value]) -> Reach:
    """Of the ops that lead from `sources` to `values`, which are of one size. A row is one of the last value."""
    columns = product(shape_of(values[-1])[-1:])
    row = Index.of(shared_variable("row", size_of(values[-1]) // columns))
    element, reach = row * columns + Index.of(shared_variable("column", columns)), Reach.NOWHERE
    for value, position in all_reads([(value, unflatten(element, shape_of(value))) for value in values], sources):
        if value in sources:
            offset = flatten(position, shape_of(value))
            own = Reach.ELEMENT if offset == element else Reach.ROW if offset // columns == row else Reach.ANYWHERE
            reach = max(reach, own)
    return reach


def counts_along(value: ir.Value, dim: int) -> bool:
    """Whether each element is its own position along `dim`, as in a broadcast `arange`."""
    chain, own = view_chain(value) if size_of(value) else ViewChain(value, []), any_position(value)
    return isinstance(producer(chain.source), placed.IotaOp) and chain.position(own) == own[dim : dim + 1]


def start_variable(op: placed.DynamicSliceOp) -> Variable:
    return Variable(shape_of(op.input)[op.dim.value] - shape_of(op.result)[op.dim.value] + 1)


def dense_source(value: ir.Value, stop: Callable[[ir.Value], bool] = lambda _: False) -> tuple[ir.Value, int] | None:
    """If `value` is a dense run of the elements of a value further up its chain of views: that value, and the start.

    The start is a constant. The walk goes as far as it can, but not past a value at which `stop` is true.
    """
    element = Index.of(shared_variable("element", size_of(value)))
    position, found = unflatten(element, shape_of(value)), None
    while is_static_view(op := producer(value)):
        value, position = op.input, view[op](op, position)
        start = flatten(position, shape_of(value)) - element
        if not start.terms and not isinstance(start.constant, Extent):
            found = value, start.constant
        if stop(value):
            break
    return found
