"""Scan, sort and scatter, spread over threads in ways that keep their order. `split-ordered` prepares large ones."""

import functools
import itertools
import operator

from placedc.codegen import scalars, serial
from placedc.codegen.emitter import Reduction
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, long
from placedc.dtypes import INT32, INT64
from placedc.ir.access import indexed_position
from placedc.ir.attributes import GROUPED, SORTED_RUNS
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, flatten, unflatten
from placedc.ir.kernels import stored_op
from placedc.ir.types import integer_from, shape_of, size_of
from placedc.sizes import ceil_div, product, upper
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.coalescing import widest_dividing
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.team import Team, interleaving, team_size

LOOK_AHEAD = 16  # updates of one element that a thread loads at a time


def generate_scan(frame: Frame) -> None:
    """A team goes along a row, a vector to each member. Each starts from the total of all that comes before it."""
    op, nest, emitter = stored_op(frame.kernel, placed.ScanOp), frame.nest, DeviceEmitter(frame)
    (*outer, size), reduction, rows = shape_of(op.input), serial.scan_reduction(emitter, op), serial.count_rows(op)
    width = widest_dividing(frame.width, size)
    team = Team(frame, rows, team_size(rows, size // width))

    def step(number: Index, carried: Registers) -> Registers:
        item, exists = team.item(number, size // width)
        column = item * width + team.lanes(width)
        loaded = emitter.at(op.input, (*unflatten(team.task, outer), column)).splat(column.lanes)
        wide = exists.select(loaded.resize(carried[0].element), reduction.identity(column.lanes))
        own = [scalars.lane_of(wide, lane) for lane in range(wide.lanes)] or [wide]
        earlier, total = team.scan(functools.reduce(reduction.combine, own), reduction)
        _, *prefixes = itertools.accumulate(own, reduction.combine, initial=reduction.combine(carried[0], earlier))
        with nest.only_if(team.is_active & exists):
            frame.result[team.task * size + column] = (from_lanes(prefixes) if wide.lanes else prefixes[0]).resize(
                loaded.element
            )
        return [reduction.combine(carried[0], total)]

    nest.fold(ceil_div(size // width, team.size), [reduction.identity(0)], step)


def generate_sort(frame: Frame) -> None:
    """A team counts the elements that sort before its own, by a binary search in each run that is already in order."""
    op, nest = stored_op(frame.kernel, placed.SortOp), frame.nest
    size, elements = shape_of(op.input)[-1], size_of(op.input)
    run = integer_from(op.attributes[SORTED_RUNS]) if SORTED_RUNS in op.attributes else 1
    team, emitter = Team(frame, elements, *interleaving(elements, size // run)), DeviceEmitter(frame)
    row, place = divmod(team.task, size)
    own, counter = nest.compute(place), Reduction(nest, "sum", INT32 if upper(size) < 2**31 else INT64)

    def count_before(number: Index) -> Register:
        start, count = nest.compute(number * run), long(0)
        for step in (1 << power for power in reversed(range(run.bit_length()))):
            more = (count + step).at_most(run)
            count = serial.sorts_before(emitter, op, row, start + more - 1, own).select(more, count)
        return count.resize(counter.identity(0).element)

    rank = team.reduce(counter, size // run, count_before, 0, 1)
    with nest.only_if(team.leads):
        frame.result[row * size + nest.bind(rank.resize(own.element), size)] = own


def generate_scatter(frame: Frame) -> None:
    """All the updates of an element are made by one thread, in order. It has the same vector of several slices."""
    op = stored_op(frame.kernel, placed.ScatterOp)
    shape, picks = serial.slice_shape(op), product(shape_of(op.indices[0])[op.batch.value :])
    width = widest_dividing(min(frame.width, 4) if GROUPED in op.attributes else frame.width, product(shape[-1:]))
    tasks = serial.count_rows(op), picks if GROUPED in op.attributes else 1, product(shape) // width
    team = Team(frame, product(tasks))
    row, pick, vector = unflatten(team.task, tasks)
    within = vector * width + team.lanes(width)
    with frame.nest.only_if(team.is_active):
        if GROUPED in op.attributes:
            _Group(frame, op, row, pick, within).apply()
        else:
            with serial.each_pick(DeviceEmitter(frame), op, frame.result, row) as update:
                update(within)


class _Group:
    """The adjacent picks that have the same indices as one of them. The thread of the first makes all their updates."""

    def __init__(self, frame: Frame, op: placed.ScatterOp, row: Index, pick: Index, within: Index) -> None:
        self._op, self._nest, self._emitter, self._result = op, frame.nest, DeviceEmitter(frame), frame.result
        shape, batch = shape_of(op.indices[0]), op.batch.value
        self._row, self._picks = unflatten(row, shape[:batch]), shape[batch:]
        self._pick, self._within = frame.nest.compute(pick), unflatten(within, serial.slice_shape(op))
        self._indices, self._is_valid = self._emitter.look_up(op, self._position(self._pick))

    def apply(self) -> None:
        op, nest, combiner = self._op, self._nest, self._op.combiner.value
        position = indexed_position(op, (*self._position(self._pick), *self._within), self._indices)
        offset = flatten(position, shape_of(op.input))
        if combiner == "set":  # only the last one counts
            with nest.only_if(self._is_valid & ~self._has(self._pick + 1)):
                self._result[offset] = self._update(self._pick)
            return

        def combined(total: Register, update: Register) -> Register:
            return scalars.combine(combiner, total, update, self._result.dtype)

        def step(state: Registers) -> Registers:
            first, total = state
            for belongs, update in [(self._has(first + n), self._update(first + n)) for n in range(LOOK_AHEAD)]:
                total = belongs.select(combined(total, update), total)
            return [first + LOOK_AHEAD, total]

        with nest.only_if(self._is_valid & ~self._has(self._pick - 1)):
            start = [self._pick + 1, combined(self._result[offset], self._update(self._pick))]
            self._result[offset] = nest.repeat_while(start, lambda state: self._has(state[0]), step)[1]

    def _position(self, pick: Register) -> Position:
        """In the indices, of this pick or of the nearest that exists."""
        count = product(self._picks)
        nearest = self._nest.bind(pick.at_least(0).at_most(self._nest.compute(count - 1)), count)
        return (*self._row, *unflatten(nearest, self._picks))

    def _has(self, pick: Register) -> Register:
        indices, is_valid = self._emitter.look_up(self._op, self._position(pick))
        equal = (self._nest.compute(a - b).compare("eq", 0) for a, b in zip(indices, self._indices, strict=True))
        exists = (pick >= 0) & (pick < self._nest.compute(product(self._picks)))
        return functools.reduce(operator.and_, equal, is_valid & exists)

    def _update(self, pick: Register) -> Register:
        return self._emitter.at(self._op.updates, (*self._position(pick), *self._within))
