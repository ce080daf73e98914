"""Which matmuls a BLAS library should run, and which of their operands it can read where they lie."""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir.access import is_view, views_from_memory
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Variable, flatten, unflatten
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, estimate, is_static, product, static, static_shape, upper
from placedc.targets.cuda.factors import factors_of
from placedc.targets.cuda.tiling import USES_WARP_GROUPS, Problem

# Up to here a matmul only waits for its right operand, and gains more from a fused epilogue than from a library.
FEW_ROWS = 4
# By the bytes in an element: the multiplications from which the library is faster, if the result is WIDE both ways.
# It has tensor cores for f64, at any size.
LARGE, WIDE = {2: 1 << 31, 4: 1 << 29}, 256
MAX_BATCHES = 65535  # the library gives them a dimension of its grid
MANY_ROWS = 1024  # that make it worth widening a weight in memory
# A depth up to which storing a result and reading it again takes about as long as the library saves.
SHALLOW = 2048 if USES_WARP_GROUPS else 1024


class Strided(NamedTuple):
    """A value as evenly spaced elements of `source`. A dimension of size 1 has the stride 0."""

    source: ir.Value
    start: Size
    strides: tuple[Size, ...]


def extents_of(op: placed.MatmulOp) -> tuple[Size, Size, Size, Size]:
    """Batches, rows, depth and columns."""
    *batch, depth, columns = shape_of(op.rhs)
    lhs = shape_of(op.lhs)
    return product(lhs[: len(batch)]), product(lhs[len(batch) : -1]), depth, columns


def is_tiled(op: placed.MatmulOp) -> bool:
    _, rows, _, columns = extents_of(op)
    return dtypes.is_float(dtype_of(op.result)) and upper(rows) > FEW_ROWS and upper(columns) > 1


def suits_library(op: placed.MatmulOp) -> bool:
    """Whether cuBLASLt multiplies faster than our own kernel. It has no way to read patches or blocks."""
    if op.groups is not None or not is_tiled(op) or any(factor.has_windows or factor.runs for factor in factors_of(op)):
        return False
    batches, rows, depth, columns, itemsize, widens, _ = problem_of(op)
    if not is_static(*extents_of(op)) or batches > MAX_BATCHES or (widens and rows < MANY_ROWS):
        return False
    copied = (factor for factor, matrix in zip(factors_of(op), as_matrices(op), strict=True) if matrix is None)
    if any(factor.vector_direction() for factor in copied):  # our kernel reads those in place
        return False
    return itemsize == 8 or (batches * rows * depth * columns >= LARGE[itemsize] and min(rows, columns) >= WIDE)


def problem_of(op: placed.MatmulOp) -> Problem:
    batches, rows, depth, columns = map(estimate, extents_of(op))
    return Problem(
        batches, rows, depth, columns, dtype_of(op.lhs).itemsize, is_widened(op), bool(factors_of(op)[1].runs)
    )


def is_widened(op: placed.MatmulOp) -> bool:
    return any(factor.narrow != factor.value for factor in factors_of(op))


def is_worth_fusing(op: placed.MatmulOp) -> bool:
    """Whether our own kernel with an epilogue beats the library's with a kernel after it."""
    return dtype_of(op.lhs).itemsize == 2 and problem_of(op).depth <= SHALLOW


def strided(value: ir.Value, shape: Sequence[Size]) -> Strided | None:
    """`value`, seen in this shape, in terms of the stored value at the end of its chain of views."""
    variables = [Variable(size) for size in shape]
    position = unflatten(flatten([Index.of(variable) for variable in variables], shape), shape_of(value))
    chain = views_from_memory(value)
    op, offset = producer(chain.source), chain.offset(position)
    is_free = is_view(op) or isinstance(op, placed.ConstantOp | placed.IotaOp)
    if (is_free and not isinstance(op, placed.PinOp)) or not set(offset.terms) <= set(variables):
        return None
    return Strided(chain.source, offset.constant, tuple(offset.terms.get(variable, 0) for variable in variables))


def as_matrices(op: placed.MatmulOp) -> tuple[Strided | None, Strided | None]:
    """Each operand, if its rows or else its columns are dense and do not overlap."""
    batches, rows, depth, columns = static_shape(extents_of(op))
    return _as_matrix(op.lhs, batches, rows, depth), _as_matrix(op.rhs, batches, depth, columns)


def _as_matrix(value: ir.Value, batches: int, rows: int, columns: int) -> Strided | None:
    found = strided(value, (batches, rows, columns))
    if found is None or not is_static(found.start, *found.strides) or static(found.strides[0]) < 0:
        return None
    batch, row, column = static_shape(found.strides)
    row, column = columns if rows == 1 else row, 1 if columns == 1 else column
    is_dense = (column == 1 and row >= columns) or (row == 1 and column >= rows)
    return found._replace(strides=(batch, row, column)) if is_dense else None
