"""What tiled attention and its gradient share: a block that owns some rows, and streams tiles of others past them.

A block visits only the tiles that the mask can leave open, and computes the mask only in those that it can change.

A masked key's weight is zero, but zero times NaN is not. So a block whose result has a NaN starts again, carefully: it
then clears the infinities and NaNs from each masked tile before it multiplies by the weights.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import gpu

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer
from placedc.codegen.masks import bias_at, is_open
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.codegen.scalars import any_lane
from placedc.dtypes import DType
from placedc.ir.build import defining_op
from placedc.ir.index import Index, flatten, unflatten
from placedc.ir.kernels import stored_values
from placedc.ir.masks import Masked, is_additive
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, ceil_div, divides, round_up, static, upper
from placedc.targets.cuda.attention_operands import Rows, Tile, joined, runs
from placedc.targets.cuda.attention_spans import Span, Spans
from placedc.targets.cuda.attention_tiling import SIDE, Tiling, row_stride
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.softmax import power_of_2
from placedc.targets.cuda.target import VECTOR_BYTES, WARP
from placedc.targets.cuda.team import butterfly
from placedc.targets.cuda.tensor_cores import commit_copies, wait_for_copies
from placedc.targets.cuda.warp_products import Dots, Grid, Products, TensorCoreProducts

LOG2_E = math.log2(math.e)


class Stream(NamedTuple):
    """A streamed operand. Its tile holds whole rows, or only the columns of the block's results."""

    rows: Rows
    tile: Tile
    is_whole: bool


class AttentionBlock(ABC):
    def __init__(self, frame: Frame, tiling: Tiling, block: Index, thread: Index) -> None:
        self.frame, self.nest, self.emitter, self.tiling = frame, frame.nest, DeviceEmitter(frame), tiling
        self.ops = [defining_op(value) for value in stored_values(frame.kernel)]
        op = self.ops[0]
        assert isinstance(op, Masked)
        self.op, self.dtype = op, dtypes.accumulator(dtype_of(op.query))
        _, self.queries, self.keys, _, self.depth, self.width, *_ = tiling.problem
        # Scores are kept as powers of 2, unless that could overflow a mask or cost digits that the result has.
        self.unit = LOG2_E if tiling.uses_tensor_cores and not is_additive(op) else 1.0

        # The task changes slowest, so that the longest ones of all heads can start first.
        batches, _, heads, _ = shape_of(op.query)
        self.heads, self.thread, (warp, self.lane) = heads, thread, divmod(thread, WARP)
        task, self.batch, self.head, self.part = unflatten(block, (tiling.tasks, batches, heads, tiling.parts))
        self.task = self.nest.bind(self.nest.compute(task), tiling.tasks)
        self.split, self.warp = divmod(warp, tiling.warps)
        self.products = (TensorCoreProducts if tiling.uses_tensor_cores else Products)(self.nest, tiling, self.lane)
        self.spans = Spans(frame, self.emitter, op, self.batch, self.head)

        # Blocks that own queries and blocks that own keys use the same memory, and so do a kernel's tilings.
        self._shared_bytes = 0
        self._owned_tiles = [self._tile(tiling.rows, size) for size in tiling.owned_sizes]
        self._passed = frame.overlay(self._shared_bytes, tiling.passed, self.dtype)  # once the streams have ended
        end = self._shared_bytes + tiling.passed * self.dtype.itemsize
        self._streamed_tiles = [self._tile(tiling.step, size, tiling.stages) for size in tiling.streamed_sizes]
        self._shared_bytes = max(self._shared_bytes, end)

    @abstractmethod
    def generate(self) -> None: ...

    def shared(self, size: int, dtype: DType) -> Buffer:
        start = self._shared_bytes
        self._shared_bytes += round_up(size * dtype.itemsize, VECTOR_BYTES)
        return self.frame.overlay(start, size, dtype)

    def number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def power(self, exponent: Register) -> Register:
        """The weight for a difference of scores."""
        return power_of_2(exponent if self.unit == LOG2_E else exponent * LOG2_E)

    def rows_of(self, operand: ir.Value) -> Rows:
        return Rows(self.frame, self.emitter, operand, self.batch, self.head // (self.heads // shape_of(operand)[2]))

    def owned_rows(self, top: Index, length: Size) -> list[tuple[Index, Register]]:
        """Those that this thread has a part in, each with whether it exists."""
        first = top + self.warp * self.tiling.warp_rows + self.products.line
        return [self.frame.clamped(first + down, length) for down in range(0, self.tiling.warp_rows, SIDE)]

    def own(self, operand: ir.Value, top: Index, slot: int = 0) -> Dots:
        rows = self.rows_of(operand).moved(top)
        source = self._owned_tiles[slot] if self._owned_tiles else rows
        if isinstance(source, Tile):
            source.fill(rows, self.thread)
        return self.products.owning(source.moved(self.warp * self.tiling.warp_rows), rows.size)

    def stream(self, operand: ir.Value, slot: int, is_whole: bool) -> Stream:
        return Stream(self.rows_of(operand), self._streamed_tiles[slot], is_whole)

    def fetch(self, streams: Sequence[Stream], number: Index, is_wanted: Register) -> None:
        """Full tiles have code of their own, in which no row needs a guard."""
        nest, step, length = self.nest, self.tiling.step, shape_of(streams[0].rows.operand)[1]

        def fill(number: Index) -> None:
            for rows, tile, is_whole in streams:
                corner = number * step, Index() if is_whole else self._first_column(rows.size)
                tile.stage(number % self.tiling.stages).fill(rows.moved(*corner), self.thread)

        full, rest = divmod(length, step)
        is_full = nest.compute(number) < nest.compute(full)
        if full:
            with nest.only_if(is_wanted & is_full):
                fill(nest.bind(nest.compute(number), full))
        if rest:
            with nest.only_if(is_wanted & ~is_full):
                fill(nest.bind(nest.compute(number), full + 1))

    def whole(self, stream: Stream | Rows, number: Index) -> Rows | Tile:
        """This warp's rows of a tile."""
        if isinstance(stream, Stream) and stream.is_whole:
            return self._of_warp(stream.tile, number)
        return (stream.rows if isinstance(stream, Stream) else stream).moved(self.first_streamed(number))

    def columns(self, stream: Stream, number: Index) -> Tile:
        """This warp's rows of a tile, from the first column of the block's results on."""
        left = self._first_column(stream.rows.size) if stream.is_whole else Index()
        return self._of_warp(stream.tile, number).moved(columns=left)

    def first_streamed(self, number: Index) -> Index:
        return number * self.tiling.step + self.split * self.tiling.warp_step

    def sweep(
        self,
        span: Span,
        initial: Registers,
        fetch: Callable[[Index, Register], Callable[[], None] | None],
        step: Callable[[Index, Registers], Registers],
    ) -> Registers:
        """Carries values through the tiles, each of which is fetched during the step before its own.

        `fetch` may give back a function that completes it, so that its loads need not be waited for at once.
        """
        nest, size = self.nest, self.tiling.step
        tiles, (start, stop) = ceil_div(span.length, size), span.visited
        start, stop = start / size, (stop + (size - 1)) / size

        def body(number: Index, carried: Registers) -> Registers:
            wait_for_copies()
            gpu.barrier()
            complete = fetch(number + 1, nest.compute(number + 1) < stop) if upper(tiles) > 1 else None
            commit_copies()
            results = step(number, carried)
            if complete:
                complete()
            return results

        if complete := fetch(nest.bind(start, tiles + 1), start < stop):
            complete()
        commit_copies()
        results = nest.fold(tiles, initial, body, start, stop)
        wait_for_copies()
        return results

    def unless_unmasked(
        self, span: Span, number: Index, values: Registers, mask: Callable[[Registers], Registers]
    ) -> Registers:
        """The whole block takes the same branch."""
        first = self.nest.compute(number * self.tiling.step)
        if not len(self.op.terms) and divides(self.tiling.step, span.length):
            return values
        is_masked = (first < span.unmasked.start) | (first + self.tiling.step > span.unmasked.stop)
        return self.nest.updated_if(is_masked, values, lambda: mask(values))

    def masked(
        self, span: Span, number: Index, owned: Sequence[Index], scores: Registers, owns_keys: bool = False
    ) -> tuple[list[Register], list[Register]]:
        """The thread's scores under the mask, and which of them are open. None is, past the last streamed row."""
        first, columns = self.first_streamed(number), self.products.columns(self.tiling.warp_step, 2)
        pairs, adds = [runs(self.frame, first + column, 2, span.length) for column in columns], is_additive(self.op)
        results, opens = [], []
        for (own, pair), score in zip(itertools.product(owned, pairs), scores, strict=True):
            places = [(other, own) if owns_keys else (own, other) for other, _ in pair]
            biases = [bias_at(self.emitter, self.op, (self.batch, self.head, *place)) for place in places]
            opens.append(joined([is_open(x) & exists for x, (_, exists) in zip(biases, pair, strict=True)], 2))
            results.append(opens[-1].select(score + joined(biases, 2) if adds else score, -math.inf))
        return results, opens

    def drop_strays(self, is_careful: Register | None, stream: Stream, number: Index) -> None:
        if is_careful is not None:
            with self.nest.only_if(is_careful):
                gpu.barrier()
                stream.tile.stage(number % self.tiling.stages).drop_strays(self.thread)
                gpu.barrier()

    def run(
        self,
        compute: Callable[[Register | None], Registers],
        merge: Callable[[Registers, Registers], Registers],
        finish: Callable[[Register | None, Registers], Registers],
        may_repeat: bool,
    ) -> None:
        """Each warp computes, and one of each split merges and finishes. A NaN in what that gives asks for care."""
        nest, warps = self.nest, self.tiling.warps
        leads = nest.compute(self.split) < 1
        if not may_repeat:
            states = self._gathered(compute(None))
            with nest.only_if(leads):
                finish(None, functools.reduce(merge, states()))
            return
        has_nan = self.shared(warps, dtypes.BOOL)

        def attempt(number: Index) -> Registers:
            is_careful = nest.compute(number) > 0
            states = self._gathered(compute(is_careful))
            with nest.only_if(leads):
                total = functools.reduce(Register.__add__, finish(is_careful, functools.reduce(merge, states())))
                found = butterfly(any_lane(total.compare("ne", total)), Register.__or__, WARP)
                with nest.only_if(nest.compute(self.lane) < 1):
                    has_nan[self.warp] = found
            gpu.barrier()
            is_needed = [functools.reduce(Register.__or__, (has_nan[Index(warp)] for warp in range(warps)))]
            gpu.barrier()
            return is_needed

        nest.fold(
            2,
            [elements.number(1, dtypes.BOOL)],
            lambda number, state: nest.updated_if(state[0], state, lambda: attempt(number)),
        )

    def result_columns(self, size: int) -> list[Index]:
        """Where this thread's vectors of a result's row start."""
        columns = self.products.columns(self.tiling.columns(size), self.products.lanes)
        return [self._first_column(size) + column for column in columns]

    def store(self, number: int, owned: Sequence[tuple[Index, Register]], sums: Grid) -> None:
        shape = shape_of(self.ops[number].result)
        size = static(shape[3])
        starts, sums = self.products.for_storing(sums, self.tiling.columns(size))
        lanes = sums[0][0].lanes
        for start, vectors in zip(starts, zip(*sums, strict=True), strict=True):
            parts = runs(self.frame, self._first_column(size) + start, lanes, size)
            picks = list(itertools.batched(range(lanes), lanes // len(parts), strict=True))
            for (row, is_real), vector in zip(owned, vectors, strict=True):
                for (columns, exists), own in zip(parts, picks, strict=True):
                    offset = flatten((self.batch, row, self.head, columns), shape)
                    with self.nest.only_if(is_real & exists):
                        self.frame.results[number][offset] = vector.shuffle(vector, own)

    def _gathered(self, state: Registers) -> Callable[[], list[Registers]]:
        """Passes the values of the other warps that own these rows to the first of them, which calls the result."""
        nest, splits, threads = self.nest, self.tiling.splits, self.tiling.warps * WARP
        if splits == 1:
            return lambda: [state]
        *starts, total = itertools.accumulate((x.lanes or 1 for x in state), initial=0)
        passed, member = self._passed, self.thread % threads

        def places(other: Index) -> list[Index]:
            return [
                (other * total + start) * threads + member * (x.lanes or 1) + nest.lanes(x.lanes or 1)
                for start, x in zip(starts, state, strict=True)
            ]

        gpu.barrier()
        with nest.only_if(nest.compute(self.split) > 0):
            for place, x in zip(places(self.split - 1), state, strict=True):
                passed[place] = x
        gpu.barrier()
        return lambda: [state, *([passed[place] for place in places(Index(other))] for other in range(splits - 1))]

    def _tile(self, height: int, size: int, stages: int = 1) -> Tile:
        dtype = dtype_of(self.op.query)
        return Tile(self.frame, self.shared(stages * height * row_stride(size, dtype), dtype), height, size)

    def _of_warp(self, tile: Tile, number: Index) -> Tile:
        return tile.stage(number % self.tiling.stages).moved(self.split * self.tiling.warp_step)

    def _first_column(self, size: int) -> Index:
        return self.part * self.tiling.columns(size)
