"""Kernels whose reductions all have the same tasks, so that they can store results both before and after reducing."""

from collections.abc import Iterable
from typing import NamedTuple

from mlir import ir

from placedc.ir.access import all_reads
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Variable, flatten, unflatten
from placedc.ir.kernels import reductions_in, stored_values
from placedc.ir.types import shape_of, size_of
from placedc.sizes import Size, divides, product


class Domain(NamedTuple):
    """Tensors are seen as outer x depth x inner, each with a depth of its own. A task has one place along the first and
    the last, and all of the depth. So it is a row where `inner` is 1, and else a column.
    """

    outer: Size
    inner: Size

    @staticmethod
    def of(op: placed.ReduceOp) -> "Domain | None":
        """None unless the reduced dimensions are adjacent."""
        shape, dims = shape_of(op.input), list(op.dims)
        domain = Domain(product(shape[: dims[0]]), product(shape[dims[-1] + 1 :]))
        return domain if domain.tasks == size_of(op.result) else None

    @property
    def tasks(self) -> Size:
        return self.outer * self.inner

    def depth(self, value: ir.Value) -> Size:
        return size_of(value) // self.tasks

    def offset(self, value: ir.Value, outer: Index, step: Index, inner: Index) -> Index:
        return (outer * self.depth(value) + step) * self.inner + inner


def domain_of(kernel: placed.KernelOp, also: Iterable[ir.Value] = ()) -> Domain | None:
    """The kernel's domain, if each task reads only its own part of the reductions, and `also` of these values."""
    reductions, stored = reductions_in(kernel), stored_values(kernel)
    domain, *others = dict.fromkeys(map(Domain.of, reductions)) or [None]
    if domain is None or others or not all(divides(domain.tasks, size_of(value)) for value in stored):
        return None
    outer, inner = (Index.of(Variable(size)) for size in domain)
    elements = [
        (value, unflatten(domain.offset(value, outer, Index.of(Variable(domain.depth(value))), inner), shape_of(value)))
        for value in stored
    ]
    own = {*also, *(op.result for op in reductions)}
    for value, position in all_reads(elements):
        if value in own:
            line, place = divmod(flatten(position, shape_of(value)), domain.inner)
            if ((line // domain.depth(value)).recombined(), place) != (outer, inner):
                return None
    return domain
