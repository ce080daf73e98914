"""Move a GPU's checks to the end of its program, and drop those that repeat a condition.

Before:  %ok = kernel ...;  check %ok "a";  %x = kernel ...;  check %ok "b";  return %x
After:   %ok = kernel ...;  %x = kernel ...;  check %ok "a";  return %x

A call runs to its end whatever its checks say. On a GPU a check is a copy to the host, which would hold up the kernels
behind it.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions, terminator

if TYPE_CHECKING:
    from placedc.passes.options import Options


def defer_checks(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        checked = set[ir.Value]()
        for op in [op for op in body_ops(function) if isinstance(op, placed.CheckOp)]:
            if op.condition in checked:
                op.operation.erase()
            else:
                checked.add(op.condition)
                op.move_before(terminator(function))
