"""Launches tiled attention or its gradient. Where sizes vary, a kernel holds a few tilings, and each call takes one."""

from collections.abc import Callable

from placedc.codegen.register import long
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.index import Index
from placedc.ir.kernels import stored_values
from placedc.ir.masks import Masked, is_additive
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import is_static, static, upper
from placedc.targets.cuda.attention_block import AttentionBlock
from placedc.targets.cuda.attention_tiling import Problem, Tiling, choose_tilings
from placedc.targets.cuda.frame import Frame


def generate_tiled(kind: Callable[[Frame, Tiling, Index, Index], AttentionBlock], frame: Frame) -> None:
    nest, tilings = frame.nest, choose_tilings(_problem_of(frame.kernel))
    frame.resident_blocks = min(tiling.resident for tiling in tilings)
    *larger, last = tilings
    if not larger and is_static(last.blocks):
        kind(frame, last, *frame.launch(last.blocks, last.threads)).generate()
        return
    chosen, count = long(len(larger)), nest.compute(last.blocks)
    for number, tiling in reversed(list(enumerate(larger))):
        spare_blocks, spare_queries = map(nest.compute, tiling.margins)
        suits = (spare_blocks >= 0) & (spare_queries >= 0)
        chosen, count = suits.select(long(number), chosen), suits.select(nest.compute(tiling.blocks), count)
    block, thread = frame.launch(upper(last.blocks), last.threads, count)
    # Still the thread's number, but LLVM cannot tell. It would compute what follows from that alone ahead of the
    # blocks' turns, for every tiling at once, and then spill it.
    thread = nest.bind((nest.compute(thread) + (nest.compute(block) >> 40)) & (last.threads - 1), last.threads)
    for number, tiling in enumerate(tilings):
        with nest.only_if(chosen.compare("eq", number)):
            kind(frame, tiling, nest.bind(nest.compute(block), tiling.blocks), thread).generate()


def _problem_of(kernel: placed.KernelOp) -> Problem:
    ops = [defining_op(value) for value in stored_values(kernel)]
    op = ops[0]
    assert isinstance(op, Masked)
    (batches, queries, heads, depth), (_, keys, _, width) = shape_of(op.query), shape_of(op.value)
    wanted = {x.of.value for x in ops if isinstance(x, placed.AttentionGradientOp)}
    owned = keys if wanted - {"query"} else 0, queries if "query" in wanted or not wanted else 0
    sizes = batches * heads, queries, keys, owned, static(depth), static(width)
    return Problem(*sizes, dtype_of(op.query), bool(wanted), has_costly_mask=len(op.terms) > 2 or is_additive(op))
