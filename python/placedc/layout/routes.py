"""The cheapest way from one layout to another, and what it costs."""

import itertools
from collections.abc import Iterable
from functools import lru_cache

from placedc.layout.layout import Layout, Shape
from placedc.layout.placement import Placement
from placedc.layout.sbp import Broadcast, Partial, Sbp, Split, broadcast
from placedc.layout.transfer import Transfer, are_nested, cuts_along, plan_transfer
from placedc.sizes import is_static, lower

_KINDS = {
    (Split, Split): "all-to-all",
    (Split, Broadcast): "all-gather",
    (Partial, Split): "reduce-scatter",
    (Partial, Broadcast): "all-reduce",
    (Partial, Partial): "reduce",
    (Broadcast, Split): "slice",
}


@lru_cache(maxsize=1024)
def route(shape: Shape, source: Layout, target: Layout) -> tuple[Transfer, ...]:
    """The transfers that move the fewest elements. A scalar travels as a vector of one.

    One transfer is the best there is, unless several workers would each combine the same partials. Then it pays to
    combine a part on each and gather the parts, on the source's workers or on the target's.

    Where the two cut a dimension of varying size in unrelated ways, it is gathered, and a last step cuts it locally.
    """
    shape, source, target = shape or (1,), _without_idle_splits(source), _without_idle_splits(target)
    varying = [dim for dim, size in enumerate(shape) if not is_static(size)]
    if clashing := [dim for dim in varying if not are_nested(source, target, dim)]:
        gathered = _cut_alike(target, source, clashing)
        return *route(shape, source, gathered), plan_transfer(shape, gathered, target)
    stops: list[list[Layout]] = [[]]
    if source.combiner:
        partial = [axis for axis, sbp in enumerate(source.sbp) if isinstance(sbp, Partial)]
        repeated = [axis for axis, sbp in enumerate(target.sbp) if isinstance(sbp, Broadcast)]
        if source.placement == target.placement:
            repeated = [axis for axis in repeated if axis in partial]
        stops += [[_scattered(shape, target, repeated)], [_scattered(shape, source, partial)]]
    paths = (list(itertools.pairwise([source, *between, target])) for between in stops)
    possible = (path for path in paths if all(are_nested(*step, dim) for step in path for dim in varying))
    return min((tuple(plan_transfer(shape, *step) for step in path) for path in possible), key=_moved)


@lru_cache(maxsize=4096)
def moved_elements(shape: Shape, source: Layout, target: Layout) -> int:
    return 0 if source == target else _moved(route(shape, source, target))


@lru_cache(maxsize=4096)
def moved_on_axis(shape: Shape, source: Sbp, target: Sbp, ranks: int) -> int:
    """The same for one mesh axis of `ranks` ranks, taken alone."""
    if isinstance(source, Broadcast):
        return 0
    line = Placement("cpu", (ranks,), tuple(range(ranks)))
    return moved_elements(shape, Layout(line, (source,)), Layout(line, (target,)))


def boxing_kind(source: Layout, target: Layout) -> str:
    if source.placement != target.placement:
        return "transfer"
    changes = ((type(a), type(b)) for a, b in zip(source.sbp, target.sbp, strict=True) if a != b)
    return "+".join(dict.fromkeys(_KINDS.get(change, "to-partial") for change in changes))


def _moved(transfers: Iterable[Transfer]) -> int:
    return sum(transfer.moved for transfer in transfers)


def _without_idle_splits(layout: Layout) -> Layout:
    """A split over one rank cuts nothing."""
    axes = zip(layout.sbp, layout.placement.mesh, strict=True)
    return Layout(layout.placement, tuple(broadcast if n == 1 and isinstance(sbp, Split) else sbp for sbp, n in axes))


def _cut_alike(layout: Layout, other: Layout, dims: list[int]) -> Layout:
    """`layout` with only those cuts of `dims` with which `other` starts too."""
    for dim in dims:
        while not are_nested(layout, other, dim):
            layout = layout.with_axis(max(cuts_along(layout, dim)), broadcast)
    return layout


def _scattered(shape: Shape, layout: Layout, axes: list[int]) -> Layout:
    """`layout` with `axes` split. The first dimension that is long enough is best: its pieces are dense."""
    for axis in axes:
        sizes = layout.local_shape(shape, layout.placement.ranks[0])
        ranks = layout.placement.mesh[axis]
        dims = sorted(range(len(shape)), key=lambda dim: -min(lower(sizes[dim]), ranks))
        options = (layout.with_axis(axis, Split(dim)) for dim in dims)
        layout = next((option for option in options if option.fits(shape)), layout)
    return layout
