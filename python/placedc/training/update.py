"""From the gradients to the next parameters: their layouts under ZeRO, clipping, and the optimizer's step."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from mlir import ir

from placedc import dtypes
from placedc.frontend.value import Value, apply, as_value
from placedc.ir.attributes import GATHERS, SCATTERS, ZERO_SPLIT
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.markers import pin
from placedc.ir.types import tensor_type, to_attribute
from placedc.layout import Layout, Placement, Sbp, Shape, Split, broadcast

# As in torch.nn.utils.clip_grad_norm_.
_CLIP_EPSILON = 1e-6


@dataclass(frozen=True)
class Layouts:
    """Of one parameter."""

    used: Layout  # by the model
    updated: Layout  # of its gradient and its optimizer state
    zero: int
    is_open: bool = False  # only the placement is settled: the SBPs are the search's to choose

    @staticmethod
    def of(used: Layout, shape: Shape, zero: int, data_axes: Collection[int]) -> "Layouts":
        """ZeRO splits a dimension that is still whole over each axis on which the batch is split."""
        updated = used
        for axis, ranks in enumerate(used.placement.mesh) if zero else ():
            taken = {sbp.dim for sbp in updated.sbp if isinstance(sbp, Split)}
            free = [dim for dim, size in enumerate(shape) if dim not in taken and size >= ranks]
            if axis in data_axes and ranks > 1 and used.sbp[axis] == broadcast and free:
                updated = updated.with_axis(axis, Split(free[0]))
        return Layouts(used, updated, zero)

    @property
    def stored(self) -> Layout:
        return self.updated if self.zero == 3 else self.used

    def sbp(self, layout: Layout) -> tuple[Sbp, ...] | None:
        return None if self.is_open else layout.sbp

    def to(self, x: Value, layout: Layout) -> Value:
        return moved(x, layout.placement if self.is_open else layout)

    @property
    def is_shared_out(self) -> bool:
        return self.zero > 0 if self.is_open else self.updated != self.used

    def for_use(self, stored: Value) -> Value:
        return self._marked(self.to(stored, self.used), GATHERS) if self.zero == 3 and self.is_shared_out else stored

    def for_update(self, gradient: Value) -> Value:
        combined = self.to(gradient, self.updated)
        return self._marked(combined, SCATTERS) if self.zero >= 2 and self.is_shared_out else combined

    def pin(self, combined: Value) -> None:
        """Left to the optimizer's kernels, a gradient would keep all that it is made from until the end of the step."""
        pin(combined.ir if self.is_shared_out else defining_op(combined.ir).operands[0])

    def _marked(self, x: Value, mark: str) -> Value:
        for name in (mark, ZERO_SPLIT) if self.is_open else (mark,):
            defining_op(x.ir).attributes[name] = ir.UnitAttr.get()
        return x


def moved(x: Value, layout: Layout | Placement) -> Value:
    where = to_attribute(layout.placement if isinstance(layout, Layout) else layout)
    sbp = to_attribute(layout.sbp) if isinstance(layout, Layout) else None
    return Value(placed.ToGlobalOp(tensor_type(x.shape, x.dtype), x.ir, placement=where, sbp=sbp).result)


def clipped(gradients: Mapping[str, Value], layouts: Mapping[str, Layouts], limit: float) -> dict[str, Value]:
    """Scaled so that their joint 2-norm is at most `limit`. Each placement adds up the same terms in the same order."""
    # Sums that are partial on the same axes add up before any of them is exchanged.
    alike: dict[tuple[Placement, tuple[bool, ...]], list[Value]] = defaultdict(list)
    for key, gradient in gradients.items():
        layout, wide = layouts[key].updated, gradient.wide()
        squares = (wide * wide).reduce("sum", range(wide.ndim))
        alike[layout.placement, tuple(isinstance(sbp, Split) for sbp in layout.sbp)].append(squares)
    terms = [_sum(squares) for squares in alike.values()]
    factors = {}
    for placement in dict.fromkeys(placement for placement, _ in alike):
        norm = apply("sqrt", _sum([moved(term, Layout.replicated(placement)) for term in terms]))
        factors[placement] = (limit / (norm + _CLIP_EPSILON)).min(1)
    return {
        key: (wide := gradient.wide()) * as_value(factors[layouts[key].updated.placement], wide.dtype)
        for key, gradient in gradients.items()
    }


def _sum(terms: list[Value]) -> Value:
    dtype = dtypes.FLOAT64 if any(term.dtype == dtypes.FLOAT64 for term in terms) else dtypes.FLOAT32
    terms = [term.cast(dtype) for term in terms]
    while len(terms) > 1:  # in pairs, since a long chain would be cut into several kernels
        terms = [functools.reduce(operator.add, pair) for pair in itertools.batched(terms, 2, strict=False)]
    return terms[0]
