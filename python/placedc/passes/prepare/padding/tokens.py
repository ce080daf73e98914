"""Where a tensor has its batch and its positions, and how it is packed to the tokens that are not padding."""

from dataclasses import dataclass
from functools import cached_property

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.factors import Choice, Dims, exact_choice, split_of
from placedc.ir.types import dtype_of, shape_of, to_attribute
from placedc.layout import Sbp, Shape, Split
from placedc.sizes import Extent, Size, Symbol, divides, product, upper


class Packing:
    """The tokens at which a [batch, positions] mask is not zero, in row-major order. It adds the ops that list them."""

    def __init__(self, mask: ir.Value, name: str, sbp: tuple[Sbp, ...] | None) -> None:
        self.mask, self.shape, self.sbp = mask, shape_of(mask), sbp
        total = product(self.shape)
        self.count = Extent({(Symbol(name, 0, upper(total)),): 1})
        self.is_real = build.cast(mask, dtypes.BOOL)
        is_real = build.reshape(self.is_real, [total])
        ones = build.cast(is_real, dtypes.INT64)
        build.set_size(self.count, build.reduce("sum", ones, [0]))
        before = build.elementwise("sub", build.scan("sum", ones), ones)
        numbers = build.elementwise("select", is_real, before, build.full([total], -1, dtypes.INT64))
        self.numbers = build.reshape(numbers, self.shape)  # of each position among the tokens, or -1

        def listed(dim: int) -> ir.Value:
            along = build.reshape(build.broadcast(build.iota(self.shape[dim]), self.shape, [dim]), [total])
            found = build.scatter("set", build.full([self.count], 0, dtypes.INT64), [numbers], along)
            # Ranks that would have shared the batch share the tokens.
            return placed.ToGlobalOp(found.type, found, sbp=to_attribute(sbp)).result if sbp else found

        self.coordinates = listed(0), listed(1)


@dataclass(frozen=True)
class Tokens:
    """Each of the two axes is the n of a dimension that is seen as outer x n x unit, as a split has it.

    So the SBP rules tell where an op puts them. An axis of size 1 is nowhere. In a packed tensor the last axis that is
    somewhere counts the tokens, and the other has size 1.
    """

    packing: Packing
    axes: tuple[Split | None, ...]

    @staticmethod
    def at(packing: Packing, batch: int, positions: int) -> "Tokens":
        dims = zip((batch, positions), packing.shape, strict=True)
        return Tokens(packing, tuple(None if size == 1 else Split(dim) for dim, size in dims))

    @cached_property
    def present(self) -> dict[int, Split]:
        return {number: axis for number, axis in enumerate(self.axes) if axis is not None}

    def choices(self, dims: Dims) -> dict[int, Choice] | None:
        """The factors of a rule that the axes are, given those of the tensor. None if the op mixes positions."""
        found = {number: exact_choice(dims, axis) for number, axis in self.present.items()}
        choices = {n: x for n, x in found.items() if x and not x.factor.contiguous}
        return choices if len(choices) == len(found) else None

    def in_dims(self, choices: dict[int, Choice], dims: Dims) -> "Tokens | None":
        """In another tensor of the op, if that has both axes."""
        axes = tuple(split_of(dims, choices[n]) if n in choices else None for n in range(2))
        return Tokens(self.packing, axes) if all(axes[n] for n in choices) else None

    def packed_shape(self, shape: Shape) -> Shape:
        sizes = list(shape)
        for number, axis in self.present.items():
            sizes[axis.dim] //= self.packing.shape[number]
        sizes[self.present[max(self.present)].dim] *= self.packing.count
        return tuple(sizes)

    def pack(self, x: ir.Value) -> ir.Value:
        exposed, order = self._exposed(shape_of(x))
        picks = [self.packing.coordinates[number] for number in self.present]
        rows = build.gather(build.transpose(build.reshape(x, exposed), order), picks)
        rows = build.reshape(rows, (*[1] * (len(picks) - 1), *shape_of(rows)))
        return build.reshape(build.transpose(rows, _inverse(order)), self.packed_shape(shape_of(x)))

    def unpack(self, packed: ir.Value, shape: Shape) -> ir.Value:
        """With zeros for padding."""
        exposed, order = self._exposed(shape)
        rest = [exposed[dim] for dim in order[len(self.present) :]]
        sizes = [*[1] * (len(self.present) - 1), self.packing.count, *rest]
        rows = build.transpose(build.reshape(packed, [sizes[dim] for dim in _inverse(order)]), order)
        whole = build.gather(build.reshape(rows, (self.packing.count, *rest)), [self.packing.numbers])
        whole = build.reshape(whole, [exposed[dim] for dim in order])
        return build.reshape(build.transpose(whole, _inverse(order)), shape)

    def is_real(self, shape: Shape) -> ir.Value:
        """For each element of a tensor, whether it belongs to a token."""
        exposed, order = self._exposed(shape)
        mask = build.reshape(self.packing.is_real, [self.packing.shape[number] for number in self.present])
        whole = build.broadcast(mask, [exposed[dim] for dim in order], range(len(self.present)))
        return build.reshape(build.transpose(whole, _inverse(order)), shape)

    def filled(self, x: ir.Value, padding: float) -> ir.Value:
        return build.elementwise("select", self.is_real(shape_of(x)), x, build.full(shape_of(x), padding, dtype_of(x)))

    def _exposed(self, shape: Shape) -> tuple[list[Size], list[int]]:
        """A shape in which each axis is a dimension of its own, and the order that puts those first."""
        exposed: list[Size] = []
        places: dict[int, int] = {}
        for dim, size in enumerate(shape):
            here = [(number, axis) for number, axis in self.present.items() if axis.dim == dim]
            if len(here) == 2 and not divides(here[0][1].outer * self.packing.shape[0], here[1][1].outer):
                here.reverse()
            used: Size = 1
            for number, axis in here:
                exposed += [axis.outer // used] if axis.outer != used else []
                places[number], used = len(exposed), axis.outer * self.packing.shape[number]
                exposed.append(self.packing.shape[number])
            exposed += [size // used] if size != used or not here else []
        first = [places[number] for number in self.present]
        return exposed, [*first, *(dim for dim in range(len(exposed)) if dim not in first)]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]
