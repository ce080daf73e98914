"""The table of lowerings, and what a lowering is told about the call that it lowers.

A lowering takes a `Call`, then the op's arguments in the order of its schema, less those that the type of the result
already says (dtype, device, memory format). Its result is then cast to that type, and given its dimensions of size 1.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from placedc import dtypes
from placedc.dtypes import DType
from placedc.frontend.capture.symbols import traced_shape, traced_size
from placedc.frontend.data_sizes import DataSizes
from placedc.frontend.tensors import dtype_from
from placedc.frontend.value import Value, apply, linear_positions
from placedc.ir import build, source
from placedc.layout import Shape
from placedc.sizes import Size, maximum, product

aten, prims = torch.ops.aten, torch.ops.prims

_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


class Unsupported(Exception):
    """An op, or this use of it, cannot be lowered. The message says why."""


@dataclass
class RandomStream:
    """The random ops of one function. Each has a key of its own, so no two are ever merged."""

    state: Value
    draws: int = 0
    _starts: dict[int, int] = field(default_factory=dict)

    @contextmanager
    def at(self, position: int | None) -> Iterator[None]:
        """An op at a position that the model's generator has been at before, as in a checkpoint, draws the same."""
        latest = self.draws
        if position is not None:
            self.draws = self._starts.setdefault(position, latest)
        yield
        self.draws = max(self.draws, latest)

    def bits(self, shape: Sequence[Size]) -> Value:
        """64 random bits for each element. They depend on its global position, and so on no layout."""
        key = apply("random", self.state, self.draws)
        self.draws += 1
        return apply("random", key, linear_positions(shape))


@dataclass(frozen=True)
class Call:
    node: torch.fx.Node
    types: list[Any]  # the shape and dtype of each result
    random: RandomStream
    sizes: DataSizes

    @property
    def shape(self) -> Shape:
        return self.types[0][0]

    @property
    def dtype(self) -> DType:
        return self.types[0][1]

    def example(self, position: int) -> Any:
        """What PyTorch traced an argument with: a fake tensor, or a number."""
        argument = self.node.args[position]
        return argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument

    def strides(self, position: int) -> Shape:
        return tuple(map(traced_size, self.example(position).stride()))

    def is_dense(self, position: int, order: Sequence[int]) -> bool:
        """Whether PyTorch had an argument without gaps in memory, with its dimensions in this order."""
        shape, strides, step = traced_shape(self.example(position)), self.strides(position), product([])
        for dim in reversed(order):
            if shape[dim] != 1 and strides[dim] not in (step, maximum(step, 1)):
                return 0 in shape
            step *= shape[dim]
        return True

    def common_dtype(self) -> DType:
        """The type to which PyTorch promotes the first two arguments."""
        a, b = (_STAND_INS.get(type(x), x) for x in (self.example(0), self.example(1)))
        if not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor):
            return dtypes.FLOAT64 if isinstance(a + b, float) else dtypes.INT64
        return dtype_from(torch.result_type(a, b)) or dtypes.FLOAT64

    def check(self, condition: Value, problem: str) -> None:
        """Fails the call, naming the source line, unless every element is true."""
        if condition.size:
            build.check(condition.ir, source.describe(source.current_location(), problem, is_for_plan=True))


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    takes_numbers: bool  # whether a scalar argument may be a Value, as the result of `Tensor.item` is


_TABLE: dict[object, Lowering] = {}


def lowers[Function: Callable[..., Any]](*ops: object, takes_numbers: bool = False) -> Callable[[Function], Function]:
    """Enters a function in the table, for single overloads or for all overloads of an op."""

    def enter(function: Function) -> Function:
        _TABLE.update(dict.fromkeys(ops, Lowering(function, takes_numbers)))
        return function

    return enter


def lowered_ops() -> list[Any]:
    """Each ATen overload that has a lowering."""
    packets = (op for op in _TABLE if isinstance(op, torch._ops.OpOverloadPacket))
    overloads = [*_TABLE, *(getattr(packet, name) for packet in packets for name in packet.overloads())]
    return [op for op in overloads if isinstance(op, torch._ops.OpOverload) and lowering_of(op)]


def lowering_of(op: object) -> Lowering | None:
    if isinstance(op, torch._ops.OpOverload) and op not in _TABLE:
        return None if op._schema.is_mutable else _TABLE.get(op.overloadpacket)
    return _TABLE.get(op)
