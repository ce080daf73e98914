"""A placement with an SBP per mesh axis, and which elements that gives each rank."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, overload

from placedc.errors import LayoutError
from placedc.layout.placement import Placement
from placedc.layout.placement import placement as as_placement
from placedc.layout.sbp import Partial, Sbp, Split, as_sbp, broadcast, sbp_text
from placedc.sizes import Extent, Positions, Size, ceil_div, divides, is_static, length, minimum, span, static_shape

Shape = tuple[Size, ...]
Runs = tuple[Positions, ...]  # ascending positions along one dimension


class Cut(NamedTuple):
    """One rank's part in one split: `dim` is seen as `outer` x `period`, and the rank has `kept` of each period."""

    dim: int
    outer: Size
    period: Size
    kept: Positions


@dataclass(frozen=True, repr=False)
class Layout:
    """A placement, and an SBP for each of its mesh axes."""

    placement: Placement
    sbp: tuple[Sbp, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Of numbers alone, so that it holds in another process too."""
        return hash((self.placement, *(sbp.dim if isinstance(sbp, Split) else -2 for sbp in self.sbp)))

    @staticmethod
    def of(placement: Placement | str, sbp: object, shape: Sequence[Size]) -> "Layout":
        """The layout that a user's words give a tensor of `shape`. Raises LayoutError if they do not fit it."""
        where, axes = as_placement(placement), fit_sbp(sbp, shape)
        if len(axes) != len(where.mesh):
            raise LayoutError(
                f"{where} needs one SBP for each of its {len(where.mesh)} mesh axes, not {sbp_text(axes)}"
            )
        layout = Layout(where, axes)
        if layout.mixes_outers(tuple(shape)):
            raise LayoutError(f"splits of a dimension whose size varies must have the same outer: {sbp_text(axes)}")
        if not layout.fits(tuple(shape)):
            raise LayoutError(f"outer x unit in {sbp_text(axes)} does not divide the shards of shape {list(shape)}")
        return layout

    @staticmethod
    def replicated(placement: Placement) -> "Layout":
        return Layout(placement, (broadcast,) * len(placement.mesh))

    @property
    def combiner(self) -> str | None:
        """How the partial axes combine, if there are any."""
        return next((sbp.combiner for sbp in self.sbp if isinstance(sbp, Partial)), None)

    def combined(self) -> "Layout":
        """With the partial axes broadcast."""
        return Layout(self.placement, tuple(broadcast if isinstance(sbp, Partial) else sbp for sbp in self.sbp))

    def with_axis(self, axis: int, sbp: Sbp) -> "Layout":
        return Layout(self.placement, (*self.sbp[:axis], sbp, *self.sbp[axis + 1 :]))

    def at(self, sizes: Mapping[str, int]) -> "Layout":
        """In a call that has these sizes."""
        return Layout(self.placement, tuple(sbp.at(sizes) if isinstance(sbp, Split) else sbp for sbp in self.sbp))

    def mixes_outers(self, shape: Shape) -> bool:
        """Along a dimension whose size varies. The number of runs that a rank holds would then vary too."""
        outers = {(sbp.dim, sbp.outer) for sbp in self.sbp if isinstance(sbp, Split) and not is_static(shape[sbp.dim])}
        return len(outers) > len(dict(outers))

    def fits(self, shape: Shape) -> bool:
        """Whether every split's outer and unit divide what the axes before it have left, on every rank."""
        return _fits(self, tuple(shape))

    def cuts(self, shape: Shape, rank: int, coordinates: Shape | None = None) -> Iterator[Cut]:
        """The cuts that take the whole tensor to a rank's shard. Earlier mesh axes cut first.

        `coordinates` are the rank's own, as extents. They are used where the count that is shared out varies.
        """
        sizes, own = list(shape), self.placement.coordinates[rank]
        for axis, (sbp, ranks) in enumerate(zip(self.sbp, self.placement.mesh, strict=True)):
            if isinstance(sbp, Split):
                period = sizes[sbp.dim] // sbp.outer
                count = period // sbp.unit
                units = share(count, ranks, own[axis] if coordinates is None or is_static(count) else coordinates[axis])
                yield Cut(sbp.dim, sbp.outer, period, span(units.start * sbp.unit, units.stop * sbp.unit))
                sizes[sbp.dim] = sbp.outer * length(units) * sbp.unit

    def local_shape(self, shape: Shape, rank: int, coordinates: Shape | None = None) -> Shape:
        sizes = list(shape)
        for cut in self.cuts(shape, rank, coordinates):
            sizes[cut.dim] = cut.outer * length(cut.kept)
        return tuple(sizes)

    def runs(self, shape: Shape, rank: int) -> tuple[Runs, ...]:
        """For each dimension, the global positions that a rank holds. One whose size varies must have no outer."""
        return _runs(shape, tuple(self.cuts(shape, rank)))

    def term(self, rank: int) -> tuple[int, ...]:
        """A rank's coordinates on the partial axes. Ranks that share them hold parts of the same summand."""
        coordinates = zip(self.sbp, self.placement.coordinates[rank], strict=True)
        return tuple(position for sbp, position in coordinates if isinstance(sbp, Partial))

    def part(self, rank: int) -> tuple[int, ...]:
        """A rank's coordinates on the axes that are not broadcast. Ranks that share them are replicas at any size."""
        coordinates = zip(self.sbp, self.placement.coordinates[rank], strict=True)
        return tuple(position for sbp, position in coordinates if sbp != broadcast)

    def contents(self, shape: Shape, rank: int) -> tuple[tuple[int, ...], tuple[Runs, ...]]:
        """Equal for ranks that hold the same values."""
        return self.term(rank), self.runs(shape, rank)

    def replicas(self, shape: Shape) -> list[list[int]]:
        """The ranks, grouped by the values that they hold."""
        groups = defaultdict(list)
        for rank in self.placement.ranks:
            groups[self.contents(shape, rank)].append(rank)
        return list(groups.values())

    def __repr__(self) -> str:
        return f"{self.placement} [{sbp_text(self.sbp)}]"


def fit_sbp(sbp: object, shape: Sequence[Size]) -> tuple[Sbp, ...]:
    """A user's SBP for a tensor of `shape`, with negative dimensions resolved."""
    axes = as_sbp(sbp)
    for axis in axes:
        if isinstance(axis, Split) and not -len(shape) <= axis.dim < len(shape):
            raise LayoutError(f"{axis} is out of range: a tensor of shape {list(shape)} has no dimension {axis.dim}")
    if len({axis for axis in axes if isinstance(axis, Partial)}) > 1:
        raise LayoutError(f"the partials of one layout must be of one kind: {sbp_text(axes)}")
    return tuple(replace(axis, dim=axis.dim % len(shape)) if isinstance(axis, Split) else axis for axis in axes)


@overload
def share(count: int, ranks: int, position: int) -> range: ...
@overload
def share(count: Size, ranks: int, position: Size) -> Positions: ...
def share(count: Size, ranks: int, position: Size) -> Positions:
    """Which of `count` items go to the rank at `position`."""
    each, extra = divmod(count, ranks)
    start = position * each + minimum(position, extra)
    return span(start, start + ceil_div(count - position, ranks))


@lru_cache(maxsize=4096)
def _fits(layout: Layout, shape: Shape) -> bool:
    sizes = [{size} for size in shape]
    for sbp, ranks in zip(layout.sbp, layout.placement.mesh, strict=True):
        if isinstance(sbp, Split):
            block = sbp.outer * sbp.unit
            if not all(divides(block, size) for size in sizes[sbp.dim]):
                return False
            ends = (0, ranks - 1)
            sizes[sbp.dim] = {length(share(n // block, ranks, i)) * block for n in sizes[sbp.dim] for i in ends}
    return not layout.mixes_outers(shape)


@lru_cache(maxsize=4096)
def _runs(shape: Shape, cuts: tuple[Cut, ...]) -> tuple[Runs, ...]:
    along = ([cut for cut in cuts if cut.dim == dim] for dim in range(len(shape)))
    return tuple(map(_runs_along, shape, along))


def _runs_along(size: Size, cuts: list[Cut]) -> Runs:
    if isinstance(size, Extent):
        assert all(cut.outer == 1 for cut in cuts)
        start, count = sum(cut.kept.start for cut in cuts), length(cuts[-1].kept) if cuts else size
        return (span(start, start + count),) if count else ()
    held = _merged([range(size)])
    for cut in cuts:
        outer, period, start, stop = static_shape((cut.outer, cut.period, cut.kept.start, cut.kept.stop))
        local = (range(i * period + start, i * period + stop) for i in range(outer if start < stop else 0))
        held = _merged([run for part in local for run in _select(held, part)])
    return held


def _select(runs: Sequence[range], part: range) -> Iterator[range]:
    """The global positions of the local positions `part`."""
    seen = 0
    for run in runs:
        yield run[max(part.start - seen, 0) : max(part.stop - seen, 0)]
        seen += len(run)


def _merged(runs: list[range]) -> tuple[range, ...]:
    merged: list[range] = []
    for run in filter(None, runs):
        if merged and merged[-1].stop == run.start:
            run = range(merged.pop().start, run.stop)
        merged.append(run)
    return tuple(merged)
