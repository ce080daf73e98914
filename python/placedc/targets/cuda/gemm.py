"""Which matmuls a BLAS library should run, and which of their operands it can read where they lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir.access import is_view, view_chain
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Variable, flatten, unflatten
from placedc.ir.types import dtype_of, shape_of

# Up to here a matmul only waits for its right operand, and gains more from a fused epilogue than from a library.
FEW_ROWS = 4


class Strided(NamedTuple):
    """A value as evenly spaced elements of `source`. A dimension of size 1 has the stride 0."""

    source: ir.Value
    start: int
    strides: tuple[int, ...]


def extents_of(op: placed.MatmulOp) -> tuple[int, int, int, int]:
    """Batches, rows, depth and columns."""
    *batch, depth, columns = shape_of(op.rhs)
    return math.prod(batch), math.prod(shape_of(op.lhs)[len(batch) : -1]), depth, columns


def suits_library(op: placed.MatmulOp) -> bool:
    _, rows, _, columns = extents_of(op)
    return dtypes.is_float(dtype_of(op.result)) and rows > FEW_ROWS and columns > 1


def strided(value: ir.Value, shape: Sequence[int]) -> Strided | None:
    """`value`, seen in this shape, in terms of the stored value at the end of its chain of views."""
    variables = [Variable(size) for size in shape]
    position = unflatten(flatten([Index.of(variable) for variable in variables], shape), shape_of(value))
    chain = view_chain(value)
    op, offset = producer(chain.source), chain.offset(position)
    if is_view(op) or isinstance(op, placed.ConstantOp | placed.IotaOp) or not set(offset.terms) <= set(variables):
        return None
    return Strided(chain.source, offset.constant, tuple(offset.terms.get(variable, 0) for variable in variables))


def as_matrices(op: placed.MatmulOp) -> tuple[Strided | None, Strided | None]:
    """Each operand, if its rows or else its columns are dense and do not overlap."""
    batches, rows, depth, columns = extents_of(op)
    return _as_matrix(op.lhs, batches, rows, depth), _as_matrix(op.rhs, batches, depth, columns)


def _as_matrix(value: ir.Value, batches: int, rows: int, columns: int) -> Strided | None:
    found = strided(value, (batches, rows, columns))
    if found is None or found.strides[0] < 0:
        return None
    batch, row, column = found.strides
    row, column = columns if rows == 1 else row, 1 if columns == 1 else column
    is_dense = (column == 1 and row >= columns) or (row == 1 and column >= rows)
    return found._replace(strides=(batch, row, column)) if is_dense else None
