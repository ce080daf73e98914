"""Set each size that comes from data on every placement that has a value of that size.

Before:  set_size "u" = %count on #p;  %y = to_global %x : tensor<u> from #p to #q
After:   set_size "u" = %count on #p;  set_size "u" = (to_global %count to #q);  %y = to_global %x

The size travels just ahead of the first op that needs it, so a later stage does not wait for it any sooner.
"""

import itertools

from mlir import ir

from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import before, copy_op
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import placement_of, set_where, size_from, to_attribute
from placedc.layout import Placement
from placedc.passes.options import Options


def spread_sizes(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        setters: dict[str, placed.SetSizeOp] = {}
        known: set[tuple[str, Placement]] = set()
        for op in body_ops(function):
            if isinstance(op, placed.SetSizeOp):
                setters[name := str(size_from(op.symbol))] = op
                known.add((name, placement_of(op.value)))
            elif setters and (names := [x.name for x in symbols_named_by(op) if x.name in setters]):
                placements = dict.fromkeys(map(placement_of, (*op.operands, *op.results)))
                for name, placement in itertools.product(names, placements):
                    if (name, placement) not in known:
                        known.add((name, placement))
                        with before(op):
                            _repeat_on(placement, setters[name])


def _repeat_on(placement: Placement, setter: placed.SetSizeOp) -> None:
    moved = placed.ToGlobalOp(setter.value.type, setter.value, placement=to_attribute(placement)).result
    set_where(moved, placement)
    copy_op(setter, [moved])
