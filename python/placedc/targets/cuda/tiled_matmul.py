"""The matmul for many rows, and so the convolution.

A block makes one tile of the result. It walks along the depth with the copies for several steps in flight. Then it
passes its sums through shared memory, so that the epilogue reads and writes whole vectors, whoever summed them.
"""

from collections.abc import Sequence
from functools import partial

from mlir.dialects import gpu

from placedc.codegen.nest import Registers
from placedc.codegen.register import long
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import find_op, stored_value
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, ceil_div, estimate, gcd, is_static, lower, static, upper
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.factors import factors_of
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.gemm import extents_of, problem_of
from placedc.targets.cuda.shared_tiles import QuantizedRing, Ring
from placedc.targets.cuda.tensor_cores import commit_copies, wait_for_copies
from placedc.targets.cuda.tile_products import GroupProduct, ThreadProduct, TileProduct, WarpProduct
from placedc.targets.cuda.tiling import ENOUGH_BLOCKS, SUMS_PADDING, Tiling, choose_tiling, smaller_tiling
from placedc.targets.cuda.warp_groups import has_warp_groups

RESIDENT_BLOCKS = 2
EPILOGUE_VECTORS = 4  # that a thread reads the operands for before it stores any


def generate_tiled_matmul(frame: Frame) -> None:
    """Where sizes vary, the kernel holds a few tilings, and a call takes the largest that keeps the GPU busy."""
    nest, op = frame.nest, find_op(frame.kernel, placed.MatmulOp)
    batches, rows, _, columns = extents_of(op)

    def blocks(tiling: Tiling) -> Size:
        return batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)

    first = choose_tiling(problem_of(op), is_fallback=frame.kernel.kind.value == "gemm")
    frame.resident_blocks, tilings = RESIDENT_BLOCKS, [first]
    while not is_static(count := blocks(tilings[-1])) and lower(count) < ENOUGH_BLOCKS:
        if (smaller := smaller_tiling(problem_of(op), tilings[-1])) is None:
            break
        tilings.append(smaller)
    *larger, last = tilings
    if not larger:
        TiledMatmul(frame, last, *frame.launch(blocks(last), last.threads)).generate()
        return
    chosen, live = long(len(larger)), nest.compute(blocks(last))
    for number, tiling in reversed(list(enumerate(larger))):
        own = nest.compute(blocks(tiling))
        chosen, live = (own >= ENOUGH_BLOCKS).select(long(number), chosen), (own >= ENOUGH_BLOCKS).select(own, live)
    block, thread = frame.launch(upper(blocks(last)), last.threads, live)
    for number, tiling in enumerate(tilings):
        with nest.only_if(chosen.compare("eq", number)):
            TiledMatmul(frame, tiling, nest.bind(nest.compute(block), blocks(tiling)), thread).generate()


class TiledMatmul:
    def __init__(self, frame: Frame, tiling: Tiling, block: Index, thread: Index) -> None:
        self.frame, self.nest, self.tiling, self.thread = frame, frame.nest, tiling, thread
        self.op = find_op(frame.kernel, placed.MatmulOp)
        batches, self.rows, depth, self.columns = extents_of(self.op)
        self.steps = ceil_div(depth, tiling.depth)
        down, across = ceil_div(self.rows, tiling.rows), ceil_div(self.columns, tiling.columns)
        # Blocks that run together share a part of the larger operand, which then leaves memory only once.
        if estimate(self.rows) >= estimate(self.columns):
            self.batch, row, column = unflatten(block, (batches, down, across))
        else:
            self.batch, column, row = unflatten(block, (batches, across, down))
        self.first_row, self.first_column = row * tiling.rows, column * tiling.columns
        lhs, rhs = factors_of(self.op)
        if self.op.groups is not None:
            frame.wait()
        matrix = DeviceEmitter(frame).matrix_of(self.op, self.batch)
        self.left = Ring(frame, lhs, tiling, 0, self.thread, self.batch, self.first_row)
        ring = QuantizedRing if rhs.runs else Ring
        self.right = ring(frame, rhs, tiling, self.left.end, self.thread, matrix, self.first_column)
        self.stride = tiling.columns + SUMS_PADDING
        self.sums = frame.overlay(0, tiling.rows * self.stride, dtype_of(self.op.result))
        # With a slot for every step nothing is overwritten. Otherwise one slot is being read while the others fill.
        self.ahead = upper(self.steps) if upper(self.steps) <= tiling.slots else tiling.slots - 1

    def generate(self) -> None:
        # Weights are on their way while the kernel before this one is still running.
        rings = self.left, self.right
        with self.nest.loop(self.ahead) as step:
            self._fetch(step, [ring for ring in rings if ring.is_weight])
        self.frame.wait()
        with self.nest.loop(self.ahead) as step:
            self._fetch(step, [ring for ring in rings if not ring.is_weight])
            commit_copies()
        if self.tiling.suits_warp_groups:
            with self.nest.only_if(is_hopper := has_warp_groups()):
                self._multiply(GroupProduct)
            with self.nest.only_if(~is_hopper):
                self._multiply(WarpProduct)
        else:
            self._multiply(WarpProduct if self.tiling.uses_tensor_cores else ThreadProduct)
        gpu.barrier()
        self._finish()

    def _fetch(self, step: Index, rings: Sequence[Ring]) -> None:
        step, exists = self.frame.clamped(step, self.steps)
        with self.nest.only_if(exists):
            for ring in rings:
                ring.fetch(step)

    def _fetch_ahead(self, step: Index) -> None:
        if self.ahead < upper(self.steps):
            self._fetch(step + self.ahead, [self.left, self.right])
        commit_copies()

    def _multiply(self, kind: type[TileProduct]) -> None:
        product = kind(self.tiling, self.left.tiles, self.right.tiles, self.thread)

        def add(step: Index, sums: Registers) -> Registers:
            wait_for_copies(self.ahead - 1)
            slots = self.left.arrive(step), self.right.arrive(step)
            product.meet()
            return product.add(slots, sums, lambda: self._fetch_ahead(step))

        sums = self.nest.fold(self.steps, product.zeros(), add)
        gpu.barrier()  # the sums take the place of the tiles
        for (row, columns), total in zip(product.places(), sums, strict=True):
            self.sums[row * self.stride + columns] = total

    def _finish(self) -> None:
        """The epilogue. Past the edges of the result, threads repeat its last row or vector, and store nothing."""
        frame, tiling, value = self.frame, self.tiling, stored_value(self.frame.kernel)
        width = static(gcd(self.columns, tiling.columns, frame.width))
        count, lanes = tiling.rows * tiling.columns // width, self.nest.lanes(width)
        turns = ceil_div(count, frame.threads)
        together = max(n for n in range(1, EPILOGUE_VECTORS + 1) if turns % n == 0)
        emitter, computed = DeviceEmitter(frame), []
        with self.nest.loop(turns // together) as turn:
            for number in range(together):
                item, is_real = frame.clamped((turn * together + number) * frame.threads + self.thread, count)
                line, vector = divmod(item, tiling.columns // width)
                row, has_row = frame.clamped(self.first_row + line, self.rows)
                column, has_column = frame.clamped(self.first_column // width + vector, self.columns // width)
                offset = (self.batch * self.rows + row) * self.columns + column * width + lanes
                place = line * self.stride + vector * width + lanes
                emitter.supplied[self.op.result] = partial(self.sums.__getitem__, place)
                result = emitter.at(value, unflatten(offset, shape_of(value)))
                computed.append((offset, result, is_real & has_row & has_column))
            for offset, result, is_wanted in computed:
                with self.nest.only_if(is_wanted):
                    frame.result[offset] = result
