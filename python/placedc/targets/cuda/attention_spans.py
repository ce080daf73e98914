"""Which streamed rows a block of tiled attention must visit, and in which of them it need not compute the mask."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from placedc.codegen.emitter import Emitter
from placedc.codegen.masks import KeyRange, key_range, unmasked_range
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, integer_type, long
from placedc.ir.index import Index
from placedc.ir.masks import BAND, Masked, mask_shape
from placedc.sizes import Size, ceil_div
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import WARP
from placedc.targets.cuda.team import Combine, butterfly

_LEAST, _MOST = Register.at_most, Register.at_least


class Span(NamedTuple):
    length: Size
    visited: KeyRange
    unmasked: KeyRange  # for all the rows that the block owns


@dataclass(frozen=True)
class Spans:
    """Of one head."""

    frame: Frame
    emitter: Emitter
    op: Masked
    batch: Index
    head: Index

    def keys_seen(self, top: Index, rows: int) -> Span:
        """By these queries."""
        *_, queries, keys = mask_shape(self.op)
        bands = [self.frame.clamped(top + down, queries)[0] for down in range(0, rows, BAND)]
        visited = map(functools.reduce, (_LEAST, _MOST), zip(*map(self._visited, bands), strict=True))
        unmasked = map(functools.reduce, (_MOST, _LEAST), zip(*map(self._unmasked, bands), strict=True))
        return Span(keys, KeyRange(*visited), KeyRange(*unmasked))

    def queries_seeing(self, top: Index, rows: int, lane: Index) -> Span:
        """These keys. Each warp looks through the ranges of all bands of queries."""
        nest, (*_, queries, keys) = self.frame.nest, mask_shape(self.op)
        bands, end = ceil_div(queries, BAND), nest.compute(queries)
        if self.op.key_ranges is None:
            return Span(queries, KeyRange(long(0), end), KeyRange(long(0), long(0) if len(self.op.terms) else end))
        start, stop = nest.compute(top), nest.compute(top + rows).at_most(nest.compute(keys))

        def sees(query: Index) -> Register:
            visited = self._visited(query)
            return (visited.start < stop) & (visited.stop > start)

        def sees_all(query: Index) -> Register:
            unmasked = self._unmasked(query)
            return (unmasked.start <= start) & (unmasked.stop >= stop)

        def extreme(combine: Combine, otherwise: Register, holds: Callable[[Index], Register]) -> Register:
            """Among the first queries of the bands of which something holds."""

            def look(step: Index, found: Registers) -> Registers:
                query = self.frame.clamped(step * WARP + lane, bands)[0] * BAND
                return [combine(found[0], holds(query).select(nest.compute(query), otherwise))]

            (found,) = nest.fold(ceil_div(bands, WARP), [otherwise], look)
            return butterfly(found.resize(integer_type(32)), combine, WARP).resize(integer_type())

        visited = KeyRange(extreme(_LEAST, end, sees), (extreme(_MOST, long(-BAND), sees) + BAND).at_most(end))
        first = extreme(_LEAST, end, sees_all)
        last = extreme(_LEAST, end, lambda query: (nest.compute(query) > first) & ~sees_all(query))
        return Span(queries, visited, KeyRange(first, last))

    def _visited(self, query: Index) -> KeyRange:
        return key_range(self.emitter, self.op, self.batch, self.head, query)

    def _unmasked(self, query: Index) -> KeyRange:
        return unmasked_range(self.emitter, self.op, self.batch, self.head, query)
