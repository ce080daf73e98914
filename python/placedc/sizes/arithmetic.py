"""What can be asked of a size, or computed from sizes, whether or not they are constants."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache, reduce
from typing import overload

from placedc.sizes.extent import (
    Atom,
    Extent,
    Floor,
    Size,
    Symbol,
    bounds_of,
    long_division,
    positive_part,
    terms_of,
)


def symbol(name: str, low: int, high: int) -> Size:
    return Extent.of(Symbol(name, low, high))


def symbols_in(sizes: Iterable[Size]) -> list[Symbol]:
    """In the order of their names."""
    found = {each for size in sizes if isinstance(size, Extent) for each in size.symbols}
    return sorted(found, key=lambda each: each.name)


def is_static(*sizes: Size) -> bool:
    return Extent not in map(type, sizes)


def static(size: Size) -> int:
    """For code that needs a constant. Raises SizeError if the size varies."""
    return operator.index(size)


def static_shape(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(static, shape))


def lower(size: Size) -> int:
    """No call has a smaller value."""
    return bounds_of(size)[0]


def upper(size: Size) -> int:
    """No call has a larger value. Memory is planned for this."""
    return bounds_of(size)[1]


@overload
def evaluate(size: Size, values: Mapping[str, int]) -> int: ...
@overload
def evaluate(size: Size, values: Mapping[str, Size]) -> Size: ...
def evaluate(size: Size, values: Mapping[str, Size]) -> Size:
    """With `values` for its symbols, by name. Those that are left out stay symbols."""
    if not isinstance(size, Extent):
        return size
    return substitute(size, {each: values[each.name] for each in size.symbols if each.name in values})


def substitute(size: Size, atoms: Mapping[Atom, Size]) -> Size:
    """With other sizes in the place of these atoms."""

    def value_of(atom: Atom) -> Size:
        if atom in atoms:
            return atoms[atom]
        if isinstance(atom, Symbol):
            return Extent.of(atom)
        if isinstance(atom, Floor):
            return substitute(atom.dividend, atoms) // (substitute(atom.divisor, atoms) or 1)
        return positive_part(substitute(atom.operand, atoms))

    return size.fold(value_of) if isinstance(size, Extent) else size


@lru_cache(maxsize=1 << 12)
def estimate(size: Size) -> int:
    """For costs, and never for correctness: the value in the largest call. Sums and products of estimates are exact."""
    return evaluate(size, {each.name: each.high for each in size.symbols}) if isinstance(size, Extent) else size


def surely_at_most(a: Size, b: Size) -> bool:
    """Whether a <= b can be shown for every call."""
    return upper(a - b) <= 0


def surely_less(a: Size, b: Size) -> bool:
    return upper(a - b) < 0


def maximum(a: Size, b: Size) -> Size:
    return b + positive_part(a - b)


def minimum(a: Size, b: Size) -> Size:
    return a - positive_part(a - b)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: Size) -> Size: ...
def ceil_div(a: Size, b: Size) -> Size:
    """The divisor is positive."""
    return (a - 1) // b + 1


@overload
def round_up(size: int, multiple: int) -> int: ...
@overload
def round_up(size: Size, multiple: Size) -> Size: ...
def round_up(size: Size, multiple: Size) -> Size:
    return ceil_div(size, multiple) * multiple


def divides(divisor: Size, size: Size) -> bool:
    """Whether the size is a multiple of the divisor in every call."""
    return long_division(size, divisor)[1] == 0 if divisor else not size


def gcd(*sizes: Size) -> Size:
    """A common factor. It is the greatest of constants, of products of symbols, or where one divides the others."""
    if is_static(*sizes):
        return math.gcd(*sizes)
    for candidate in sizes:
        if candidate and lower(candidate) >= 0 and all(divides(candidate, size) for size in sizes):
            return candidate
    terms = [term for size in sizes for term in terms_of(size).items()]
    shared = reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    atoms = (Extent.of(atom) for atom in shared.elements() if atom.bounds[0] >= 0)
    return product(atoms) * math.gcd(*(factor for _, factor in terms))


def lcm(a: Size, b: Size) -> Size:
    return a * (b // gcd(a, b)) if a and b else 0
