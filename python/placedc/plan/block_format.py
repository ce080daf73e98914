"""Weights as blocks of small integer codes, with the scales that they share.

    weight = scale * subscale * (code - zero) - minimum_scale * minimum

A block is whole 32-bit words, so that a matmul's panel gives each lane of a vector the words of one column. In a word
of codes the four bytes belong to four weights in a row, which is what an integer dot product takes. Narrower codes
share those bytes with the next weights, so a shift and a mask bring out each four.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from placedc.sizes import ceil_div

WORD_BYTES = 4
# By the bits of a code: those of its planes, the lowest first.
PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}

FieldName = Literal["scales", "minimum_scales", "subscales", "minimums", "codes"]
_DTYPES = {"scales": "<f2", "minimum_scales": "<f2", "subscales": "i1", "minimums": "i1", "codes": "u1"}


class Field(NamedTuple):
    """The numbers of one kind in a block, or one plane of its codes."""

    name: FieldName
    start: int  # bytes into the block
    bits: int
    span: int  # the weights that share each number
    place: int = 0  # of a plane's lowest bit in the code

    def locate(self, weight: Any) -> tuple[Any, Any]:
        """For a position in the block, which is an int or an index: the word with its number, and the bit in that."""
        number = weight // self.span
        if self.bits >= 8:
            byte = number * (self.bits // 8) + self.start
            return byte // WORD_BYTES, byte % WORD_BYTES * 8
        step, steps = number // WORD_BYTES, 8 // self.bits
        return step // steps + self.start // WORD_BYTES, number % WORD_BYTES * 8 + step % steps * self.bits


class BlockFormat(NamedTuple):
    bits: int
    block: int  # weights
    run: int = 0  # the weights that share an f16 scale. With 0 there is none: each channel has an f32 scale elsewhere.
    group: int = 0  # the weights that share an int8 sub-scale, if there are any
    has_minimums: bool = False  # a second scale for each run, and a second int8 for each group
    fits_byte: bool = False  # whether subscale * (code - zero) is always an int8

    @property
    def zero(self) -> int:
        return 0 if self.has_minimums else 1 << (self.bits - 1)

    @property
    def fields(self) -> tuple[Field, ...]:
        return _fields(self)

    @property
    def words(self) -> int:
        """Of a block."""
        return (self.fields[-1].start + self.block * self.fields[-1].bits // 8) // WORD_BYTES

    @property
    def is_sound(self) -> bool:
        spans = [span for span in (self.run, self.group) if span]
        is_whole = self.block > 0 and self.block % 32 == 0 and all(x > 0 and self.block % x == 0 for x in spans)
        return self.bits in PLANES and is_whole and (self.run > 0 or not self.has_minimums)

    def pack(self, numbers: Mapping[FieldName, np.ndarray]) -> np.ndarray:
        """The int32 words of rows of weights. Each array is [rows..., weights in a row / the span of its field]."""
        *rows, length = numbers["codes"].shape
        blocks = np.zeros((numbers["codes"].size // self.block, self.words * WORD_BYTES), np.uint8)
        for field in self.fields:
            own = np.ascontiguousarray(numbers[field.name], _DTYPES[field.name]).reshape(-1, self.block // field.span)
            if field.bits < 8:
                steps = own.view("<u4").reshape(len(blocks), self.block * field.bits // 32, 8 // field.bits)
                steps = steps >> field.place & byte_mask(field.bits)
                own = steps[..., 0].copy()
                for step in range(1, steps.shape[-1]):
                    own |= steps[..., step] << step * field.bits
            self._bytes(blocks, field)[...] = own.view(np.uint8)
        return blocks.view("<i4").reshape(*rows, length // self.block * self.words)

    def unpack(self, words: np.ndarray) -> dict[FieldName, np.ndarray]:
        """The inverse of `pack`."""
        *rows, length = words.shape
        blocks = np.ascontiguousarray(words).view(np.uint8).reshape(-1, self.words * WORD_BYTES)
        numbers: dict[FieldName, np.ndarray] = {}
        for field in self.fields:
            own = np.ascontiguousarray(self._bytes(blocks, field))
            if field.bits < 8:
                shifts = np.arange(0, 8, field.bits, dtype=np.uint32)
                own = (own.view("<u4")[..., None] >> shifts & byte_mask(field.bits)) << field.place
            own = own.view(_DTYPES[field.name]).reshape(*rows, length // self.words * self.block // field.span)
            numbers[field.name] = numbers[field.name] | own if field.place else own
        return numbers

    def dequantize(self, words: np.ndarray, dim: int = -1) -> np.ndarray:
        """The f32 weights of blocks along `dim`."""
        numbers = self.unpack(np.moveaxis(words, dim, -1))
        spans = {field.name: field.span for field in self.fields}

        def each(name: FieldName) -> np.ndarray | np.float32:
            return numbers[name].astype(np.float32).repeat(spans[name], -1) if name in numbers else np.float32(1)

        weights = np.asarray(each("scales") * each("subscales") * (each("codes") - self.zero))
        if self.has_minimums:
            weights -= each("minimum_scales") * each("minimums")
        return np.moveaxis(weights, -1, dim)

    def _bytes(self, blocks: np.ndarray, field: Field) -> np.ndarray:
        return blocks[:, field.start : field.start + self.block // field.span * field.bits // 8]


def byte_mask(bits: int) -> int:
    """The lowest bits of each byte of a word."""
    return ((1 << bits) - 1) * 0x01010101


@cache
def _fields(format_: BlockFormat) -> tuple[Field, ...]:
    kinds: list[tuple[FieldName, int, int]] = [
        ("scales", 16, format_.run),
        ("minimum_scales", 16, format_.run * format_.has_minimums),
        ("subscales", 8, format_.group),
        ("minimums", 8, format_.group * format_.has_minimums),
    ]
    fields, start = [], 0
    for name, bits, span in kinds:
        if span:
            fields.append(Field(name, start, bits, span))
            start += format_.block // span * bits // 8
    start, place = ceil_div(start, WORD_BYTES) * WORD_BYTES, 0
    for bits in PLANES[format_.bits]:
        fields.append(Field("codes", start, bits, 1, place))
        start, place = start + format_.block * bits // 8, place + bits
    return tuple(fields)
