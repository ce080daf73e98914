"""The part of `partition` that lets workers share a function although their shards' sizes vary and differ.

Of n rows on 4 ranks, a rank with k others after it holds (n + k) // 4. So k is a symbol too, which each worker sets
from a table.
"""

from collections.abc import Sequence

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.types import tensor_type
from placedc.layout import Layout, Placement, Shape, Split, Worker
from placedc.layout.layout import Cut
from placedc.sizes import Extent, Size, is_static, symbol


class Coordinates:
    """Of some workers on each mesh, as extents. Without workers, those of any worker at all."""

    def __init__(self, workers: Sequence[Worker] = ()) -> None:
        self.workers = workers
        self._symbols: dict[tuple[int, ...], Size] = {}  # by their value for each worker

    def cuts(self, layout: Layout, shape: Shape, rank: int) -> list[Cut]:
        return list(layout.cuts(shape, rank, self._on(layout, shape)))

    def local_shape(self, layout: Layout, shape: Shape, rank: int) -> Shape:
        return layout.local_shape(shape, rank, self._on(layout, shape))

    def set_symbols(self) -> None:
        for values, size in self._symbols.items():
            if isinstance(size, Extent):
                build.set_size(size, placed.PerWorkerOp(tensor_type((), dtypes.INT64), list(values)).result)

    def _on(self, layout: Layout, shape: Shape) -> Shape | None:
        if is_static(*(shape[sbp.dim] for sbp in layout.sbp if isinstance(sbp, Split))):
            return None
        placement = layout.placement
        return tuple(ranks - 1 - self._ranks_after(placement, axis) for axis, ranks in enumerate(placement.mesh))

    def _ranks_after(self, placement: Placement, axis: int) -> Size:
        last = placement.mesh[axis] - 1
        if not self.workers:
            return symbol(f"placedc_axis{axis}", 0, last)
        values = tuple(last - placement.coordinates[worker.rank][axis] for worker in self.workers)
        new = symbol(f"placedc_after{len(self._symbols)}", min(values), max(values))
        return self._symbols.setdefault(values, new)
