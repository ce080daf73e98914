"""Following a dimension that is cut into blocks through views, so that ops can work on the blocks' words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.index import Index, Position
from placedc.ir.rewrite import copy_op
from placedc.ir.types import dtype_of, integers, shape_of, size_attribute, size_from, tensor_type
from placedc.plan.block_format import WORD_BYTES, BlockFormat, Field
from placedc.sizes import divides, product, static

# An outlier spoils the precision of its whole group. With 64, scaling a group costs a sixteenth of its products, and
# w8a8's KL divergence on SmolLM2-135M is 0.009. With 192 it is 0.017.
MAX_GROUP = 64


class Blocks(NamedTuple):
    """A matmul's right operand as words: [batch..., words of the blocks along the depth, columns]."""

    words: ir.Value
    format: BlockFormat


class Grouping(NamedTuple):
    """How `quantize` rounds activations, and where in a group's words it puts what."""

    group: int  # elements with one scale
    span: int  # elements with one sum

    @staticmethod
    def beside(format_: BlockFormat) -> "Grouping":
        """For a matmul by such weights. In a span they too have one scale, or sub-scales that fit in their bytes."""
        group = math.gcd(format_.block, MAX_GROUP)
        return Grouping(group, math.gcd(group, format_.run, 0 if format_.fits_byte else format_.group))

    @property
    def scale_at(self) -> int:
        """After the codes, and before the sums."""
        return self.group // WORD_BYTES

    @property
    def words(self) -> int:
        return self.scale_at + 1 + self.group // self.span

    def words_for(self, elements: int) -> int:
        return elements // self.group * self.words


def grouping_of(op: placed.QuantizeOp) -> Grouping:
    return Grouping(op.group.value, op.span.value)


def quantize(x: ir.Value, grouping: Grouping) -> ir.Value:
    *rows, depth = shape_of(x)
    return placed.QuantizeOp(tensor_type((*rows, grouping.words_for(static(depth))), dtypes.INT32), x, *grouping).result


def format_from(attribute: ir.DenseI64ArrayAttr) -> BlockFormat:
    bits, block, run, group, has_minimums, fits_byte = attribute
    return BlockFormat(bits, block, run, group, bool(has_minimums), bool(fits_byte))


def format_attribute(format_: BlockFormat) -> ir.DenseI64ArrayAttr:
    return integers(list(map(int, format_)))


def dequantize(words: ir.Value, dim: int, format_: BlockFormat) -> ir.Value:
    shape = build.resized(shape_of(words), dim, shape_of(words)[dim] // format_.words * format_.block)
    return placed.DequantizeOp(tensor_type(shape, dtypes.FLOAT32), words, dim, format_attribute(format_)).result


def field_at(op: placed.DequantizeOp, field: Field, position: Position) -> tuple[Position, Index]:
    """For an element of the result: the word that holds its number in this field, and the bit where that starts."""
    format_, dim = format_from(op.format), op.dim.value
    block, within = divmod(position[dim], format_.block)
    word, shift = field.locate(within)
    return (*position[:dim], block * format_.words + word, *position[dim + 1 :]), shift


def follow(views: Sequence[ir.OpView], dim: int, block: int) -> list[int] | None:
    """The dimension along which blocks lie, at first and after each view; or None if a view breaks them up."""
    dims = [dim]
    for op in views:
        if (found := _after_view(op, dims[-1], block)) is None:
            return None
        dims.append(found)
    return dims


def _after_view(op: ir.OpView, dim: int, block: int) -> int | None:
    shape = shape_of(op.result)
    if isinstance(op, placed.TransposeOp):
        return list(op.order).index(dim)
    if isinstance(op, placed.BroadcastOp):
        return op.dims[dim]
    if isinstance(op, placed.WindowsOp):
        return None if op.dim.value == dim else dim + (op.dim.value < dim)
    if isinstance(op, placed.SliceOp) and op.dim.value == dim:
        return (
            dim if op.step.value == 1 and divides(block, size_from(op.start)) and divides(block, shape[dim]) else None
        )
    if isinstance(op, placed.DynamicSliceOp):
        return None if op.dim.value == dim else dim
    if isinstance(op, placed.ReshapeOp):
        stride = product(shape_of(op.input)[dim + 1 :])
        fitting = (d for d, size in enumerate(shape) if product(shape[d + 1 :]) == stride and divides(block, size))
        return next(fitting, None)
    return dim


def views_of_words(views: Sequence[ir.OpView], dims: Sequence[int], x: ir.Value, block: int, words: int) -> ir.Value:
    """The same views of `x`, which has `words` in the place of each `block`. `dims` are what `follow` gave."""
    for op, dim in zip(views, dims[1:], strict=True):
        shape = build.resized(shape_of(op.result), dim, shape_of(op.result)[dim] // block * words)
        copy = copy_op(op, [x], [tensor_type(shape, dtype_of(x))])
        if isinstance(op, placed.SliceOp) and op.dim.value == dim:
            downcast(copy, placed.SliceOp).start = size_attribute(size_from(op.start) // block * words)
        x = copy.result
    return x


def blocks_of(rhs: ir.Value) -> Blocks | None:
    """If a matmul's right operand is views of dequantised blocks that lie along its depth. It adds ops."""
    views: list[ir.OpView] = []
    while isinstance(op := producer(rhs if not views else views[0].operands[0]), _VIEWS):
        views.insert(0, op)
    if not isinstance(op, placed.DequantizeOp):
        return None
    format_ = format_from(op.format)
    dims = follow(views, op.dim.value, format_.block)
    if dims is None or dims[-1] != len(shape_of(rhs)) - 2:
        return None
    return Blocks(views_of_words(views, dims, op.input, format_.block, format_.words), format_)


_VIEWS = (placed.ReshapeOp, placed.TransposeOp, placed.BroadcastOp, placed.SliceOp, placed.DynamicSliceOp)
