"""How one mesh axis shares a tensor: split, broadcast or partial."""

import operator
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from placedc.errors import LayoutError
from placedc.layout.limits import MAX_ELEMENTS, MAX_MESH_AXES
from placedc.sizes import Size, SizeError, evaluate, is_static, parse_size, size_text, upper


@dataclass(frozen=True, repr=False)
class Split:
    """Dimension `dim`, seen as outer x n x unit, has its n shared out. The first `n mod ranks` hold one more."""

    dim: int
    outer: Size = 1
    unit: Size = 1

    def at(self, sizes: Mapping[str, int]) -> "Split":
        """In a call that has these sizes. Where a factor is 0, there is nothing to share out."""
        return Split(self.dim, evaluate(self.outer, sizes) or 1, evaluate(self.unit, sizes) or 1)

    def __repr__(self) -> str:
        factors = {"outer": self.outer, "unit": self.unit}
        extras = [f", {name}={_factor_text(size)}" for name, size in factors.items() if size != 1]
        return f"S({self.dim}{''.join(extras)})"


@dataclass(frozen=True, repr=False)
class Broadcast:
    """Every rank holds the whole."""

    def __repr__(self) -> str:
        return "B"


@dataclass(frozen=True, repr=False)
class Partial:
    """The ranks' values still have to be combined, by sum, max or min."""

    combiner: str = "sum"

    def __repr__(self) -> str:
        return f"P({self.combiner})"


Sbp = Split | Broadcast | Partial

broadcast = Broadcast()
partial_sum = Partial("sum")

_SPLIT = re.compile(r'(?:s|split)(?:(-?\d+)|\((-?\d+)((?:,(?:outer|unit)=(?:\d+|""))*)\))')
_PARTIAL = re.compile(r"(?:p|partial)(?:_(sum|max|min)|\((sum|max|min)\))?")
_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^(]*\))")
_MAX_TEXT = 100 * MAX_MESH_AXES  # characters, not counting spaces and extents
_MAX_EXTENT_TEXT = 400
_QUOTED = re.compile(r'"([^"]*)"')


def split(dim: int, outer: int = 1, unit: int = 1) -> Split:
    """A split of dimension `dim`, which counts from the end if it is negative."""
    try:
        result = Split(operator.index(dim), operator.index(outer), operator.index(unit))
    except TypeError:
        raise LayoutError(f"a split takes whole numbers, not {dim!r}, {outer!r} and {unit!r}") from None
    if outer < 1 or unit < 1 or max(abs(result.dim), result.outer * result.unit) > MAX_ELEMENTS:
        raise LayoutError(f"{result}: outer and unit must be 1 or more, and no number beyond 2^56")
    return result


def as_sbp(value: object) -> tuple[Sbp, ...]:
    """One SBP per mesh axis, from an SBP, from text such as "S(0),B", or from a list of either."""
    if isinstance(value, Sbp):
        return (value,)
    if isinstance(value, str):
        text = "".join(_QUOTED.sub('""', value).lower().split())
        if len(text) > _MAX_TEXT:
            raise LayoutError(f"the SBP {reprlib.repr(value)} is too long: a mesh has at most {MAX_MESH_AXES} axes")
        if text[:1] + text[-1:] in ("[]", "()"):
            text = text[1:-1]
        extents = iter(_QUOTED.findall(value))
        return tuple(_parse(item, extents, value) for item in _COMMA_OUTSIDE_PARENTHESES.split(text))
    if isinstance(value, list | tuple) and value:
        return tuple(sbp for item in value for sbp in as_sbp(item))
    raise LayoutError(f"{value!r} is not an SBP: expected pc.split(0), pc.broadcast, text like 'S(0),B', or a list")


def sbp_text(sbp: Iterable[Sbp]) -> str:
    return ", ".join(map(repr, sbp))


def _factor_text(size: Size) -> str:
    return str(size) if is_static(size) else f'"{size_text(size)}"'


def _parse_factor(text: str) -> Size:
    with suppress(ValueError, SizeError):
        if len(text) <= _MAX_EXTENT_TEXT and upper(size := parse_size(text)) >= 1:
            return size
    raise LayoutError(f"cannot read {reprlib.repr(text)} as a split's outer or unit")


def _parse(item: str, extents: Iterator[str], whole: str) -> Sbp:
    """`item` has empty quotes in the place of each of its `extents`."""
    if item in ("b", "broadcast"):
        return broadcast
    if match := _PARTIAL.fullmatch(item):
        return Partial(match[1] or match[2] or "sum")
    if match := _SPLIT.fullmatch(item):
        extras = dict(re.findall(r"(\w+)=(\d*)", match[3] or ""))
        if len(extras) == (match[3] or "").count("="):  # none is given twice
            fixed = split(int(match[1] or match[2]), **{name: int(text) for name, text in extras.items() if text})
            varying = {name: _parse_factor(next(extents)) for name, text in extras.items() if not text}
            return Split(fixed.dim, varying.get("outer", fixed.outer), varying.get("unit", fixed.unit))
    raise LayoutError(f"cannot read the SBP {whole!r}: expected S(dim), B or P for each mesh axis, as in 'S(0),B'")
