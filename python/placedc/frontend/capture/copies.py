"""`contiguous` and `reshape` copy at most sizes, and at a few, such as 1, return the memory of their operand.

A trace always copies. That shows only if one of the two tensors is written in place, and then the other is read.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from placedc.frontend.capture.symbols import Symbols
from placedc.frontend.frames import calling_frame

_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


def copying_function(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Its name, if the call may or may not copy. A `to` that only asks for a memory format is a `contiguous`."""
    name = getattr(getattr(fn, "overloadpacket", fn), "__name__", "")
    if name == "to" and kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format:
        dtypes = {x.dtype if isinstance(x, torch.Tensor) else x for x in (*args, *kwargs.values()) if _has_dtype(x)}
        return "contiguous" if len(dtypes) == 1 and not kwargs.get("copy") else None
    return name if name in _MAY_COPY else None


def _has_dtype(x: object) -> bool:
    return isinstance(x, torch.Tensor | torch.dtype)


class _Copy(NamedTuple):
    source: torch.Tensor
    result: torch.Tensor
    is_reshaped: bool
    line: str


class Copies:
    """Keeps from a plan the sizes at which it would show."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        # Both are by memory. The second has the chains of copies through which a write may have reached it.
        self._neighbours: dict[int, list[tuple[int, _Copy]]] = defaultdict(list)
        self._reached: dict[int, list[tuple[_Copy, ...]]] = defaultdict(list)

    def add(self, name: str, source: object, result: object) -> None:
        if not isinstance(source, FunctionalTensor) or not isinstance(result, FunctionalTensor):
            return
        varies = any(isinstance(size, torch.SymInt) for size in (*source.shape, *source.stride(), *result.shape))
        if varies and _memory(source) != _memory(result):
            copy = _Copy(source, result, name != "contiguous", calling_frame())
            self._neighbours[_memory(source)].append((_memory(result), copy))
            self._neighbours[_memory(result)].append((_memory(source), copy))

    def write(self, tensors: Iterable[object]) -> None:
        pending: list[tuple[int, int, tuple[_Copy, ...]]] = [(memory, memory, ()) for memory in _memories(tensors)]
        while pending:
            memory, previous, chain = pending.pop()
            for other, copy in self._neighbours.get(memory, ()):
                if other != previous:
                    self._reached[other].append((*chain, copy))
                    pending.append((other, memory, (*chain, copy)))

    def read(self, tensors: Iterable[object]) -> None:
        for memory in _memories(tensors) if self._reached else ():
            for chain in self._reached.pop(memory, ()):
                self._symbols.require(sympy.Or(*map(_is_copied, chain)), chain[0].line)


def _is_copied(copy: _Copy) -> Any:
    """The sizes at which an eager call copies too."""
    sizes, strides = _expressions(copy.source.shape), _expressions(copy.source.stride())
    if not copy.is_reshaped:
        dims = zip(sizes, strides, _expressions(copy.result.stride()), strict=True)
        return sympy.Or(*(sympy.Ne(size, 1) & sympy.Ne(stride, wanted) for size, stride, wanted in dims))
    new_sizes = _expressions(copy.result.shape)
    # Two dimensions with only ones between them do not follow on in memory, and the new shape has no border there.
    return sympy.Or(
        *(
            sympy.And(
                *(sympy.Ne(sizes[dim], 1) for dim in (outer, inner)),
                *(sympy.Eq(size, 1) for size in sizes[outer + 1 : inner]),
                sympy.Ne(strides[outer], strides[inner] * sizes[inner]),
                *(sympy.Ne(math.prod(sizes[inner:]), math.prod(new_sizes[dim:])) for dim in range(len(new_sizes))),
            )
            for outer, inner in itertools.combinations(range(len(sizes)), 2)
        )
    )


def _expressions(sizes: Sequence[Any]) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in sizes]


def _memories(tensors: Iterable[object]) -> list[int]:
    return [_memory(x) for x in tensors if isinstance(x, FunctionalTensor) and x.layout == torch.strided]


def _memory(x: FunctionalTensor) -> int:
    return x.elem.untyped_storage()._cdata
