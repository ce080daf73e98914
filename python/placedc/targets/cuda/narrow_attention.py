"""Round the operands of attention to bf16 on a GPU, if the user asked for that precision, so that tensor cores run it.

Before:  %y = attention %q, %k, %v : f32
After:   %y = cast (attention (cast %q), (cast %k), (cast %v) : bf16)

Scores and sums stay in f32. A few queries are left as they are: a cast would cost them as much as reading the keys.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc.dtypes import BFLOAT16, FLOAT32
from placedc.ir import build
from placedc.ir.access import view_chain
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.masks import Masked
from placedc.ir.rewrite import before, clean_up, copy_op, replace
from placedc.ir.training import settings_of
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.sizes import estimate, upper
from placedc.targets.cuda.attention_tiling import STEP

if TYPE_CHECKING:
    from placedc.passes.options import Options

CACHE_RATIO = 4  # of keys to queries
_REARRANGING = (placed.ReshapeOp, placed.TransposeOp, placed.SliceOp, placed.BroadcastOp)


def narrow_attention(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        settings = settings_of(function)
        for op in body_ops(function) if (settings.matmuls if settings else options.precision) == "bf16" else ():
            if isinstance(op, Masked) and dtype_of(op.query) == FLOAT32 and upper(shape_of(op.query)[1]) >= STEP:
                _narrow(op)
        for op in filter(build.is_cast, body_ops(function)):
            _skip_round_trip(op)
    clean_up(module)


def reads_cache(op: ir.OpView) -> bool:
    """Whether an attention may see so few of its keys that its own kernel should round those, as it reads them."""
    if not isinstance(op, placed.AttentionOp) or not len(op.terms):
        return False
    return upper(shape_of(op.key)[1]) > CACHE_RATIO * upper(shape_of(op.query)[1])


def _narrow(op: Masked) -> None:
    gradient = [op.gradient] if isinstance(op, placed.AttentionGradientOp) else []
    needed = estimate(size_of(op.query) + size_of(op.key) + size_of(op.value))
    with before(op):
        operands = [_rounded(x, needed) for x in (*gradient, op.query)]
        operands += (build.cast(x, BFLOAT16) if reads_cache(op) else _rounded(x, needed) for x in (op.key, op.value))
        replace(op, build.cast(copy_op(op, operands, [build.retyped(op.result, BFLOAT16)]).result, FLOAT32))


def _skip_round_trip(op: placed.ElementwiseOp) -> None:
    """The next matmul rounds the result to bf16 again."""
    chain = view_chain(op.inputs[0], _REARRANGING)
    widening = build.producer(chain.source)
    if widening and build.widens(widening) and dtype_of(widening.inputs[0]) == dtype_of(op.result):
        with before(op):
            replace(op, chain.applied_to(widening.inputs[0]))


def _rounded(x: ir.Value, needed: int) -> ir.Value:
    """Ahead of its views, where the cast can join the kernel that computes `x`, or all of a fused QKV."""
    chain = view_chain(x, _REARRANGING)
    if estimate(size_of(chain.source)) > needed:
        return build.cast(x, BFLOAT16)
    op = build.producer(chain.source)
    return chain.applied_to(build.cast(op.inputs[0] if op and build.widens(op) else chain.source, BFLOAT16))
