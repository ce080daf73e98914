"""An extent: a polynomial in bounded symbols, and in quotients and positive parts of other extents.

It is kept in a normal form, and whatever comes to a constant is a plain `int`. So `==` says that two sizes are equal
in every call, and `!=` only that they may differ. An order such as `<` is answered if the bounds settle it, and
otherwise raises SizeError, as `int()` does.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from placedc.errors import CompileError

# With more quotients and positive parts than this, bounds are sought in one order only.
MAX_EXPANSIONS = 4


class SizeError(CompileError):
    """A constant was needed where a size varies from call to call."""


@dataclass(frozen=True)
class Symbol:
    """A size of an input, or one that the program computes from data. Both bounds are inclusive."""

    name: str
    low: int
    high: int

    @property
    def bounds(self) -> tuple[int, int]:
        return self.low, self.high

    def text(self, bounded: bool) -> str:
        return f"{self.name}[{self.low}:{self.high}]" if bounded else self.name


@dataclass(frozen=True)
class Floor:
    """A quotient, rounded down. A divisor of 0 counts as 1."""

    dividend: Size
    divisor: Size

    @cached_property
    def bounds(self) -> tuple[int, int]:
        ends = [a // max(b, 1) for a in bounds_of(self.dividend) for b in bounds_of(self.divisor)]
        return min(ends), max(ends)

    def text(self, bounded: bool) -> str:
        return "({} // {})".format(*(_grouped(size, bounded) for size in (self.dividend, self.divisor)))


@dataclass(frozen=True)
class Positive:
    """max(operand, 0)"""

    operand: Extent

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.operand.bounds[1]

    def text(self, bounded: bool) -> str:
        return f"max({self.operand.text(bounded)}, 0)"


type Atom = Symbol | Floor | Positive
type Monomial = tuple[Atom, ...]  # sorted, with an atom repeated for each of its powers
type Terms = dict[Monomial, int]


class Extent:
    __array_ufunc__ = None  # NumPy's integers then leave arithmetic to us

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _precedence(term[0]), reverse=True))
        self._hash = hash(frozenset(terms.items()))

    @staticmethod
    def of(atom: Atom) -> Size:
        low, high = atom.bounds
        return low if low == high else Extent({(atom,): 1})

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value, or wider."""
        return _bounds(self)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(symbol for atom in self.atoms for symbol in _symbols(atom))

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(itertools.chain(*self.terms)))

    def fold(self, value_of: Callable[[Atom], Any]) -> Any:
        """The polynomial in any arithmetic, given the values of its atoms."""
        return sum(math.prod(map(value_of, monomial), start=factor) for monomial, factor in self.terms.items())

    def text(self, bounded: bool) -> str:
        parts = []
        for monomial, factor in self.terms.items():
            number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            parts.append(("- " if factor < 0 else "+ ") + "*".join([*number, *(x.text(bounded) for x in monomial)]))
        return " ".join(parts).removeprefix("+ ")

    def __repr__(self) -> str:
        return self.text(bounded=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Size) -> Size:
        return _combination(self, self._operand(other), 1)

    def __mul__(self, other: Size) -> Size:
        return _product(self, self._operand(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return _combination(self, self._operand(other), -1)

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        return _floor(self, divisor)

    def __rfloordiv__(self, dividend: Size) -> Size:
        return _floor(dividend, self)

    def __mod__(self, divisor: Size) -> Size:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Size) -> Size:
        return dividend - dividend // self * self

    def __divmod__(self, divisor: Size) -> tuple[Size, Size]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Size) -> tuple[Size, Size]:
        return dividend // self, dividend % self

    def __lt__(self, other: Size) -> bool:
        return _is_less(self, other)

    def __gt__(self, other: Size) -> bool:
        return _is_less(other, self)

    def __le__(self, other: Size) -> bool:
        return not _is_less(other, self)

    def __ge__(self, other: Size) -> bool:
        return not _is_less(self, other)

    def __index__(self) -> int:
        self._refuse()

    def _operand(self, other: Size) -> Size:
        return self._refuse() if isinstance(other, float) else other

    def _refuse(self, *operands: object) -> NoReturn:
        raise SizeError(f"a size of {self} varies from call to call, and a constant is needed here")

    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _refuse


type Size = int | Extent


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Extent) else {(): int(size)} if size else {}


def bounds_of(size: Size) -> tuple[int, int]:
    return size.bounds if isinstance(size, Extent) else (size, size)


def positive_part(size: Size) -> Size:
    low, high = bounds_of(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    assert isinstance(size, Extent)
    # max(x, 0) = x + max(-x, 0), so one of the two spellings is enough.
    return Extent.of(Positive(size)) if next(iter(size.terms.values())) > 0 else size + positive_part(-size)


def long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """(q, r) with dividend = q * divisor + r. If the divisor is a factor of the polynomial, r is 0."""
    if isinstance(dividend, Extent) or isinstance(divisor, Extent):
        return _long_division(dividend, divisor)
    return divmod(dividend, divisor)


@lru_cache(maxsize=1 << 14)
def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    if not isinstance(divisor, Extent):
        quotient = _sum((monomial, factor // divisor) for monomial, factor in terms_of(dividend).items())
        return quotient, dividend - quotient * divisor
    leading, leading_factor = next(iter(divisor.terms.items()))
    for monomial, factor in terms_of(dividend).items():
        if factor % leading_factor == 0 and Counter(leading) <= Counter(monomial):
            step = _sum([(tuple((Counter(monomial) - Counter(leading)).elements()), factor // leading_factor)])
            quotient, remainder = long_division(dividend - step * divisor, divisor)
            return quotient + step, remainder
    return 0, dividend


def _is_less(a: Size, b: Size) -> bool:
    low, high = bounds_of(a - b)
    if low < 0 <= high:
        raise SizeError(f"whether {a} is less than {b} varies from call to call, and must be known here")
    return high < 0


@lru_cache(maxsize=1 << 12)
def _name(atom: Atom) -> str:
    return atom.text(bounded=True)


def _precedence(monomial: Monomial) -> tuple[int, list[str]]:
    """An order that multiplication keeps, as long division needs."""
    return len(monomial), [_name(atom) for atom in reversed(monomial)]


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: Terms = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return _interned(frozenset(total.items())) if any(total) else total.get((), 0)


@lru_cache(maxsize=1 << 14)
def _interned(terms: frozenset[tuple[Monomial, int]]) -> Extent:
    """Equal extents are mostly one object, which works out its bounds once and is quick to look up."""
    return Extent(dict(terms))


@lru_cache(maxsize=1 << 14)
def _combination(a: Size, b: Size, sign: int) -> Size:
    return _sum([*terms_of(a).items(), *((monomial, sign * factor) for monomial, factor in terms_of(b).items())])


@lru_cache(maxsize=1 << 14)
def _product(a: Size, b: Size) -> Size:
    pairs = itertools.product(terms_of(a).items(), terms_of(b).items())
    return _sum((tuple(sorted(m + n, key=_name)), c * d) for (m, c), (n, d) in pairs)


@lru_cache(maxsize=1 << 14)
def _floor(dividend: Size, divisor: Size) -> Size:
    if not isinstance(divisor, Extent) and divisor < 0:
        return _floor(-dividend, -divisor)
    if bounds_of(divisor)[0] < 0:
        raise SizeError(f"cannot divide by {divisor}, which may be negative")
    quotient, rest = long_division(dividend, divisor)
    if rest == 0 or (bounds_of(rest)[0] >= 0 and bounds_of(rest - divisor)[1] < 0):
        return quotient
    if rest == -1:
        return quotient - 1
    if isinstance(divisor, Extent):
        return quotient + Extent.of(Floor(rest, divisor))
    common = math.gcd(divisor, *(factor for monomial, factor in terms_of(rest).items() if monomial))
    if common > 1:
        return quotient + long_division(rest, common)[0] // (divisor // common)
    match [(monomial, factor) for monomial, factor in terms_of(rest).items() if monomial]:
        case [((Floor(inner, int(by)),), 1)]:  # so the sizes along a chain of strided windows stay short
            return quotient + (inner + terms_of(rest).get((), 0) * by) // (by * divisor)
    return quotient + Extent.of(Floor(rest, divisor))


def _grouped(size: Size, bounded: bool) -> str:
    text = size.text(bounded) if isinstance(size, Extent) else str(size)
    return f"({text})" if " " in text or "*" in text else text


def _symbols(atom: Atom) -> Iterator[Symbol]:
    if isinstance(atom, Symbol):
        yield atom
        return
    for size in (atom.operand,) if isinstance(atom, Positive) else (atom.dividend, atom.divisor):
        yield from size.symbols if isinstance(size, Extent) else ()


# ---- Bounds


@lru_cache(maxsize=1 << 14)
def _bounds(extent: Extent) -> tuple[int, int]:
    """Taking the atoms as unrelated gives one answer. Writing one out in terms of what it is made of gives another."""
    if (common := math.gcd(*extent.terms.values())) > 1:  # so that a bound in bytes is that in elements, scaled
        low, high = bounds_of(extent // common)
        return low * common, high * common
    low, high = _at_corners(extent)
    if any(len(set(monomial)) < len(monomial) for monomial in extent.terms):
        # Counted from their lower bounds, the terms of a square such as (n - 2) * (n - 2) no longer pull two ways.
        least, most = _at_corners(extent.fold(_from_lower_bound))
        low, high = max(low, least), min(high, most)
    expansions = [(atom, found) for atom in extent.atoms if (found := _expansion(atom))]
    for atom, (multiple, scale) in expansions[: 1 if len(expansions) > MAX_EXPANSIONS else None]:
        power = max(monomial.count(atom) for monomial in extent.terms)
        scaled: Size = 0
        for monomial, factor in extent.terms.items():
            others = _sum([(tuple(x for x in monomial if x != atom), factor * scale ** (power - monomial.count(atom)))])
            scaled += math.prod([multiple] * monomial.count(atom)) * others
        least, most = bounds_of(scaled)
        low, high = max(low, -(-least // scale**power)), min(high, most // scale**power)
    return low, high


def _from_lower_bound(atom: Atom) -> Size:
    low, high = atom.bounds
    return Extent.of(Symbol(_name(atom), 0, high - low)) + low


def _expansion(atom: Atom) -> tuple[Size, int] | None:
    """(e, n) with n * atom = e, where e has a new symbol for what the atom drops."""
    match atom:
        case Floor(dividend, int(divisor)):
            return dividend - Extent.of(Symbol(_name(atom), 0, divisor - 1)), divisor
        case Positive(operand):
            return operand + Extent.of(Symbol(_name(atom), 0, -operand.bounds[0])), 1
    return None


def _at_corners(extent: Extent) -> tuple[int, int]:
    """With each power of an atom as its own variable, the polynomial is linear in each, and extreme at a corner."""
    terms = {tuple((x, m[:i].count(x)) for i, x in enumerate(m)): factor for m, factor in extent.terms.items()}
    # Only enough variables are tried at both ends to leave a sum of the others: the shares of 64 ranks times a length
    # have two corners.
    tried: list[tuple[Atom, int]] = []
    while coupled := Counter(x for m in terms if len(rest := [x for x in m if x not in tried]) > 1 for x in rest):
        tried.append(coupled.most_common(1)[0][0])
    lows, highs = [], []
    for corner in itertools.product(*(atom.bounds for atom, _ in tried)):
        known, slopes = dict(zip(tried, corner, strict=True)), Counter[tuple[Atom, int] | None]()
        for monomial, factor in terms.items():
            variable = next((x for x in monomial if x not in known), None)
            slopes[variable] += math.prod((known.get(x, 1) for x in monomial), start=factor)
        ends = [[slope * end for end in (x[0].bounds if x else (1,))] for x, slope in slopes.items()]
        lows.append(sum(map(min, ends)))
        highs.append(sum(map(max, ends)))
    return min(lows), max(highs)
