"""Which values a GPU had better compute in each kernel that needs them than store.

Memory is slow and arithmetic is cheap. So the gradient of an activation starts again from the matmul's result, and
that of a norm from its input and two numbers for each row, and nothing in between is ever written.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir.access import is_static_view
from placedc.ir.build import defining_op
from placedc.ir.dialect import placed
from placedc.ir.types import bytes_of, dtype_of
from placedc.sizes import estimate
from placedc.targets.cuda.coalescing import MINOR

# Roughly, the instructions that an H100 executes in the time that it takes to write an f32 and to read it back.
BUDGET = 64
_SIMPLE = "add sub mul neg abs max min and or xor shl shr eq ne lt le gt ge select cast bitcast floor ceil round trunc"
_INSTRUCTIONS = dict.fromkeys(_SIMPLE.split(), 1) | {"div": 8, "sqrt": 8, "exp": 8, "tanh": 16, "erf": 24, "log": 24}


class _Recipe(NamedTuple):
    sources: frozenset[ir.Value]  # that are read from memory
    steps: frozenset[ir.Value]  # that are computed from them


def worth_recomputing(ops: Sequence[ir.OpView]) -> set[ir.Value]:
    """The elementwise results that take little arithmetic, from sources that are no larger than they are."""
    recipes: dict[ir.Value, _Recipe] = {}
    cheap = set[ir.Value]()

    def recipe(value: ir.Value) -> _Recipe:
        return recipes.get(value) or _Recipe(frozenset([value]), frozenset())

    for op in ops:
        if isinstance(op, placed.ConstantOp | placed.IotaOp | placed.SizeOp):
            recipes[op.result] = _Recipe(frozenset(), frozenset())
        elif isinstance(op, placed.BroadcastOp) and recipe(op.input).steps:  # its operand is computed only once
            recipes[op.result] = _Recipe(frozenset([op.input]), frozenset())
        elif is_static_view(op) and not isinstance(op, placed.PinOp):
            recipes[op.result] = recipe(op.input)
        elif isinstance(op, placed.ElementwiseOp):
            sources, steps = zip(*map(recipe, op.inputs), strict=True)
            own = _Recipe(frozenset().union(*sources), frozenset([op.result]).union(*steps))
            read, stored = sum(estimate(bytes_of(x)) for x in own.sources), estimate(bytes_of(op.result))
            if read <= stored + stored // MINOR and sum(map(_instructions, own.steps)) <= BUDGET:
                recipes[op.result] = own
                cheap.add(op.result)
    return cheap


def _instructions(value: ir.Value) -> int:
    function = defining_op(value).attributes["fn"]
    return _INSTRUCTIONS.get(ir.StringAttr(function).value, BUDGET + 1) * (
        4 if dtype_of(value) == dtypes.FLOAT64 else 1
    )
