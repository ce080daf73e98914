"""An IR value with the operators of an array, so that a lowering reads like its mathematics."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from mlir import ir

from placedc import dtypes
from placedc.dtypes import DType
from placedc.frontend.conditions import is_from_data, require
from placedc.frontend.shapes import broadcast_shapes, shared_length, sliced
from placedc.ir import build
from placedc.ir.access import counts_along
from placedc.ir.dialect import placed
from placedc.ir.types import dtype_of, shape_of
from placedc.layout import Shape
from placedc.sizes import Extent, Size, is_static, lower, maximum, product, span, upper


def _operator(fn: str, reflected: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    return lambda self, other: apply(fn, other, self) if reflected else apply(fn, self, other)


class Value:
    """Operators broadcast as NumPy's do, but never promote. Dimensions may count from the end."""

    def __init__(self, value: ir.Value) -> None:
        # Checked one by one, a malformed op is blamed on its ATen op, and nothing is built on top of it.
        if (op := build.producer(value)) is not None:
            op.verify()
        self.ir, self.shape, self.dtype = value, shape_of(value), dtype_of(value)
        self.ndim, self.size, self.is_float = len(self.shape), product(self.shape), dtypes.is_float(self.dtype)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    # On integers, these two round towards zero.
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__ = _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    eq, ne, max, min = _operator("eq"), _operator("ne"), _operator("max"), _operator("min")

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __invert__(self) -> "Value":
        return self ^ -1

    def is_nan(self) -> "Value":
        return self.ne(self)

    def cast(self, dtype: DType) -> "Value":
        return Value(build.cast(self.ir, dtype))

    def bitcast(self, dtype: DType) -> "Value":
        return Value(build.cast(self.ir, dtype, "bitcast"))

    def wide(self) -> "Value":
        """In the type in which PyTorch does arithmetic on it."""
        return self.cast(dtypes.accumulator(self.dtype))

    def dim(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def dims(self, dims: int | Iterable[int] | None) -> list[int]:
        """Ascending. None stands for all, and a scalar has none."""
        if dims is None or not self.ndim:
            return list(range(self.ndim))
        return sorted({self.dim(dim) for dim in ([dims] if isinstance(dims, int) else dims)})

    def others(self, dims: Iterable[int]) -> list[int]:
        return sorted(set(range(self.ndim)) - set(self.dims(dims)))

    def count(self, dims: Iterable[int]) -> Size:
        return product(self.shape[dim] for dim in dims)

    def reduce(self, combiner: str, dims: Iterable[int]) -> "Value":
        return Value(build.reduce(combiner, self.ir, self.dims(dims)))

    def scan(self, combiner: str) -> "Value":
        """Along the last dimension."""
        return Value(build.scan(combiner, self.ir))

    def argsort(self, descending: bool = False) -> "Value":
        """Along the last dimension."""
        return Value(build.sort(self.ir, descending))

    def reshape(self, shape: Sequence[Size]) -> "Value":
        if self.size == (size := product(shape)) or is_static(self.size, size):
            return Value(build.reshape(self.ir, shape))
        # A guard makes them equal, as it does n and 4 * (n // 4). The dimensions that both have stay apart.
        first = shared_length(self.shape, shape)
        last = shared_length(self.shape[first:][::-1], shape[first:][::-1])
        old, new = ((*x[:first], product(x[first : len(x) - last]), *x[len(x) - last :]) for x in (self.shape, shape))
        return Value(build.reshape(self.reshape(old).spelt(new).ir, shape))

    def spelt(self, shape: Sequence[Size]) -> "Value":
        """With these for its first sizes, which equal its own in every call that is accepted."""
        x = self
        for dim, (own, size) in enumerate(zip(self.shape, shape, strict=False)):
            if not (own == size or is_static(own, size)):
                require(own - size, "==", f"sizes of {own} and {size} must be equal")
                x = x.narrow(dim, 0, size)
        return x

    def flatten(self) -> "Value":
        return self.reshape([self.size])

    def at_least_1d(self) -> "Value":
        return self.reshape(self.shape or [1])

    def reshape_dim(self, dim: int, *sizes: Size) -> "Value":
        """With `sizes` in the place of one dimension."""
        return self.reshape(build.resized(self.shape, self.dim(dim), *sizes))

    def transpose(self, order: Iterable[int]) -> "Value":
        return Value(build.transpose(self.ir, [self.dim(dim) for dim in order]))

    def untranspose(self, order: Sequence[int]) -> "Value":
        """The inverse of `transpose`."""
        return self.transpose(sorted(range(self.ndim), key=lambda dim: self.dim(order[dim])))

    def move(self, source: int, target: int) -> "Value":
        order = self.others([source])
        order.insert(self.dim(target), source)
        return self.transpose(order)

    def expand(self, shape: Sequence[Size]) -> "Value":
        if self.shape == tuple(shape):
            return self
        pairs = zip(self.shape[::-1], shape[::-1], strict=False)
        x = self.spelt([own if own == 1 else size for own, size in pairs][::-1])
        if broadcast_shapes(x.shape, shape) != tuple(shape):
            raise ValueError(f"the shape {list(self.shape)} does not broadcast to {list(shape)}")
        return Value(build.expand(x.ir, shape))

    def broadcast(self, shape: Sequence[Size], dims: Sequence[int]) -> "Value":
        """Repeated to `shape`, of which its own dimensions become `dims`."""
        return Value(
            build.broadcast(self.spelt([shape[dim] for dim in dims]).ir, shape, [dim % len(shape) for dim in dims])
        )

    def spread(self, like: "Value", dims: Iterable[int]) -> "Value":
        """Repeated along the dimensions that reducing `like` over `dims` dropped."""
        return self.broadcast(like.shape, like.others(dims))

    def slice(self, dim: int, start: Size | None, stop: Size | None, step: int = 1) -> "Value":
        return self.narrow(dim, *sliced(self.shape[dim], start, stop, step), step)

    def narrow(self, dim: int, start: Size, count: Size, step: int = 1) -> "Value":
        """`count` elements, which lie within the dimension in every call that is accepted."""
        size, last = self.shape[dim], start + (count - 1) * step
        lowest, highest = (start, last) if step > 0 else (last, start)
        # A call whose data fails a check runs on, and a gather reads nothing outside its input.
        if is_from_data(size, start, count) and (lower(lowest) < 0 or upper(highest - size) >= 0):
            return self.move(dim, 0).gather(iota(count) * step + start).move(0, dim)
        return Value(build.slice_(self.ir, self.dim(dim), span(start, start + count * step, step)))

    def select(self, dim: int, index: Size) -> "Value":
        size = self.shape[dim]
        index = index + size if index < 0 else index
        for room in (index, size - 1 - index):
            require(room, ">=", f"an index is out of range for a dimension of size {size}")
        return self.narrow(dim, index, 1).reshape_dim(dim)

    def windows(self, dim: int, taps: Size, stride: int = 1, dilation: int = 1) -> "Value":
        if taps == 1:
            picked = self.slice(dim, 0, None, stride)
            return picked.reshape_dim(dim, picked.shape[dim], 1)
        return Value(build.windows(self.ir, self.dim(dim), taps, stride, dilation))

    def pad(self, dim: int, before: Size, after: Size, fill: float = 0) -> "Value":
        """Negative amounts cut."""
        added = maximum(before, 0), maximum(after, 0)
        padded = Value(build.pad(self.ir, self.dim(dim), *added, _stored(fill, self.dtype)))
        size = self.shape[dim] + before + after
        return padded.narrow(dim, added[0] - before, max(size, 0) if is_static(size) else size)

    def gather(self, *indices: "Value", batch: int = 0) -> "Value":
        # In `x[arange(n), i]` each row looks only into itself. As a batch dimension, it can be split with no boxing.
        while len(indices) > 1 and indices[0].shape[: batch + 1] == self.shape[: batch + 1]:
            if not counts_along(indices[0].ir, batch):
                break
            indices, batch = indices[1:], batch + 1
        return Value(build.gather(self.ir, self._aligned(indices, batch), batch))

    def _aligned(self, indices: Sequence["Value"], batch: int) -> list[ir.Value]:
        return [index.spelt((*self.shape[:batch], *indices[0].shape[batch:])).ir for index in indices]

    def scatter(self, combiner: str, indices: Sequence["Value"], updates: "Operand", batch: int = 0) -> "Value":
        shape = (*self.shape[:batch], *indices[0].shape[batch:], *self.shape[batch + len(indices) :])
        # A 16-bit total would stop growing after a few hundred updates.
        target = self.wide() if combiner in ("sum", "prod") else self
        updates = full(shape, updates, target.dtype)
        result = build.scatter(combiner, target.ir, self._aligned(indices, batch), updates.ir, batch)
        return Value(result).cast(self.dtype)

    def __matmul__(self, other: "Value") -> "Value":
        if self.dtype != other.dtype:
            raise ValueError("the factors of a matrix product must have one dtype")
        return Value(build.matmul(self.ir, other.spelt((*self.shape[: other.ndim - 2], self.shape[-1])).ir))


Operand = Value | float | Extent


def _stored(number: float, dtype: DType) -> float:
    """Integers wrap around, as they do in PyTorch."""
    if dtypes.is_float(dtype) or dtype == dtypes.BOOL:
        return number
    return np.array(int(number) % 2**64, np.uint64).astype(dtype).item()


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand.cast(dtype)
    return Value(build.constant(operand if isinstance(operand, Extent) else _stored(operand, dtype), dtype))


def full(shape: Sequence[Size], fill: Operand, dtype: DType) -> Value:
    return as_value(fill, dtype).expand(shape)


def iota(size: Size) -> Value:
    return Value(build.iota(size))


def positions(shape: Sequence[Size], dim: int) -> Value:
    """Each element's position along `dim`."""
    return iota(shape[dim]).broadcast(shape, [dim])


def linear_positions(shape: Sequence[Size]) -> Value:
    return iota(product(shape)).reshape(shape)


def common_shape(operands: Iterable[Operand]) -> Shape:
    return broadcast_shapes(*(operand.shape for operand in operands if isinstance(operand, Value)))


def apply(fn: str, *operands: Operand) -> Value:
    """A scalar function. Numbers take the type of the last tensor."""
    shape, dtype = common_shape(operands), [x.dtype for x in operands if isinstance(x, Value)][-1]
    inputs = [x.expand(shape) if isinstance(x, Value) else full(shape, x, dtype) for x in operands]
    sources = [build.producer(x.ir) for x in inputs]
    # The gradient of a mean starts as one number. Computed for each element, it would be stored for each.
    scalars = [op.input for op in sources if isinstance(op, placed.BroadcastOp) and not shape_of(op.input)]
    if len(scalars) == len(inputs):
        return Value(build.elementwise(fn, *scalars)).expand(shape)
    return Value(build.elementwise(fn, *(x.ir for x in inputs)))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    return apply("select", condition, if_true, if_false)


def concat(parts: Sequence[Value], dim: int) -> Value:
    dim = parts[0].dim(dim)
    return Value(build.concat([x.spelt(build.resized(parts[0].shape, dim, x.shape[dim])).ir for x in parts], dim))
