"""Round the factors of a training step's matmuls to bf16, if the user asked for that precision.

Before:  matmul %x, %w : f32
After:   cast (matmul (cast %x), (cast %w) : bf16)

Layouts are settled by now, so sums over ranks and over microbatches stay in f32, as do the weights and their updates.
"""

from mlir import ir

from placedc import dtypes
from placedc.ir.build import placed_cast, retyped
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, copy_op, replace, users
from placedc.ir.training import settings_of
from placedc.ir.types import dtype_of, where_of
from placedc.layout import Layout
from placedc.passes.options import Options


def narrow_matmuls(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        settings = settings_of(function)
        for op in body_ops(function) if settings and settings.matmuls == "bf16" else ():
            if isinstance(op, placed.MatmulOp | placed.GroupedOuterOp) and dtype_of(op.lhs) == dtypes.FLOAT32:
                with before(op):
                    factors = [placed_cast(factor, dtypes.BFLOAT16) for factor in (op.lhs, op.rhs)]
                    product = copy_op(op, factors, [retyped(op.result, dtypes.BFLOAT16)]).result
                    replace(op, wide := placed_cast(product, dtypes.FLOAT32))
                if isinstance(layout := where_of(wide), Layout) and layout.placement.device == "cuda":
                    _pin_narrow(wide, product)


def _pin_narrow(wide: ir.Value, narrow: ir.Value) -> None:
    """A gradient that is kept until the update is kept in bf16, since each kernel of a GPU widens what it reads."""
    for pin in (user for user, _ in users(wide) if isinstance(user, placed.PinOp)):
        with before(pin):
            replace(pin, placed_cast(copy_op(pin, [narrow], [narrow.type]).result, dtypes.FLOAT32))
