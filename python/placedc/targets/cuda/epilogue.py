"""Recognises what cuBLASLt can do to a product before it stores it: add a bias and a matrix, and apply a GELU."""

import math
from collections import defaultdict
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir.access import is_static_view, view_chain
from placedc.ir.build import constant_value, producer
from placedc.ir.dialect import placed
from placedc.ir.types import dtype_of
from placedc.sizes import is_static, static_shape
from placedc.targets.cuda.gemm import Strided, extents_of, strided

# A polynomial in x and in t = tanh(_INNER): the coefficient of each pair of powers.
Polynomial = dict[tuple[int, int], float]
_INNER: Polynomial = {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
ALIGNMENT = 16  # bytes. The library takes it for granted of a bias, and has few epilogues for rows without it.
_MAX_OPS = 32  # looked at in one search


class Epilogue(NamedTuple):
    """gelu(product + bias + addend), with any of them left out. The GELU is the tanh form."""

    bias: Strided | None = None
    addend: Strided | None = None
    has_gelu: bool = False


def match_epilogue(matmul: placed.MatmulOp, result: ir.Value) -> Epilogue | None:
    """What leads from the product to `result`, which has its elements in the same order."""
    batches, rows, _, columns = static_shape(extents_of(matmul))
    dtype, found = dtype_of(matmul.result), Epilogue()
    value: ir.Value = matmul.result
    result = _unshaped(result)
    if value == result:
        return found
    is_mixed = not dtype_of(matmul.lhs) == dtype == dtype_of(result)
    if batches > 1 or dtype == dtypes.FLOAT64 or is_mixed or columns * dtype.itemsize % ALIGNMENT:
        return None
    while (step := _added_to(value)) is not None:
        value, term = step[0], strided(step[1], (1, rows, columns))
        if term is None or not is_static(term.start) or term.start * dtype.itemsize % ALIGNMENT:
            return None
        if term.strides == (0, 0, 1) and found.bias is None:
            found = found._replace(bias=term)
        elif term.strides == (0, columns, 1) and found.addend is None:
            found = found._replace(addend=term)
        else:
            return None
        if value == result:
            return found
    # The library's tanh is only as exact as a 16-bit type needs.
    is_gelu = dtype.itemsize == 2 and found.addend is None and _is_close(_Expansion(value).of(result), _GELU)
    return found._replace(has_gelu=True) if is_gelu else None


def _unshaped(value: ir.Value) -> ir.Value:
    return view_chain(value, placed.ReshapeOp).source


def _added_to(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """If all that happens to `value` is one addition: the sum, and the other term."""
    uses = list(value.uses)
    op = uses[0].owner.opview if len(uses) == 1 else None
    if isinstance(op, placed.ReshapeOp):
        return _added_to(op.result)
    if isinstance(op, placed.ElementwiseOp) and op.fn.value == "add":
        return op.result, op.inputs[1 - uses[0].operand_number]
    return None


def _is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=1e-6) for powers in wanted)


class _Expansion:
    """Multiplies an expression in `x` out, so that it does not matter how a model spells its GELU."""

    def __init__(self, x: ir.Value) -> None:
        self._known: dict[ir.Value, Polynomial | None] = {x: {(1, 0): 1.0}}

    def of(self, value: ir.Value) -> Polynomial | None:
        value = _unshaped(value)
        if value not in self._known and len(self._known) < _MAX_OPS:
            self._known[value] = None
            self._known[value] = self._expand(value) if dtypes.is_float(dtype_of(value)) else None
        return self._known.get(value)

    def _expand(self, value: ir.Value) -> Polynomial | None:
        op = producer(value)
        if not isinstance(op, placed.ElementwiseOp):
            while is_static_view(op):
                op = producer(op.input)
            return {(0, 0): constant_value(op)} if isinstance(op, placed.ConstantOp) else None
        terms = [term for operand in op.inputs if (term := self.of(operand)) is not None]
        if len(terms) < len(op.inputs):
            return None
        match op.fn.value, terms:
            case "cast", [a]:
                return a
            case "tanh", [a] if _is_close(a, _INNER):
                return {(0, 1): 1.0}
            case "add", [a, b]:
                return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
            case "mul", [a, b]:
                return _product(a, b)
            case "pow", [a, b] if b == {(0, 0): 3}:
                return _product(a, _product(a, a))
        return None


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (ax, at), left in a.items():
        for (bx, bt), right in b.items():
            result[ax + bx, at + bt] += left * right
    return result
