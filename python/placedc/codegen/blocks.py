"""Reads the fields of a block of quantised weights out of its words."""

import functools
import operator
from collections.abc import Callable

from mlir.dialects import arith

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.register import Operand, Register, aligned, integer_type
from placedc.plan.block_format import BlockFormat, Field, FieldName, byte_mask


class BlockReader:
    """The numbers of one weight. `locate` gives the i32 word with a field's number, and the bit where that starts."""

    def __init__(self, format_: BlockFormat, locate: Callable[[Field], tuple[Register, Operand]]) -> None:
        self.format, self._locate = format_, locate

    def codes(self, count: int = 1) -> Register:
        """A byte for each of this many weights. If they are four, the first is at a multiple of four."""
        planes = []
        for field in self._fields("codes"):
            word, shift = self._locate(field)
            planes.append((word >> shift & byte_mask(field.bits) % 256**count) << field.place)
        return functools.reduce(operator.or_, planes)

    def integer(self, name: FieldName) -> Register:
        """A sub-scale or a minimum."""
        word, shift = self._locate(*self._fields(name))
        return Register(arith.shrsi(*aligned(word << -shift + 24, 24)))

    def factor(self, *names: FieldName) -> Register | None:
        """The product in f32 of those of these fields that the format has."""
        factors = [self._float(field) for name in names for field in self._fields(name)]
        return functools.reduce(operator.mul, factors) if factors else None

    def weight(self) -> Register:
        weight = as_float(self.codes() - self.format.zero)
        if scale := self.factor("scales", "subscales"):
            weight = scale * weight
        minimum = self.factor("minimum_scales", "minimums")
        return weight - minimum if minimum else weight

    def _float(self, field: Field) -> Register:
        if field.bits == 8:
            return as_float(self.integer(field.name))
        word, shift = self._locate(field)
        return elements.bitcast((word >> shift).resize(integer_type(16)), dtypes.INT16, dtypes.FLOAT16)

    def _fields(self, name: FieldName) -> list[Field]:
        return [field for field in self.format.fields if field.name == name]


def as_float(x: Register) -> Register:
    return elements.cast(x, dtypes.INT32, dtypes.FLOAT32)
