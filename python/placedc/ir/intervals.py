"""Interval arithmetic as `placed` ops: bounds on the result of an elementwise op, from bounds on its operands.

All bounds are f64, with 0 and 1 for false and true. Bounds of NaN say that the value may be anything, NaN included.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from mlir import ir

from placedc import dtypes
from placedc.dtypes import BOOL, FLOAT64, DType
from placedc.ir import build
from placedc.ir.build import elementwise
from placedc.ir.dialect import placed
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size

# Up to here, f64 gives sums, products and whole quotients of integers exactly.
MAX_EXACT_INTEGER = 2**52

_ON_BOOL = {"and": "min", "mul": "min", "or": "max", "add": "max", "xor": "ne", "sub": "ne"}


class Interval(NamedTuple):
    low: ir.Value
    high: ir.Value
    dtype: DType  # of the values that it bounds


class Intervals:
    """Builds intervals of one shape."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self._shape = shape

    def number(self, value: float) -> ir.Value:
        return build.full(self._shape, value, FLOAT64)

    def anything(self, dtype: DType) -> Interval:
        low, high = (0, 1) if dtype == BOOL else (math.nan, math.nan)
        return Interval(self.number(low), self.number(high), dtype)

    def between(self, low: ir.Value, high: ir.Value) -> Interval:
        """From bounds that have the type of the values, and that broadcast to the shape."""
        low64, high64 = (build.expand(build.cast(x, FLOAT64), self._shape) for x in (low, high))
        return self._checked(low64, high64, dtype_of(low))

    def apply(self, op: placed.ConstantOp | placed.ElementwiseOp, operands: list[Interval]) -> Interval:
        dtype = dtype_of(op.result)
        if isinstance(op, placed.ConstantOp):
            return self.between(*[build.constant(build.constant_value(op), dtype)] * 2)
        fn = _ON_BOOL.get(op.fn.value, op.fn.value) if operands[-1].dtype == BOOL else op.fn.value
        if fn in build.COMPARISONS:
            return self._compare(fn, *operands)
        if fn == "cast" and dtype == BOOL:
            return self._compare("ne", operands[0], Interval(self.number(0), self.number(0), dtype))
        if fn == "select":
            return self._select(*operands)
        if fn == "div":
            return self._divide(*operands)
        if fn not in _ARITHMETIC or (dtype == BOOL and fn not in ("min", "max")):
            return self.anything(dtype)
        return self._rounded(*_ARITHMETIC[fn](*operands), dtype)

    def _compare(self, fn: str, a: Interval, b: Interval) -> Interval:
        if fn in ("gt", "ge"):
            fn, a, b = {"gt": "lt", "ge": "le"}[fn], b, a
        if fn in ("lt", "le"):
            always = elementwise(fn, a.high, b.low)
            never = elementwise({"lt": "ge", "le": "gt"}[fn], a.low, b.high)
        else:
            equal = elementwise("and", elementwise("eq", a.low, b.high), elementwise("eq", a.high, b.low))
            apart = elementwise("or", elementwise("lt", a.high, b.low), elementwise("gt", a.low, b.high))
            always, never = (equal, apart) if fn == "eq" else (apart, equal)
        zero, one = self.number(0), self.number(1)
        return Interval(elementwise("select", always, one, zero), elementwise("select", never, zero, one), BOOL)

    def _select(self, condition: Interval, a: Interval, b: Interval) -> Interval:
        always, never = (
            elementwise("eq", condition.low, self.number(1)),
            elementwise("eq", condition.high, self.number(0)),
        )

        def pick(outer: str, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
            either = elementwise(outer, if_true, if_false)
            return elementwise("select", always, if_true, elementwise("select", never, if_false, either))

        return Interval(pick("min", a.low, b.low), pick("max", a.high, b.high), a.dtype)

    def _divide(self, a: Interval, b: Interval) -> Interval:
        excludes_zero = elementwise("gt", elementwise("mul", b.low, b.high), self.number(0))
        low, high = (elementwise("select", excludes_zero, x, self.number(math.nan)) for x in _corners("div", a, b))
        return self.anything(BOOL) if a.dtype == BOOL else self._rounded(low, high, a.dtype)

    def _rounded(self, low: ir.Value, high: ir.Value, dtype: DType) -> Interval:
        """Rounding keeps the order, so the rounded bounds hold for the rounded values."""
        if dtypes.is_float(dtype):
            low, high = (build.cast(build.cast(x, dtype), FLOAT64) for x in (low, high))
        elif dtype != BOOL:
            low, high = elementwise("trunc", low), elementwise("trunc", high)
        return self._checked(low, high, dtype)

    def _checked(self, low: ir.Value, high: ir.Value, dtype: DType) -> Interval:
        """Gives up where an integer may have wrapped around, or a float be NaN."""
        if dtype == BOOL:
            return Interval(low, high, dtype)
        if dtypes.is_float(dtype):
            # Where inf - inf or 0 * inf can happen between the bounds, both are infinite and their sum is NaN.
            total = elementwise("add", low, high)
            holds = elementwise("eq", total, total)
        else:
            least, most = max(np.iinfo(dtype).min, -MAX_EXACT_INTEGER), min(np.iinfo(dtype).max, MAX_EXACT_INTEGER)
            holds = elementwise(
                "and", elementwise("ge", low, self.number(least)), elementwise("le", high, self.number(most))
            )
        low, high = (elementwise("select", holds, x, self.number(math.nan)) for x in (low, high))
        return Interval(low, high, dtype)


Ends = tuple[ir.Value, ir.Value]


def _increasing(fn: str, *operands: Interval) -> Ends:
    return elementwise(fn, *(x.low for x in operands)), elementwise(fn, *(x.high for x in operands))


def _corners(fn: str, a: Interval, b: Interval) -> Ends:
    corners = [elementwise(fn, x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = (functools.reduce(functools.partial(elementwise, outer), corners) for outer in ("min", "max"))
    return low, high


def _absolute(a: Interval) -> Ends:
    low, high = (
        elementwise("max", a.low, elementwise("neg", a.high)),
        elementwise("max", a.high, elementwise("neg", a.low)),
    )
    return elementwise("max", low, build.full(shape_of(low), 0, FLOAT64)), high


_ARITHMETIC: dict[str, Callable[..., Ends]] = {
    **{fn: functools.partial(_increasing, fn) for fn in ("add", "min", "max", "floor", "ceil", "round", "trunc")},
    "cast": lambda a: (a.low, a.high),
    "neg": lambda a: (elementwise("neg", a.high), elementwise("neg", a.low)),
    "sub": lambda a, b: (elementwise("sub", a.low, b.high), elementwise("sub", a.high, b.low)),
    "mul": functools.partial(_corners, "mul"),
    "abs": _absolute,
}
