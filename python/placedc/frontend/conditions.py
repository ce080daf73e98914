"""What a lowering may rely on about sizes: the bounds prove it, or each call is checked for it."""

import re
from collections.abc import Iterable, Mapping

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.errors import CompileError
from placedc.ir import build, source
from placedc.ir.attributes import CONDITIONS
from placedc.ir.downcast import downcast
from placedc.ir.types import items_from, string_from
from placedc.plan.call_sizes import Condition, sizes_text
from placedc.sizes import Size, is_static, lower, size_text, symbols_in, upper

# The names of the sizes that come from data, as PyTorch gives them.
DATA_SYMBOL = re.compile(r"u\d+")
_COMPARISONS = {">=": "ge", "==": "eq", "!=": "ne"}


def is_from_data(*sizes: Size) -> bool:
    return any(DATA_SYMBOL.fullmatch(symbol.name) for symbol in symbols_in(sizes))


def is_proved(condition: Condition) -> bool:
    low, high = lower(condition.size), upper(condition.size)
    return {">=": low >= 0, "==": low == high == 0, "!=": not low <= 0 <= high}[condition.relation]


def require(size: Size, relation: str, problem: str) -> None:
    """That `size relation 0`. A call whose data breaks it runs to its end, so this keeps no read within memory."""
    if is_proved(condition := Condition(size, relation)):
        return
    if is_static(size):
        raise ValueError(problem)
    if not is_from_data(size):
        add_conditions([condition])
        return
    holds = build.elementwise(_COMPARISONS[relation], *(build.constant(x, dtypes.INT64) for x in (size, 0)))
    build.check(holds, source.describe(source.current_location(), problem, is_for_plan=True))


def add_conditions(conditions: Iterable[Condition]) -> None:
    """To the function that is being built."""
    function = ir.InsertionPoint.current.block.owner
    while not isinstance(function, func.FuncOp):
        function = downcast(function.operation.parent, ir.Operation).opview
    if together := dict.fromkeys(
        [*conditions_of(function), *(f"{size_text(x.size)} {x.relation} 0" for x in conditions)]
    ):
        function.attributes[CONDITIONS] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, together)))


def conditions_of(function: func.FuncOp) -> list[str]:
    attributes = function.attributes
    return list(map(string_from, items_from(attributes[CONDITIONS]))) if CONDITIONS in attributes else []


def require_of_example(function: func.FuncOp, example: Mapping[str, int]) -> None:
    for condition in map(Condition.parse, conditions_of(function)):
        if not condition.holds(example):
            raise CompileError(
                f"the model can be compiled only for sizes with {condition}, and the "
                f"example has {sizes_text(example)}. Give a larger example, and `entries` if you need both."
            )
