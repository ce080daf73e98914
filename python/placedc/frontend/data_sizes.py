"""Gives each size that comes from data its value, where the op that finds it is lowered."""

from placedc import dtypes
from placedc.frontend.conditions import is_from_data
from placedc.frontend.value import Value
from placedc.ir import build, source
from placedc.ir.downcast import downcast
from placedc.sizes import Extent, Size, SizeError, Symbol, evaluate, symbols_in


class DataSizes:
    """Those of one function."""

    def __init__(self) -> None:
        self._known: set[Symbol] = set()

    def unknown(self, *sizes: Size) -> list[Symbol]:
        return [each for each in symbols_in(sizes) if is_from_data(Extent.of(each)) and each not in self._known]

    def settle(self, size: Size, found: Value) -> None:
        """`size` is what tracing has made of the number `found`. The model's assertions may have tied it to others."""
        found = found.cast(dtypes.INT64)
        if unknown := self.unknown(size):
            each, *others = unknown
            offset = evaluate(size, {each.name: 0})
            scale, variable = evaluate(size, {each.name: 1}) - offset, downcast(Extent.of(each), Extent)
            if others or size != scale * variable + offset:
                raise SizeError(f"a size of {size} is needed before the data that it comes from is read")
            value = found if size == variable else (found - offset) / scale
            build.set_size(variable, value.max(each.low).min(each.high).ir)
            self._known.add(each)
        problem = "a size that comes from data is outside what the model asserts of it"
        build.check(found.eq(size).ir, source.describe(source.current_location(), problem, is_for_plan=True))
