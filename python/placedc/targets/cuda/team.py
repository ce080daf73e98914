"""The threads that share a task, and how they combine their values: by shuffles in a warp, then in shared memory."""

import functools
from collections import defaultdict
from collections.abc import Callable

from mlir.dialects import arith, gpu

from placedc.arrays import ceil_div
from placedc.codegen.buffer import Buffer
from placedc.codegen.emitter import Reduction
from placedc.codegen.nest import Nest, Registers
from placedc.codegen.register import Register, bits_of, constant, integer_type, long
from placedc.codegen.scalars import combine_lanes, lane_of
from placedc.dtypes import DType
from placedc.ir.index import Index, Position
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import BUSY_THREADS, WARP

MIN_BLOCK = 128
MAX_BLOCK = 512  # leaves each thread 128 registers
# A thread's share of a row is written out up to this many items, which then stay in registers from pass to pass.
HELD_ITEMS = 4

Combine = Callable[[Register, Register], Register]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def team_size(tasks: int, items: int, most: int = MAX_BLOCK) -> int:
    """A thread for each item. If the GPU is busy anyway, fewer: down to a warp, which needs no barrier."""
    size = min(power_of_two(items), most)
    while size > WARP and tasks * size >= 2 * BUSY_THREADS and 2 * items <= size * HELD_ITEMS:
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


def interleaving(tasks: int, items: int) -> tuple[int, int]:
    """The size and the spread of teams whose tasks lie side by side in memory, while a task's items lie far apart."""
    size = min(power_of_two(ceil_div(items, HELD_ITEMS)), power_of_two(ceil_div(BUSY_THREADS, tasks)), MAX_BLOCK // 2)
    return size, min(max(2, MIN_BLOCK // size), WARP)  # two vectors fill the least that memory delivers


class Team:
    """Launches `size` threads for each of `tasks`. Threads of `spread` consecutive tasks alternate.

    Spare threads repeat the last task, so that all reach every shuffle and barrier; they are not `active`.
    """

    def __init__(self, frame: Frame, tasks: int, size: int = 1, spread: int = 1) -> None:
        self.frame, self.nest, self.size, self._spread = frame, frame.nest, size, spread
        per_block = max(spread, MIN_BLOCK // size)
        block, self.thread = frame.launch(ceil_div(tasks, per_block), per_block * size)
        self._band, within = divmod(self.thread, size * spread)
        self.member, self._neighbour = divmod(within, spread)
        number = self.nest.compute(block * per_block + self._band * spread + self._neighbour)
        self.task, self.is_active = self.nest.bind(number.at_most(tasks - 1), tasks), number < tasks
        self.leads = self.is_active & self.nest.compute(self.member).compare("eq", 0)
        # One variable for one meaning, so that the nest knows a value that an earlier pass over the row computed.
        self.lanes = {1 << power: self.nest.lanes(1 << power) for power in range(frame.width.bit_length())}.__getitem__
        self._held_item = functools.cache(lambda step, count: self.item(Index(step), count))
        self._partials: dict[tuple[DType, int], list[Buffer]] = defaultdict(list)

    def shares(self, position: Position) -> bool:
        """Whether every thread is about to ask for a value, and those of a team for the same one."""
        variables = {variable for index in position for variable in index.variables if not variable.lanes}
        return self.nest.is_outermost and variables <= self.task.variables

    def item(self, step: Index, count: int) -> tuple[Index, Register]:
        """This thread's item in one round of dealing out `count`, and whether there was one left for it."""
        return self.frame.clamped(step * self.size + self.member, count)

    def each(self, count: int, body: Callable[[Index, Register], None]) -> None:
        steps = ceil_div(count, self.size)
        if steps <= HELD_ITEMS and self.nest.is_outermost:
            for number in range(steps):
                body(*self._held_item(number, count))
        else:
            with self.nest.loop(steps) as step:
                body(*self.item(step, count))

    def reduce(
        self, reduction: Reduction, count: int, term: Callable[[Index], Register], lanes: int, width: int
    ) -> Register:
        """Combines term(0), ... term(count - 1), which have `lanes` lanes. Scalars are taken `width` at a time."""
        width = 1 if lanes else width
        items, held = count // width, width if width > 1 else lanes
        steps = ceil_div(items, self.size)

        def real(item: Index, exists: Register) -> Register:
            return exists.select(term(item * width + self.lanes(width)), reduction.identity(held))

        if steps <= HELD_ITEMS:
            own = functools.reduce(reduction.combine, [real(*self._held_item(step, items)) for step in range(steps)])
        else:
            own = reduction.loop(steps, held, lambda step: real(*self.item(step, items)))
        return self.combine(own if lanes else combine_lanes(own, reduction.combine), reduction.combine, reduction.dtype)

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
            return (warp * spread + self._neighbour) * width + self.lanes(width)

        with self.nest.only_if(self.nest.compute(self.thread % WARP) < spread):
            partials[slot(self.thread // WARP)] = x
        gpu.barrier()
        return functools.reduce(combine, [partials[slot(self._band * warps + warp)] for warp in range(warps)])
