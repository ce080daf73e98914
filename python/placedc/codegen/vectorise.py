"""Chooses the rows and columns in which a kernel's results are walked, by trying them in the index algebra."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from placedc.codegen.emitter import lanes_of, sign_test
from placedc.ir.access import concat_parts, reads
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, Quotient, Remainder, Variable, flatten, shared_variable, unflatten
from placedc.ir.types import shape_of, size_of
from placedc.sizes import Size, ceil_div, estimate, is_static, product

# Instructions for one lane of a load that is not dense.
GATHER_COST = 3
# Instructions to divide a vector by a size that varies, in 64 bits.
WIDE_DIVISION_COST = 16
# Enough to share out evenly. If such rows are whole dense vectors, no other walk is worth the time to try it.
MANY_ROWS = 128


class Walk(NamedTuple):
    """The result as rows x columns, with vectors of `width` along the columns."""

    rows: Size
    columns: Size
    width: int
    cost: float  # roughly, the instructions of the whole kernel in the largest call
    has_row_work: bool  # whether a reduction is hoisted out of the loop over the columns
    is_dense: bool  # whether no load is a gather


def choose_walk(values: Sequence[ir.Value], width: int) -> Walk:
    """The cheapest of: the last dimension, several last dimensions as one, and one element at a time.

    The values are of one size, and the dimensions are those of the last.
    """
    shape = shape_of(values[-1])
    natural = _try(values, product(shape[-1:]), width)
    # Fusion counted on reductions being done once for each of the last dimension's rows.
    if natural.has_row_work or (
        natural.is_dense and natural.columns % width == 0 and estimate(natural.rows) >= MANY_ROWS
    ):
        return natural
    merged = dict.fromkeys(product(shape[start:]) for start in range(len(shape) + 1))
    walks = [natural if columns == natural.columns else _try(values, columns, width) for columns in merged]
    return min(walks, key=lambda walk: walk.cost)


def cost_across(value: ir.Value, dim: int, lanes: int) -> float:
    """Of the whole kernel, with vectors along `dim` in place of the last dimension."""
    shape, lane = shape_of(value), Variable(lanes, lanes)
    before, after = (Index.of(Variable(product(sizes))) for sizes in (shape[:dim], shape[dim + 1 :]))
    # Vectors at the edge step back or overhang, so they are never out of range.
    steps = ceil_div(shape[dim], lanes) if is_static(shape[dim]) else shape[dim] // lanes
    along = Index.of(Variable(steps)) * lanes + Index.of(lane)
    position = (*unflatten(before, shape[:dim]), along, *unflatten(after, shape[dim + 1 :]))
    costs = _Costs(lane, lanes)
    each = sum(cost for _, _, cost in costs.of(value, position, 1))
    # A call may fill few of the lanes. Only dense loads are worth that risk.
    return math.inf if costs.gathers and not is_static(shape[dim]) else estimate(size_of(value)) / lanes * each


def _try(values: Sequence[ir.Value], columns: Size, width: int) -> Walk:
    rows, lanes = size_of(values[-1]) // columns, min(width, estimate(columns))
    row, step = shared_variable("row", rows), shared_variable("step", columns // lanes)
    lane = shared_variable("lane", lanes, lanes)
    offset = Index.of(row) * columns + Index.of(step) * lanes + Index.of(lane)
    # A narrower vector at the end of a row takes a few more instructions than a full one.
    vectors = estimate(columns) // width + 1.5 * bool(columns % width)
    cost, has_row_work, costs = 2.0 * estimate(rows), False, _Costs(lane, width)
    for value in values:
        for op, is_hoisted, instructions in costs.of(value, unflatten(offset, shape_of(value)), 1):
            cost += instructions * estimate(rows) * (1 if is_hoisted else vectors)
            has_row_work |= is_hoisted and columns != 1 and isinstance(op, placed.ReduceOp)
    return Walk(rows, columns, width, cost, has_row_work, not costs.gathers)


def _division_cost(atom: Quotient | Remainder) -> int:
    return WIDE_DIVISION_COST if atom.dividend.lanes and not is_static(atom.divisor) else 1


class _Costs:
    def __init__(self, lane: Variable, width: int) -> None:
        self.lane, self.width, self.gathers = lane, width, False
        self.seen: set[tuple[ir.Value, Position]] = set()

    def of(self, value: ir.Value, position: Position, trips: float) -> Iterator[tuple[ir.OpView | None, bool, float]]:
        """For each op below `value`: whether it is the same in all columns, and its instructions."""
        if (value, position) in self.seen:
            return
        self.seen.add((value, position))
        op, lanes = producer(value), lanes_of(position)
        yield op, not lanes, trips * self._instructions(value, op, position)
        if isinstance(op, placed.ReduceOp) and not lanes:  # it has vectors of its own
            ((operand, inner, loops, _),) = reads(op, position)
            lane = next((loop for loop in reversed(loops) if loop.extent != 1), self.lane)
            sizes = (ceil_div(loop.extent, self.width) if loop is lane else loop.extent for loop in loops)
            steps = estimate(product(sizes))
            yield op, True, sum(cost for _, _, cost in _Costs(lane, self.width).of(operand, inner, trips * steps))
        elif op is not None:
            for operand, inner, loops, share in reads(op, position):
                if share:
                    yield from self.of(operand, inner, trips * share * estimate(product(loop.extent for loop in loops)))

    def _instructions(self, value: ir.Value, op: ir.OpView | None, position: Position) -> float:
        gather = GATHER_COST * min(self.width, estimate(self.lane.extent))
        if op is None:
            offset = flatten(position, shape_of(value))
            is_indirect = any(variable.lanes and variable is not self.lane for variable in offset.variables)
            divisions = sum(_division_cost(atom) for atom in offset.terms if not isinstance(atom, Variable))
            is_dense = offset.stride(self.lane) in (0, 1) and not is_indirect
            self.gathers |= not is_dense
            return divisions + (1 if is_dense else gather)
        if isinstance(op, placed.ConcatOp):
            # Every part that lanes may differ about is computed under a mask. A binary search skips the others.
            parts = concat_parts(op)
            masked = sum(bool(sign_test(position[op.dim.value] - span.start).lanes) for _, span in parts)
            return 4 * masked + (len(parts) - masked).bit_length()
        if isinstance(op, placed.IotaOp):
            return 1 if position[0].stride(self.lane) is not None else 8
        return isinstance(op, placed.ElementwiseOp | placed.ReduceOp | placed.GatherOp)
