"""One step of boxing: which piece of which shard goes where, found by intersecting shards.

Every collective is a case of this. Each piece moves once, from its nearest owner.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from placedc.layout.layout import Layout, Runs, Shape
from placedc.layout.placement import Worker
from placedc.layout.sbp import Split

Box = tuple[range, ...]
Term = tuple[int, ...]


class Piece(NamedTuple):
    owner: Worker
    box: Box  # in the owner's shard


class Assembly(NamedTuple):
    """A shard as a grid of cells. A cell combines its pieces in order; one with none holds the identity."""

    sizes: tuple[tuple[int, ...], ...]  # of the cells along each dimension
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
        """The number of elements that go from one worker to another."""
        return sum(math.prod(map(len, piece.box)) for piece, worker in self.moves() if piece.owner != worker)


@lru_cache(maxsize=1024)
def plan_transfer(shape: Shape, source: Layout, target: Layout) -> Transfer:
    shape, source, target = _expose_outers(shape, source, target)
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

    assemblies = {}
    for position, worker in enumerate(target.placement.workers):
        grid = [_overlaps(*pair) for pair in zip(target.runs(shape, worker.rank), strips, strict=True)]
        cells = []
        for cell in itertools.product(*grid):
            block, box = tuple(strip for strip, _ in cell), tuple(part for _, part in cell)
            mine = (term for term in terms if target_term(term, block) == target.term(worker.rank))
            cells.append(tuple(Piece(_nearest(owners[term, block], worker, position, source), box) for term in mine))
        assemblies[worker] = Assembly(tuple(tuple(len(part) for _, part in line) for line in grid), tuple(cells))
    return Transfer(shape, source, target, assemblies)


def _expose_outers(shape: Shape, source: Layout, target: Layout) -> tuple[Shape, Layout, Layout]:
    """Gives the outer that all splits of a dimension share a dimension of its own."""
    splits = [sbp for sbp in (*source.sbp, *target.sbp) if isinstance(sbp, Split)]
    outers = [math.gcd(*(sbp.outer for sbp in splits if sbp.dim == dim)) or 1 for dim in range(len(shape))]
    exposed: list[int] = []
    moved_to = []
    for size, outer in zip(shape, outers, strict=True):
        exposed += [outer, size // outer] if outer > 1 else [size]
        moved_to.append(len(exposed) - 1)

    def adapt(layout: Layout) -> Layout:
        axes = (
            Split(moved_to[sbp.dim], sbp.outer // outers[sbp.dim], sbp.unit) if isinstance(sbp, Split) else sbp
            for sbp in layout.sbp
        )
        return replace(layout, sbp=tuple(axes))

    return tuple(exposed), adapt(source), adapt(target)


def _overlaps(wanted: Runs, strips: set[Runs]) -> list[tuple[Runs, range]]:
    """Along one dimension: `wanted` in order, as local ranges of the source strips that hold it."""
    found = []
    for strip in strips:
        held, needed = 0, 0
        offset = 0
        while held < len(strip) and needed < len(wanted):
            run, want = strip[held], wanted[needed]
            start, stop = max(run.start, want.start), min(run.stop, want.stop)
            if start < stop:
                found.append((start, strip, range(offset + start - run.start, offset + stop - run.start)))
            if run.stop <= want.stop:
                held, offset = held + 1, offset + len(run)
            else:
                needed += 1
    return [(strip, part) for _, strip, part in sorted(found, key=lambda item: item[0])]


def _nearest(owners: list[Worker], worker: Worker, position: int, source: Layout) -> Worker:
    here = source.placement.coordinates.get(worker.rank)
    if here is None:
        return owners[position % len(owners)]  # strangers spread their demand over the replicas
    coordinates = source.placement.coordinates
    return min(owners, key=lambda owner: sum(a != b for a, b in zip(coordinates[owner.rank], here, strict=True)))
