"""Quantised weights as a matmul's kernels read them: a thread fetches the words for a run along the depth.

A run lies within a block, and has one of each scale. So its words are a few for the codes, and one for each scale.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith

from placedc.codegen.blocks import BlockReader
from placedc.codegen.nest import Nest
from placedc.codegen.register import Register, integer_type
from placedc.ir.access import ViewChain, any_position, moved, views_from_memory
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, Variable, flatten
from placedc.ir.quantized import field_at, format_from
from placedc.ir.types import shape_of
from placedc.plan.block_format import WORD_BYTES, Field
from placedc.sizes import divides

RUN = 16  # weights
_TWO_TO_23 = 0x4B000000  # as the bits of an f32


class QuantizedRuns(NamedTuple):
    op: placed.DequantizeOp
    views: ViewChain  # from it to the matmul's operand

    @property
    def words(self) -> dict[tuple[Field, int], int]:
        """The number of each word of a run, by its field and its distance from the run's first word of that field."""
        format_, numbers, words = format_from(self.op.format), dict[object, int](), {}
        for field in format_.fields:
            first = field.locate(0)[0]
            for word in range(first, field.locate(RUN - 1)[0] + 1):
                is_fixed = field.locate(format_.block - 1)[0] == first  # such fields may share their word
                words[field, word - first] = numbers.setdefault(word if is_fixed else (field, word), len(numbers))
        return words

    def offsets(self, start: Position) -> list[Index]:
        """In the op's input, of each word of the run that starts at this position of the operand."""
        position, shape = self.views.position(start), shape_of(self.op.input)
        by_number = {
            number: flatten(field_at(self.op, field, position)[0], shape) + distance
            for (field, distance), number in self.words.items()
        }
        return list(by_number.values())

    def weights(self, nest: Nest, start: Position, words: Sequence[Register]) -> list[Register]:
        position, format_, numbers = self.views.position(start), format_from(self.op.format), self.words

        def reader(weight: int) -> BlockReader:
            def locate(field: Field) -> tuple[Register, Register]:
                distance, shift = (x - y for x, y in zip(field.locate(weight), field.locate(0), strict=True))
                first = nest.compute(field_at(self.op, field, position)[1]).resize(integer_type(32))
                return words[numbers[field, distance]], first + shift

            return BlockReader(format_, locate)

        scale, minimum = reader(0).factor("scales", "subscales"), reader(0).factor("minimum_scales", "minimums")
        fours = [reader(weight).codes(WORD_BYTES) for weight in range(0, RUN, WORD_BYTES)]
        weights = [byte_as_float(x >> 8 * byte & 0xFF, format_.zero) for x in fours for byte in range(WORD_BYTES)]
        if scale and minimum:
            return [x.multiply_add(scale, -minimum) for x in weights]
        return [x * scale for x in weights] if scale else weights


def quantized_runs(value: ir.Value, dim: int) -> QuantizedRuns | None:
    """If `value` is views of dequantised blocks, which hold each of its runs along `dim` in order."""
    views, size = views_from_memory(value), shape_of(value)[dim]
    op = producer(views.source)
    if not isinstance(op, placed.DequantizeOp) or op.dim.value != len(shape_of(op.result)) - 1:
        return None
    if not divides(RUN, size) or any(field.span % RUN for field in format_from(op.format).fields if field.span > 1):
        return None
    lane = Index.of(Variable(RUN, RUN))
    start = views.offset(moved(any_position(value), dim, Index.of(Variable(size // RUN)) * RUN + lane)) - lane
    return None if start.lanes or start.alignment % RUN else QuantizedRuns(op, views)


def byte_as_float(byte: Register, zero: int) -> Register:
    """Less `zero`. A conversion runs at an eighth of the rate of an addition, so the byte becomes the end of 2^23."""
    return (byte | _TWO_TO_23).convert(arith.bitcast, ir.F32Type.get()) - (2**23 + zero)
