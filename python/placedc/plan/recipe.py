"""How to make any box of a weight, from a checkpoint's tensors or from a seed, with NumPy alone.

The compiler traces the PyTorch code that converts or initialises weights, and a plan carries the result.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec import Struct

from placedc import dtypes
from placedc.layout.limits import Count
from placedc.plan.lazy_array import Box, LazyArray, box_shape, replaced
from placedc.plan.random_values import erfinv, sample

# By the names of ATen's ops.
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("abs", "ceil", "cos", "exp", "expm1", "floor", "log", "log1p", "sign")},
    **{name: getattr(np, name) for name in ("add", "maximum", "minimum", "sin", "sqrt", "tanh", "where")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "pow": np.power},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
    **{"copy": np.asarray, "erfinv": erfinv, "reciprocal": lambda x: 1 / x, "rsqrt": lambda x: 1 / np.sqrt(x)},
}


class Inputs(Struct, frozen=True):
    tensors: Mapping[str, LazyArray] = {}
    seed: int = 0


class Node(Struct, frozen=True, tag=True, array_like=True):
    shape: tuple[Count, ...]

    @property
    def operands(self) -> "tuple[Recipe, ...]":
        return ()

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        """The box is not empty."""
        raise NotImplementedError

    def leaves[T](self, kind: type[T]) -> Iterator[T]:
        if isinstance(self, kind):
            yield self
        for operand in self.operands:
            yield from operand.leaves(kind)


class Saved(Node, frozen=True):
    """A tensor of a checkpoint, in whichever dtype that has it."""

    name: str

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        return np.asarray(inputs.tensors[self.name][box])


class Constant(Node, frozen=True):
    dtype_name: str
    data: bytes

    @staticmethod
    def of(array: np.ndarray) -> "Constant":
        return Constant(array.shape, array.dtype.name, array.tobytes())

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        return np.asarray(np.frombuffer(self.data, dtypes.named(self.dtype_name)).reshape(self.shape)[box])


class Random(Node, frozen=True):
    distribution: Literal["uniform", "normal"]
    draw: Count  # tells it from the others of one seed

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        return sample(self.distribution, inputs.seed, self.draw, _positions(box, self.shape))


class Apply(Node, frozen=True):
    """An elementwise function, whose arguments broadcast to its shape."""

    function: str
    dtype_name: str
    arguments: "tuple[Recipe, ...]"

    @property
    def operands(self) -> "tuple[Recipe, ...]":
        return self.arguments

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        dtype, values = dtypes.named(self.dtype_name), []
        for x in self.arguments:
            aligned = zip(box[len(box) - len(x.shape) :], x.shape, strict=True)
            values.append(x.read(tuple(part if size > 1 else slice(0, 1) for part, size in aligned), inputs))
        with np.errstate(all="ignore"):
            if dtypes.is_float(dtype):
                values = [x.astype(dtypes.accumulator(dtype), copy=False) for x in values]
            result = np.asarray(FUNCTIONS[self.function](*values)).astype(dtype, copy=False)
        return np.broadcast_to(result, box_shape(box))


class View(Node, frozen=True):
    input: "Recipe"

    @property
    def operands(self) -> "tuple[Recipe, ...]":
        return (self.input,)


class Slice(View, frozen=True):
    dim: Count
    start: Count

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        part = box[self.dim]
        return self.input.read(replaced(box, self.dim, slice(part.start + self.start, part.stop + self.start)), inputs)


class Permute(View, frozen=True):
    order: tuple[Count, ...]

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        return self.input.read(tuple(box[self.order.index(x)] for x in range(len(box))), inputs).transpose(self.order)


class Reshape(View, frozen=True):
    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        """Along the dimensions that change, it reads the smallest box around the elements, and picks from that."""
        old, new = self.input.shape, self.shape
        first = _common_length(old, new)
        kept = _common_length(old[first:][::-1], new[first:][::-1])
        before, changed, after = box[:first], box[first : len(new) - kept], box[len(new) - kept :]
        positions = _positions(changed, new[first : len(new) - kept]).ravel()
        coordinates = np.unravel_index(positions, (1, *old[first : len(old) - kept]))
        around = tuple(slice(int(x.min()), int(x.max()) + 1) for x in coordinates)
        values = self.input.read((*before, *around[1:], *after), inputs)
        if values.size != math.prod(box_shape(box)):
            picks = np.ravel_multi_index([x - x.min() for x in coordinates], box_shape(around))
            values = values.reshape(*box_shape(before), -1, *box_shape(after)).take(picks, first)
        return values.reshape(box_shape(box))


class Concat(Node, frozen=True):
    dim: Count
    parts: "tuple[Recipe, ...]"

    @property
    def operands(self) -> "tuple[Recipe, ...]":
        return self.parts

    def overlaps(self, window: slice) -> "Iterator[tuple[Recipe, slice]]":
        """The parts that have some of these positions along `dim`, and which of their own those are."""
        start = 0
        for part in self.parts:
            low, high = max(window.start - start, 0), min(window.stop - start, part.shape[self.dim])
            if low < high:
                yield part, slice(low, high)
            start += part.shape[self.dim]

    def read(self, box: Box, inputs: Inputs) -> np.ndarray:
        values = [part.read(replaced(box, self.dim, own), inputs) for part, own in self.overlaps(box[self.dim])]
        if len({x.dtype for x in values}) > 1:  # NumPy has no type for bfloat16 and float16 together
            values = [x.astype(dtypes.accumulator(x.dtype)) for x in values]
        return np.concatenate(values, self.dim) if len(values) > 1 else values[0]


Recipe = Saved | Constant | Random | Apply | Slice | Permute | Reshape | Concat


@dataclass(frozen=True)
class Made:
    """What a recipe makes, as a lazy array."""

    recipe: Recipe
    inputs: Inputs

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe.shape

    def __getitem__(self, box: Box) -> np.ndarray:
        return self.recipe.read(box, self.inputs) if all(box_shape(box)) else np.empty(box_shape(box), np.float32)


class Conversions(Struct):
    """How transformers gets the tensors of a state_dict from those of a checkpoint."""

    recipes: dict[str, list[Recipe]] = {}  # by name, for each way in which it may have been saved
    prefix: str = ""  # of the base model, which a checkpoint's names may have or lack
    path: str = ""  # with which its tensors' names start, if it is part of another module


def _positions(box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Of a box's elements in the flattened tensor."""
    positions = np.zeros((), np.int64)
    for part, size in zip(box, shape, strict=True):
        positions = positions[..., None] * size + np.arange(part.start, part.stop)
    return positions


def _common_length(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
