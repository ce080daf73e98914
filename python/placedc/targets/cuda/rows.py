"""Elementwise chains and the reductions between them. Neighbouring threads take neighbouring vectors."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from mlir import ir

from placedc.codegen.register import Register
from placedc.codegen.vectorise import choose_walk
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import reductions_in, stored_values
from placedc.ir.types import bytes_of, dtype_of, shape_of, size_of
from placedc.sizes import Size, ceil_div, estimate, upper
from placedc.targets.cuda.coalescing import (
    Transposition,
    has_dense_rows,
    transposition_in,
    vector_width,
    widest_dividing,
)
from placedc.targets.cuda.domain import Domain, domain_of
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import BUSY_BLOCKS, SECTOR_BYTES, WARP
from placedc.targets.cuda.team import (
    HELD_ITEMS,
    MAX_BLOCK,
    MIN_BLOCK,
    Items,
    Team,
    Teams,
    interleaving,
    power_of_two,
    team_size,
)

# The tile of a block that transposes: lines of the result, and vectors in each.
TILE_LINES, TILE_VECTORS = 32, 8
HEAVY_BYTES = 2**20  # more than a few multiprocessors should have to move


class RowsSchedule(NamedTuple):
    """How a rows kernel is shared out among threads."""

    domain: Domain
    width: int  # of the vectors that are stored
    teams: Teams
    pieces: int = 1  # teams that each reduce the same row, and store a part of it
    reduces_first: bool = False  # every reduction is that of the team's own task
    transposition: Transposition | None = None


def schedule_rows(kernel: placed.KernelOp) -> RowsSchedule:
    values, reductions, most = stored_values(kernel), reductions_in(kernel), vector_width(kernel)
    reduced = max((estimate(size_of(op.input)) // max(estimate(size_of(op.result)), 1) for op in reductions), default=1)
    domain = domain_of(kernel)
    deep = [depth for value in values if domain and (depth := domain.depth(value)) != 1]
    if domain and domain.inner == 1 and (deep or all(has_dense_rows(op.input) for op in reductions)):
        return _along_rows(domain, deep, reduced, most)._replace(reduces_first=True)
    if domain and deep:
        return _across_columns(domain, max(reduced, *map(estimate, deep)), most)._replace(reduces_first=True)

    assert len(set(map(size_of, values))) == 1, "results of several sizes need a domain"
    rows, columns, _, _, has_row_work, _ = choose_walk(values, most)
    if has_row_work:
        return _along_rows(Domain(rows, 1), [columns], reduced, most)
    if columns == 1:
        return _along_rows(Domain(rows, 1), [], reduced, most)
    if not reductions and (turned := transposition_in(values, most)):
        tiles = turned.batches * ceil_div(turned.lines, TILE_LINES) * ceil_div(turned.vectors, TILE_VECTORS)
        teams = Teams(tiles, TILE_LINES * TILE_VECTORS)
        return RowsSchedule(Domain(rows, columns), turned.width, teams, transposition=turned)
    # Many operands for few results: narrower vectors make enough blocks.
    is_heavy = sum(estimate(bytes_of(x)) for x in (*kernel.inputs, *kernel.results)) > HEAVY_BYTES
    while (schedule := _across_columns(Domain(rows, columns), reduced, most)).width > 1 and is_heavy:
        if estimate(schedule.teams.blocks(schedule.teams.threads)) >= BUSY_BLOCKS:
            break
        most //= 2
    return schedule


def _along_rows(domain: Domain, lengths: Sequence[Size], reduced: int, most: int) -> RowsSchedule:
    """A team reduces a row, and then stores it. Few rows that are far longer than what they reduce are cut up."""
    width = widest_dividing(most, *lengths)
    items, reduced_items = max(map(estimate, lengths), default=0) // width, ceil_div(reduced, width)
    if estimate(domain.outer) < BUSY_BLOCKS and reduced_items <= MAX_BLOCK * HELD_ITEMS < items:
        size = min(max(power_of_two(reduced_items), MIN_BLOCK), MAX_BLOCK)
        pieces = ceil_div(max(map(upper, lengths)) // width, size)
        return RowsSchedule(domain, width, Teams(domain.outer * pieces, size), pieces)
    return RowsSchedule(domain, width, Teams(domain.outer, team_size(domain.outer, max(items, reduced_items))))


def _across_columns(domain: Domain, depth: int, most: int) -> RowsSchedule:
    """A team has one vector. Without a reduction, it is one thread."""
    width = widest_dividing(most, domain.inner)
    tasks = domain.tasks // width
    return RowsSchedule(domain, width, Teams(tasks, *interleaving(tasks, depth)))


def generate_rows(frame: Frame) -> None:
    schedule = schedule_rows(frame.kernel)
    frame.width = vector_width(frame.kernel)
    team = Team(frame, *schedule.teams)
    if schedule.transposition:
        _generate_tile(frame, team, schedule.transposition)
        return
    # In place, a spare thread must not read what another overwrites. Such a kernel has no teams that would need it.
    with frame.nest.only_if(team.is_active) if team.size == 1 else nullcontext():
        _generate_task(frame, team, schedule)


def _generate_task(frame: Frame, team: Team, schedule: RowsSchedule) -> None:
    """Every thread computes the kernel's values, since that may take all of a team. Only some store them."""
    (domain, width, _, pieces, reduces_first, _), emitter = schedule, DeviceEmitter(frame, team)
    task, piece = divmod(team.task, pieces)
    task_width, step_width = (1, width) if domain.inner == 1 else (width, 1)
    own = task * task_width + team.lanes(task_width)
    outer, inner = divmod(own, domain.inner)
    for op in reductions_in(frame.kernel) if reduces_first else ():
        emitter.settle(op.result, unflatten(own, shape_of(op.result)))

    by_depth: dict[Size, list[int]] = {}
    for number, value in enumerate(values := stored_values(frame.kernel)):
        by_depth.setdefault(domain.depth(value), []).append(number)
    if numbers := by_depth.pop(1, None):
        _store(frame, emitter, numbers, [(own, team.leads & frame.nest.compute(piece).compare("eq", 0))])
    for depth, numbers in by_depth.items():

        def store_items(items: Items, numbers: list[int] = numbers) -> None:
            steps = [(item * step_width + team.lanes(step_width), team.is_active & exists) for item, exists in items]
            offsets = [(domain.offset(values[numbers[0]], outer, step, inner), exists) for step, exists in steps]
            _store(frame, emitter, numbers, offsets)

        if pieces == 1:
            team.each_group(depth // step_width, store_items)
        else:
            store_items([frame.clamped(piece * team.size + team.member, depth // step_width)])


def _generate_tile(frame: Frame, team: Team, turned: Transposition) -> None:
    """A warp stores one sector in each of several lines. So its loads, which go across the lines, fill sectors too."""
    values = stored_values(frame.kernel)
    wide = min(ceil_div(SECTOR_BYTES, turned.width * min(dtype_of(x).itemsize for x in values)), TILE_VECTORS)
    tall = WARP // wide
    tiles = turned.batches, ceil_div(turned.lines, TILE_LINES), ceil_div(turned.vectors, TILE_VECTORS)
    batch, tile_row, tile_column = unflatten(team.task, tiles)
    warp_row, warp_column, row, column = unflatten(team.member, (TILE_LINES // tall, TILE_VECTORS // wide, tall, wide))
    line, has_line = frame.clamped(tile_row * TILE_LINES + warp_row * tall + row, turned.lines)
    vector, has_vector = frame.clamped(tile_column * TILE_VECTORS + warp_column * wide + column, turned.vectors)
    offset = ((batch * turned.lines + line) * turned.vectors + vector) * turned.width + team.lanes(turned.width)
    with frame.nest.only_if(exists := team.is_active & has_line & has_vector):
        store(frame, DeviceEmitter(frame), offset, exists)


def store(frame: Frame, emitter: DeviceEmitter, offset: Index, is_wanted: Register) -> None:
    """All the kernel's results, which are of one size."""
    _store(frame, emitter, range(len(frame.results)), [(offset, is_wanted)])


def _store(frame: Frame, emitter: DeviceEmitter, numbers: Sequence[int], offsets: Items) -> None:
    """These results, at each offset that is wanted. All loads come before the first store, and so overlap."""
    values: list[ir.Value] = [stored_values(frame.kernel)[number] for number in numbers]
    computed = [[emitter.at(value, unflatten(offset, shape_of(value))) for value in values] for offset, _ in offsets]
    for (offset, is_wanted), registers in zip(offsets, computed, strict=True):
        with frame.nest.only_if(is_wanted):
            for number, register in zip(numbers, registers, strict=True):
                frame.results[number][offset] = register
