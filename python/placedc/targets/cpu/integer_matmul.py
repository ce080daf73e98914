"""The matmul kernel for weights in blocks and activations in int8. It has the loops of matmul.py, with other tiles.

A step of the depth is one block. Within it, a span is as many elements as share every scale on both sides. A tile
adds up a span's products in integers, and then adds them, scaled, to its sums in f32.

Codes of under 8 bits are unpacked to bytes, and sub-scales are multiplied into those if they fit, which leaves long
spans. With several tiles of rows that is done once for all of them, into scratch memory.
"""

from typing import NamedTuple

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.blocks import BlockReader, as_float
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, integer_type
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.kernels import find_op
from placedc.ir.quantized import MAX_GROUP, Grouping, format_from
from placedc.plan.block_format import WORD_BYTES, Field, byte_mask
from placedc.sizes import upper
from placedc.targets.cpu.dots import dot_for
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.matmul import Matmul
from placedc.targets.cpu.target import MAX_TILE_ROWS
from placedc.targets.cpu.tiles import multiply_tile

# With more rows, a tile has no registers left to unpack with.
FEW_ROWS = 2
# To hide the latency of a dot product.
MIN_SUMS = 10
_EACH_BYTE = byte_mask(1)


class Scaling(NamedTuple):
    """Of a span of a vector of columns: weight = factor * byte - minimum."""

    factor: Register | None
    minimum: Register | None


class IntegerMatmul(Matmul):
    unroll = 1

    def __init__(self, frame: Frame) -> None:
        attribute = find_op(frame.kernel, placed.PackedMatmulOp).format
        assert attribute is not None
        self.format = format_ = format_from(attribute)
        self.grouping = Grouping.beside(format_)
        self.fills_byte = format_.fits_byte or format_.bits == 8
        self.dot = dot_for(frame.target, 255 if self.fills_byte else 2**format_.bits - 1)
        # The byte that stands for zero.
        self.zero = format_.zero if not self.fills_byte else 128 if self.dot.largest else 0
        super().__init__(frame)
        self.is_staged = upper(self.rows) > FEW_ROWS and (format_.bits < 8 or format_.run > 0)
        if self.is_staged:
            weights = self.block_depth * format_.block * self.width
            self.bytes = frame.scratch(weights // WORD_BYTES, dtypes.INT32)
            self.scalings = frame.scratch(weights // self.grouping.span * len(Scaling._fields), dtypes.FLOAT32)

    def _step(self) -> tuple[int, int]:
        return self.grouping.words_for(self.format.block), self.format.words

    def _tile_rows(self) -> int:
        free = self.frame.target.registers - self.vectors * self.dot.weight_registers - self.dot.temporaries - 1
        # Sums in f32 that stay in registers too make a tile 12% faster, if it still has enough of them.
        rows = free // (2 * self.vectors)
        return min(rows if rows * self.vectors >= MIN_SUMS else free // self.vectors, MAX_TILE_ROWS)

    def _work(self) -> int:
        return self.format.block // WORD_BYTES

    def _stage(self, weights: Index, layer: Index) -> Index:
        if not self.is_staged:
            return weights
        nest, span = self.nest, self.grouping.span
        with (
            nest.loop(self.block_depth, stop=self._steps_in(layer)) as step,
            nest.loop(self.format.block // span) as number,
        ):
            block, within = step * self.width, number * span
            for v in range(self.vectors):
                for kind, register in enumerate(self._unpack_scaling(weights + block, within, v)):
                    if register:
                        self.scalings[self._scaling_at(block, within, v, kind)] = register
            for k in range(0, span, WORD_BYTES):
                for v in range(self.vectors):
                    self.bytes[self._bytes_at(block, within + k, v)] = self._unpack(weights + block, within + k, v)
        return Index()

    def _bytes_at(self, block: Index, within: Index, v: int) -> Index:
        return block * (self.format.block // WORD_BYTES) + within // WORD_BYTES * self.width + self._vector(v)

    def _scaling_at(self, block: Index, within: Index, v: int, kind: int) -> Index:
        span = block * (self.format.block // self.grouping.span) + within // self.grouping.span * self.width
        return span * len(Scaling._fields) + kind * self.width + self._vector(v)

    def _reader(self, block: Index, within: Index, v: int) -> BlockReader:
        def locate(field: Field) -> tuple[Register, Register]:
            word, shift = field.locate(within)
            words = self.rhs[block * self.format.words + word * self.width + self._vector(v)]
            return words, self.nest.compute(shift).resize(integer_type(32))

        return BlockReader(self.format, locate)

    def _unpack(self, block: Index, within: Index, v: int) -> Register:
        """Four weights of each column, as the dot product takes them."""
        reader = self._reader(block, within, v)
        codes = reader.codes(WORD_BYTES)
        if self.format.fits_byte:  # each byte ends in range, so the borrows between them cancel
            codes = (codes - self.format.zero * _EACH_BYTE) * reader.integer("subscales") + 128 * _EACH_BYTE
        return codes ^ 128 * _EACH_BYTE if self.fills_byte and not self.zero else codes

    def _unpack_scaling(self, block: Index, within: Index, v: int) -> Scaling:
        reader = self._reader(block, within, v)
        factor = reader.factor("scales") if self.format.fits_byte else reader.factor("scales", "subscales")
        return Scaling(factor, reader.factor("minimum_scales", "minimums"))

    def _weights(self, block: Index, within: Index, v: int) -> Register:
        return self.bytes[self._bytes_at(block, within, v)] if self.is_staged else self._unpack(block, within, v)

    def _scaling(self, block: Index, within: Index, v: int) -> Scaling:
        if not self.is_staged:
            return self._unpack_scaling(block, within, v)
        has_factor = self.format.run or (self.format.group and not self.format.fits_byte)
        kinds = enumerate((has_factor, self.format.has_minimums))
        return Scaling(*(self.scalings[self._scaling_at(block, within, v, n)] if has else None for n, has in kinds))

    def _add_run(
        self, sums: Registers, rows: list[Index], weights: Index, layer: Index, run: Index, ahead: Register
    ) -> Registers:
        nest, span = self.nest, self.grouping.span
        starts, stop = self._left_starts(rows, layer, run)

        def add_block(step: Index, sums: Registers) -> Registers:
            self._prefetch(ahead, step)
            lefts, block = [start + step * self.left_step for start in starts], weights + step * self.width
            fold = nest.fold_unrolled if upper(self.rows) <= FEW_ROWS and self.format.block <= MAX_GROUP else nest.fold
            return fold(self.format.block // span, sums, lambda n, x: self._add_span(x, lefts, block, n * span))

        return nest.fold(self.block_depth // self.runs_in_block, sums, add_block, stop=stop)

    def _add_span(self, sums: Registers, lefts: list[Index], block: Index, within: Index) -> Registers:
        """`lefts` has where each row's groups for the block start."""
        grouping, columns = self.grouping, range(self.vectors)
        group, first = divmod(within, grouping.group)
        groups = [left + group * grouping.words for left in lefts]
        negated = [self.lhs[start + grouping.scale_at + 1 + first // grouping.span] for start in groups]
        steps = grouping.span // WORD_BYTES
        totals = multiply_tile(
            self.nest,
            [[total.splat(self.lanes) * self.zero] * self.vectors for total in negated],
            steps,
            lambda row, k: self.lhs[groups[row] + first // WORD_BYTES + k],
            lambda k, v: self._weights(block, within + k * WORD_BYTES, v),
            multiply_add=self.dot.multiply_add,
            # Unrolled, the shifts that unpack are constants. A full tile gains nothing, and LLVM may spill its sums.
            unroll=steps if upper(self.rows) <= FEW_ROWS else 1,
        )
        results, scalings = list[Register](), [self._scaling(block, within, v) for v in columns]
        for start, line, negated_sum in zip(groups, totals, negated, strict=True):
            scale = elements.bitcast(self.lhs[start + grouping.scale_at], dtypes.INT32, dtypes.FLOAT32)
            for total, (factor, minimum) in zip(line, scalings, strict=True):
                result = as_float(total).multiply_add(factor * scale if factor else scale, sums[len(results)])
                results.append(minimum.multiply_add(as_float(negated_sum) * scale, result) if minimum else result)
        return results
