"""Attention for the few queries of a decoding step. They could not repay a copy, so all is read in place.

Memory sets the pace. So a thread takes all its heads of one group through each block of keys while that is in the
cache, and fetches the next block meanwhile.
"""

import functools

from mlir import ir

from placedc.codegen import scalars
from placedc.codegen.masks import KeyRange, masked_score
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.ir.index import Index, unflatten
from placedc.sizes import Size, ceil_div, upper
from placedc.targets.cpu.attention_task import AttentionTask
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import lane_sums

FEW_QUERIES = 3
BLOCK_KEYS = 64


class DirectAttention(AttentionTask):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, BLOCK_KEYS)

    def emit(self) -> None:
        grid, rows = (self.batches, self.groups), self.heads // self.groups * self.queries
        with self.frame.each_row(self.batches * self.groups, rows, self.cost) as (number, first, end):
            (self.batch, self.group), self.first, self.height = unflatten(number, grid), first, end - first
            self._emit_task(band=1)

    def _row_counts(self) -> tuple[int, int]:
        return 1, upper(self.heads // self.groups) * min(upper(self.queries), FEW_QUERIES)

    def _row_at(self, row: Index) -> tuple[Index, Index]:
        nest, heads = self.nest, self.heads // self.groups
        if heads * self.queries == 1:
            return self.group, Index()
        head, query = unflatten(nest.bind(self.first + nest.compute(row), heads * self.queries), (heads, self.queries))
        return self.group * heads + head, query

    def _prefetch(self, operand: ir.Value, row: Index, start: Index, count: int) -> None:
        """This row's share of the next block's counterparts of `count` keys."""
        nest = self.nest
        share = (self.height + (count - 1)) / self.height
        first = nest.compute(row) * share
        with nest.loop(count, first, (first + share).at_most(count)) as key:
            self.frame.emitter.prefetch_row(operand, (self.batch, start + self.block_keys + key, self.group))

    def _attend(self, top: Index, start: Index, count: Size, span: KeyRange) -> None:
        nest, zero = self.nest, self._number(0, self.lanes)

        def score(first: Index, keys: list[Index]) -> None:
            with nest.only_if(self._overlaps(span, first, len(keys))):
                score_vector(first, keys)

        def score_vector(first: Index, keys: list[Index]) -> None:
            """A vector of products for each key; transposed, their sum is a score in each lane."""

            def add(steps: Index, sums: Registers) -> Registers:
                query = self.query[top * self.steps + steps]
                query = query if self.in_pairs else self._whole(query, steps)
                rows = (self._factors(self.op.key, (self.batch, start + key, self.group), steps) for key in keys)
                return [self.multiply_add(query, row, total) for row, total in zip(rows, sums, strict=True)]

            for operand in (self.op.key, self.op.value):
                self._prefetch(operand, top, start + first, self.lanes)
            sums, place = nest.fold_vectors(self.steps, self.lanes, [zero] * len(keys), add), first + self._vector(0)
            dots = lane_sums([*sums, *[zero] * (self.lanes - len(keys))])
            self.scores[place] = masked_score(self._score(dots), self.scores[place])

        def add_values(columns: Index) -> None:
            lanes = columns.lanes

            def value(key: Index) -> Register:
                return self._value_at(start + key, columns)

            def add(key: Index, total: Registers) -> Registers:
                return [self.scores[key].multiply_add(value(key), total[0])]

            (quick,) = nest.fold(count, [self._number(0, lanes)], add, span.start, span.stop)
            total = quick
            if self.is_masked:
                has_nan = scalars.any_lane(quick.compare("ne", quick))
                slow = functools.partial(self._sum_open, top, Index(), start, count, value, lanes)
                total = nest.either(has_nan, quick.element, lanes, slow, lambda: quick)
            place = top * self.padded_width + columns
            self.output[place] = self.output[place] + total

        self._in_strips(count, score)
        self._softmax(Index(), top, ceil_div(count, self.lanes))
        nest.sweep(self.width, 4 * self.lanes, add_values, self.lanes)
