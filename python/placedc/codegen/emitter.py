"""Emits the code for any value of a kernel's body at any position.

Nothing inside a kernel is stored. Asking for a value asks for its operands in turn, down to loads from the kernel's
inputs. The nest remembers what it has and hoists what it can, which is how a layer norm's mean is computed once a row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from placedc import dtypes
from placedc.codegen import elements, scalars
from placedc.codegen.blocks import BlockReader
from placedc.codegen.buffer import Buffer
from placedc.codegen.nest import Bound, Nest, Registers
from placedc.codegen.register import Register, constant, integer_type
from placedc.ir.access import (
    concat_parts,
    indexed_position,
    is_static_view,
    moved,
    reduced_position,
    start_variable,
    view,
)
from placedc.ir.build import constant_value, defining_op
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, flatten
from placedc.ir.quantized import field_at, format_from
from placedc.ir.table import OpTable
from placedc.ir.types import dtype_of, shape_of, size_from
from placedc.plan.block_format import Field
from placedc.sizes import Positions, Size, ceil_div, is_static, static, upper

# A float sum of more steps than this is added up in blocks, so that its error grows with the logarithm of its length.
SUM_BLOCK = 256

_emit: OpTable[Callable[["Emitter", Any, Position], Register]] = OpTable()


class Emitter:
    def __init__(self, nest: Nest, buffers: dict[ir.Value, Buffer], width: int) -> None:
        self.nest, self.buffers = nest, buffers
        self.width = width  # lanes in a vector
        # Values that the kernel's generator computes. They are emitted on demand, since their users may be hoisted.
        self.supplied: dict[ir.Value, Callable[[], Register]] = {}

    def at(self, value: ir.Value, position: Position) -> Register:
        """A vector if the value differs between the lanes of `position`, and else a scalar."""
        if value in self.supplied:
            return self.nest.cached(value, position, self.supplied[value])
        if value in self.buffers:
            return self.nest.cached(value, position, lambda: self.buffers[value][flatten(position, shape_of(value))])
        op = defining_op(value)
        if is_static_view(op):
            return self.at(op.input, view[op](op, position))
        return self.nest.cached(value, position, lambda: _emit[op](self, op, position))

    def matrix_of(self, op: placed.MatmulOp | placed.PackedMatmulOp, batch: Index) -> Index:
        """Which matrix of the right operand a batch is multiplied by."""
        return batch if op.groups is None else self.nest.bind(self.at(op.groups, (batch,)), shape_of(op.rhs)[0])

    def look_up(self, op: placed.GatherOp | placed.ScatterOp, picks: Position) -> tuple[list[Index], Register]:
        """The indices of a gather or a scatter, forced into range, and whether they were in it."""
        indices, valid = [], constant(1, elements.register_type(dtypes.BOOL))
        for operand, size in zip(op.indices, shape_of(op.input)[op.batch.value :], strict=False):
            index = self.at(operand, picks)
            in_range = (index >= 0) & (index < self.nest.compute(size))
            indices.append(self.nest.bind(in_range.select(index, 0), size))
            valid &= in_range
        return indices, valid

    def apply(self, fn: str, operands: Sequence[Register], source: dtypes.DType, target: dtypes.DType) -> Register:
        return scalars.apply(fn, operands, source, target)

    def within_part(self, index: Index, size: Size) -> Index:
        """An index into the part of a concatenation that was chosen for it."""
        return index

    def concatenated(
        self,
        is_late: Register,
        op: placed.ConcatOp,
        lanes: int,
        late: Callable[[], Register],
        early: Callable[[], Register],
    ) -> Register:
        """Chooses between two runs of a concatenation's parts."""
        return self.nest.either(is_late, elements.register_type(dtype_of(op.result)), lanes, late, early)

    def reduce(self, reduction: "Reduction", op: placed.ReduceOp, position: Position) -> Register:
        lanes, sizes = lanes_of(position), [shape_of(op.input)[dim] for dim in op.dims]

        def over(steps: tuple[Index, ...]) -> Register:
            if len(steps) == len(sizes):
                return self.at(op.input, reduced_position(op, position, steps))
            size, is_last = sizes[len(steps)], math.prod(sizes[len(steps) + 1 :]) == 1
            if size == 1:
                return over((*steps, Index()))
            if is_last and not lanes:
                return self.reduce_across_lanes(reduction, size, lambda step: over((*steps, step)))
            return reduction.loop(size, lanes, lambda step: over((*steps, step)))

        return over(())

    def reduce_across_lanes(self, reduction: "Reduction", size: Size, term: Callable[[Index], Register]) -> Register:
        """Reduces term(0), ... term(size - 1), which are scalars, a vector of them at a time."""
        width, totals, rest = self.width, [], size % self.width
        if upper(size) >= width:
            totals.append(reduction.loop(size // width, width, lambda i: term(i * width + self.nest.lanes(width))))
        if not is_static(rest):
            totals.append(reduction.loop(rest, 0, lambda i: term(i + (size - rest))))
        elif lanes := static(rest):
            totals.append(term(self.nest.lanes(lanes) + (size - rest)).splat(lanes))
        first, *others = (scalars.combine_lanes(total, reduction.combine) for total in totals)
        return reduction.combine(first, others[0]) if others else first


class Reduction:
    def __init__(self, nest: Nest, combiner: str, dtype: dtypes.DType) -> None:
        self.nest, self.combiner, self.dtype = nest, combiner, dtypes.accumulator(dtype)

    def combine(self, a: Register, b: Register) -> Register:
        return scalars.combine(self.combiner, a, b, self.dtype)

    def identity(self, lanes: int) -> Register:
        return elements.number(dtypes.identity(self.combiner, self.dtype), self.dtype, lanes)

    def loop(self, count: Size, lanes: int, term: Callable[[Index], Register]) -> Register:
        """Combines term(0), ... term(count - 1), lane by lane."""

        def in_order(start: Bound, stop: Bound) -> Register:
            def step(i: Index, total: Registers) -> Registers:
                return [self.combine(total[0], term(i))]

            return self.nest.fold(count, [self.identity(lanes)], step, start, stop)[0]

        def block(number: Index) -> Register:
            start = self.nest.compute(number * SUM_BLOCK)
            return in_order(start, (start + SUM_BLOCK).at_most(self.nest.compute(count)))

        if self.combiner != "sum" or not dtypes.is_float(self.dtype) or upper(count) <= 2 * SUM_BLOCK:
            return in_order(0, count)
        blocks, rest = divmod(count, SUM_BLOCK)
        if not is_static(rest):
            return self.loop(ceil_div(count, SUM_BLOCK), lanes, block)
        total = self.loop(blocks, lanes, lambda b: self.loop(SUM_BLOCK, lanes, lambda i: term(b * SUM_BLOCK + i)))
        return total + self.loop(rest, lanes, lambda i: term(i + (count - rest))) if rest else total


def lanes_of(position: Position) -> int:
    return max((index.lanes for index in position), default=0)


@_emit(placed.ConstantOp)
def _constant(emitter: Emitter, op: placed.ConstantOp, position: Position) -> Register:
    return elements.number(constant_value(op), dtype_of(op.result))


@_emit(placed.SizeOp)
def _size(emitter: Emitter, op: placed.SizeOp, position: Position) -> Register:
    return emitter.nest.compute(size_from(op.extent))


@_emit(placed.IotaOp)
def _iota(emitter: Emitter, op: placed.IotaOp, position: Position) -> Register:
    return emitter.nest.compute(position[0])


@_emit(placed.ElementwiseOp)
def _elementwise(emitter: Emitter, op: placed.ElementwiseOp, position: Position) -> Register:
    inputs = list(op.inputs)
    operands = [emitter.at(operand, position) for operand in inputs]
    return emitter.apply(op.fn.value, operands, dtype_of(inputs[-1]), dtype_of(op.result))


@_emit(placed.ReduceOp)
def _reduce(emitter: Emitter, op: placed.ReduceOp, position: Position) -> Register:
    reduction = Reduction(emitter.nest, op.combiner.value, dtype_of(op.result))
    return elements.rounded(emitter.reduce(reduction, op, position), dtype_of(op.result))


@_emit(placed.DequantizeOp)
def _dequantize(emitter: Emitter, op: placed.DequantizeOp, position: Position) -> Register:
    def locate(field: Field) -> tuple[Register, Register]:
        word, shift = field_at(op, field, position)
        return emitter.at(op.input, word), emitter.nest.compute(shift).resize(integer_type(32))

    return BlockReader(format_from(op.format), locate).weight()


@_emit(placed.MaskedSumOp)
def _masked_sum(emitter: Emitter, op: placed.MaskedSumOp, position: Position) -> Register:
    dtype, lanes = dtype_of(op.result), lanes_of(position)
    zero = elements.number(0, dtype)

    def term(k: Index) -> Register:
        is_picked = emitter.at(op.mask, (*position[:-1], k))
        return is_picked.select(emitter.at(op.input, (*position[:-2], k, position[-1])), 0)

    def total() -> Register:
        return elements.rounded(Reduction(emitter.nest, "sum", dtype).loop(shape_of(op.mask)[-1], lanes, term), dtype)

    return emitter.nest.either(emitter.at(op.enabled, ()), zero.element, lanes, total, lambda: zero)


@_emit(placed.RepairProductOp)
def _repair_product(emitter: Emitter, op: placed.RepairProductOp, position: Position) -> Register:
    estimate, dtype = emitter.at(op.estimate, position), dtype_of(op.result)
    is_lost = (estimate - estimate).compare("ne", 0)

    def product(k: Index) -> Register:
        left, is_padding = (emitter.at(operand, (*position[:-1], k)) for operand in (op.lhs, op.padding))
        return is_padding.select(0, left * emitter.at(op.rhs, (k, position[-1])))

    def repaired() -> Register:
        total = Reduction(emitter.nest, "sum", dtype).loop(shape_of(op.lhs)[-1], lanes_of(position), product)
        return is_lost.select(total, estimate)

    return emitter.nest.either(
        scalars.any_lane(is_lost), estimate.element, lanes_of(position), repaired, lambda: estimate
    )


@_emit(placed.GatherOp)
def _gather(emitter: Emitter, op: placed.GatherOp, position: Position) -> Register:
    picks = position[: len(shape_of(op.indices[0]))]
    indices, valid = emitter.look_up(op, picks)
    return valid.select(emitter.at(op.input, indexed_position(op, position, indices)), 0)


@_emit(placed.DynamicSliceOp)
def _dynamic_slice(emitter: Emitter, op: placed.DynamicSliceOp, position: Position) -> Register:
    start = emitter.nest.bind(emitter.at(op.start, ()), start_variable(op).extent)
    return emitter.at(op.input, moved(position, op.dim.value, position[op.dim.value] + start))


@_emit(placed.ConcatOp)
def _concat(emitter: Emitter, op: placed.ConcatOp, position: Position) -> Register:
    dim = op.dim.value

    def search(parts: Sequence[tuple[ir.Value, Positions]]) -> Register:
        if len(parts) == 1:
            ((part, filled),) = parts
            index = emitter.within_part(position[dim] - filled.start, shape_of(part)[dim])
            return emitter.at(part, moved(position, dim, index))
        early, late = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        past = sign_test(position[dim] - late[0][1].start)
        if past.bounds[0] >= 0 or past.bounds[1] < 0:
            return search(late if past.bounds[0] >= 0 else early)
        is_late = emitter.nest.compute(past) >= 0
        return emitter.concatenated(is_late, op, lanes_of(position), lambda: search(late), lambda: search(early))

    return search(concat_parts(op))


def sign_test(index: Index) -> Index:
    """An index that is negative exactly when `index` is, and is the same in all lanes if that can be shown."""
    uniform = Index(index.constant, {atom: c for atom, c in index.terms.items() if not Index.of(atom).lanes})
    coarse = index // (uniform.alignment or 1)
    return index if coarse.lanes else coarse
