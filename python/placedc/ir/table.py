"""A table from op classes to plain functions."""

from collections.abc import Callable
from typing import Any

from mlir import ir


class OpTable[Function: Callable[..., Any]]:
    """Filled by using it as a decorator, `@table(placed.MatmulOp)`, and read as `table[op]`.

    Each function takes its own class of op, so `Function` has Any in the op's place.
    """

    def __init__(self) -> None:
        self._functions: dict[type, Function] = {}

    def __call__(self, *classes: type) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self._functions.update(dict.fromkeys(classes, function))
            return function

        return register

    def __contains__(self, op: ir.OpView | None) -> bool:
        return type(op) in self._functions

    def __getitem__(self, op: ir.OpView) -> Function:
        return self._functions[type(op)]

    def classes(self) -> set[type]:
        return set(self._functions)
