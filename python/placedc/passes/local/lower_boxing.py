"""The part of `partition` that turns a boxing into slices, exchanges, sums and concatenations."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.dtypes import DType
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.types import integers, shape_of, tensor_type
from placedc.layout import Layout, Shape, Split, Worker, broadcast
from placedc.layout.routes import route
from placedc.layout.transfer import Box, Transfer
from placedc.passes.local.coordinates import Coordinates
from placedc.sizes import Extent, Size, is_static, length, product, span, static
from placedc.sizes.extent import terms_of

MAX_STEPS = 2  # of a route that are not local; each has an exchange id of its own


class Boxing(NamedTuple):
    shape: Shape
    source: Layout
    target: Layout

    @property
    def only_slices(self) -> bool:
        """Whether each rank just cuts its shard further, with the same ops on every rank."""
        if self.source.placement != self.target.placement:
            return False
        sliced = set()
        for old, new in zip(self.source.sbp, self.target.sbp, strict=True):
            if old == broadcast and isinstance(new, Split):
                sliced.add(new.dim)
            elif old != new or (isinstance(old, Split) and old.dim in sliced):
                return False
        return True

    def recipe(self, worker: Worker) -> Hashable:
        """Equal for workers that can share the ops of this boxing, given equal shard shapes."""
        if self.only_slices:
            cuts = Coordinates().cuts(self.target, self.shape, worker.rank) if worker in self.target.placement else ()
            return tuple(length(cut.kept) for cut in cuts)
        return tuple(_duties(transfer, worker, Coordinates()).recipe for transfer in route(*self))


class Duties(NamedTuple):
    """What one worker does in a transfer."""

    sent: tuple[Box, ...]
    grid: tuple[Shape, ...] | None
    pieces_per_cell: tuple[int, ...]
    received: tuple[Shape, ...]
    is_local: bool
    targets: tuple[Worker, ...]
    sources: tuple[Worker, ...]

    @property
    def recipe(self) -> Hashable:
        return self[:-2]


_IDLE = Duties((), None, (), (), True, (), ())


def _duties(transfer: Transfer, worker: Worker, coordinates: Coordinates) -> Duties:
    """Where a piece spans all of the worker's own share, its size is in terms of `coordinates`."""
    duties, shape = _duties_by_worker(transfer).get(worker, _IDLE), transfer.shape
    if is_static(*shape):
        return duties

    def shares(layout: Layout) -> list[tuple[Size, Size]]:
        own, general = layout.local_shape(shape, worker.rank), coordinates.local_shape(layout, shape, worker.rank)
        return list(zip(own, general, strict=True))

    if duties.sent:
        spans = [{span(0, own): span(0, general)} for own, general in shares(transfer.source)]
        duties = duties._replace(sent=tuple(tuple(map(dict.get, spans, box, box)) for box in duties.sent))
    if duties.grid is not None:
        lines = zip(duties.grid, shares(transfer.target), strict=True)
        sizes = [{own: general} if len(line) == 1 else {} for line, (own, general) in lines]
        grid = tuple(tuple(map(new.get, line, line)) for new, line in zip(sizes, duties.grid, strict=True))
        duties = duties._replace(grid=grid, received=tuple(tuple(map(dict.get, sizes, x, x)) for x in duties.received))
    return duties


@lru_cache(maxsize=256)
def _duties_by_worker(transfer: Transfer) -> dict[Worker, Duties]:
    workers = {*transfer.source.placement.workers, *transfer.assemblies}
    sent: dict[Worker, list[tuple[Box, Worker]]] = {worker: [] for worker in workers}
    for piece, worker in transfer.moves():
        sent[piece.owner].append((piece.box, worker))
    parts = {}
    for worker in workers:
        grid, cells = transfer.assemblies.get(worker, (None, ()))
        pieces = [piece for cell in cells for piece in cell]
        targets, sources = tuple(target for _, target in sent[worker]), tuple(piece.owner for piece in pieces)
        received = tuple(tuple(map(length, piece.box)) for piece in pieces)
        boxes, is_local = tuple(box for box, _ in sent[worker]), {*targets, *sources} <= {worker}
        parts[worker] = Duties(boxes, grid, tuple(map(len, cells)), received, is_local, targets, sources)
    return parts


def per_worker(values: Sequence[Size]) -> ir.Value:
    """Of extents, it is their factors that differ from worker to worker."""
    if len(set(values)) == 1:
        return build.constant(values[0], dtypes.INT64)
    if is_static(*values):
        return placed.PerWorkerOp(tensor_type((), dtypes.INT64), list(map(static, values))).result
    terms = []
    for monomial in dict.fromkeys(monomial for value in values for monomial in terms_of(value)):
        factor = per_worker([terms_of(value).get(monomial, 0) for value in values])
        terms.append(build.elementwise("mul", factor, build.constant(product(map(Extent.of, monomial)), dtypes.INT64)))
    return reduce(partial(build.elementwise, "add"), terms)


def lower_boxing(
    boxing: Boxing,
    shard: ir.Value | None,
    dtype: DType,
    coordinates: Coordinates,
    number_of: Callable[[Worker], int],
    first_id: int,
) -> ir.Value | None:
    """The new shard of a class of workers, from the old one. Either is None outside its placement."""
    rank = coordinates.workers[0].rank
    if boxing.only_slices:
        return None if shard is None else _slice_further(boxing, shard, coordinates)
    for step, transfer in enumerate(route(*boxing)):
        parts = [_duties_by_worker(transfer).get(worker, _IDLE) for worker in coordinates.workers]
        part, pieces = _duties(transfer, coordinates.workers[0], coordinates), []
        if shard is not None:
            shard = build.reshape(shard, coordinates.local_shape(transfer.source, transfer.shape, rank))
            pieces = [_cut(shard, box) for box in part.sent]
        if not part.is_local:
            targets = _peers([part.targets for part in parts], number_of)
            sources = _peers([part.sources for part in parts], number_of)
            types = [tensor_type(shape, dtype) for shape in part.received]
            pieces = list(placed.ExchangeOp(types, pieces, first_id + step, targets, sources).received)
        shard = None
        if part.grid is not None:
            assembled = _assemble(transfer, part, iter(pieces), dtype)
            shard = build.respelt(assembled, coordinates.local_shape(transfer.target, transfer.shape, rank))
    return None if shard is None else build.reshape(shard, coordinates.local_shape(boxing.target, boxing.shape, rank))


def _peers(lists: list[tuple[Worker, ...]], number_of: Callable[[Worker], int]) -> ir.Attribute:
    return ir.ArrayAttr.get([integers(map(number_of, peers)) for peers in zip(*lists, strict=True)])


def _cut(shard: ir.Value, box: Box) -> ir.Value:
    for dim, part in enumerate(box):
        shard = build.slice_(shard, dim, part)
    return shard


def _assemble(transfer: Transfer, part: Duties, pieces: Iterator[ir.Value], dtype: DType) -> ir.Value:
    grid, counts = part.grid, iter(part.pieces_per_cell)
    assert grid is not None
    if not math.prod(map(len, grid)):
        return build.full([sum(line) for line in grid], 0, dtype)

    def block(sizes: Shape) -> ir.Value:
        dim = len(sizes)
        if dim < len(grid):
            return build.concat([block((*sizes, size)) for size in grid[dim]], dim)
        terms = [next(pieces) for _ in range(next(counts))]
        if not terms:
            return build.full(sizes, dtypes.identity(transfer.target.combiner or "sum", dtype), dtype)
        return _combine(transfer.source.combiner or "sum", terms, dtype)

    return block(())


def _combine(combiner: str, terms: list[ir.Value], dtype: DType) -> ir.Value:
    """In order. A sum of 16-bit floats is rounded once, as it is on one device."""
    wide = dtypes.accumulator(dtype) if combiner == "sum" and len(terms) > 2 else dtype
    fn, widened = build.COMBINERS[combiner], (build.cast(term, wide) for term in terms)
    return build.cast(reduce(lambda total, term: build.elementwise(fn, total, term), widened), dtype)


def _slice_further(boxing: Boxing, shard: ir.Value, coordinates: Coordinates) -> ir.Value:
    cuts = zip(*(coordinates.cuts(boxing.target, boxing.shape, x.rank) for x in coordinates.workers), strict=True)
    pairs = zip(boxing.source.sbp, boxing.target.sbp, strict=True)
    is_new = [old != new for old, new in pairs if isinstance(new, Split)]
    for each_workers, new in zip(cuts, is_new, strict=True):
        dim, outer, period, kept = each_workers[0]
        if new and length(kept) != period:
            shape = shape_of(shard)
            start = per_worker([cut.kept.start for cut in each_workers])
            shard = build.reshape(shard, build.resized(shape, dim, outer, period))
            shard = build.dynamic_slice(shard, dim + 1, start, length(kept))
            shard = build.reshape(shard, build.resized(shape, dim, outer * length(kept)))
    return shard
