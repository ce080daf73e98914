"""The gradients of attention. The weights are computed again from the saved statistics, a tile at a time:

    slopes = weights * (gradient . value - gradient . result)
    of the query = slopes . key        of the key = slopes' . query        of the value = weights' . gradient

Some blocks own queries, and others own keys and values. Both compute the slopes, and in return every sum is made by one
block in one order: there are no atomics, and the bits are the same in every run.
"""

import functools
from collections.abc import Callable, Sequence

from placedc.codegen.nest import Registers
from placedc.codegen.register import Register
from placedc.codegen.scalars import lane_of
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index
from placedc.sizes import ceil_div
from placedc.targets.cuda.attention_block import AttentionBlock, Stream
from placedc.targets.cuda.attention_spans import Span
from placedc.targets.cuda.warp_products import Dots, Grid, as_grid, flattened


class AttentionGradient(AttentionBlock):
    def generate(self) -> None:
        op, rows, nest = downcast(self.op, placed.AttentionGradientOp), self.tiling.rows, self.nest
        self.gradient, self.saved = op.gradient, list(op.saved)
        # What is not here, such as the gradient of a frozen key, is not computed.
        self.numbers = {downcast(x, placed.AttentionGradientOp).of.value: n for n, x in enumerate(self.ops)}
        key_bands, query_bands = (ceil_div(length, rows) for length in self.tiling.problem.owned)
        # Under a causal mask the first keys and the last queries have the most work, so they start first.
        task, from_last = nest.compute(self.task), nest.compute(Index(self.tiling.tasks - 1) - self.task)
        owns_keys = task < nest.compute(key_bands)
        if key_bands:
            with nest.only_if(owns_keys):
                self._of_keys(nest.bind(task, key_bands) * rows)
        if query_bands:
            with nest.only_if(~owns_keys):
                self._of_queries(nest.bind(from_last, query_bands) * rows)

    def _of_queries(self, top: Index) -> None:
        op, tiling, products = self.op, self.tiling, self.products
        dots = self.own(op.query, top, 0), self.own(self.gradient, top, 1)
        owned, span = self.owned_rows(top, self.queries), self.spans.keys_seen(top, tiling.rows)
        queries = [query for query, _ in owned]
        streams = keys, _ = [self.stream(x, slot, tiling.is_staged) for slot, x in enumerate((op.key, op.value))]
        saved = [self._prepared(self._saved_for(query)) for query in queries]

        def step(is_careful: Register | None, number: Index, sums: Registers) -> Registers:
            def mask(scores: Registers) -> tuple[Registers, Registers]:
                # An open key that is not finite spoils the slopes anyway. A masked one must not spoil slopes x key.
                self.drop_strays(is_careful, keys, number)
                return self.masked(span, number, queries, scores)

            _, slopes = self._slopes(span, number, dots, streams, mask, lambda row, column: saved[row])
            return flattened(products.add_weighted(as_grid(sums, len(owned)), slopes, self.columns(keys, number)))

        def compute(is_careful: Register | None) -> Registers:
            zeros = flattened(products.zeros(tiling.columns(self.depth), products.lanes))
            return self.sweep(span, zeros, functools.partial(self.fetch, streams), functools.partial(step, is_careful))

        def finish(is_careful: Register | None, sums: Registers) -> Registers:
            self.store(self.numbers["query"], owned, as_grid([x * op.scale.value for x in sums], len(owned)))
            return sums

        self.run(compute, _added, finish, may_repeat=bool(len(op.terms)))

    def _of_keys(self, top: Index) -> None:
        op, tiling, products, nest = self.op, self.tiling, self.products, self.nest
        dots = self.own(op.key, top, 0), self.own(op.value, top, 1)
        owned, span = self.owned_rows(top, self.keys), self.spans.queries_seeing(top, tiling.rows, self.lane)
        streams = [self.stream(x, slot, tiling.is_staged) for slot, x in enumerate((op.query, self.gradient))]
        tables = [self.shared(tiling.stages * tiling.step, self.dtype) for _ in range(2 + (self.unit == 1))]
        zeros = [products.zeros(tiling.columns(size), products.lanes) for size in (self.depth, self.width)]

        def halves(sums: Registers) -> list[Grid]:
            count = len(flattened(zeros[0]))
            return [as_grid(half, len(owned)) for half in (sums[:count], sums[count:])]

        def fetch(number: Index, is_wanted: Register) -> Callable[[], None]:
            self.fetch(streams, number, is_wanted)
            lines = [self.thread + first for first in range(0, tiling.step, tiling.threads)]

            def read(line: Index) -> Registers:
                query, _ = self.frame.clamped(number * tiling.step + line, self.queries)
                return nest.updated_if(is_wanted, [self.number(0)] * 3, lambda: self._saved_for(query))

            found = [read(line) for line in lines]

            def complete() -> None:
                for line, numbers in zip(lines, found, strict=True):
                    with nest.only_if(nest.compute(line) < tiling.step):
                        for table, x in zip(tables, self._prepared(numbers), strict=True):
                            table[number % tiling.stages * tiling.step + line] = x

            return complete

        def step(number: Index, carried: Registers) -> Registers:
            @functools.cache
            def saved(column: int) -> Registers:
                stage = self.first_streamed(number % tiling.stages)
                return [
                    table[stage + products.columns(tiling.warp_step, 2)[column] + nest.lanes(2)] for table in tables
                ]

            mask = functools.partial(self.masked, span, number, [key for key, _ in owned], owns_keys=True)
            factors = reversed(self._slopes(span, number, dots, streams, mask, lambda row, column: saved(column)))
            results = [
                products.add_weighted(sums, left, self.columns(stream, number)) if name in self.numbers else sums
                for name, sums, left, stream in zip(("key", "value"), halves(carried), factors, streams, strict=True)
            ]
            return flattened(results[0] + results[1])

        def finish(is_careful: Register | None, sums: Registers) -> Registers:
            for name, scale, half in zip(("key", "value"), (op.scale.value, 1), halves(sums), strict=True):
                if name in self.numbers:
                    self.store(self.numbers[name], owned, [[x * scale for x in row] for row in half])
            return sums

        self.run(lambda _: self.sweep(span, flattened(zeros[0] + zeros[1]), fetch, step), _added, finish, False)

    def _saved_for(self, query: Index) -> Registers:
        row, (statistics, products) = (self.batch, query, self.head), self.saved
        pair = self.emitter.at(statistics, (*row, self.nest.lanes(2))).splat(2)
        return [self.emitter.at(products, (*row, Index())), lane_of(pair, 0), lane_of(pair, 1)]

    def _prepared(self, saved: Registers) -> Registers:
        """What is added to a query's gradients of the weights, and then what is added to its scores, in their unit."""
        mean, peak, log_total = saved
        return [-mean, -peak, -log_total] if self.unit == 1 else [-mean, (peak + log_total) * -self.unit]

    def _slopes(
        self,
        span: Span,
        number: Index,
        dots: Sequence[Dots],
        streams: Sequence[Stream],
        mask: Callable[[Registers], tuple[Registers, Registers]],
        saved: Callable[[int, int], Registers],
    ) -> tuple[Grid, Grid]:
        """The weights of a tile, and the gradients of its scores."""
        zeros, scale = self.products.zeros(self.tiling.warp_step, 2), self.op.scale.value * self.unit
        rows, count = len(zeros), len(flattened(zeros))
        addends = (saved(row, column) for row in range(rows) for column in range(count // rows))
        means, *shifts = ([x.splat(2) for x in each] for each in zip(*addends, strict=True))
        scores = flattened(dots[0](self.whole(streams[0], number), zeros))
        centred = flattened(dots[1](self.whole(streams[1], number), as_grid(means, rows)))
        if self.unit == 1:
            scores = [dot * scale for dot in scores]
        else:  # the mask adds nothing, so the shift can come first, in the same instruction
            scores = [dot.multiply_add(scale, shift) for dot, shift in zip(scores, shifts.pop(), strict=True)]

        def mask_both(values: Registers) -> Registers:
            masked, opens = mask(values[:count])
            return [*masked, *(is_open.select(x, 0) for is_open, x in zip(opens, values[count:], strict=True))]

        values = self.unless_unmasked(span, number, scores + centred, mask_both)
        weights = [self.power(x) for x in functools.reduce(_added, shifts, values[:count])]
        slopes = [weight * x for weight, x in zip(weights, values[count:], strict=True)]
        return as_grid(weights, rows), as_grid(slopes, rows)


def _added(first: Registers, second: Registers) -> Registers:
    return [x + y for x, y in zip(first, second, strict=True)]
