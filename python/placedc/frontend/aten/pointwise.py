"""Arithmetic, comparisons and activations."""

import math
import operator
from collections.abc import Callable

import numpy as np
import torch

from placedc import dtypes
from placedc.dtypes import DType
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers, prims
from placedc.frontend.bounds import bounds
from placedc.frontend.value import Operand, Value, apply, as_value, full, where
from placedc.sizes import Extent, lower, upper

_SAME_BITS: dict[int, DType] = {2: dtypes.INT16, 4: dtypes.INT32, 8: dtypes.INT64}
# Beyond these, the rounding errors of repeated multiplication outgrow those of `pow`.
_MULTIPLIED_POWERS = range(-2, 5)
# By base, the least and the greatest power that f64 holds to full precision.
_FLOAT64_EXPONENTS = {2: (-1074, 1023), 10: (-307, 308)}


def promoted(dtype: DType, *operands: Operand) -> list[Value]:
    """The operands in the type in which PyTorch computes a `dtype`. Scalars are not rounded to 16 bits on the way."""
    rounded = [x.cast(dtype) if isinstance(x, Value) and x.ndim else x for x in operands]
    return [as_value(x, dtypes.accumulator(dtype)) for x in rounded]


def _arithmetic(call: Call, fn: str, a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and isinstance(b, Value) and a.dtype == b.dtype == call.dtype:
        return apply(fn, a, b)
    return apply(fn, *promoted(call.dtype, a, b))


def _formula(formula: Callable[..., Value], *ops: object) -> None:
    """Enters a function of operands that are all promoted to the result's type."""
    lowers(*ops, takes_numbers=True)(lambda call, *operands: formula(*promoted(call.dtype, *operands)))


def _function(fn: str, *ops: object) -> None:
    """Enters one of the dialect's scalar functions."""
    lowers(*ops, takes_numbers=True)(lambda call, *operands: apply(fn, *(as_value(x, call.dtype) for x in operands)))


def _comparison(fn: str) -> None:
    @lowers(getattr(aten, fn), getattr(operator, fn), takes_numbers=True)
    def compare(call: Call, a: Operand, b: Operand) -> Value:
        dtype = call.common_dtype()
        return apply(fn, as_value(a, dtype), as_value(b, dtype))


def _logical(fn: str, *ops: object) -> None:
    lowers(*ops, takes_numbers=True)(lambda call, a, b: apply(fn, as_value(a, dtypes.BOOL), as_value(b, dtypes.BOOL)))


def _rounding(fn: str, *ops: object) -> None:
    lowers(*ops, takes_numbers=True)(lambda call, x: apply(fn, x) if x.is_float else x)


def _logarithm(x: Value, base: int) -> Value:
    """Exact at the powers of `base`, which a quotient of two rounded logarithms is not."""
    estimate = apply("log", x.cast(dtypes.FLOAT64)) / math.log(base)
    if x.dtype != dtypes.FLOAT64:
        return estimate
    lowest, highest = _FLOAT64_EXPONENTS[base]
    whole = apply("round", estimate).max(lowest).min(highest)
    return whole + apply("log", x / apply("pow", base, whole)) / math.log(base)


for _name in "exp expm1 log log1p sqrt erf erfc tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh".split():  # noqa: SIM905
    _function(_name, getattr(aten, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)
_rounding("floor", aten.floor, math.floor)
_rounding("ceil", aten.ceil, math.ceil)
_rounding("trunc", aten.trunc, math.trunc)
_rounding("round", aten.round.default)
_function("neg", aten.neg, operator.neg)
_function("abs", aten.abs, operator.abs)
_function("sqrt", torch._sym_sqrt)
_function("atan2", aten.atan2)
_function("max", aten.maximum, torch.sym_max)
_function("min", aten.minimum, torch.sym_min)
_function("and", aten.bitwise_and, operator.and_)
_function("or", aten.bitwise_or, operator.or_)
_function("xor", aten.bitwise_xor)
_function("shl", aten.bitwise_left_shift, aten.__lshift__)
_function("shr", aten.bitwise_right_shift, aten.__rshift__)
_logical("and", aten.logical_and)
_logical("or", aten.logical_or)
_logical("xor", aten.logical_xor)
_formula(lambda x: ~x, aten.bitwise_not)
_formula(lambda x: ~x, aten.logical_not, torch.sym_not)
_formula(lambda x: x, torch.sym_float, aten._local_scalar_dense)
_formula(lambda x: where(x.is_nan(), x, (x < 0).cast(x.dtype) * math.pi), aten.angle)
_formula(lambda x: 1 / x, aten.reciprocal)
_formula(lambda x: 1 / apply("sqrt", x), aten.rsqrt)
_formula(lambda x: _logarithm(x, 2), aten.log2)
_formula(lambda x: _logarithm(x, 10), aten.log10)
_formula(lambda x: apply("pow", 2, x), aten.exp2)
_formula(lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype) if x.dtype != dtypes.BOOL else x, aten.sign)
_formula(lambda x: 1 / (1 + apply("exp", -x)), aten.sigmoid)
_formula(lambda x: x / (1 + apply("exp", -x)), aten.silu)
_formula(lambda a, b: where(a.is_nan() | (b > a), b, a), aten.fmax)
_formula(lambda a, b: where(a.is_nan() | (b < a), b, a), aten.fmin)


@lowers(round, takes_numbers=True)
def round_number(call: Call, x: Operand, digits: Operand | None = None) -> Value:
    if digits is not None:
        raise Unsupported("a number of digits")
    return apply("round", as_value(x, dtypes.FLOAT64))


@lowers(aten.add, operator.add, takes_numbers=True)
def add(call: Call, a: Operand, b: Operand, alpha: Operand = 1, fn: str = "add") -> Value:
    if alpha == 1:
        return _arithmetic(call, fn, a, b)
    a, b, alpha = promoted(call.dtype, a, b, alpha)
    return apply(fn, a, b * alpha)


@lowers(aten.sub, operator.sub, takes_numbers=True)
def sub(call: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return add(call, a, b, alpha, "sub")


@lowers(aten.mul, operator.mul, takes_numbers=True)
def mul(call: Call, a: Operand, b: Operand) -> Value:
    return _arithmetic(call, "mul", a, b)


def _divided(call: Call, a: Operand, b: Operand) -> list[Value]:
    dividend, divisor = promoted(call.dtype, a, b)
    if not divisor.is_float and 0 not in call.shape:
        low, high = bounds(divisor.ir)
        if lower(low) <= 0 <= upper(high):
            call.check(divisor.ne(0), "integer division by zero")
    return [dividend, divisor]


def _rounded_up(rest: Value, divisor: Value) -> Value:
    """Where rounding the quotient towards zero went up."""
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@lowers(aten.div, prims.div, operator.truediv, takes_numbers=True)
def div(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(call, a, b)
    a, b = _divided(call, a, b)
    return apply("trunc", a / b) if rounding_mode and a.is_float else a / b


@lowers(aten.floor_divide, operator.floordiv, takes_numbers=True)
def floor_divide(call: Call, a: Operand, b: Operand) -> Value:
    a, b = _divided(call, a, b)
    rest = a % b
    excess = _rounded_up(rest, b).cast(a.dtype)
    if not a.is_float:
        return a / b - excess
    # Flooring a / b would be one too high where the division rounds up to a whole number.
    return where(b.eq(0), a / b, apply("round", (a - rest) / b) - excess)


@lowers(aten.fmod, takes_numbers=True)
def fmod(call: Call, a: Operand, b: Operand) -> Value:
    return apply("rem", *_divided(call, a, b))


@lowers(aten.remainder, operator.mod, takes_numbers=True)
def remainder(call: Call, a: Operand, b: Operand) -> Value:
    a, b = _divided(call, a, b)
    rest = a % b
    return where(_rounded_up(rest, b), rest + b, rest)


@lowers(aten.pow, operator.pow, takes_numbers=True)
def pow_(call: Call, base: Operand, exponent: Operand) -> Value:
    (x,) = promoted(call.dtype, base)
    if isinstance(exponent, Value | Extent):
        x, y = promoted(call.dtype, x, exponent)
        return apply("pow", x, y) if x.is_float else _integer_power(x, y)
    if not x.is_float and exponent < 0:
        raise Unsupported("integers cannot be raised to a negative power")
    return power(x, exponent)


def power(x: Value, exponent: float) -> Value:
    if abs(exponent) == 0.5:
        magnitude = apply("sqrt", x)
    elif not x.is_float or exponent in _MULTIPLIED_POWERS:
        magnitude = _multiplied(x, abs(int(exponent)))
    else:
        return apply("pow", x, exponent)
    return 1 / magnitude if exponent < 0 else magnitude


def _multiplied(x: Value, times: int) -> Value:
    if times < 2:
        return x if times else full(x.shape, 1, x.dtype)
    even = _multiplied(x * x, times // 2)
    return even * x if times % 2 else even


def _integer_power(base: Value, exponent: Value) -> Value:
    result, square = as_value(1, base.dtype), base
    low, high = bounds(exponent.ir)
    for bit in range(max(upper(high).bit_length(), 1)):
        result, square = where((apply("shr", exponent, bit) & 1).ne(0), result * square, result), square * square
    return where((exponent < 0) & apply("abs", base).ne(1), 0, result) if lower(low) < 0 else result


@lowers(aten.where.self, takes_numbers=True)
def select(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return where(condition.cast(dtypes.BOOL), a.cast(call.dtype), b.cast(call.dtype))


@lowers(aten.masked_fill, takes_numbers=True)
def masked_fill(call: Call, x: Value, mask: Value, fill: Operand) -> Value:
    return where(mask.cast(dtypes.BOOL), as_value(fill, x.dtype), x)


@lowers(aten.clamp, aten.clamp_min, aten.hardtanh, takes_numbers=True)
def clamp(call: Call, x: Value, low: Operand | None, high: Operand | None = None) -> Value:
    x = x.cast(call.dtype)
    for fn, limit in (("max", low), ("min", high)):
        if limit is not None:
            if not x.is_float and x.dtype != dtypes.BOOL and not isinstance(limit, Value):
                limit = min(max(limit, np.iinfo(x.dtype).min), np.iinfo(x.dtype).max)
            x = apply(fn, x, as_value(limit, x.dtype))
    return x


@lowers(aten.clamp_max, takes_numbers=True)
def clamp_max(call: Call, x: Value, high: Operand) -> Value:
    return clamp(call, x, None, high)


@lowers(aten.round.decimals)
def round_to(call: Call, x: Value, decimals: int) -> Value:
    x, unit = x.wide(), 10 ** abs(decimals)
    if not x.is_float:
        return x
    return apply("round", x * unit) / unit if decimals >= 0 else apply("round", x / unit) * unit


@lowers(aten.relu)
def relu(call: Call, x: Value) -> Value:
    return x.max(0)


@lowers(aten.gelu)
def gelu(call: Call, x: Value, approximate: str) -> Value:
    x = x.wide()
    if approximate == "tanh":
        return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@lowers(aten.isnan)
def isnan(call: Call, x: Value) -> Value:
    return x.is_nan()


@lowers(aten.isinf)
def isinf(call: Call, x: Value) -> Value:
    return apply("abs", x).eq(math.inf) if x.is_float else full(x.shape, False, dtypes.BOOL)


@lowers(aten.signbit)
def signbit(call: Call, x: Value) -> Value:
    return (x.bitcast(_SAME_BITS[x.dtype.itemsize]) if x.is_float else x) < 0


@lowers(aten.copysign)
def copysign(call: Call, magnitude: Value, sign: Operand) -> Value:
    magnitude = apply("abs", magnitude.cast(call.dtype))
    return where(signbit(call, as_value(sign, call.dtype)), -magnitude, magnitude)


@lowers(aten.hypot)
def hypot(call: Call, a: Value, b: Value) -> Value:
    a, b = (apply("abs", x).cast(dtypes.FLOAT64) for x in promoted(call.dtype, a, b))
    # A power of two keeps the squares in range, and rounds nothing.
    long, one = a.max(b), as_value(1, a.dtype)
    scale = where(long > 2.0**500, 2.0**-600, where(long < 2.0**-500, 2.0**600, one))
    length = apply("sqrt", power(a * scale, 2) + power(b * scale, 2)) / scale
    return where(a.eq(math.inf) | b.eq(math.inf), math.inf, length)


@lowers(aten.nextafter)
def nextafter(call: Call, x: Value, towards: Value) -> Value:
    x, towards = x.cast(call.dtype), towards.cast(call.dtype)
    integers = _SAME_BITS[x.dtype.itemsize]
    bits = x.bitcast(integers)
    smallest = (towards.bitcast(integers) & np.iinfo(integers).min) | 1
    stepped = where(x.eq(0), smallest, where((towards > x).eq(x > 0), bits + 1, bits - 1)).bitcast(x.dtype)
    return where(x.is_nan() | towards.is_nan(), math.nan, where(x.eq(towards), towards, stepped))
