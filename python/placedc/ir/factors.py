"""What an SBP rule says of an op, and the signatures that follow from it.

A rule maps each dimension of each operand and result to factors, as einsum does. On one mesh axis, a signature is
"split one factor", "pass a partial through" or "everything is broadcast".
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from placedc.layout import Layout, Partial, Placement, Sbp, Shape, Split, broadcast
from placedc.sizes import Size, divides, lcm, product


class Factor(NamedTuple):
    name: str
    size: Size
    combiner: str | None = None  # of a factor that the result lacks: splitting it leaves a partial
    splittable: bool = True
    contiguous: bool = False  # each rank's part must be one run
    stays: bool = False  # if it is split, the other operands come to it, whatever that costs


Dim = tuple[Factor, ...]  # most significant first; a dimension with no factors cannot be split
Dims = tuple[Dim, ...]


class Choice(NamedTuple):
    """A factor, seen as outer x n x unit, with n shared out."""

    factor: Factor
    outer: Size = 1
    unit: Size = 1


class Linear(NamedTuple):
    """The result is a partial of this kind if these operands are, and the others are broadcast."""

    combiner: str
    operands: tuple[int, ...]


class Signature(NamedTuple):
    operands: tuple[Sbp, ...]
    result: Sbp
    factor: Factor | None = None


@dataclass(frozen=True)
class Factors:
    operands: tuple[Dims, ...]
    result: Dims
    linear: tuple[Linear, ...] = ()

    def replicated(self) -> Signature:
        return Signature((broadcast,) * len(self.operands), broadcast)

    def splitting(self, choice: Choice) -> Signature:
        combiner = choice.factor.combiner
        operands = tuple(split_of(dims, choice) or broadcast for dims in self.operands)
        result = split_of(self.result, choice) or (Partial(combiner) if combiner else broadcast)
        return Signature(operands, result, choice.factor)

    def passing(self, linear: Linear) -> Signature:
        partial = Partial(linear.combiner)
        return Signature(
            tuple(partial if i in linear.operands else broadcast for i in range(len(self.operands))), partial
        )

    def signatures(self) -> list[Signature]:
        """All of them, but for the outer and unit within a factor."""
        factors = dict.fromkeys(factor for dim in self._dims() for factor in dim if factor.splittable)
        splits = (self.splitting(Choice(factor)) for factor in factors)
        return [self.replicated(), *splits, *map(self.passing, self.linear)]

    def compatible(self, a: Signature, b: Signature) -> bool:
        """Whether two mesh axes can have these signatures. Cuts of one dimension nest only if they cut one factor."""
        return a.factor == b.factor or not any(a.factor in dim and b.factor in dim for dim in self._dims())

    def allows(self, placement: Placement, signatures: Sequence[Signature], shapes: Sequence[Shape]) -> bool:
        """Whether the axes of a mesh can have these signatures, given the operands' shapes and the result's."""
        return all(self.compatible(*pair) for pair in itertools.combinations(signatures, 2)) and all(
            layout.fits(shape) and len({sbp for sbp in layout.sbp if isinstance(sbp, Partial)}) < 2
            for shape, layout in zip(shapes, layouts_of(placement, signatures), strict=False)
        )

    def matching(self, layouts: Sequence[Layout]) -> list[Signature] | None:
        """The signature of each mesh axis that gives these layouts of the operands and the result, if there is one."""
        per_axis = map(self._with_sbps, zip(*(layout.sbp for layout in layouts), strict=True))
        for signatures in itertools.product(*per_axis):
            if all(self.compatible(*pair) for pair in itertools.combinations(signatures, 2)):
                return list(signatures)
        return None

    def menu(self) -> str:
        """For a message."""
        texts = (f"{'; '.join(map(repr, x.operands))} -> {x.result}".strip() for x in self.signatures())
        return f"on each mesh axis it takes one of {', '.join(map(repr, texts))}"

    def _with_sbps(self, sbps: tuple[Sbp, ...]) -> list[Signature]:
        """An op with no result has no SBP for one."""
        pairs = zip((*self.operands, self.result), sbps, strict=False)
        choices = (exact_choice(dims, sbp) for dims, sbp in pairs if isinstance(sbp, Split))
        options = [*self.signatures(), *map(self.splitting, filter(None, choices))]
        return [x for x in dict.fromkeys(options) if (*x.operands, x.result)[: len(sbps)] == sbps]

    def _dims(self) -> Iterator[Dim]:
        return (dim for dims in (*self.operands, self.result) for dim in dims)


def layouts_of(placement: Placement, signatures: Sequence[Signature]) -> list[Layout]:
    """The operands' layouts and then the result's, from a signature for each mesh axis."""
    per_axis = [(*signature.operands, signature.result) for signature in signatures]
    return [_layout(placement, sbp) for sbp in zip(*per_axis, strict=True)]


# Layouts that are one object compare at once.
_layout = lru_cache(maxsize=4096)(Layout)


def each(name: str, sizes: Sequence[Size], combiner: str | None = None, contiguous: bool = False) -> Dims:
    """Dimensions with one factor each."""
    return _each(name, tuple(sizes), combiner, contiguous)


# Layers repeat their shapes, so this and the functions below are asked the same things again and again.
@lru_cache(maxsize=4096)
def _each(name: str, sizes: Shape, combiner: str | None, contiguous: bool) -> Dims:
    return tuple((Factor(f"{name}{i}", size, combiner, contiguous=contiguous),) for i, size in enumerate(sizes))


def whole(name: str, size: Size) -> Factor:
    return Factor(name, size, splittable=False)


@lru_cache(maxsize=4096)
def split_of(dims: Dims, choice: Choice) -> Split | None:
    """What a choice does to a tensor, if the tensor has the factor."""
    for number, dim in enumerate(dims):
        if choice.factor in dim:
            above, below = _around(dim, choice.factor)
            return Split(number, above * choice.outer, below * choice.unit)
    return None


@lru_cache(maxsize=4096)
def choices_near(dims: Dims, split: Split) -> tuple[Choice, ...]:
    """For each factor of the split dimension, the finest choice whose outer and unit are multiples of the split's."""
    choices = []
    for factor in dims[split.dim]:
        above, below = _around(dims[split.dim], factor)
        if factor.splittable and factor.size and above and below:
            outer, unit = lcm(split.outer, above) // above, lcm(split.unit, below) // below
            if divides(outer * unit, factor.size) and (outer == 1 or not factor.contiguous):
                choices.append(Choice(factor, outer, unit))
    return tuple(choices)


@lru_cache(maxsize=4096)
def exact_choice(dims: Dims, split: Split) -> Choice | None:
    return next((choice for choice in choices_near(dims, split) if split_of(dims, choice) == split), None)


def _around(dim: Dim, factor: Factor) -> tuple[Size, Size]:
    sizes, position = [other.size for other in dim], dim.index(factor)
    return product(sizes[:position]), product(sizes[position + 1 :])
