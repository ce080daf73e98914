"""The matmul kernel: register tiles over packed panels, blocked for the second-level cache, with a fused epilogue.

A task is one panel for one block of rows. A thread takes its panels in groups:

    for each block of rows, group of panels, block of the depth, panel of the group, tile of rows:
        add the tile's product to its sums, and prefetch a share of the next block of weights
        after the last block of the depth, run the epilogue on the sums and store the result

A block of the left operand stays in the cache while the weights stream past it once. With few rows there is one tile,
and the kernel runs at the speed at which memory delivers the weights.

If the number of rows varies, the blocks and the prefetching are worked out in each call, and the last tile is the
lowest of a few that covers what is left.
"""

from dataclasses import replace
from functools import partial

from mlir.dialects import vector

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.buffer import Buffer
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, integer_type, long, shaped
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import find_op, stored_value
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, ceil_div, is_static, lower, maximum, product, round_up, static, upper
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.implicit_gemm import left_of
from placedc.targets.cpu.quantize import store_group
from placedc.targets.cpu.target import CACHE_LINE
from placedc.targets.cpu.tiles import UNROLL, multiply_add_pairs, multiply_tile

# Shares of the second-level cache. The rest holds two blocks of weights, and what the epilogue touches.
LEFT_SHARE = 3 / 8
SUMS_SHARE = 3 / 16
# Enough rows that fetching a weight from memory hides behind its multiplications.
BLOCK_ROWS = 128
# With one tile, a whole block ahead would fetch other threads' weights for nothing. A page ahead was 15% faster.
NEAR_BYTES = 4096
# The products of more blocks of the depth than this are added up in f64, so that the error stays that of one block.
MANY_BLOCKS = 64
# A tile of two rows takes no longer than one of a single row, which waits for its own sums.
HEIGHT_STEP = 2
# Among this many tiles, a lower one at the end would save too little to be worth compiling.
MANY_TILES = 10


def _even_blocks(size: int, limit: int, multiple: int) -> int:
    """The size of the fewest blocks of about `limit` or less that cover `size`, all as alike as can be."""
    count = ceil_div(size, max(limit, multiple))
    return size if count == 1 else ceil_div(size, count * multiple) * multiple


class Matmul:
    unroll = UNROLL  # steps of the depth in a round of a tile

    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest, target = frame, frame.nest, frame.target
        self.op = op = find_op(frame.kernel, placed.PackedMatmulOp)
        self.left = left_of(op)
        self.lhs, self.rhs = frame.emitter.buffers[self.left.source], frame.emitter.buffers[op.rhs]
        *batch, self.panels, self.depth, width = shape_of(op.rhs)
        self.width = static(width)
        # Offsets count a step of the depth, in either operand, as one element.
        self.left_step, self.right_step = self._step()
        self.depth, self.run = self.depth // self.right_step, self.left.run // self.left_step
        self.batches, self.columns = product(shape_of(op.result)[: len(batch)]), shape_of(op.result)[-1]
        self.rows = product(shape_of(op.result)[len(batch) : -1])
        self.dtype = dtypes.accumulator(dtype_of(op.result))
        self.lanes = min(target.lanes(self.dtype), self.width)
        self.vectors = self.width // self.lanes

        self.tile_rows = min(self._tile_rows(), upper(self.rows))
        self.block_rows, self.row_blocks = self._blocks_of_rows()
        # Elements for each round of a tile, such that the tiles of a block prefetch one block between them.
        self.prefetch_stride = ceil_div(self.unroll * self.width, ceil_div(self.block_rows, self.tile_rows))
        usual_rows = static(self.block_rows) if is_static(self.rows) else min(upper(self.rows), BLOCK_ROWS)
        cached = target.l2_bytes // self.dtype.itemsize
        steps = target.l2_bytes // (self.lhs.dtype.itemsize * self.left_step)
        self._cut_depth(max(int(steps * LEFT_SHARE) // max(usual_rows, BLOCK_ROWS), 1))
        self.group = max(1, min(upper(self.panels), int(cached * SUMS_SHARE) // (usual_rows * self.width)))
        # Sums outlive their tile only if there are several blocks of the depth.
        held = self.group * self.block_rows if self.depth_blocks != 1 else self.tile_rows
        is_very_deep = upper(self.depth_blocks) > MANY_BLOCKS and dtypes.is_float(self.dtype)
        self.sums = frame.scratch(held * self.width, dtypes.FLOAT64 if is_very_deep else self.dtype)
        # Where the tiles read the right operand.
        self.block = frame.scratch(2 * self.block_depth * self.width, dtypes.INT16) if op.rows_apart else self.rhs

    def _step(self) -> tuple[int, int]:
        """The elements of a row on the left, and the rows on the right, in a step of the depth."""
        return (2, 2) if self.lhs.dtype == dtypes.BFLOAT16 else (1, 1)

    def _tile_rows(self) -> int:
        return self.frame.target.tile_rows(self.vectors)

    def _work(self) -> int:
        """The instructions of a step, for each vector of sums."""
        return 1

    def _blocks_of_rows(self) -> tuple[Size, Size]:
        """Their height, and their number."""
        nest, rows, tile = self.nest, self.rows, self.tile_rows
        if is_static(rows):
            even = _even_blocks(static(rows), BLOCK_ROWS * 3 // 2 if rows < 2 * BLOCK_ROWS else BLOCK_ROWS, tile)
            return even, ceil_div(rows, even)
        # Up to a quarter more than BLOCK_ROWS are still one block.
        most, live = min(upper(rows), BLOCK_ROWS * 5 // 4), nest.compute(rows).at_least(1)
        count = ((live + (2 * BLOCK_ROWS - most - 1)) / BLOCK_ROWS).at_least(1) if upper(rows) > most else long(1)
        height = nest.bind_size((live - 1) / (count * tile) + 1, 1, ceil_div(most, tile)) * tile
        blocks = nest.compute(rows + height - 1) / nest.compute(height)
        return height, nest.bind_size(blocks, 0, ceil_div(upper(rows), tile))

    def _cut_depth(self, deepest: int) -> None:
        """A block of the depth is either several whole runs of the left operand, or a part of one."""
        if is_static(self.depth):
            run, runs = static(self.run), static(self.depth // self.run)
            self.runs_in_block = max((n for n in range(1, deepest // run + 1) if runs % n == 0), default=1)
            self.block_depth = _even_blocks(run * self.runs_in_block, deepest, self.unroll)
        else:  # one run
            self.runs_in_block, self.block_depth = 1, round_up(min(upper(self.depth), deepest), self.unroll)
        self.stretch = self.run * self.runs_in_block
        # With no depth at all, a block still has zeros to store.
        self.blocks_in_stretch = maximum(ceil_div(self.stretch, self.block_depth), 1)
        self.depth_blocks = self.depth // self.stretch * self.blocks_in_stretch

    def generate(self) -> None:
        nest, panels = self.nest, self.panels
        cost = self.batches * maximum(self.rows, 4) * panels * maximum(self.depth, 1) * self.vectors * self._work()
        with (
            self.frame.each_row(self.batches * self.row_blocks, panels, cost) as (block, first_panel, last_panel),
            nest.loop(panels, first_panel, last_panel, self.group) as first,
        ):
            stop = (nest.compute(first) + self.group).at_most(last_panel)
            with nest.loop(self.depth_blocks) as layer, nest.loop(panels, first, stop) as panel:
                self._block(*divmod(block, self.row_blocks), layer, panel, first, stop)

    def _block(self, batch: Index, row_block: Index, layer: Index, panel: Index, first: Index, stop: Register) -> None:
        nest, top = self.nest, row_block * self.block_rows
        matrix = self.frame.emitter.matrix_of(self.op, batch)
        weights = ((matrix * self.panels + panel) * self.depth + self._depth_at(layer)) * self.width
        upcoming = self._upcoming(weights, layer, panel, first, stop)
        weights = self._stage(weights, layer)
        bottom = nest.compute(top + self.block_rows).at_most(nest.compute(self.rows))
        with nest.loop(self.rows, top, bottom, self.tile_rows) as row:
            sums = ((panel - first) * self.block_rows + row - top) * self.width if self.depth_blocks != 1 else Index()
            each_tile = nest.compute(self.prefetch_stride * (self.block_depth // self.unroll))
            share = upcoming + nest.compute(row - top) / self.tile_rows * each_tile
            height = (bottom - nest.compute(row)).at_most(self.tile_rows)
            for least, most in self._heights():
                with nest.only_if((height >= least) & (height <= most)):
                    rows = [batch * self.rows + line for line in self._rows_of_tile(row, least, most)]
                    self._tile(rows, weights, sums, layer, share)
            with nest.only_if(nest.compute(layer).compare("eq", nest.compute(self.depth_blocks - 1))):
                self._epilogue(batch * self.rows + row, height, panel, sums)

    def _heights(self) -> list[tuple[int, int]]:
        """For each tile that has code of its own: the fewest rows that it is used for, and how many it computes."""
        if is_static(rest := self.rows % self.tile_rows):
            return [(rows, rows) for rows in (self.tile_rows, static(rest)) if rows]
        if lower(self.rows) >= MANY_TILES * self.tile_rows:
            return [(1, self.tile_rows)]
        return [(max(rows - HEIGHT_STEP + 1, 1), rows) for rows in range(self.tile_rows, 0, -HEIGHT_STEP)]

    def _rows_of_tile(self, top: Index, least: int, most: int) -> list[Index]:
        """Those that may not exist repeat the last that does."""
        nest, last = self.nest, self.nest.compute(self.rows - 1)
        first = nest.bind(nest.compute(top), self.rows - least + 1)
        doubtful = (nest.bind(nest.compute(top + line).at_most(last), self.rows) for line in range(least, most))
        return [*(first + line for line in range(least)), *doubtful]

    def _depth_at(self, layer: Index) -> Index:
        """Where a block of the depth starts."""
        stretch, block = divmod(layer, self.blocks_in_stretch)
        return stretch * self.stretch + block * self.block_depth

    def _upcoming(self, weights: Index, layer: Index, panel: Index, first: Index, stop: Register) -> Register:
        """Where the next block of weights starts. Past the last panel, the next matmul's are stored."""
        nest, panel_size = self.nest, self.depth * self.width
        near = nest.compute(weights + NEAR_BYTES // self._element_bytes)
        next_layer = (
            weights + (first - panel) * panel_size + (self._depth_at(layer + 1) - self._depth_at(layer)) * self.width
        )
        next_group = weights + panel_size - self._depth_at(layer) * self.width
        is_last_layer = nest.compute(layer + 1) >= nest.compute(self.depth_blocks)
        wraps = is_last_layer.select(nest.compute(next_group), nest.compute(next_layer))
        far = (nest.compute(panel + 1) < stop).select(nest.compute(weights + panel_size), wraps)
        return (nest.compute(self.rows) <= self.tile_rows).select(near, far)

    @property
    def _element_bytes(self) -> int:
        return self.rhs.dtype.itemsize * self.right_step

    def _tile(self, rows: list[Index], weights: Index, sums: Index, layer: Index, share: Register) -> None:
        nest, zero = self.nest, elements.number(0, self.dtype, self.lanes)
        places = [sums + row * self.width + self._vector(v) for row in range(len(rows)) for v in range(self.vectors)]
        tile: Registers = [zero] * len(places)

        def add(run: Index, tile: Registers) -> Registers:
            ahead = share + nest.compute(run * (self.run // self.unroll * self.prefetch_stride))
            return self._add_run(tile, rows, weights + run * (self.run * self.width), layer, run, ahead)

        tile = nest.fold(self.runs_in_block, tile, add) if self.runs_in_block > 1 else add(Index(), tile)
        # Each block starts from zero: small products that were added straight to a large total would lose their bits.
        is_first = nest.compute(layer).compare("eq", 0)
        for place, register in zip(places, tile, strict=True):
            added = elements.cast(register, self.dtype, self.sums.dtype)
            self.sums[place] = added + is_first.select(0, self.sums[place]) if self.depth_blocks != 1 else added

    def _add_run(
        self, sums: Registers, rows: list[Index], weights: Index, layer: Index, run: Index, ahead: Register
    ) -> Registers:
        """Adds the products of a block's part of one run, and prefetches from `ahead` on."""
        nest, multiply_add = self.nest, multiply_add_pairs if self.left_step > 1 else Register.multiply_add
        tile = [list(sums[start : start + self.vectors]) for start in range(0, len(sums), self.vectors)]
        starts, stop = self._left_starts(rows, layer, run)

        def left(row: int, k: Index) -> Register:
            return self._read(self.lhs, starts[row] + k * self.left_step, 0)

        def right(k: Index, number: int) -> Register:
            start = weights + k * self.width + number * self.lanes
            return self._read(self.block, start * self.right_step, self.lanes)

        depth = self.block_depth // self.runs_in_block
        is_rare = len(rows) < self.tile_rows and not is_static(self.rows)
        tile = multiply_tile(
            nest, tile, depth, left, right, stop, partial(self._prefetch, ahead), multiply_add, is_rare
        )
        return [register for line in tile for register in line]

    def _left_starts(self, rows: list[Index], layer: Index, run: Index) -> tuple[list[Index], Register | None]:
        """Where a block's part of one run starts in each row, and its steps if some blocks have fewer."""
        stretch, block = divmod(layer, self.blocks_in_stretch)
        first = stretch * self.stretch + run * self.run
        starts = (self.left.offset((row * self.depth + first) * self.left_step) for row in rows)
        is_uneven = self.stretch % self.block_depth or not is_static(self.stretch)
        skipped = block * (self.block_depth * self.left_step)
        return [start + skipped for start in starts], self._steps_in(layer) if is_uneven else None

    def _steps_in(self, layer: Index) -> Register:
        done = layer % self.blocks_in_stretch * self.block_depth
        return (self.nest.compute(self.stretch) - self.nest.compute(done)).at_most(self.block_depth)

    def _prefetch(self, ahead: Register, number: Index) -> None:
        """The share of the weights from `ahead` on that falls to this round of a tile."""
        nest, first = self.nest, (ahead + self.nest.compute(number * self.prefetch_stride)) * self.right_step
        line = CACHE_LINE // self.rhs.dtype.itemsize
        nest.unroll(self.prefetch_stride * self.right_step, lambda x: self.rhs.prefetch(first + nest.compute(x)), line)

    def _read(self, buffer: Buffer, start: Index, lanes: int) -> Register:
        if self.left_step == 1:
            return elements.cast(buffer[start + self.nest.lanes(lanes) if lanes else start], buffer.dtype, self.dtype)
        halves = replace(buffer, dtype=dtypes.INT16)[start + self.nest.lanes(2 * max(lanes, 1))]
        pairs = Register(vector.bitcast(shaped(integer_type(32), max(lanes, 1)), halves.value))
        return pairs.splat(lanes)

    def _stage(self, weights: Index, layer: Index) -> Index:
        """Gives where the tiles read a block of the right operand: in a copy, if each two rows must alternate."""
        if not self.op.rows_apart:
            return weights
        nest, width, halves = self.nest, self.width, replace(self.rhs, dtype=dtypes.INT16)
        remaining = nest.compute(self._depth_at(layer) * -1 + self.depth)
        with nest.loop(self.block_depth, stop=remaining.at_most(self.block_depth)) as k:
            first, second = (halves[weights * 2 + (k * 2 + row) * width + nest.lanes(width)] for row in range(2))
            picks = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
            self.block[k * 2 * width + nest.lanes(2 * width)] = first.shuffle(second, picks)
        return Index()

    def _vector(self, number: int) -> Index:
        return self.nest.lanes(self.lanes) + number * self.lanes

    def _epilogue(self, top: Index, height: Register, panel: Index, sums: Index) -> None:
        full, rest = divmod(self.columns, self.width)
        if full:
            with self.nest.only_if(self.nest.compute(panel - full) < 0):
                self._store(top, height, self.nest.bind(self.nest.compute(panel), full) * self.width, self.width, sums)
        if rest:
            with self.nest.only_if(self.nest.compute(panel - full) >= 0):
                self._store(top, height, Index(full * self.width), rest, sums)

    def _store(self, top: Index, height: Register, start: Index, count: Size, sums: Index) -> None:
        nest, emitter, value = self.nest, self.frame.emitter, stored_value(self.frame.kernel)
        last = producer(value)
        with nest.loop(self.tile_rows, stop=height) as line:
            row = nest.bind(nest.compute(top + line), self.batches * self.rows)

            def store(column: Index) -> None:
                place, matmul = sums + line * self.width + column, self.op.result
                emitter.supplied[matmul] = lambda: elements.cast(self.sums[place], self.sums.dtype, dtype_of(matmul))
                offset = row * self.columns + start + column
                if isinstance(last, placed.QuantizeOp):
                    store_group(self.frame, last, offset)
                else:
                    self.frame.result[offset] = emitter.at(value, unflatten(offset, shape_of(value)))

            # A panel's vectors go through the epilogue side by side, which hides its latency.
            nest.sweep(
                count, last.group.value if isinstance(last, placed.QuantizeOp) else self.width, store, self.lanes
            )
