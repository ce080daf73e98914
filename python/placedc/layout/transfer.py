"""One step of boxing: which piece of which shard goes where, found by intersecting shards.

Every collective is a case of this. Each piece moves once, from its nearest owner.

Along a dimension whose size varies, which shards overlap must not depend on the call. So there the cuts of one layout
must continue those of the other (`are_nested`), and a route goes round those that do not.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from placedc.layout.layout import Layout, Runs, Shape
from placedc.layout.placement import Worker
from placedc.layout.sbp import Split
from placedc.sizes import Positions, Size, estimate, gcd, is_static, length, span

Box = tuple[Positions, ...]
Term = tuple[int, ...]


class Piece(NamedTuple):
    owner: Worker
    box: Box  # in the owner's shard


class Assembly(NamedTuple):
    """A shard as a grid of cells. A cell combines its pieces in order; one with none holds the identity."""

    sizes: tuple[Shape, ...]  # of the cells along each dimension
    cells: tuple[tuple[Piece, ...], ...]  # in row-major order


@dataclass(frozen=True, eq=False)
class Transfer:
    """`shape`, `source` and `target` see a split's outer as a dimension of its own, which keeps pieces few."""

    shape: Shape
    source: Layout
    target: Layout
    assemblies: dict[Worker, Assembly]

    def moves(self) -> Iterator[tuple[Piece, Worker]]:
        """Each piece and the worker that needs it, in the order in which that worker uses them."""
        for worker, assembly in self.assemblies.items():
            yield from ((piece, worker) for cell in assembly.cells for piece in cell)

    @property
    def moved(self) -> int:
        """The number of elements that go from one worker to another, in the largest call."""
        boxes = (piece.box for piece, worker in self.moves() if piece.owner != worker)
        return sum(math.prod(estimate(length(part)) for part in box) for box in boxes)


def cuts_along(layout: Layout, dim: int) -> dict[int, tuple[Split, int]]:
    """By mesh axis, the splits of a dimension, each with its number of ranks."""
    axes = enumerate(zip(layout.sbp, layout.placement.mesh, strict=True))
    return {axis: (sbp, ranks) for axis, (sbp, ranks) in axes if isinstance(sbp, Split) and sbp.dim == dim}


def are_nested(source: Layout, target: Layout, dim: int) -> bool:
    """Whether one layout cuts the dimension as the other does, and then perhaps further."""
    return all(map(operator.eq, cuts_along(source, dim).values(), cuts_along(target, dim).values()))


@lru_cache(maxsize=1024)
def plan_transfer(shape: Shape, source: Layout, target: Layout) -> Transfer:
    return intersect(*_expose_outers(shape, source, target))


def intersect(shape: Shape, source: Layout, target: Layout) -> Transfer:
    """Where sizes are constants, it asks only which runs each rank holds. So a side may be a slice of a layout."""
    owners: dict[tuple[Term, tuple[Runs, ...]], list[Worker]] = defaultdict(list)
    for worker in source.placement.workers:
        owners[source.contents(shape, worker.rank)].append(worker)
    terms = sorted({term for term, _ in owners})
    target_terms = sorted({target.term(rank) for rank in target.placement.ranks})
    strips = [{block[dim] for _, block in owners} for dim in range(len(shape))]

    def target_term(term: Term, block: tuple[Runs, ...]) -> Term:
        """Which of the target's summands takes a piece. Replicas must agree, so the receiver has no say."""
        # Summands of one kind cannot be passed on as summands of another: they all go to one place.
        term = term if source.combiner == target.combiner else terms[0]
        resident = (target.term(owner.rank) for owner in owners[term, block] if owner in target.placement)
        return next(resident, target_terms[terms.index(term) % len(target_terms)])

    def overlaps(rank: int, dim: int) -> list[tuple[Runs, Positions]]:
        if is_static(shape[dim]):
            return _overlaps(target.runs(shape, rank)[dim], strips[dim])
        return _nested_overlaps(shape, source, target, rank, dim)

    assemblies = {}
    for position, worker in enumerate(target.placement.workers):
        grid = [overlaps(worker.rank, dim) for dim in range(len(shape))]
        cells = []
        for cell in itertools.product(*grid):
            block, box = tuple(strip for strip, _ in cell), tuple(part for _, part in cell)
            mine = (term for term in terms if target_term(term, block) == target.term(worker.rank))
            cells.append(tuple(Piece(_nearest(owners[term, block], worker, position, source), box) for term in mine))
        assemblies[worker] = Assembly(tuple(tuple(length(part) for _, part in line) for line in grid), tuple(cells))
    return Transfer(shape, source, target, assemblies)


def _expose_outers(shape: Shape, source: Layout, target: Layout) -> tuple[Shape, Layout, Layout]:
    """Gives the outer that all splits of a dimension share a dimension of its own."""
    splits = [sbp for sbp in (*source.sbp, *target.sbp) if isinstance(sbp, Split)]
    outers = [gcd(*(sbp.outer for sbp in splits if sbp.dim == dim)) or 1 for dim in range(len(shape))]
    exposed: list[Size] = []
    moved_to = []
    for size, outer in zip(shape, outers, strict=True):
        exposed += [outer, size // outer] if outer != 1 else [size]
        moved_to.append(len(exposed) - 1)

    def adapt(layout: Layout) -> Layout:
        axes = (
            Split(moved_to[sbp.dim], sbp.outer // outers[sbp.dim], sbp.unit) if isinstance(sbp, Split) else sbp
            for sbp in layout.sbp
        )
        return replace(layout, sbp=tuple(axes))

    return tuple(exposed), adapt(source), adapt(target)


def _overlaps(wanted: Runs, strips: set[Runs]) -> list[tuple[Runs, Positions]]:
    """Along one dimension: `wanted` in order, as local ranges of the source strips that hold it."""
    found = []
    for strip in strips:
        held, needed = 0, 0
        offset: Size = 0
        while held < len(strip) and needed < len(wanted):
            run, want = strip[held], wanted[needed]
            start, stop = max(run.start, want.start), min(run.stop, want.stop)
            if start < stop:
                found.append((start, strip, span(offset + start - run.start, offset + stop - run.start)))
            if run.stop <= want.stop:
                held, offset = held + 1, offset + length(run)
            else:
                needed += 1
    return [(strip, part) for _, strip, part in sorted(found, key=lambda item: item[0])]


def _nested_overlaps(shape: Shape, source: Layout, target: Layout, rank: int, dim: int) -> list[tuple[Runs, Positions]]:
    """The same for a rank of the target, where two strips are apart or one lies within the other."""

    def path(layout: Layout, rank: int) -> tuple[int, ...]:
        return tuple(layout.placement.coordinates[rank][axis] for axis in cuts_along(layout, dim))

    strips = {path(source, owner): source.runs(shape, owner)[dim] for owner in source.placement.ranks}
    own, wanted, found = path(target, rank), target.runs(shape, rank)[dim], []
    for other, strip in sorted(strips.items()):
        if strip and wanted and all(map(operator.eq, own, other)):
            part = wanted[0] if len(own) > len(other) else strip[0]
            found.append((strip, span(part.start - strip[0].start, part.stop - strip[0].start)))
    return found


def _nearest(owners: list[Worker], worker: Worker, position: int, source: Layout) -> Worker:
    here = source.placement.coordinates.get(worker.rank)
    if here is None:
        return owners[position % len(owners)]  # strangers spread their demand over the replicas
    coordinates = source.placement.coordinates
    return min(owners, key=lambda owner: sum(a != b for a, b in zip(coordinates[owner.rank], here, strict=True)))
