"""Hand what an attention has found to its gradient, so that a GPU can compute the weights of any tile again by itself.

Before:  %y = attention %q, %k, %v;  %dq = attention_gradient query %g, %q, %k, %v
After:   %y = attention %q, %k, %v;  %s = attention_statistics %q, %k, %v
         %dq = attention_gradient query %g, %q, %k, %v saved(%s, sum (%g * %y))

The pass writes the attention out again beside its gradient. That merges with the one of the forward pass, unless the
module is checkpointed.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.masks import copy_mask
from placedc.ir.rewrite import before, clean_up, replace
from placedc.ir.types import dtype_of, shape_of

if TYPE_CHECKING:
    from placedc.passes.options import Options


def save_softmax(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.AttentionGradientOp) and not len(op.saved):
                with before(op):
                    replace(op, _with_saved(op))
        clean_up(function)


def _with_saved(op: placed.AttentionGradientOp) -> ir.Value:
    given = op.query, op.key, op.value, list(op.terms), op.scale.value, op.key_ranges
    result, statistics = (copy_mask(op, make(*given)) for make in (build.attention, build.attention_statistics))
    wide = dtypes.accumulator(dtype_of(result))
    products = build.reduce("sum", build.elementwise("mul", *(build.cast(x, wide) for x in (op.gradient, result))), [3])
    saved = statistics, build.reshape(products, (*shape_of(products), 1))
    return copy_mask(op, build.attention_gradient(op.of.value, op.gradient, *given, saved))
