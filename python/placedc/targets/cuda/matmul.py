"""The matmul for few rows, which runs at the speed of memory, and for the types that cuBLASLt lacks.

The large operand streams through registers once, and a thread's first tile of a weight is on its way before the kernel
waits for the one before it. Each block computes the small operand for itself, which may take a norm. The sums meet in
shared memory, where the epilogue can read any of them: a gated activation reads two.
"""

import functools
import math
from collections.abc import Sequence

from mlir import ir
from mlir.dialects import arith, gpu

from placedc import dtypes
from placedc.codegen.emitter import Reduction
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, integer_type
from placedc.codegen.scalars import scalars_of
from placedc.ir.access import view_chain
from placedc.ir.build import is_cast, producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index, Position, Variable, flatten, unflatten
from placedc.ir.kernels import find_op, stored_value
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.sizes import ceil_div, lower, product, static
from placedc.targets.cuda.buffer import DeviceBuffer, from_lanes
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.gemm import extents_of
from placedc.targets.cuda.matvec_tiles import choose_tiles
from placedc.targets.cuda.quantized_runs import RUN, QuantizedRuns, byte_as_float, quantized_runs
from placedc.targets.cuda.target import VECTOR_BYTES, WARP
from placedc.targets.cuda.team import Team, scattering_butterfly


def generate_matmul(frame: Frame) -> None:
    _FewRows(frame).generate()


class _Stream:
    """The large operand, as views of a cast of views. It is loaded in the type that it has before the cast."""

    def __init__(self, frame: Frame, value: ir.Value) -> None:
        self._value, self._outer = value, view_chain(value)
        cast = producer(self._outer.source)
        self._inner = view_chain(cast.inputs[0] if is_cast(cast) else self._outer.source)
        source = self._inner.source  # which is no buffer if it is computed or looked up
        self._buffer = downcast(frame.buffers[source], DeviceBuffer) if source in frame.buffers else None
        self.dtype, self.is_weight = dtype_of(source), source in frame.weights
        self.itemsize = self.dtype.itemsize

    def is_dense_along(self, dim: int) -> bool:
        variables = [Variable(size) for size in shape_of(self._value)]
        position = self._position(tuple(map(Index.of, variables)))
        return flatten(position, shape_of(self._inner.source)).stride(variables[dim]) == 1

    def load(self, emitter: DeviceEmitter, offset: Index) -> Register:
        """Widening the vector here would wait for it."""
        source, position = self._inner.source, self._position(unflatten(offset, shape_of(self._value)))
        if self._buffer is None:
            return emitter.at(source, position).splat(offset.lanes)
        return self._buffer.stored(flatten(position, shape_of(source))).splat(offset.lanes)

    def widened(self, emitter: DeviceEmitter, offset: Index, loaded: Register) -> Register:
        vector, target = loaded if self._buffer is None else self._buffer.widened(loaded), dtype_of(self._value)
        if self.dtype == dtypes.INT8 and dtypes.accumulator(target) == dtypes.FLOAT32:
            return byte_as_float(vector.convert(arith.extui, integer_type(32)) ^ 0x80, 128)
        return vector if self.dtype == target else emitter.apply("cast", [vector], self.dtype, target)

    def _position(self, position: Position) -> Position:
        return self._inner.position(self._outer.position(position))


class _QuantizedStream:
    """As `_Stream`, for blocks along the depth. A load is the words of a run."""

    itemsize = VECTOR_BYTES // RUN

    def __init__(self, frame: Frame, value: ir.Value, runs: QuantizedRuns) -> None:
        self._frame, self._shape, self._runs, self.is_weight = (
            frame,
            shape_of(value),
            runs,
            runs.op.input in frame.weights,
        )

    def is_dense_along(self, dim: int) -> bool:
        return False  # it is asked only of the columns

    def load(self, emitter: DeviceEmitter, offset: Index) -> Register:
        words = self._runs.op.input
        places = (unflatten(x, shape_of(words)) for x in self._runs.offsets(self._start(offset)))
        return from_lanes([emitter.at(words, place) for place in places])

    def widened(self, emitter: DeviceEmitter, offset: Index, loaded: Register) -> Register:
        return from_lanes(self._runs.weights(self._frame.nest, self._start(offset), scalars_of([loaded])))

    def _start(self, offset: Index) -> Position:
        return tuple(map(self._frame.nest.first_lane, unflatten(offset, self._shape)))


class _FewRows:
    """With few columns and many rows, it computes the transposed product: its rows are then the op's columns."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest, self.op = frame, frame.nest, find_op(frame.kernel, placed.MatmulOp)
        op, self.result = self.op, stored_value(frame.kernel)
        self.reduction = Reduction(frame.nest, "sum", dtype_of(op.result))
        slices = static(size_of(op.result) // size_of(self.result))
        batches, rows, depth, columns = extents_of(op)
        self.is_transposed = columns == 1 and rows != 1 and op.groups is None
        self.small, large = (op.rhs, op.lhs) if self.is_transposed else (op.lhs, op.rhs)
        runs = None if self.is_transposed else quantized_runs(large, len(shape_of(large)) - 2)
        self.large = _QuantizedStream(frame, large, runs) if runs else _Stream(frame, large)
        is_across = self.large.is_dense_along(-2 if self.is_transposed and len(shape_of(large)) > 1 else -1)
        extents = (batches, columns, depth, rows) if self.is_transposed else (batches, rows, depth, columns)
        self.tiles = tiles = choose_tiles(extents, slices, self.large.itemsize, is_across)

        self.block = Team(frame, tiles.blocks, tiles.members * tiles.teams)
        self.emitter = DeviceEmitter(frame, self.block)
        band, self.member, neighbour = unflatten(
            self.block.thread, (tiles.teams // tiles.spread, tiles.members, tiles.spread)
        )
        self.team, self.depths = band * tiles.spread + neighbour, self.nest.lanes(tiles.deep)
        self._starts: dict[Index, tuple[Index, Register]] = {}
        self._starts[Index()] = self._start(Index())  # made out here, what is read there need not be read in each pass
        self.in_warp = min(tiles.members, WARP // tiles.spread)  # of a team's members
        # By a team's warp, pass, team, row, slice and column.
        self.sums_shape = tiles.members // self.in_warp, tiles.passes * tiles.teams, tiles.height, slices, tiles.wide
        self.sums = frame.shared(math.prod(self.sums_shape), self.reduction.dtype)

    def generate(self) -> None:
        tiles, outputs = self.tiles, self.tiles.passes * self.tiles.teams * self.tiles.height * self.tiles.wide
        own = self._output(*self.block.item(Index(), outputs)) if outputs <= self.frame.threads else None
        early = [(self.result, unflatten(own[0], shape_of(self.result)))] if own else []
        if tiles.steps == 1 and tiles.grid[:2] == (1, 1):
            early += [
                (self.small, self._small_at(Index(), Index(row), self._start(Index())[0]))
                for row in range(tiles.height)
            ]
        if not self.large.is_weight or self.op.groups is not None:
            self.frame.wait()
        self.emitter.preload(early, self.frame.weights)
        first = self._load(Index(), Index())
        self.frame.wait()
        self.emitter.preload(early, self.frame.buffers)

        self.nest.fold(tiles.passes, first, self._pass)
        gpu.barrier()
        if own:
            self._finish(*own)
        else:
            with self.nest.loop(ceil_div(outputs, self.frame.threads)) as step:
                self._finish(*self._output(*self.block.item(step, outputs)))

    def _task(self, local: Index) -> tuple[Index, Index, Index, Register]:
        """Of one of the block's tasks: the batch, the first row, the first column, and whether there is such a task."""
        tiles = self.tiles
        task, exists = self.frame.clamped(self.block.task * (tiles.passes * tiles.teams) + local, product(tiles.grid))
        batch, band, group = unflatten(task, tiles.grid)
        return batch, band * tiles.height, group * tiles.wide, exists

    def _start(self, step: Index) -> tuple[Index, Register]:
        """Where in the depth this member's tile starts, and whether there is one for it."""
        tiles = self.tiles
        if step not in self._starts:
            item, exists = self.frame.clamped(step * tiles.members + self.member, items := tiles.depth // tiles.deep)
            if not lower(items):  # the first tile is loaded even if there is none
                item = self.nest.bind(self.nest.compute(item).at_least(0), items)
            return item * tiles.deep, exists
        return self._starts[step]

    def _small_at(self, batch: Index, row: Index, start: Index) -> Position:
        line = batch * self.tiles.rows + self.frame.clamped(row, self.tiles.rows)[0]
        return unflatten(line * self.tiles.depth + start + self.depths, shape_of(self.small))

    def _load(self, turn: Index, step: Index) -> list[Register]:
        return [self.large.load(self.emitter, offset) for offset in self._offsets(turn, step)]

    def _offsets(self, turn: Index, step: Index) -> list[Index]:
        """In the large operand, of the vectors in a tile of each slice."""
        tiles, (start, _) = self.tiles, self._start(step)
        batch, _, first, _ = self._task(turn * tiles.teams + self.team)
        batch = self.emitter.matrix_of(self.op, batch)
        if tiles.is_across:
            places = [(start + k, first + self.nest.lanes(tiles.wide)) for k in range(tiles.deep)]
        else:
            places = [(start + self.depths, self.frame.clamped(first + x, tiles.columns)[0]) for x in range(tiles.wide)]

        def offset(k: Index, column: Index) -> Index:
            columns = tiles.columns * tiles.slices
            along = column * tiles.depth + k if self.is_transposed else k * columns + column
            return batch * (tiles.depth * columns) + along

        return [offset(k, column + part * tiles.columns) for part in range(tiles.slices) for k, column in places]

    def _pass(self, turn: Index, first: Registers) -> Registers:
        """Does one task, and gives the first tiles of the next."""
        tiles, local = self.tiles, turn * self.tiles.teams + self.team
        batch, top, _, _ = self._task(local)

        def take_step(step: Index, carried: Registers) -> Registers:
            loaded, sums = carried[: len(first)], carried[len(first) :]
            start, exists = self._start(step)
            rows = [self.emitter.at(self.small, self._small_at(batch, top + row, start)) for row in range(tiles.height)]
            pairs = zip(self._offsets(turn, step), loaded, strict=True)
            added = self._multiply(rows, [self.large.widened(self.emitter, *pair) for pair in pairs], sums)
            following, is_left = self.frame.clamped(turn * tiles.steps + step + 1, tiles.passes * tiles.steps)
            loaded = self.nest.updated_if(is_left, loaded, lambda: self._load(*divmod(following, tiles.steps)))
            return [*loaded, *(exists.select(new, old) for new, old in zip(added, sums, strict=True))]

        zeros = [self.reduction.identity(0)] * math.prod(self.sums_shape[2:])
        carried = self.nest.fold(tiles.steps, [*first, *zeros], take_step)
        warp, lane = divmod(self.member, self.in_warp)
        sums, start, is_holder = scattering_butterfly(
            self.nest, carried[len(first) :], self.reduction.combine, lane, self.in_warp, tiles.spread
        )
        with self.nest.only_if(is_holder):
            for number, total in enumerate(sums):
                self.sums[(warp * self.sums_shape[1] + local) * len(zeros) + start + number] = total
        return carried[: len(first)]

    def _multiply(self, rows: Registers, widened: Registers, sums: Registers) -> list[Register]:
        tiles = self.tiles
        vectors = [scalars_of([x]) for x in widened]
        columns: Sequence[Sequence[Register]] = vectors
        if tiles.is_across:
            parts = (vectors[part * tiles.deep :][: tiles.deep] for part in range(tiles.slices))
            columns = [column for part in parts for column in zip(*part, strict=True)]
        factors = [scalars_of([row.splat(self.depths.lanes)]) for row in rows]
        totals = list(sums)
        for k in range(tiles.deep):
            for number, total in enumerate(totals):
                row, column = divmod(number, len(columns))
                totals[number] = self._multiply_add(factors[row][k], columns[column][k], total)
        return totals

    def _multiply_add(self, a: Register, b: Register, total: Register) -> Register:
        if total.is_float:
            return a.multiply_add(b, total)
        return self.reduction.combine(total, self.emitter.apply("mul", [a, b], *[self.reduction.dtype] * 2))

    def _output(self, number: Index, exists: Register) -> tuple[Index, Position, Register]:
        """Of one of the block's results: its offset, its place among the sums, and whether to store it."""
        tiles = self.tiles
        local, row, lane = place = unflatten(number, (tiles.passes * tiles.teams, tiles.height, tiles.wide))
        batch, top, first, has_task = self._task(local)
        (line, has_row), (column, has_column) = map(
            self.frame.clamped, (top + row, first + lane), (tiles.rows, tiles.columns)
        )
        # As variables of their own, these stay apart however the epilogue reshapes the result.
        line = self.nest.bind(self.nest.compute(batch * tiles.rows + line), tiles.batches * tiles.rows)
        offset = line * tiles.columns + self.nest.bind(self.nest.compute(column), tiles.columns)
        return offset, place, exists & has_task & has_row & has_column

    def _finish(self, offset: Index, place: Position, is_wanted: Register) -> None:
        (local, row, lane), tiles, sums = place, self.tiles, self.op.result
        line, column = divmod(offset, tiles.columns)

        def element(position: Position) -> Register:
            shift = flatten(position, shape_of(sums)) - (line * (tiles.columns * tiles.slices) + column)
            part = self.nest.bind(self.nest.compute(shift) / self.nest.compute(tiles.columns), tiles.slices)
            places = [(Index(warp), local, row, part, lane) for warp in range(self.sums_shape[0])]
            total = functools.reduce(self.reduction.combine, [self.sums[flatten(x, self.sums_shape)] for x in places])
            return self.emitter.apply("cast", [total], self.reduction.dtype, dtype_of(sums))

        self.emitter.computed[sums] = element
        with self.nest.only_if(is_wanted):
            self.frame.result[offset] = self.emitter.at(self.result, unflatten(offset, shape_of(self.result)))
