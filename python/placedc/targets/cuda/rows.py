"""Elementwise chains and the reductions between them. Neighbouring threads take neighbouring vectors."""

import math
from contextlib import nullcontext

from placedc.arrays import ceil_div
from placedc.codegen.emitter import Emitter
from placedc.codegen.register import Register
from placedc.codegen.vectorise import choose_walk
from placedc.ir.attributes import IN_PLACE
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import body_of, stored_values
from placedc.ir.types import shape_of, size_of
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.team import Team, interleaving, team_size


def generate_rows(frame: Frame) -> None:
    values = stored_values(frame.kernel)
    rows, columns, _, _, has_row_work, _ = choose_walk(values, frame.width)
    width = math.gcd(columns, frame.width)
    reductions = [op for op in body_of(frame.kernel).operations if isinstance(op, placed.ReduceOp)]
    depth = max((size_of(op.input) // size_of(op.result) for op in reductions), default=1)

    if has_row_work:  # a team reduces a row, and then stores it
        team = Team(frame, rows, team_size(rows, max(columns, depth) // width))
        emitter, start = DeviceEmitter(frame, team), team.task * columns + team.lanes(width)
        team.each(
            columns // width, lambda item, exists: store(frame, emitter, start + item * width, team.is_active & exists)
        )
        return
    # A team makes one vector. Without a reduction, it is one thread.
    tasks = size_of(values[0]) // width
    shape = (team_size(tasks, ceil_div(depth, frame.width)), 1) if columns == 1 else interleaving(tasks, depth)
    team = Team(frame, tasks, *shape)
    emitter, offset = DeviceEmitter(frame, team), team.task * width + team.lanes(width)
    # A spare thread must not read what another overwrites. Such a kernel has no reduction that would need it.
    with frame.nest.only_if(team.leads) if IN_PLACE in frame.kernel.attributes else nullcontext():
        store(frame, emitter, offset, team.leads)


def store(frame: Frame, emitter: Emitter, offset: Index, is_wanted: Register) -> None:
    """Every thread computes the kernel's values, since that may take all of a team. Only some store them."""
    computed = [emitter.at(value, unflatten(offset, shape_of(value))) for value in stored_values(frame.kernel)]
    with frame.nest.only_if(is_wanted):
        for result, register in zip(frame.results, computed, strict=True):
            result[offset] = register
