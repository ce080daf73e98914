"""The attention kernel: blocks of keys against tiles of queries, with an online softmax.

A task is one block of one head's queries. Many queries take the tiled form, and the few of a decoding step the direct
one. If the number of queries varies, a kernel may have both.
"""

from placedc.ir.dialect import placed
from placedc.ir.index import unflatten
from placedc.ir.kernels import stored_op
from placedc.ir.types import shape_of
from placedc.sizes import ceil_div, lower, product, surely_at_most, upper
from placedc.targets.cpu.attention_direct import FEW_QUERIES, DirectAttention
from placedc.targets.cpu.attention_tiled import TiledAttention
from placedc.targets.cpu.frame import Frame


def generate_attention(frame: Frame) -> None:
    op, nest = stored_op(frame.kernel, placed.AttentionOp), frame.nest
    (batches, queries, heads, depth), (_, keys, _, width) = shape_of(op.query), shape_of(op.value)
    form = DirectAttention(frame) if upper(queries) <= FEW_QUERIES else TiledAttention(frame)
    # With no more keys than queries, a call with few queries has next to nothing to do in either form.
    has_both = lower(queries) <= FEW_QUERIES < upper(queries) and not surely_at_most(keys, queries)
    grid = batches, heads, ceil_div(queries, form.block_queries)
    with frame.each_task(product(grid), batches * heads * queries * keys * (depth + width) // form.lanes) as number:
        task, next_task = unflatten(number, grid), unflatten(number + 1, grid)
        if not has_both:
            form.emit(task, next_task)
            return
        is_few = nest.compute(queries) <= FEW_QUERIES
        with nest.only_if(is_few):
            DirectAttention(frame).emit(task, next_task)
        with nest.only_if(~is_few):
            form.emit(task, next_task)
