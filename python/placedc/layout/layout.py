"""A placement with an SBP per mesh axis, and which elements that gives each rank."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from placedc.errors import LayoutError
from placedc.layout.placement import Placement
from placedc.layout.placement import placement as as_placement
from placedc.layout.sbp import Partial, Sbp, Split, as_sbp, broadcast, sbp_text
from placedc.sizes import Size

Shape = tuple[Size, ...]
Runs = tuple[range, ...]  # ascending positions along one dimension


class Cut(NamedTuple):
    """One rank's part in one split: `dim` is seen as `outer` x `period`, and the rank has `kept` of each period."""

    dim: int
    outer: int
    period: int
    kept: range


@dataclass(frozen=True, repr=False)
class Layout:
    """A placement, and an SBP for each of its mesh axes."""

    placement: Placement
    sbp: tuple[Sbp, ...]

    @staticmethod
    def of(placement: Placement | str, sbp: object, shape: Sequence[int]) -> "Layout":
        """The layout that a user's words give a tensor of `shape`. Raises LayoutError if they do not fit it."""
        where, axes = as_placement(placement), fit_sbp(sbp, shape)
        if len(axes) != len(where.mesh):
            raise LayoutError(
                f"{where} needs one SBP for each of its {len(where.mesh)} mesh axes, not {sbp_text(axes)}"
            )
        layout = Layout(where, axes)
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

    def fits(self, shape: Shape) -> bool:
        """Whether every split's outer and unit divide what the axes before it have left, on every rank."""
        sizes = [{size} for size in shape]
        for sbp, ranks in zip(self.sbp, self.placement.mesh, strict=True):
            if isinstance(sbp, Split):
                block = sbp.outer * sbp.unit
                if any(size % block for size in sizes[sbp.dim]):
                    return False
                ends = (0, ranks - 1)
                sizes[sbp.dim] = {len(share(n // block, ranks, i)) * block for n in sizes[sbp.dim] for i in ends}
        return True

    def cuts(self, shape: Shape, rank: int) -> Iterator[Cut]:
        """The cuts that take the whole tensor to a rank's shard. Earlier mesh axes cut first."""
        sizes = list(shape)
        for sbp, ranks, position in zip(self.sbp, self.placement.mesh, self.placement.coordinates[rank], strict=True):
            if isinstance(sbp, Split):
                period = sizes[sbp.dim] // sbp.outer
                units = share(period // sbp.unit, ranks, position)
                yield Cut(sbp.dim, sbp.outer, period, range(units.start * sbp.unit, units.stop * sbp.unit))
                sizes[sbp.dim] = sbp.outer * len(units) * sbp.unit

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        sizes = list(shape)
        for cut in self.cuts(shape, rank):
            sizes[cut.dim] = cut.outer * len(cut.kept)
        return tuple(sizes)

    def runs(self, shape: Shape, rank: int) -> tuple[Runs, ...]:
        """For each dimension, the global positions that a rank holds."""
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


def fit_sbp(sbp: object, shape: Sequence[int]) -> tuple[Sbp, ...]:
    """A user's SBP for a tensor of `shape`, with negative dimensions resolved."""
    axes = as_sbp(sbp)
    for axis in axes:
        if isinstance(axis, Split) and not -len(shape) <= axis.dim < len(shape):
            raise LayoutError(f"{axis} is out of range: a tensor of shape {list(shape)} has no dimension {axis.dim}")
    if len({axis for axis in axes if isinstance(axis, Partial)}) > 1:
        raise LayoutError(f"the partials of one layout must be of one kind: {sbp_text(axes)}")
    return tuple(replace(axis, dim=axis.dim % len(shape)) if isinstance(axis, Split) else axis for axis in axes)


def share(count: int, ranks: int, position: int) -> range:
    """Which of `count` items go to the rank at `position`."""
    each, extra = divmod(count, ranks)
    start = position * each + min(position, extra)
    return range(start, start + each + (position < extra))


@lru_cache(maxsize=4096)
def _runs(shape: Shape, cuts: tuple[Cut, ...]) -> tuple[Runs, ...]:
    held = [_merged([range(size)]) for size in shape]
    for dim, outer, period, kept in cuts:
        local = (range(i * period + kept.start, i * period + kept.stop) for i in range(outer if kept else 0))
        held[dim] = _merged([run for part in local for run in _select(held[dim], part)])
    return tuple(held)


def _select(runs: Runs, part: range) -> Iterator[range]:
    """The global positions of the local positions `part`."""
    seen = 0
    for run in runs:
        yield run[max(part.start - seen, 0) : max(part.stop - seen, 0)]
        seen += len(run)


def _merged(runs: list[range]) -> Runs:
    merged: list[range] = []
    for run in filter(None, runs):
        if merged and merged[-1].stop == run.start:
            run = range(merged.pop().start, run.stop)
        merged.append(run)
    return tuple(merged)
