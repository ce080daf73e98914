"""The threads that share a task, and how they combine their values: by shuffles in a warp, then in shared memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir.dialects import arith, gpu, nvvm

from placedc.codegen.buffer import Buffer
from placedc.codegen.emitter import Reduction
from placedc.codegen.nest import Nest, Registers
from placedc.codegen.register import Register, bits_of, constant, integer_type, long
from placedc.codegen.scalars import combine_lanes, lane_of
from placedc.dtypes import DType
from placedc.ir.index import Index, Position
from placedc.sizes import Size, ceil_div, estimate, lower, upper
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import BUSY_BLOCKS, BUSY_THREADS, WARP

MIN_BLOCK = 128
MAX_BLOCK = 512  # leaves each thread 128 registers
# A thread's share of a row is written out up to this many items, which then stay in registers from pass to pass.
HELD_ITEMS = 4
COLUMN_TEAM = 16  # threads that share a column at the least, if it is longer than that

Combine = Callable[[Register, Register], Register]
Items = Sequence[tuple[Index, Register]]  # each with whether it exists


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def team_size(tasks: Size, items: Size, most: int = MAX_BLOCK) -> int:
    """A thread for each item. If the GPU is busy anyway, fewer: down to a warp, which needs no barrier."""
    size = min(power_of_two(max(estimate(items), 1)), most)
    while size > WARP and estimate(tasks) * size >= 2 * BUSY_THREADS and 2 * estimate(items) <= size * HELD_ITEMS:
        size //= 2
    return size


def shuffled(x: Register, distance: int | Register) -> Register:
    """The value of the thread whose number differs in the bits of `distance`. The whole warp must ask."""
    word, bits = integer_type(32), bits_of(x.element)
    if x.lanes:
        return from_lanes([shuffled(lane_of(x, lane), distance) for lane in range(x.lanes)])
    if x.is_float:
        return shuffled(x.convert(arith.bitcast, integer_type(bits)), distance).convert(arith.bitcast, x.element)
    if bits > bits_of(word):
        low, high = (shuffled(half.resize(word), distance).convert(arith.extui, x.element) for half in (x, x >> 32))
        return low | (high << 32)
    offset, width = long(distance).resize(word).value, constant(WARP, word).value
    return Register(gpu.shuffle(x.resize(word).value, offset, width, gpu.ShuffleMode.XOR)[0]).resize(x.element)


def finish_loading() -> None:
    """Has all earlier loads issued by now. To save registers, ptxas would issue some only when others have arrived."""
    nvvm.bar_warp_sync(constant(-1, integer_type(32)).value)


def butterfly(x: Register, combine: Combine, threads: int, spread: int = 1) -> Register:
    """Combines `x` over this many threads of a warp, `spread` apart. Each of them gets the same bits."""
    for step in range(threads.bit_length() - 1):
        x = combine(x, shuffled(x, spread << step))
    return x


def scattering_butterfly(
    nest: Nest, values: Registers, combine: Combine, member: Index, threads: int, spread: int = 1
) -> tuple[list[Register], Index, Register]:
    """Like `butterfly` on each value, in far fewer shuffles: at each step a thread hands over half of what it holds.

    Gives the combined values that this member is left with, the number of the first, and whether it is the first member
    to have them.
    """
    held, first, distance = list(values), Index(), 1
    while distance < threads and len(held) % 2 == 0:
        half, side = len(held) // 2, member // distance % 2
        is_upper = nest.compute(side) > 0
        pairs = [(is_upper.select(b, a), is_upper.select(a, b)) for a, b in zip(held[:half], held[half:], strict=True)]
        held = [combine(kept, shuffled(given, distance * spread)) for kept, given in pairs]
        first, distance = first + side * half, 2 * distance
    return (
        [butterfly(x, combine, threads // distance, distance * spread) for x in held],
        first,
        nest.compute(member) < distance,
    )


def interleaving(tasks: Size, items: Size) -> tuple[int, int]:
    """The size and the spread of teams whose tasks lie side by side in memory, while a task's items lie far apart."""
    tasks, items = max(estimate(tasks), 1), max(estimate(items), 1)
    enough = max(power_of_two(ceil_div(BUSY_THREADS, tasks)), COLUMN_TEAM if items > COLUMN_TEAM else 1)
    size = min(power_of_two(ceil_div(items, HELD_ITEMS)), enough, MAX_BLOCK // 2)
    spread = min(max(2, MAX_BLOCK // 2 // size), WARP)  # two vectors fill the least that memory delivers
    while spread * size > MIN_BLOCK and spread > 2 and tasks < spread * BUSY_BLOCKS:
        spread //= 2
    return size, spread


class Teams(NamedTuple):
    """`size` threads for each of `tasks`. Threads of `spread` consecutive tasks alternate."""

    tasks: Size
    size: int = 1
    spread: int = 1

    @property
    def threads(self) -> int:
        """In a block. Blocks of little work are made larger, or they would end faster than they can be started."""
        is_light = self.size == 1 and estimate(self.tasks) >= BUSY_THREADS
        return max(self.size * self.spread, MIN_BLOCK * (1 + is_light))

    def blocks(self, threads: int) -> Size:
        return ceil_div(self.tasks, threads // self.size)


class Team:
    """Launches `Teams`, and is the thread's own.

    Spare threads repeat the last task, so that all reach every shuffle and barrier; they are not `active`.
    """

    def __init__(self, frame: Frame, tasks: Size, size: int = 1, spread: int = 1) -> None:
        self.frame, self.nest, self.size, self._spread = frame, frame.nest, size, spread
        teams = Teams(tasks, size, spread)
        threads = frame.threads or teams.threads
        block, self.thread = frame.launch(teams.blocks(threads), threads)
        self._band, within = divmod(self.thread, size * spread)
        self.member, self._neighbour = divmod(within, spread)
        number, count = (
            self.nest.compute(block * (threads // size) + self._band * spread + self._neighbour),
            self.nest.compute(tasks),
        )
        self.task, self.is_active = self.nest.bind(number.at_most(count - 1), tasks), number < count
        self.leads = self.is_active & self.nest.compute(self.member).compare("eq", 0)
        # One variable for one meaning, so that the nest knows a value that an earlier pass over the row computed.
        self.lanes = {1 << power: self.nest.lanes(1 << power) for power in range(frame.width.bit_length())}.__getitem__
        self._held_item = functools.cache(lambda step, count: self.item(Index(step), count))
        self._partials: dict[tuple[DType, int], list[Buffer]] = defaultdict(list)

    def shares(self, position: Position) -> bool:
        """Whether every thread is about to ask for a value, and those of a team for the same one."""
        variables = {variable for index in position for variable in index.variables if not variable.lanes}
        return self.nest.is_outermost and variables <= self.task.variables

    def item(self, step: Index, count: Size) -> tuple[Index, Register]:
        """This thread's item in one round of dealing out `count`, and whether there was one left for it."""
        return self.frame.clamped(step * self.size + self.member, count)

    def each(self, count: Size, body: Callable[[Index, Register], None]) -> None:
        def run(items: Items) -> None:
            for item in items:
                body(*item)

        self.each_group(count, run)

    def each_group(self, count: Size, body: Callable[[Items], None]) -> None:
        """Deals out `count` items, and gives the thread a few of its own at a time."""
        if self.nest.is_outermost and (held := self._held(count)):
            body(held)
        else:
            with self.nest.loop(self._groups(count)) as group:
                body(self._group(group, count))

    def reduce(
        self, reduction: Reduction, count: Size, term: Callable[[Index], Register], lanes: int, width: int
    ) -> Register:
        """Combines term(0), ... term(count - 1), which have `lanes` lanes. Scalars are taken `width` at a time.

        If that leaves some over, the team must have a member for each.
        """
        width = 1 if lanes else width
        (items, rest), held = divmod(count, width), width if width > 1 else lanes

        def total(group: Items) -> Register:
            terms = (
                exists.select(term(item * width + self.lanes(width)), reduction.identity(held))
                for item, exists in group
            )
            return functools.reduce(reduction.combine, terms)

        if group := self._held(items):
            own = total(group)
        else:
            own = reduction.loop(self._groups(items), held, lambda number: total(self._group(number, items)))
        own = own if lanes else combine_lanes(own, reduction.combine)
        if rest:
            place, exists = self.frame.clamped(self.member + items * width, count)
            last = self.nest.either(exists, own.element, 0, lambda: term(place), lambda: reduction.identity(0))
            own = reduction.combine(own, last)
        return self.combine(own, reduction.combine, reduction.dtype)

    def scan(self, x: Register, reduction: Reduction) -> tuple[Register, Register]:
        """The combination of the earlier members' values, and that of all. Teams must not alternate."""
        nest, combine, earlier = self.nest, reduction.combine, reduction.identity(0)
        member, warps = nest.compute(self.member), self.size // WARP
        for distance in (1 << step for step in range(min(self.size, WARP).bit_length() - 1)):
            other = shuffled(x, distance)
            earlier, x = ((member & distance) > 0).select(combine(other, earlier), earlier), combine(x, other)
        if warps <= 1:
            return earlier, x
        totals = self.frame.shared(self.frame.threads // WARP, reduction.dtype)
        with nest.only_if(nest.compute(self.thread % WARP) < 1):
            totals[self.thread // WARP] = x
        gpu.barrier()
        before = total = reduction.identity(0)
        for warp in range(warps):
            total = combine(total, totals[self._band * warps + warp])
            before = (member >= (warp + 1) * WARP).select(total, before)
        gpu.barrier()  # a loop may come back here
        return combine(before, earlier), total

    def _held(self, count: Size) -> Items:
        """All the thread's items, if they are few. With a count of 0 there would be no last item to repeat."""
        steps = ceil_div(upper(count), self.size)
        return [self._held_item(step, count) for step in range(steps)] if steps <= HELD_ITEMS and lower(count) else []

    def _groups(self, count: Size) -> Size:
        return ceil_div(count, self.size * self._group_size(count))

    def _group(self, number: Index, count: Size) -> Items:
        size = self._group_size(count)
        return [self.item(number * size + step, count) for step in range(size)]

    def _group_size(self, count: Size) -> int:
        return max(min(ceil_div(upper(count), self.size), HELD_ITEMS), 1)

    def combine(self, x: Register, combine: Combine, dtype: DType) -> Register:
        """Gives every member the combination of all their values. It must not be in a loop."""
        in_warp, spread = min(self.size, WARP // self._spread), self._spread
        x, warps = butterfly(x, combine, in_warp, spread), self.size // in_warp
        if warps == 1:
            return x
        width = x.lanes or 1
        # Two buffers take turns: the barrier of each comes after the last reads of the other.
        turns, size = self._partials[dtype, width], self.frame.threads // WARP * spread * width
        turns.append(turns[-2] if len(turns) >= 2 else self.frame.shared(size, dtype))
        partials = turns[-1]

        def slot(warp: Index) -> Index:
            return (warp * spread + self._neighbour) * width + self.nest.lanes(width)

        with self.nest.only_if(self.nest.compute(self.thread % WARP) < spread):
            partials[slot(self.thread // WARP)] = x
        gpu.barrier()
        return functools.reduce(combine, [partials[slot(self._band * warps + warp)] for warp in range(warps)])
