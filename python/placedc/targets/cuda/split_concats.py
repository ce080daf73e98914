"""Concatenate very many tensors in two levels, since a GPU's kernel can take only so many operands.

Before:  %all = concat %x0, ... %x599
After:   %a = concat %x0, ... %x127;  ... %e = concat %x512, ... %x599;  %all = concat %a, ... %e
"""

import itertools
from typing import TYPE_CHECKING

from mlir import ir

from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.rewrite import before, replace
from placedc.targets.cuda.target import MAX_OPERANDS

if TYPE_CHECKING:
    from placedc.passes.options import Options

MAX_PARTS = MAX_OPERANDS // 4


def split_concats(module: ir.Module, options: "Options") -> None:
    for op in (op for function in cuda_functions(module) for op in body_ops(function)):
        if isinstance(op, placed.ConcatOp) and len(parts := list(op.inputs)) > MAX_PARTS:
            with before(op):
                while len(parts) > 1:
                    parts = [
                        build.concat(run, op.dim.value) for run in itertools.batched(parts, MAX_PARTS, strict=False)
                    ]
            replace(op, parts[0])
