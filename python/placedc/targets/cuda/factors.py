"""Where the elements of a matmul's operands lie, through any views and any padding with zeros.

That is all that an implicit GEMM needs: a convolution's patches are windows of a padded image.
"""

from typing import Literal, NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.codegen.emitter import sign_test
from placedc.ir.access import concat_parts, moved, view_chain, views_from_memory
from placedc.ir.build import constant_value, defining_op, is_cast, producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, Variable, flatten, unflatten
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, length, product
from placedc.targets.cuda.quantized_runs import QuantizedRuns, quantized_runs
from placedc.targets.cuda.target import VECTOR_BYTES

Direction = Literal["depth", "lines"]


class Address(NamedTuple):
    """An element is at `offset` in `source`, unless an index is outside its limit. Then it is zero."""

    source: ir.Value
    offset: Index
    limits: list[tuple[Index, Size]]


class Factor(NamedTuple):
    """An operand as batches of lines that run along the depth: the left one's rows, or the right one's columns."""

    value: ir.Value
    batch_dims: int
    is_left: bool

    @property
    def depth(self) -> Size:
        return shape_of(self.value)[-1 if self.is_left else -2]

    @property
    def lines(self) -> Size:
        return product(self._line_shape)

    @property
    def _line_shape(self) -> tuple[Size, ...]:
        return shape_of(self.value)[self.batch_dims : -1] if self.is_left else shape_of(self.value)[-1:]

    @property
    def narrow(self) -> ir.Value:
        return defining_op(self.value).operands[0] if self.runs else narrow_form(self.value)

    @property
    def runs(self) -> QuantizedRuns | None:
        """If the right operand is cast from blocks along its depth."""
        op = producer(self.value)
        return quantized_runs(op.inputs[0], self.batch_dims) if is_cast(op) and not self.is_left else None

    @property
    def lanes(self) -> int:
        """The elements in one copy."""
        return VECTOR_BYTES // dtype_of(self.narrow).itemsize

    @property
    def has_windows(self) -> bool:
        return has_windows(self.value)

    @property
    def has_adjacent_lines(self) -> bool:
        line = Variable(self.lines)
        return self.address(Index(), Index.of(line), Index()).offset.stride(line) == 1

    @property
    def source(self) -> ir.Value:
        return self.runs.op.input if self.runs else self.address(Index(), Index(), Index()).source

    @property
    def is_worth_reading(self) -> bool:
        """Whether to leave the operand where it lies. A dense copy helps only if that is made of whole vectors."""
        row = shape_of(self.value)[-1] * dtype_of(self.value).itemsize
        is_grown = self.has_windows or self.narrow != self.value
        return is_grown or row % VECTOR_BYTES != 0 or self.vector_direction() is not None

    def position(self, batch: Index, line: Index, k: Index) -> Position:
        outer, lines = unflatten(batch, shape_of(self.value)[: self.batch_dims]), unflatten(line, self._line_shape)
        return (*outer, *lines, k) if self.is_left else (*outer, k, *lines)

    def address(self, batch: Index, line: Index, k: Index) -> Address:
        value, position, limits = self.narrow, self.position(batch, line, k), list[tuple[Index, Size]]()
        while True:
            chain = views_from_memory(value)
            value, position, op = chain.source, chain.position(position), producer(chain.source)
            parts = [x for x in concat_parts(op) if not _is_zero(x[0])] if isinstance(op, placed.ConcatOp) else []
            if not isinstance(op, placed.ConcatOp) or len(parts) != 1:
                return Address(value, flatten(position, shape_of(value)), limits)
            (value, span), dim = parts[0], op.dim.value
            position = moved(position, dim, position[dim] - span.start)
            limits.append((position[dim], length(span)))

    def vector_direction(self) -> Direction | None:
        """If the operand is made of whole, aligned vectors of its source: the direction in which they lie."""
        if self.runs:
            return None
        batch, lanes = Index.of(Variable(product(shape_of(self.value)[: self.batch_dims]))), self.lanes
        lane = Index.of(Variable(lanes, lanes))
        for along_depth, along, across in ((True, self.depth, self.lines), (False, self.lines, self.depth)):
            if along % lanes:
                continue
            vector, other = Index.of(Variable(along // lanes)) * lanes + lane, Index.of(Variable(across))
            found = self.address(batch, *((other, vector) if along_depth else (vector, other)))
            if (found.offset - lane).lanes or (found.offset - lane).alignment % lanes:
                continue
            if not any(sign_test(index - end).lanes for index, size in found.limits for end in (0, size)):
                return "depth" if along_depth else "lines"
        return None


def factors_of(op: placed.MatmulOp) -> tuple[Factor, Factor]:
    batch_dims = len(shape_of(op.rhs)) - 2
    return Factor(op.lhs, batch_dims, True), Factor(op.rhs, batch_dims, False)


def narrow_form(value: ir.Value) -> ir.Value:
    """The int8 values that an operand is widened from, or the f16 values if it is f32; or else the operand."""
    op = producer(value)
    kinds = (dtypes.INT8, dtypes.FLOAT16) if dtype_of(value) == dtypes.FLOAT32 else (dtypes.INT8,)
    return op.inputs[0] if is_cast(op) and dtype_of(op.inputs[0]) in kinds else value


def has_windows(value: ir.Value) -> bool:
    return any(isinstance(op, placed.WindowsOp) for op in views_from_memory(value).views)


def _is_zero(value: ir.Value) -> bool:
    op = producer(view_chain(value).source)
    return isinstance(op, placed.ConstantOp) and constant_value(op) == 0
