"""The functions of `placed.elementwise`, on registers."""

import operator
from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, llvm, math, vector

from placedc.codegen import elements, polynomials
from placedc.codegen.register import Register, aligned, bits_of, integer_type
from placedc.dtypes import BOOL, INT8, DType
from placedc.ir.build import COMBINERS, COMPARISONS

Function = Callable[..., Register]


def _op(builder: Callable[..., ir.Value]) -> Function:
    return lambda *operands: Register(builder(*aligned(*operands)))


def _divide(a: Register, b: Register) -> Register:
    if a.is_float:
        return a / b
    # The hardware traps on 0, and on the least integer over -1.
    return b.compare("eq", 0).select(0, b.compare("eq", -1).select(-a, a / _safe_divisor(b)))


def _remainder(a: Register, b: Register) -> Register:
    return a.apply(arith.remsi, arith.remf, b if a.is_float else _safe_divisor(b))


def _safe_divisor(b: Register) -> Register:
    return (b.compare("eq", 0) | b.compare("eq", -1)).select(1, b)


def _shift(builder: Callable[..., ir.Value]) -> Function:
    """A count that is negative, or not below the width, shifts every bit out.

    The count is limited to the width, and applied in two halves. A guard around one shift would not be safe: the NVPTX
    back end drops it for the hardware's own, which sees only the low 32 bits of the count.
    """

    def shift(x: Register, count: Register) -> Register:
        count = _op(arith.minui)(count, bits_of(count.element))
        half = count >> 1
        return _op(builder)(_op(builder)(x, half), count - half)

    return shift


def _mix(z: Register) -> Register:
    """The finaliser of SplitMix64."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


_POLYNOMIALS: dict[str, Function] = {"exp": polynomials.exp, "erf": polynomials.erf, "tanh": polynomials.tanh}
# Ops of the math dialect become calls into the target's math library.
_LIBRARY = "exp expm1 log log1p erf erfc tanh sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh"

_FUNCTIONS: dict[str, Function] = {
    **{name: _op(getattr(math, name)) for name in _LIBRARY.split()},
    "pow": _op(math.powf),
    "sqrt": _op(llvm.intr_sqrt),
    "floor": _op(llvm.intr_floor),
    "ceil": _op(llvm.intr_ceil),
    "round": _op(llvm.intr_roundeven),
    "trunc": _op(llvm.intr_trunc),
    "neg": operator.neg,
    "abs": lambda x: Register(llvm.intr_fabs(x.value)) if x.is_float else x.at_least(-x),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "max": lambda a, b: a.apply(arith.maxsi, arith.maximumf, b),
    "min": lambda a, b: a.apply(arith.minsi, arith.minimumf, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift(arith.shli),
    "shr": _shift(arith.shrsi),
    "random": lambda key, counter: _mix(_mix(key) + (counter + 1) * 0x9E3779B97F4A7C15),
}
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def apply(fn: str, operands: Sequence[Register], source: DType, target: DType) -> Register:
    """`source` is the type of the last operand, and `target` that of the result."""
    if fn == "select":
        return operands[0].select(*operands[1:])
    if fn in ("cast", "bitcast"):
        return getattr(elements, fn)(operands[0], source, target)
    if source == BOOL:
        fn = _ON_BOOL.get(fn, fn)
        if fn not in ("and", "or", "xor"):  # as a signed i1, true would be -1
            result = apply(fn, [elements.cast(x, BOOL, INT8) for x in operands], INT8, INT8)
            return result if fn in COMPARISONS else elements.cast(result, INT8, BOOL)
    if fn in COMPARISONS:
        return operands[0].compare(fn, operands[1])
    is_single = isinstance(operands[0].element, ir.F32Type)
    function = _POLYNOMIALS[fn] if is_single and fn in _POLYNOMIALS else _FUNCTIONS[fn]
    return elements.rounded(function(*operands), target)


def combine(combiner: str, a: Register, b: Register, dtype: DType) -> Register:
    return apply(COMBINERS[combiner], [a, b], dtype, dtype)


def combine_lanes(x: Register, function: Callable[[Register, Register], Register]) -> Register:
    """Folds a vector to a scalar by halves, in an order that no optimiser may change."""
    leftovers = []
    while x.lanes > 1:
        half = x.lanes // 2
        if x.lanes % 2:
            leftovers.append(lane_of(x, x.lanes - 1))
        x = function(x.shuffle(x, range(half)), x.shuffle(x, range(half, 2 * half)))
    total = lane_of(x, 0) if x.lanes else x
    for leftover in leftovers:
        total = function(total, leftover)
    return total


def scalars_of(registers: Sequence[Register]) -> list[Register]:
    return [lane_of(x, lane) if x.lanes else x for x in registers for lane in range(x.lanes or 1)]


def lane_of(x: Register, lane: int) -> Register:
    return Register(vector.extract(x.value, [], [lane]))


def any_lane(x: Register) -> Register:
    if not x.lanes:
        return x
    return Register(vector.reduction(integer_type(1), vector.CombiningKind.OR, x.value))
