"""Attention for the few queries of a decoding step. They could not repay a copy, so all is read in place."""

import functools

from placedc.codegen import scalars
from placedc.codegen.masks import KeyRange, masked_score
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.ir.index import Index
from placedc.sizes import Size, ceil_div
from placedc.targets.cpu.attention_task import AttentionTask
from placedc.targets.cpu.frame import Frame
from placedc.targets.cpu.tiles import lane_sums

FEW_QUERIES = 3
BLOCK_KEYS = 64


class DirectAttention(AttentionTask):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame, 1, FEW_QUERIES, BLOCK_KEYS)

    def _attend(self, top: Index, start: Index, count: Size, span: KeyRange) -> None:
        nest, zero = self.nest, self._number(0, self.lanes)

        def score(first: Index, keys: list[Index]) -> None:
            with nest.only_if(self._overlaps(span, first, len(keys))):
                score_vector(first, keys)

        def score_vector(first: Index, keys: list[Index]) -> None:
            """A vector of products for each key; transposed, their sum is a score in each lane."""

            def add(depth: Index, sums: Registers) -> Registers:
                query = self._whole(self.query[top * self.depth + depth], depth)
                rows = (self.at(self.op.key, (self.batch, start + key, self.group, depth)) for key in keys)
                return [query.multiply_add(self._whole(x, depth), total) for x, total in zip(rows, sums, strict=True)]

            sums, place = nest.fold_vectors(self.depth, self.lanes, [zero] * len(keys), add), first + self._vector(0)
            self.scores[place] = masked_score(
                lane_sums([*sums, *[zero] * (self.lanes - len(keys))]), self.scores[place]
            )

        def add_values(columns: Index) -> None:
            lanes = columns.lanes

            def value(key: Index) -> Register:
                return self.at(self.op.value, (self.batch, start + key, self.group, columns))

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
