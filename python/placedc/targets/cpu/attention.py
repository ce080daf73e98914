"""The attention kernel: blocks of keys against tiles of queries, with an online softmax.

Many queries take the tiled form, and the few of a decoding step the direct one. If the number of queries varies, a
kernel may have both.
"""

from placedc.ir.dialect import placed
from placedc.ir.kernels import stored_op
from placedc.ir.types import shape_of
from placedc.sizes import lower, surely_at_most, upper
from placedc.targets.cpu.attention_direct import FEW_QUERIES, DirectAttention
from placedc.targets.cpu.attention_tiled import TiledAttention
from placedc.targets.cpu.frame import Frame


def generate_attention(frame: Frame) -> None:
    op, nest = stored_op(frame.kernel, placed.AttentionOp), frame.nest
    queries, keys = shape_of(op.query)[1], shape_of(op.key)[1]
    if upper(queries) <= FEW_QUERIES:
        DirectAttention(frame).emit()
    elif lower(queries) > FEW_QUERIES or surely_at_most(keys, queries):
        # With no more keys than queries, a call with few queries has next to nothing to do in either form.
        TiledAttention(frame).emit()
    else:
        is_few = nest.compute(queries) <= FEW_QUERIES
        with nest.only_if(is_few):
            DirectAttention(frame).emit()
        with nest.only_if(~is_few):
            TiledAttention(frame).emit()
