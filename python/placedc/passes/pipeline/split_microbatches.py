"""Run the program on slices of the batch, one after another.

Before:  %y = exp %x : tensor<7x4>;  %s = reduce sum %y over [0]
After:   %y0 = exp %x0 : tensor<4x4>;  %s0 = reduce sum %y0
         %y1 = exp %x1 : tensor<3x4>;  %s1 = reduce sum %y1;  %s = add %s0, %s1

Microbatches are one more mesh axis, laid out in time, so the SBP rules say which ops can take pieces, and uneven
pieces are exact. Partial results accumulate. An op that couples the rows of a batch gets the pieces joined again: it
is computed correctly, but nothing after it can start before everything ahead of it has finished.

A batch whose size varies has as many microbatches in every call. In a small call, the last ones are empty.
"""

from functools import lru_cache
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.errors import CompileError
from placedc.ir import build
from placedc.ir.attributes import MICROBATCHES
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.factors import Signature, exact_choice
from placedc.ir.functions import arguments_of, body_ops, functions, terminator
from placedc.ir.loops import LOOP_OPS
from placedc.ir.rewrite import before, copy_op, drop_dead_ops
from placedc.ir.rules import before_broadcast, factors_of, rule
from placedc.ir.shrink import shrunk_copy
from placedc.ir.stages import set_microbatch
from placedc.ir.types import dtype_of, integer, sbp_from, set_where, shape_of, tensor_type, to_attribute, where_of
from placedc.layout import Layout, Partial, Placement, Sbp, Shape, Split
from placedc.passes.options import Options
from placedc.sizes import length, span, upper


class Pieces(NamedTuple):
    split: Split
    values: list[ir.Value]


def split_microbatches(module: ir.Module, options: Options) -> None:
    for function in functions(module) if options.microbatches > 1 else ():
        ports = arguments_of(function)
        inputs = {value: port.sbp for value, port in ports if port.role == "input" and shape_of(value)}
        if not inputs:
            raise CompileError(
                f"microbatches are pieces of dimension 0 of the inputs, and `{function.name.value}` has none"
            )
        # Inputs of another length, such as a table that all rows share, stay whole.
        batch = shape_of(next(iter(inputs)))[0]
        if upper(batch) > 1:
            batched = {value: sbp for value, sbp in inputs.items() if shape_of(value)[0] == batch}
            _Splitter(min(options.microbatches, upper(batch))).run(function, batched)


class _Splitter:
    def __init__(self, count: int) -> None:
        self.count, self.time = count, Placement("cpu", (count,), tuple(range(count)))
        self.pieces: dict[ir.Value, Pieces] = {}
        self.wholes: dict[ir.Value, ir.Value] = {}  # that stand in for the results of ops that were split
        self.random: set[ir.Value] = set()  # made from random bits alone, as a dropout mask is
        self.drawn: dict[tuple[ir.Value, Sbp], list[ir.Value]] = {}

    def run(self, function: func.FuncOp, inputs: dict[ir.Value, tuple[Sbp, ...] | None]) -> None:
        ops = [*body_ops(function), terminator(function)]
        with before(ops[0]):
            for value, sbp in inputs.items():
                pieces = enumerate(self._cut(value, Split(0)))
                self.pieces[value] = Pieces(Split(0), [self._shared_out(x, sbp, number) for number, x in pieces])
                self.wholes[value] = value
        split = []
        for op in ops:
            with before(op):
                if signature := self._signature(op):
                    self._repeat(op, signature)
                    split.append(op)
                else:
                    for position, operand in enumerate(op.operands):
                        op.operands[position] = self._whole(operand)
                    if self._is_random(op):
                        self.random.add(op.result)
        for op in reversed(split):
            op.operation.erase()
        drop_dead_ops(function)
        function.attributes[MICROBATCHES] = integer(self.count)

    def _is_random(self, op: ir.OpView) -> bool:
        if not isinstance(op, placed.ElementwiseOp):
            return False
        others = (producer(operand) for operand in op.inputs if operand not in self.random)
        is_derived = not self.random.isdisjoint(op.inputs) and all(isinstance(x, placed.BroadcastOp) for x in others)
        return op.fn.value == "random" or is_derived

    def _signature(self, op: ir.OpView) -> Signature | None:
        """One that takes an operand in the pieces that it has, if there is any."""
        split = [(position, self.pieces[x].split) for position, x in enumerate(op.operands) if x in self.pieces]
        asked = sbp_from(op.sbp) if isinstance(op, placed.ToGlobalOp) and op.sbp is not None else ()
        if not split or op not in rule or isinstance(op, LOOP_OPS) or not _is_plain(asked):
            return None
        factors = factors_of(op)
        choices = (exact_choice(factors.operands[position], sbp) for position, sbp in split)
        # Indices would have to be shifted for a piece of the dimension that they look up.
        return next((factors.splitting(choice) for choice in choices if choice and not choice.factor.contiguous), None)

    def _repeat(self, op: ir.OpView, signature: Signature) -> None:
        operands = [self._as(operand, sbp) for operand, sbp in zip(op.operands, signature.operands, strict=True)]
        results: list[ir.Value] = []
        # Terms of 16 bits could overflow, and their total would soon stop growing.
        is_widened = isinstance(signature.result, Partial) and isinstance(op, placed.MatmulOp | placed.GroupedOuterOp)
        for number, pieces in enumerate(zip(*operands, strict=True)):
            copy = shrunk_copy(op, pieces, [self._type(result, signature.result, number) for result in op.results])
            if is_widened:
                copy.result.set_type(build.retyped(copy.result, dtypes.accumulator(dtype_of(op.result))))
            set_microbatch(copy, number)
            results += copy.results
        if isinstance(signature.result, Split):
            self.pieces[op.result] = Pieces(signature.result, results)
        elif isinstance(signature.result, Partial):
            total = results[0]
            for number, term in enumerate(results[1:], 1):
                total = build.elementwise(build.COMBINERS[signature.result.combiner], total, term)
                self._adopt(total, op.result, number)
            self.wholes[op.result] = self._adopt(build.cast(total, dtype_of(op.result)), op.result, self.count - 1)

    def _type(self, value: ir.Value, sbp: Sbp, number: int) -> ir.Type:
        return tensor_type(_piece_shape(self.time, sbp, shape_of(value), number), dtype_of(value), where_of(value))

    def _as(self, value: ir.Value, sbp: Sbp) -> list[ir.Value]:
        if not isinstance(sbp, Split):
            return [self._whole(value)] * self.count
        if value in self.pieces and self.pieces[value].split == sbp:
            return self.pieces[value].values
        if value in self.random:  # drawn piece by piece, so that the whole is never stored
            if (value, sbp) not in self.drawn:
                self.drawn[value, sbp] = self._copies(
                    value, [self._as(x, sbp) for x in defining_op(value).operands], sbp
                )
            return self.drawn[value, sbp]
        if value not in self.pieces and isinstance(op := producer(value), placed.BroadcastOp):
            return self._copies(value, [self._as(op.input, before_broadcast(op, sbp))], sbp)
        return self._cut(self._whole(value), sbp)

    def _copies(self, value: ir.Value, operands: list[list[ir.Value]], sbp: Sbp) -> list[ir.Value]:
        """The pieces of `value`, from its op on the pieces of each operand."""
        pieces = enumerate(zip(*operands, strict=True))
        copies = [copy_op(defining_op(value), sources, [self._type(value, sbp, number)]) for number, sources in pieces]
        for number, copy in enumerate(copies):
            set_microbatch(copy, number)
        return [copy.result for copy in copies]

    def _cut(self, whole: ir.Value, split: Split) -> list[ir.Value]:
        shape, pieces = shape_of(whole), []
        for number in range(self.count):
            ((dim, outer, period, kept),) = Layout(self.time, (split,)).cuts(shape, number)
            exposed = (outer, period) if outer != 1 else (period,)
            piece = build.slice_(build.reshape(whole, build.resized(shape, dim, *exposed)), dim + (outer != 1), kept)
            pieces.append(
                self._adopt(build.reshape(piece, build.resized(shape, dim, outer * length(kept))), whole, number)
            )
        return pieces

    def _whole(self, value: ir.Value) -> ir.Value:
        if value in self.pieces and value not in self.wholes:
            split, pieces = self.pieces[value]
            dim, outer = split.dim, split.outer
            if outer != 1:
                pieces = [
                    build.reshape(x, build.resized(shape_of(x), dim, outer, shape_of(x)[dim] // outer)) for x in pieces
                ]
            along = dim + (outer != 1)
            joined = build.slice_(build.concat(pieces, along), along, span(0, shape_of(value)[dim] // outer))
            self.wholes[value] = self._adopt(build.reshape(joined, shape_of(value)), value, None)
        return self.wholes.get(value, value)

    def _shared_out(self, piece: ir.Value, sbp: tuple[Sbp, ...] | None, number: int) -> ir.Value:
        """Each piece of an input is shared out over the mesh as the whole was."""
        if sbp is None or not _is_plain(sbp):
            return piece
        unplaced = tensor_type(shape_of(piece), dtype_of(piece))
        return self._adopt(placed.ToGlobalOp(unplaced, piece, sbp=to_attribute(sbp)).result, piece, number)

    def _adopt(self, value: ir.Value, original: ir.Value, number: int | None) -> ir.Value:
        """Gives the new ops that end in `value` the placement of `original`, and a microbatch."""
        if where_of(value) is None:
            op = defining_op(value)
            for operand in op.operands:
                self._adopt(operand, original, number)
            set_where(value, where_of(original))
            if number is not None:
                set_microbatch(op, number)
        return value


@lru_cache(maxsize=4096)
def _piece_shape(time: Placement, sbp: Sbp, shape: Shape, number: int) -> Shape:
    return Layout(time, (sbp,)).local_shape(shape, number)


def _is_plain(axes: tuple[Sbp, ...]) -> bool:
    """An outer or a unit that divides the whole may not divide a piece."""
    return all(sbp == Split(sbp.dim) for sbp in axes if isinstance(sbp, Split))
