"""exp, erf and tanh in f32 as straight-line code, so that they vectorise.

The coefficients are minimax fits of the relative error. With rounding, results are within 1e-6 of the true value,
relatively. Infinities, NaN and denormals come out as they should.
"""

import math
from collections.abc import Sequence

from mlir.dialects import arith

from placedc.codegen.register import Register, integer_type

# Lowest power first. On |r| <= ln(2) / 2:
_EXP = (1.0, 1.0, 0.499999934, 0.166665206, 0.0416683881, 0.00836871874, 0.00138146047)
# x P(x^2) / Q(x^2), up to the size from which the function rounds to 1:
_TANH_LIMIT = 9.0
_TANH_P = (1.0, 0.13381027, 0.00349558968, 2.06091062e-05, 1.33546913e-08)
_TANH_Q = (1.0, 0.467143426, 0.0258769882, 0.000328563728, 7.77657122e-07)
_ERF_LIMIT = 4.0
_ERF_P = (1.12837914, 0.193545503, 0.0531018087, 0.00388336472, 0.000284566685, 1.98678284e-06)
_ERF_Q = (1.0, 0.504857791, 0.115350187, 0.0152072916, 0.00118557681, 3.74202216e-05)

_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which is then in the low bits
_BIAS = 127  # of an f32 exponent
_LN2_HIGH = 355 / 512  # few enough bits that n times it is exact


def exp(x: Register) -> Register:
    """exp(r) 2^n, with 2^n in two halves: results span more values of n than one f32 exponent holds.

    At the lower clamp both halves are 0. So a masked score never underflows, which some CPUs do slowly.
    """
    x = x.at_least(-2 * _BIAS * math.log(2)).at_most(89.0)
    rounder = _ROUNDER + 2 * _BIAS
    rounded = x.multiply_add(1 / math.log(2), rounder)
    n = rounded - rounder
    r = n.multiply_add(_LN2_HIGH - math.log(2), n.multiply_add(-_LN2_HIGH, x))
    exponents = rounded.convert(arith.bitcast, integer_type(32))  # in its low bits, the sum of the two halves'
    first = (exponents >> 1) << 23
    second = (exponents << 23) - first
    return _horner(r, _EXP) * first.convert(arith.bitcast, x.element) * second.convert(arith.bitcast, x.element)


def tanh(x: Register) -> Register:
    return _saturating(x, _TANH_LIMIT, _TANH_P, _TANH_Q)


def erf(x: Register) -> Register:
    return _saturating(x, _ERF_LIMIT, _ERF_P, _ERF_Q)


def _saturating(x: Register, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Register:
    """Past the limit the ratio stops changing while x grows, so the clamp gives exactly 1 or -1."""
    square = (x * x).at_most(limit * limit)
    return (x * _horner(square, numerator) / _horner(square, denominator)).at_least(-1.0).at_most(1.0)


def _horner(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total
