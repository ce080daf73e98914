"""The emitter for CPUs: whole vectors at the ends of rows, and the C library's vector functions."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from mlir import ir
from mlir.dialects import arith, func, vector

from placedc import dtypes
from placedc.arrays import round_up
from placedc.codegen import elements, scalars
from placedc.codegen.buffer import Buffer, as_index
from placedc.codegen.emitter import Emitter, Reduction
from placedc.codegen.nest import Nest, Registers
from placedc.codegen.register import Register, bits_of, integer_type
from placedc.ir.access import view_chain
from placedc.ir.index import Index, Position
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, is_static, lower, static, upper
from placedc.targets.cpu.target import CACHE_LINE, CpuTarget

# What glibc's libmvec has had from its start. f32 exp is quicker as our own polynomial, and f64 pow misses 10 ** -5.
_VECTOR_MATH: dict[int, tuple[str, ...]] = {32: ("log", "sin", "cos", "pow"), 64: ("log", "sin", "cos", "exp")}
_VECTOR_MATH_ULPS = 4
# A round number, such as 1 or 0.5, has no more bits of fraction than this.
_ROUND_BITS = 3


class CpuEmitter(Emitter):
    def __init__(self, nest: Nest, buffers: dict[ir.Value, Buffer], target: CpuTarget, module: ir.Operation) -> None:
        self.machine_width = target.lanes(dtypes.FLOAT32)
        super().__init__(nest, buffers, self.machine_width)
        self._target, self._module = target, module

    def prefetch_row(self, value: ir.Value, outer: Position) -> None:
        """The last dimension at this position, which may be out of range, if it is a view of memory."""
        chain = view_chain(value)
        if chain.source in self.buffers:
            for column in range(0, lower(shape_of(value)[-1]), CACHE_LINE // dtype_of(value).itemsize):
                self.buffers[chain.source].prefetch(self.nest.compute(chain.offset((*outer, Index(column)))))

    def padded(self, x: Register, at: Index, lanes: int, filler: Register) -> Register:
        """`x`, which was computed at the vector `at`, with `filler` in its dead lanes and up to `lanes`."""
        x, live = x.splat(at.lanes or 1), self.nest.live_lanes(at)
        x = live.select(x, filler) if live else x
        return (
            x if x.lanes == lanes else x.shuffle(filler.splat(x.lanes), [min(lane, x.lanes) for lane in range(lanes)])
        )

    def within_part(self, index: Index, size: Size) -> Index:
        """A branch has shown that a scalar is in range. Without that knowledge, each reshape would divide it."""
        is_plain = not index.lanes and list(index.terms.values()) == [1]
        return self.nest.bind(self.nest.compute(index), size) if is_plain and not index.is_within(size) else index

    def last_vector(self, size: int) -> Index:
        """One that covers what the full vectors of a row leave. Parts of a machine vector take many instructions."""
        rest = size % self.width
        lanes = next(
            (n for n in (round_up(rest, self.machine_width), 1 << (rest - 1).bit_length()) if rest <= n <= size), rest
        )
        return self.nest.lanes(lanes) + (size - lanes)

    def reduce_across_lanes(self, reduction: Reduction, size: Size, term: Callable[[Index], Register]) -> Register:
        nest, width, step = self.nest, self.width, self.machine_width
        if is_static(size) and size < step:
            return super().reduce_across_lanes(reduction, size, term)

        def add_live(vector: Index, carried: Registers) -> Registers:
            return [reduction.combine(carried[0], self.padded(term(vector), vector, step, reduction.identity(0)))]

        totals: list[Register] = []
        if upper(size) >= width:
            totals.append(reduction.loop(size // width, width, lambda i: term(i * width + nest.lanes(width))))
        if is_static(size):
            totals += self._reduce_rest(reduction, static(size), term)
        elif size % width:
            totals += nest.fold_rest(size, width, [reduction.identity(step)], add_live, step)
        total, *others = (x.shuffle(x, range(i, i + step)) for x in totals for i in range(0, x.lanes, step))
        for other in others:
            total = reduction.combine(total, other)
        return scalars.combine_lanes(total, reduction.combine)

    def _reduce_rest(self, reduction: Reduction, size: int, term: Callable[[Index], Register]) -> Iterator[Register]:
        """The terms after the last whole vector of `width`, in whole machine vectors."""
        nest, step, rest = self.nest, self.machine_width, size % self.width
        if lanes := rest - rest % step:
            yield term(nest.lanes(lanes) + (size - rest)).splat(lanes)
        if rest % step:  # the last whole vector, less the lanes that have been counted
            lane = nest.lanes(step)
            is_new = nest.compute(lane) >= step - rest % step
            yield is_new.select(term(lane + (size - step)), reduction.identity(step))

    def apply(self, fn: str, operands: Sequence[Register], source: dtypes.DType, target: dtypes.DType) -> Register:
        if not (self._target.vector_abi and fn in _VECTOR_MATH.get(bits_of(operands[0].element), ())):
            return super().apply(fn, operands, source, target)
        # Even a scalar goes through the vector function, so that a value's bits do not depend on a kernel's shape.
        lanes, step = max(x.lanes for x in operands), self._target.lanes(source)
        vectors = [x.splat(lanes or 1) for x in operands]
        result = None
        for start in range(0, lanes or 1, step):
            picks = [min(lane, (lanes or 1) - 1) for lane in range(start, start + step)]
            part = self._call(fn, [x.shuffle(x, picks) for x in vectors])
            result = result.shuffle(part, range(start + step)) if result else part
        assert result
        result = result.shuffle(result, range(lanes or 1))
        if fn in ("sin", "cos"):
            result = self._exact_near_round_numbers(fn, vectors[0], result, dtypes.accumulator(source))
        return elements.rounded(result.splat(lanes), target)

    def _exact_near_round_numbers(self, fn: str, x: Register, estimate: Register, dtype: dtypes.DType) -> Register:
        """libmvec may put sin(pi / 2) an ulp below 1. The few lanes that just miss such a number ask libm."""
        nest, bits = self.nest, estimate.convert(arith.bitcast, integer_type(bits_of(estimate.element)))
        low_bits = (1 << (np.finfo(dtype).nmant - _ROUND_BITS)) - 1
        is_near = ((bits + _VECTOR_MATH_ULPS) & low_bits) <= 2 * _VECTOR_MATH_ULPS
        misses = is_near & (bits & low_bits).compare("ne", 0)

        def redo(lane: Index, carried: Registers) -> Registers:
            is_this = nest.compute(nest.lanes(x.lanes)).compare("eq", nest.compute(lane))

            def exact() -> Register:
                argument = Register(
                    vector.extract(x.value, [as_index(nest.compute(lane))], [ir.ShapedType.get_dynamic_size()])
                )
                return is_this.select(scalars.apply(fn, [argument], dtype, dtype), carried[0])

            return [nest.either(scalars.any_lane(is_this & misses), x.element, x.lanes, exact, lambda: carried[0])]

        def redo_all() -> Register:
            return nest.fold(x.lanes, [estimate], redo)[0]

        return nest.either(scalars.any_lane(misses), x.element, x.lanes, redo_all, lambda: estimate)

    def _call(self, fn: str, operands: Sequence[Register]) -> Register:
        """Names follow the x86-64 vector function ABI."""
        first, types = operands[0], [x.type for x in operands]
        suffix = "f" if bits_of(first.element) == 32 else ""
        name = f"_ZGV{self._target.vector_abi}N{first.lanes}{'v' * len(operands)}_{fn}{suffix}"
        if name not in ir.SymbolTable(self._module):
            with ir.InsertionPoint.at_block_begin(self._module.regions[0].blocks[0]):
                func.FuncOp(name, (types, [first.type]), visibility="private")
        return Register(func.CallOp([first.type], name, [x.value for x in operands]).result)
