"""Verify that the order of the ops is final: no mark of a task or a microbatch is left.

What `verify-place` asks still holds, also of the ops that this phase has added.
"""

from mlir import ir

from placedc.ir.functions import functions
from placedc.passes.options import Options
from placedc.passes.place.verify import require_placed
from placedc.passes.verification import require_declared


def verify_pipeline(module: ir.Module, options: Options) -> None:
    require_declared(module, "pipeline")
    for function in functions(module):
        require_placed(function)
