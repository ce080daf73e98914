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
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import Size, is_static, product, static, surely_at_most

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
    chain = view_chain(with_casts_on_image(cast.inputs[0]))
    views = list(itertools.dropwhile(lambda op: not isinstance(op, placed.WindowsOp), chain.views))
    if not views:
        return lhs
    image = views[0].input
    return ViewChain(image, views).applied_to(build.cast(image, dtype_of(lhs)))
