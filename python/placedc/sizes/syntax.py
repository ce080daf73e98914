"""Sizes as text, in the IR and in plans: `2*batch[1:64] + ((length[1:512] + 1) // 2)`. A symbol carries its bounds."""

import ast
import operator
from functools import lru_cache

from placedc.sizes.arithmetic import is_static, maximum, symbol
from placedc.sizes.extent import Extent, Size

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def size_text(size: Size) -> str:
    return size.text(bounded=True) if isinstance(size, Extent) else str(size)


def extent_texts(*sizes: Size) -> tuple[str, ...]:
    """Nothing if all are constants."""
    return () if is_static(*sizes) else tuple(map(size_text, sizes))


@lru_cache(maxsize=4096)
def parse_size(text: str) -> Size:
    """Raises ValueError if the text is no size."""
    try:
        return _size(ast.parse(text, mode="eval").body)
    except (SyntaxError, ZeroDivisionError, ValueError):
        raise ValueError(f"cannot read the size {text!r}: expected something like '2*n[1:64] + 1'") from None


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Subscript(ast.Name(name), ast.Slice(ast.Constant(int(low)), ast.Constant(int(high)))) if low <= high:
            return symbol(name, low, high)
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_size(left), _size(right))
        case ast.Call(ast.Name("max"), [a, b]):
            return maximum(_size(a), _size(b))
    raise ValueError
