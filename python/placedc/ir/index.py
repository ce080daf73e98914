"""Index algebra: sums of bounded variables, quotients and remainders, simplified as they are built.

Views are functions from indices to indices. Because `(x // 8) * 8 + x % 8` becomes `x` again, a chain of views ends
in an address whose form tells whether memory is read densely, and fusion and every code generator can rely on it.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from placedc.sizes import Size, divides, gcd, is_static, lower, maximum, minimum, surely_less, upper
from placedc.sizes.extent import long_division, terms_of


@dataclass(frozen=True, eq=False)
class Variable:
    """An unknown in [0, extent). With `lanes`, it stands for a vector of that many values."""

    extent: Size
    lanes: int = 0


@lru_cache(maxsize=4096)
def shared_variable(role: Hashable, extent: Size, lanes: int = 0) -> Variable:
    """The same one each time, so that equal layers ask the algebra equal questions, whose answers it remembers."""
    return Variable(extent, lanes)


@dataclass(frozen=True)
class Quotient:
    dividend: "Index"  # never negative
    divisor: Size


@dataclass(frozen=True)
class Remainder:
    dividend: "Index"  # never negative
    divisor: Size


Atom = Variable | Quotient | Remainder


class Index:
    """constant + the sum of coefficient x atom."""

    def __init__(self, constant: Size = 0, terms: dict[Atom, Size] | None = None) -> None:
        self.constant = constant
        self.terms = {atom: coefficient for atom, coefficient in (terms or {}).items() if coefficient}

    @staticmethod
    def of(atom: Atom) -> "Index":
        return Index() if isinstance(atom, Variable) and atom.extent == 1 else Index(0, {atom: 1})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    def __add__(self, other: "Index | Size") -> "Index":
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Index(self.constant + other.constant, terms)

    def __sub__(self, other: "Index | Size") -> "Index":
        return self + other * -1

    def __mul__(self, factor: Size) -> "Index":
        return Index(self.constant * factor, {atom: coefficient * factor for atom, coefficient in self.terms.items()})

    def __divmod__(self, divisor: Size) -> tuple["Index", "Index"]:
        return _remembered_divmod(self, divisor)

    def _divmod(self, divisor: Size) -> tuple["Index", "Index"]:
        quotient, rest = self._take_multiples(divisor)
        low = rest.limits[0]
        if is_static(low, divisor) or lower(low) < 0:
            quotient, rest = quotient + low // divisor, rest - low // divisor * divisor
        if rest.is_within(divisor):
            return quotient, rest
        if not rest.terms:
            return quotient + rest.constant // divisor, Index(rest.constant % divisor)
        # (16 * block + lane) // 64 does not depend on the lane.
        commons = dict.fromkeys(gcd(divisor, coefficient) for coefficient in rest.terms.values())
        for common in sorted((x for x in commons if x not in (1, divisor)), key=upper, reverse=True):
            blocks, within = rest._take_multiples(common)
            if within.is_within(common):
                more, left = divmod(blocks, divisor // common)
                return quotient + more, left * common + within
        atom = next(iter(rest.terms))
        if isinstance(atom, Quotient) and rest == Index.of(atom):
            return quotient + atom.dividend // (atom.divisor * divisor), Index.of(Remainder(rest, divisor))
        return quotient + Index.of(Quotient(rest, divisor)), Index.of(Remainder(rest, divisor))

    def __floordiv__(self, divisor: Size) -> "Index":
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: Size) -> "Index":
        return divmod(self, divisor)[1]

    @cached_property
    def limits(self) -> tuple[Size, Size]:
        """The least and the greatest value in a call, or wider."""
        ends = [_scaled(_limits(atom), coefficient) for atom, coefficient in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The same over all calls."""
        return lower(self.limits[0]), upper(self.limits[1])

    def is_within(self, size: Size) -> bool:
        """Whether every value can be shown to lie in [0, size)."""
        return self.bounds[0] >= 0 and surely_less(self.limits[1], size)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return frozenset(variable for atom in self.terms for variable in _variables(atom))

    @cached_property
    def lanes(self) -> int:
        return max((variable.lanes for variable in self.variables), default=0)

    @property
    def alignment(self) -> int:
        """A number that divides every value; 0 if the value is always 0."""
        sizes = (self.constant, *self.terms.values())
        return math.gcd(*(factor for size in sizes for factor in terms_of(size).values()))

    def stride(self, variable: Variable) -> Size | None:
        """By how much a step of `variable` changes the value, if that is always the same."""
        hidden = any(atom is not variable and variable in _variables(atom) for atom in self.terms)
        return None if hidden else self.terms.get(variable, 0)

    def recombined(self) -> "Index":
        """With matching quotients and remainders put together again."""
        for atom, coefficient in self.terms.items():
            if isinstance(atom, Remainder):
                quotient = atom.dividend // atom.divisor
                other = self + (atom.dividend - quotient * atom.divisor - Index.of(atom)) * coefficient
                # Where the quotient does not cancel, the result is right but its bounds may say less.
                cancels = other.terms.keys().isdisjoint(x for x in quotient.terms if isinstance(x, Quotient))
                if other._divisions() < self._divisions() and (cancels or other._is_as_tight_as(self)):
                    return other.recombined()
        return self

    def _is_as_tight_as(self, other: "Index") -> bool:
        """Comparing limits that vary takes long, and would save a division at most."""
        (low, high), (other_low, other_high) = self.limits, other.limits
        return is_static(low, high, other_low, other_high) and other_low <= low and high <= other_high

    def _divisions(self) -> int:
        return sum(1 + atom.dividend._divisions() for atom in self.terms if not isinstance(atom, Variable))

    def _take_multiples(self, divisor: Size) -> tuple["Index", "Index"]:
        """(q, r) with self = divisor * q + r, where q has the terms that `divisor` divides."""
        taken = {atom: factor // divisor for atom, factor in self.terms.items() if divides(divisor, factor)}
        left = {atom: coefficient for atom, coefficient in self.terms.items() if atom not in taken}
        quotient, remainder = long_division(self.constant, divisor)
        return Index(quotient, taken), Index(remainder, left)


# The views of a kernel divide the same few indices again and again.
_remembered_divmod = lru_cache(maxsize=1024)(Index._divmod)

Position = tuple[Index, ...]  # of one element, or of a vector of elements, in a tensor


def flatten(position: Sequence[Index], shape: Sequence[Size]) -> Index:
    """The row-major offset."""
    return _flatten(tuple(position), tuple(shape))


@lru_cache(maxsize=4096)
def _flatten(position: Position, shape: tuple[Size, ...]) -> Index:
    offset = Index()
    for index, size in zip(position, shape, strict=True):
        offset = offset * size + index
    return offset.recombined()


def unflatten(offset: Index, shape: Sequence[Size]) -> Position:
    return _unflatten(offset, tuple(shape))


@lru_cache(maxsize=4096)
def _unflatten(offset: Index, shape: tuple[Size, ...]) -> Position:
    position = []
    for size in reversed(shape[1:]):
        offset, index = divmod(offset, size)
        position.append(index)
    return (offset, *reversed(position)) if shape else ()


def _limits(atom: Atom) -> tuple[Size, Size]:
    if isinstance(atom, Variable):
        return 0, atom.extent - 1
    if isinstance(atom, Remainder):
        return 0, atom.divisor - 1
    low, high = atom.dividend.limits
    return low // atom.divisor if is_static(low, atom.divisor) else 0, high // atom.divisor


def _scaled(limits: tuple[Size, Size], factor: Size) -> tuple[Size, Size]:
    low, high = limits
    if lower(factor) >= 0:
        return low * factor, high * factor
    if upper(factor) <= 0:
        return high * factor, low * factor
    # A size whose sign the bounds cannot show. Atoms are never negative.
    return high * minimum(factor, 0), high * maximum(factor, 0)


def _variables(atom: Atom) -> Iterator[Variable]:
    return iter((atom,) if isinstance(atom, Variable) else atom.dividend.variables)
