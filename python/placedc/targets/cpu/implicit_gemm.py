"""Reading a CPU matmul's left operand through its views, as a convolution reads patches straight from the image."""

import itertools
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import ViewChain, is_static_view, view, view_chain
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Variable, flatten, unflatten
from placedc.ir.quantized import Grouping, follow, quantize, views_of_words
from placedc.ir.rules import constant_in
from placedc.ir.types import dtype_of, shape_of
from placedc.plan.block_format import BlockFormat
from placedc.sizes import Size, divides, is_static, product, static, surely_at_most

# Finding where a tile's rows go on after a run takes as long as a step or two of the depth.
MIN_RUN = 8
MAX_RUNS = 256


class Left(NamedTuple):
    """Each row of the operand is dense runs of `run` elements of `source`."""

    source: ir.Value
    views: list[ir.OpView]  # from the operand to the source
    run: Size

    def offset(self, element: Index) -> Index:
        """In the source, of the operand's element at this offset."""
        position = unflatten(element, shape_of(self.views[0].result if self.views else self.source))
        for op in self.views:
            position = view[op](op, position)
        return flatten(position, shape_of(self.source))


def left_of(op: placed.PackedMatmulOp) -> Left:
    """The views end at the image that windows are taken of. A run of 1 always does."""
    source, views = op.lhs, list[ir.OpView]()
    while is_static_view(step := producer(source)):
        if views and isinstance(views[-1], placed.WindowsOp) and not isinstance(step, placed.WindowsOp):
            break
        views.append(step)
        source = step.input
    *rows, depth = shape_of(op.lhs)
    left, row = Left(source, views, 1), Index.of(Variable(product(rows)))
    for runs in range(1, min(static(depth), MAX_RUNS) + 1) if is_static(depth) else [1]:
        run, rest = divmod(depth, runs)
        within = Variable(run)
        if (
            not rest
            and left.offset(row * depth + Index.of(Variable(runs)) * run + Index.of(within)).stride(within) == 1
        ):
            return left._replace(run=run)
    return left


def is_worth_reading(op: placed.PackedMatmulOp, left: Left) -> bool:
    """Whether to leave the operand where it lies. Pairs of bf16 are read as one element, so no run may split one."""
    splits_pair = dtype_of(op.lhs) == dtypes.BFLOAT16 and left.run % 2
    return not splits_pair and (left.run == shape_of(op.lhs)[-1] or surely_at_most(MIN_RUN, left.run))


def with_casts_on_image(lhs: ir.Value) -> ir.Value:
    """If `lhs` is casts of patches: patches of the cast image, so that they are still views."""
    cast = producer(lhs)
    if not build.is_cast(cast):
        return lhs
    image, views = _as_patches(with_casts_on_image(cast.inputs[0]))
    return ViewChain(image, views).applied_to(build.cast(image, dtype_of(lhs))) if views else lhs


def quantized_left(lhs: ir.Value, format_: BlockFormat) -> ir.Value:
    """For a matmul by blocks. If `lhs` is patches, each pixel of the image is rounded once."""
    (image, views), grouping, block = _as_patches(lhs), Grouping.beside(format_), format_.block
    channels = len(shape_of(image)) - 1
    dims = follow(views, channels, block) if divides(block, shape_of(image)[-1]) else None
    if dims is None or dims[-1] != len(shape_of(lhs)) - 1:
        return quantize(lhs, grouping)
    return views_of_words(views, dims, _quantized_image(image, grouping), block, grouping.words_for(block))


def _quantized_image(image: ir.Value, grouping: Grouping) -> ir.Value:
    """It is padded afterwards, so that the kernel that makes it can round it."""
    op, (*pixels, channels) = producer(image), shape_of(image)
    if isinstance(op, placed.ConcatOp) and op.dim.value < len(pixels):
        return build.concat([_quantized_image(part, grouping) for part in op.inputs], op.dim.value)
    if constant_in(image) == 0:
        return build.full((*pixels, grouping.words_for(static(channels))), 0, dtypes.INT32)
    return quantize(image, grouping)


def _as_patches(lhs: ir.Value) -> ViewChain:
    """The image that windows are taken of, and the views from there. Without windows, `lhs` is its own image."""
    views = list(itertools.dropwhile(lambda op: not isinstance(op, placed.WindowsOp), view_chain(lhs).views))
    return ViewChain(views[0].input if views else lhs, views)
