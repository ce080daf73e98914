"""Attention with many queries: a block owns some of one head's, and takes tiles of keys with an online softmax."""

import functools
import math

from mlir.dialects import llvm
from mlir.dialects import math as functions

from placedc.codegen.masks import bias_at, is_open
from placedc.codegen.nest import Registers
from placedc.codegen.register import Register, aligned
from placedc.codegen.scalars import combine_lanes
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.index import Index, flatten
from placedc.ir.kernels import stored_values
from placedc.ir.types import shape_of
from placedc.sizes import upper
from placedc.targets.cuda.attention_block import AttentionBlock
from placedc.targets.cuda.attention_operands import is_stray
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.team import butterfly
from placedc.targets.cuda.warp_products import ROW_THREADS, as_grid, flattened

MIN_QUERIES = 4


def suits_tiles(kernel: placed.KernelOp) -> bool:
    """Only this form gives an attention's statistics."""
    ops = [defining_op(value) for value in stored_values(kernel)]
    return not all(isinstance(op, placed.AttentionOp) and upper(shape_of(op.query)[1]) < MIN_QUERIES for op in ops)


class TiledAttention(AttentionBlock):
    """Its state is, for each of a thread's queries: the greatest score, the sum of the weights, the weighted values."""

    def generate(self) -> None:
        op, tiling = self.op, self.tiling
        top = (Index(tiling.tasks - 1) - self.task) * tiling.rows  # under a causal mask, the last see the most keys
        self.dots = self.own(op.query, top)
        self.owned, self.span = self.owned_rows(top, self.queries), self.spans.keys_seen(top, tiling.rows)
        self.values = self.stream(op.value, -1, is_whole=False)
        self.key_tiles = [self.stream(op.key, 0, is_whole=True)] if tiling.is_staged else []
        self.run(self._all_tiles, self._merge, self._finish, may_repeat=bool(len(op.terms)))

    def _all_tiles(self, is_careful: Register | None) -> Registers:
        zeros = self.products.zeros(self.tiling.columns(self.width), self.products.lanes)
        initial = flattened([[self.number(-math.inf), self.number(0), *row] for row in zeros])
        fetch = functools.partial(self.fetch, [*self.key_tiles, self.values])
        return self.sweep(self.span, initial, fetch, functools.partial(self._attend, is_careful))

    def _attend(self, is_careful: Register | None, number: Index, state: Registers) -> Registers:
        def mask(scores: Registers) -> Registers:
            self.drop_strays(is_careful, self.values, number)
            return self.masked(self.span, number, [query for query, _ in self.owned], scores)[0]

        keys = self.whole(self.key_tiles[0] if self.key_tiles else self.rows_of(self.op.key), number)
        dots = self.dots(keys, self.products.zeros(self.tiling.warp_step, 2))
        scaled = [dot * (self.op.scale.value * self.unit) for dot in flattened(dots)]
        scores = as_grid(self.unless_unmasked(self.span, number, scaled, mask), len(self.owned))
        heads, weights, outputs = [], [], []
        for row, (old_peak, total, *sums) in zip(scores, as_grid(state, len(scores)), strict=True):
            own_peak = _greater(old_peak, combine_lanes(functools.reduce(_greater, row), _greater))
            peak = butterfly(own_peak, _greater, ROW_THREADS)
            shift = _finite(peak)
            scale, shares = self.power(old_peak - shift), [self.power(score - shift) for score in row]
            added = combine_lanes(functools.reduce(Register.__add__, shares), Register.__add__)
            heads.append([peak, total.multiply_add(scale, added)])
            weights.append(shares)
            outputs.append([x * scale for x in sums])
        outputs = self.products.add_weighted(outputs, weights, self.columns(self.values, number))
        return flattened([head + sums for head, sums in zip(heads, outputs, strict=True)])

    def _merge(self, first: Registers, second: Registers) -> Registers:
        rows, merged = len(self.owned), list[Register]()
        for (peak, *sums), (other_peak, *others) in zip(as_grid(first, rows), as_grid(second, rows), strict=True):
            both = _greater(peak, other_peak)
            scale, other_scale = (self.power(x - _finite(both)) for x in (peak, other_peak))
            merged += [both, *(x.multiply_add(scale, y * other_scale) for x, y in zip(sums, others, strict=True))]
        return merged

    def _finish(self, is_careful: Register | None, state: Registers) -> Registers:
        rows = as_grid(state, len(self.owned))
        totals = [butterfly(total, Register.__add__, ROW_THREADS) for _, total, *_ in rows]
        # A query that may look nowhere has no weight at all, and gives zeros.
        totals = [total.compare("eq", 0).select(1, total) for total in totals]
        scales = [self.number(1) / total for total in totals]
        outputs: Registers = [x * scale for row, scale in zip(rows, scales, strict=True) for x in row[2:]]
        if is_careful is not None:
            outputs = self.nest.updated_if(is_careful, outputs, functools.partial(self._add_strays, outputs))
        for number, op in enumerate(self.ops):
            if isinstance(op, placed.AttentionOp):
                self.store(number, self.owned, as_grid(outputs, len(rows)))
            else:
                self._store_statistics(number, [row[0] for row in rows], totals)
        return outputs

    def _store_statistics(self, number: int, peaks: Registers, totals: Registers) -> None:
        nest, shape = self.nest, shape_of(self.ops[number].result)
        is_first = nest.compute(self.products.member + self.part) < 1
        for (query, is_real), peak, total in zip(self.owned, peaks, totals, strict=True):
            pair = from_lanes([_finite(peak) * (1 / self.unit), Register(functions.log(total.value))])
            with nest.only_if(is_real & is_first):
                self.frame.results[number][flatten((self.batch, query, self.head, nest.lanes(2)), shape)] = pair

    def _add_strays(self, outputs: Registers) -> Registers:
        """Adds the infinities and NaNs among the values, which no weight changes, to the queries that may see them."""

        def add(key: Index, outputs: Registers) -> Registers:
            values = [self.values.rows.read(key, x, self.products.lanes) for x in self.result_columns(self.width)]
            results: list[Register] = []
            for (query, _), row in zip(self.owned, as_grid(outputs, len(self.owned)), strict=True):
                sees = is_open(bias_at(self.emitter, self.op, (self.batch, self.head, query, key)))
                results += ((sees & is_stray(x)).select(old + x, old) for x, old in zip(values, row, strict=True))
            return results

        return self.nest.fold(self.keys, outputs, add, *self.span.visited)


def _greater(a: Register, b: Register) -> Register:
    """A NaN is ignored here, and spreads through the weights."""
    return Register(llvm.intr_maxnum(*aligned(a, b)))


def _finite(peak: Register) -> Register:
    """What is taken from the scores. While all are masked, any number gives them no weight."""
    return peak.compare("eq", -math.inf).select(0, peak)
