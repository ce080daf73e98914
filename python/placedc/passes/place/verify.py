"""Verify that every value has a placement, and that each op is where its operands are.

Only `to_global`, `to_local` and `from_local` lead from one placement to another. No stage's claim is left.
"""

from mlir import ir
from mlir.dialects import func

from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, values_by_type
from placedc.ir.source import SourceError, kind_of
from placedc.ir.types import where_of
from placedc.layout import Placement
from placedc.passes.options import Options
from placedc.passes.verification import require_declared


def verify_place(module: ir.Module, options: Options) -> None:
    require_declared(module, "place")
    for function in functions(module):
        require_placed(function)


def require_placed(function: func.FuncOp) -> None:
    placements = set()
    for value in values_by_type(function):
        if not isinstance(where_of(value), Placement):
            raise SourceError(value.location, "every value must have a placement, and no layout yet")
        placements.add(where_of(value))
    for op in body_ops(function) if len(placements) > 1 else ():
        values = [*op.operands, *op.results]
        is_move = isinstance(op, placed.ToGlobalOp | placed.ToLocalOp | placed.FromLocalOp)
        if not is_move and len(set(map(where_of, values))) > 1:
            found = " and ".join(dict.fromkeys(str(where_of(value)) for value in values))
            raise SourceError(op.location, f"{kind_of(op)} has values on {found}, and only a to_global can move one")
