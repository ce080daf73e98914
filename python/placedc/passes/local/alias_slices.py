"""Give an attention kernel the dense part of an input that it reads, so that all microbatches share one kernel.

Before:  kernel attention (%q, %k, %v, %padding) { ... slice %padding (4x128) dim 0 start 2 ... }
After:   %rows = alias %padding start 256;  kernel attention (%q, %k, %v, %rows) { ... }

Equal kernels compile once, and an attention takes longer to compile than the rest of a layer.
"""

from mlir import ir

from placedc.ir.access import dense_source
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.kernels import body_of
from placedc.ir.rewrite import before, replace, users
from placedc.passes.options import Options


def alias_slices(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.KernelOp) and op.kind.value in ("attention", "attention_gradient"):
                _alias_inputs(op)


def _alias_inputs(kernel: placed.KernelOp) -> None:
    for position, argument in enumerate(body_of(kernel).arguments):
        match users(argument):
            case [(placed.SliceOp() as part, _)] if found := dense_source(part.result):
                with before(kernel):
                    alias = placed.AliasOp(part.result.type, kernel.operands[position], found[1])
                kernel.operands[position] = alias.result
                argument.set_type(part.result.type)
                replace(part, argument)
