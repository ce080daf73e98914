"""Turns the SymPy expressions that PyTorch traces sizes with into extents, and its guards into conditions."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import sympy

from placedc.plan.call_sizes import Condition
from placedc.sizes import Size, SizeError, ceil_div, evaluate, lower, maximum, minimum, symbols_in

# A size that is scaled by a number such as 1.1 is compared with PyTorch's at each value, for up to this many.
_MAX_COMPARED = 2**13
_EXACT_DENOMINATOR = 2**16

# By the name of SymPy's class.
_INTEGER_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *sizes: functools.reduce(maximum, sizes),
    "Min": lambda *sizes: functools.reduce(minimum, sizes),
    "Abs": lambda size: maximum(size, -size),
    "Identity": lambda size: size,
    "CeilDiv": ceil_div,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural"], lambda base, times: math.prod([base] * _natural(times))),
}
_ROUNDINGS: dict[str, Callable[[Size, Size], Size]] = {
    **dict.fromkeys(["FloorToInt", "floor"], operator.floordiv),
    **dict.fromkeys(["CeilToInt", "ceiling"], ceil_div),
    "TruncToInt": lambda top, bottom: maximum(top, 0) // bottom - maximum(-top, 0) // bottom,
}


class Expressions:
    """Each method raises SizeError if no extent says the same."""

    def __init__(self, symbols: Mapping[sympy.Symbol, Size]) -> None:
        self._symbols = symbols
        self.size = functools.cache(self._size)

    def at(self, values: Mapping[str, int]) -> "Expressions":
        return Expressions({root: evaluate(size, values) for root, size in self._symbols.items()})

    def _size(self, expr: Any) -> Size:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if expr in self._symbols:
            return self._symbols[expr]
        if expr.is_Symbol:
            raise SizeError("a size or a place in memory depends on the data, in a way that a plan cannot follow")
        if kind in _ROUNDINGS:
            return self._compared(expr, _ROUNDINGS[kind](*self._quotient(expr.args[0])))
        if kind in _INTEGER_FUNCTIONS:
            return _INTEGER_FUNCTIONS[kind](*map(self.size, expr.args))
        raise SizeError(f"a size is computed with {kind}, and a plan has only whole-number arithmetic for sizes")

    def _quotient(self, expr: Any) -> tuple[Size, Size]:
        """A real number, as a numerator and a positive denominator."""
        if expr.is_Float or expr.is_Rational:
            return _fraction(expr).limit_denominator(_EXACT_DENOMINATOR).as_integer_ratio()
        kind = type(expr).__name__
        if kind == "ToFloat":
            return self._quotient(expr.args[0])
        if kind not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            return self.size(expr), 1
        (a, b), *others = map(self._quotient, expr.args)
        for c, d in others:
            a, b = (a * d + c * b, b * d) if kind == "Add" else (a * c, b * d) if kind == "Mul" else (a * d, b * c)
        if lower(b) < 0:
            raise SizeError(f"a size is divided by {b}, which may be negative")
        return a, b

    def _compared(self, expr: Any, size: Size) -> Size:
        """90 * 0.7 is just under 63 in floating point."""
        if all(_fraction(number).denominator <= _EXACT_DENOMINATOR for number in expr.atoms(sympy.Float)):
            return size
        (variable, *others), ours = expr.free_symbols, symbols_in(map(self.size, expr.free_symbols))
        if not others and len(ours) == 1 and len(values := range(ours[0].low, ours[0].high + 1)) <= _MAX_COMPARED:
            calls = ({ours[0].name: value} for value in values)
            if all(expr.subs(variable, evaluate(self.size(variable), x)) == evaluate(size, x) for x in calls):
                return size
        raise SizeError(
            "a size that varies is scaled by a number that floating point rounds. Compute it with whole numbers"
        )

    def conditions(self, guard: Any) -> list[Condition]:
        """Together they say what the guard does."""
        guard = sympy.to_nnf(guard, simplify=False)
        if isinstance(guard, sympy.And):
            return [condition for part in guard.args for condition in self.conditions(part)]
        if isinstance(guard, sympy.Or):
            return [Condition(-functools.reduce(minimum, map(self._shortfall, guard.args)), ">=")]
        if guard in (sympy.true, sympy.false):
            return [] if guard else [Condition(1, "==")]
        if not guard.is_Relational:
            raise SizeError(f"a plan cannot check `{guard}`")
        (a, b), (c, d) = self._quotient(guard.lhs), self._quotient(guard.rhs)
        excess = a * d - c * b
        size = {">": excess - 1, "<": -excess - 1, "<=": -excess}.get(guard.rel_op, excess)
        return [Condition(size, guard.rel_op if guard.rel_op in ("==", "!=") else ">=")]

    def _shortfall(self, guard: Any) -> Size:
        """0 if the guard holds, and otherwise positive."""
        total: Size = 0
        for size, relation in self.conditions(guard):
            distance = maximum(size, -size)
            total += maximum({">=": -size, "==": distance, "!=": 1 - distance}[relation], 0)
        return total


def _fraction(number: Any) -> Fraction:
    return Fraction(float(number)) if number.is_Float else Fraction(number.p, number.q)


def _natural(exponent: Size) -> int:
    if exponent < 0:
        raise SizeError("a size is raised to a negative power")
    return operator.index(exponent)
