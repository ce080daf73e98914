"""Scan, sort and scatter, spread over threads in ways that keep their order."""

import math

from mlir.dialects import gpu

from placedc.arrays import ceil_div
from placedc.codegen import serial
from placedc.codegen.register import Register, long
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.kernels import stored_op
from placedc.ir.types import shape_of
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.team import MAX_BLOCK, MIN_BLOCK, Team, power_of_two


def generate_scan(frame: Frame) -> None:
    """Each member totals a run of the row, and then scans it, starting from the totals of the runs before it."""
    op, nest, emitter = stored_op(frame.kernel, placed.ScanOp), frame.nest, DeviceEmitter(frame)
    size, reduction = shape_of(op.input)[-1], serial.scan_reduction(emitter, op)
    team = Team(frame, serial.count_rows(op), min(power_of_two(math.isqrt(size)), MIN_BLOCK))
    run = ceil_div(size, team.size)
    start, stop = team.member * run, nest.compute((team.member + 1) * run).at_most(size)
    totals, first = frame.shared(frame.threads, reduction.dtype), team.thread - team.member

    identity = [reduction.identity(0)]
    (totals[team.thread],) = nest.fold(size, identity, serial.scan_step(emitter, op, None, team.task), start, stop)
    gpu.barrier()
    before = nest.fold(team.size, identity, lambda i, x: [reduction.combine(x[0], totals[first + i])], stop=team.member)
    with nest.only_if(team.is_active):
        nest.fold(size, before, serial.scan_step(emitter, op, frame.result, team.task), start, stop)


def generate_sort(frame: Frame) -> None:
    """A bitonic network on the positions, in the result's memory.

    Each merge starts by comparing mirrored places, so every comparison ascends, and places past the end are left out.
    """
    op, nest, emitter = stored_op(frame.kernel, placed.SortOp), frame.nest, DeviceEmitter(frame)
    size, result = shape_of(op.input)[-1], frame.result
    pairs, merges = power_of_two(size) // 2, (size - 1).bit_length()
    team = Team(frame, serial.count_rows(op), min(max(pairs, 1), MAX_BLOCK))

    def fill(place: Index, exists: Register) -> None:
        with nest.only_if(team.is_active & exists):
            result[team.task * size + place] = nest.compute(place)

    team.each(size, fill)
    if not merges:
        return
    with nest.loop(merges) as merge, nest.loop(merges, stop=merge + 1) as step:
        distance = long(1) << nest.compute(merge - step)
        flipped = nest.compute(step).compare("eq", 0).select(distance * 2 - 1, distance)

        def order(pair: Index, _: Register) -> None:
            low = nest.compute(pair) * 2 - (nest.compute(pair) & (distance - 1))
            with nest.only_if(team.is_active & ((low ^ flipped) < size)):
                first, second = (team.task * size + nest.bind(place, size) for place in (low, low ^ flipped))
                a, b = result[first], result[second]
                with nest.only_if(serial.sorts_before(emitter, op, team.task, b, a)):
                    result[first], result[second] = b, a

        gpu.barrier()
        team.each(pairs, order)


def generate_scatter(frame: Frame) -> None:
    """A thread has the same vector of every slice, so updates of one element are made by one thread, in order."""
    op = stored_op(frame.kernel, placed.ScatterOp)
    shape = serial.slice_shape(op)
    width = math.gcd(math.prod(shape[-1:]), frame.width)
    vectors = math.prod(shape) // width
    team = Team(frame, serial.count_rows(op) * vectors)
    row, vector = divmod(team.task, vectors)
    with frame.nest.only_if(team.is_active), serial.each_pick(DeviceEmitter(frame), op, frame.result, row) as update:
        update(vector * width + frame.nest.lanes(width))
