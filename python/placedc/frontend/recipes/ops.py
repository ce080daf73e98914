"""The recipe of each ATen op that has one. An op that works in place goes by the name of the one that does not."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from placedc import dtypes
from placedc.frontend.recipes import build
from placedc.plan.recipe import FUNCTIONS, Random, Recipe

Operand = Recipe | float


@dataclass(frozen=True)
class Result:
    shape: tuple[int, ...]
    dtype: dtypes.DType
    draws: Iterator[int]

    def apply(self, function: str, *arguments: Operand) -> Recipe:
        return build.apply(function, self.shape, self.dtype, *arguments)

    def wide(self, function: str, *arguments: Operand) -> Recipe:
        """A step on the way, which is not rounded to 16 bits."""
        return build.apply(function, self.shape, dtypes.accumulator(self.dtype), *arguments)

    def draw(self, distribution: Literal["uniform", "normal"], shift: Operand, scale: Operand) -> Recipe:
        return self.apply("add", self.wide("mul", Random(self.shape, distribution, next(self.draws)), scale), shift)


def _elementwise(function: str, result: Result, *operands: Operand, **options: Any) -> Recipe | None:
    return None if options.get("rounding_mode") else result.apply(function, *operands)


def _sum(function: str, result: Result, x: Operand, y: Operand, alpha: float = 1) -> Recipe:
    return result.apply(function, x, y if alpha == 1 else result.wide("mul", y, alpha))


def _clamp(result: Result, x: Recipe, low: Operand | None = None, high: Operand | None = None) -> Recipe:
    x = x if low is None else result.apply("maximum", x, low)
    return x if high is None else result.apply("minimum", x, high)


def _uniform(result: Result, x: Recipe, low: float = 0, high: float = 1, **_: Any) -> Recipe:
    return result.draw("uniform", low, high - low)


def _normal(result: Result, mean: Operand = 0, std: Operand = 1, size: object = None, **_: Any) -> Recipe:
    return result.draw("normal", mean, std)


def _stack(result: Result, parts: Sequence[Recipe], dim: int = 0) -> Recipe:
    dim %= len(result.shape)
    return build.concat([build.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:])) for x in parts], dim)


def _filling(value: float | None) -> Callable[..., Recipe]:
    """Without a value of its own, it takes its last argument."""
    return lambda result, *args, **_: result.apply("copy", args[-1] if value is None else value)


# Each takes the result's type and the op's arguments, and gives None for those that it has no recipe for.
FACTORIES: dict[str, Callable[..., Recipe | None]] = {
    **dict.fromkeys(
        ("empty", "empty_like", "empty_strided", "new_empty"), lambda result, *_, **__: build.unset(result.shape)
    ),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), _filling(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filling(1)),
    **dict.fromkeys(("full", "full_like", "new_full"), _filling(None)),
}
RECIPES: dict[str, Callable[..., Recipe | None]] = {
    **FACTORIES,
    **{name: functools.partial(_elementwise, name) for name in FUNCTIONS},
    **{name: functools.partial(_sum, name) for name in ("add", "sub")},
    **dict.fromkeys(("rand", "rand_like"), lambda result, *_, **__: result.draw("uniform", 0, 1)),
    **dict.fromkeys(("randn", "randn_like"), lambda result, *_, **__: result.draw("normal", 0, 1)),
    "_to_copy": lambda result, x, **_: result.apply("copy", x),
    "cat": lambda result, parts, dim=0: build.concat(parts, dim % len(result.shape)),
    "clamp": _clamp,
    "clamp_max": lambda result, x, high: _clamp(result, x, None, high),
    "clamp_min": _clamp,
    "clone": lambda result, x, **_: x,
    "copy": lambda result, x, source, *_: result.apply("copy", source),
    "fill": _filling(None),
    "masked_fill": lambda result, x, mask, value: result.apply("where", mask, value, x),
    "normal": _normal,
    "normal_": lambda result, x, *args, **kwargs: _normal(result, *args, **kwargs),
    "rsub": lambda result, x, y, alpha=1: _sum("sub", result, y, x, alpha),
    "stack": _stack,
    "uniform": _uniform,
    "zero": _filling(0),
}
