"""Round the operands of attention to bf16 where the precision allows it, for tensor cores or a CPU's dot products.

Before:  %y = attention %q, %k, %v : f32
After:   %y = cast (attention (cast %q), (cast %k), (cast %v) : bf16)

Scores and sums stay in f32. A few queries are left as they are, since a cast would cost them as much as reading the
keys, unless those come from a cache in bf16.
"""

from mlir import ir

from placedc.dtypes import BFLOAT16, FLOAT32
from placedc.ir import build
from placedc.ir.access import view_chain
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, is_on_gpu
from placedc.ir.masks import Masked
from placedc.ir.rewrite import before, clean_up, copy_op, replace
from placedc.ir.training import settings_of
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.passes.options import Options
from placedc.sizes import estimate, upper
from placedc.targets.cpu.target import CpuTarget
from placedc.targets.cuda.attention_tiling import STEP

CACHE_RATIO = 4  # of keys to queries
_REARRANGING = (placed.ReshapeOp, placed.TransposeOp, placed.SliceOp, placed.BroadcastOp)


def narrow_attention(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        on_gpu, settings = is_on_gpu(function), settings_of(function)
        is_bf16 = (settings.matmuls if settings else options.precision) == "bf16"
        is_allowed = options.rounds_activations or (on_gpu and is_bf16)
        for op in body_ops(function) if is_allowed else ():
            if isinstance(op, Masked) and dtype_of(op.query) == FLOAT32 and _gains(op, on_gpu, options.cpu):
                _narrow(op)
        for op in filter(build.is_cast, body_ops(function) if on_gpu or is_allowed else ()):
            _skip_round_trip(op)
    clean_up(module)


def reads_cache(op: ir.OpView) -> bool:
    """Whether an attention may see so few of its keys that its own kernel should round those, as it reads them."""
    if not isinstance(op, placed.AttentionOp) or not len(op.terms):
        return False
    return upper(shape_of(op.key)[1]) > CACHE_RATIO * upper(shape_of(op.query)[1])


def _gains(op: Masked, on_gpu: bool, cpu: CpuTarget) -> bool:
    if _is_widened(op.key) and _is_widened(op.value):
        return True
    _, queries, _, depth = shape_of(op.query)
    return upper(queries) >= STEP and (on_gpu or (cpu.multiplies_in_pairs(depth) and not reads_cache(op)))


def _is_widened(x: ir.Value) -> bool:
    op = build.producer(view_chain(x, _REARRANGING).source)
    return op is not None and build.widens(op) and dtype_of(op.inputs[0]) == BFLOAT16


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
