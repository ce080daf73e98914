"""PyTorch's views, as steps that a recipe can be read through and written through."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from placedc.frontend.recipes import build
from placedc.frontend.tensors import element_of
from placedc.plan.recipe import Recipe

_KEEP_ORDER = {"alias", "detach", "lift_fresh", "squeeze", "unsqueeze", "view", "_reshape_alias", "_unsafe_view"}


class Step(NamedTuple):
    read: Callable[[Recipe], Recipe]  # from the base to the view
    write: Callable[[Recipe, Recipe], Recipe]  # from the old base and the new view to the new base


def is_view(op: torch._ops.OpOverload) -> bool:
    return op.is_view or op.overloadpacket.__name__ in _KEEP_ORDER


def steps_of(op: torch._ops.OpOverload, args: Sequence[Any], view: torch.Tensor) -> list[Step]:
    """From the op's first operand to one of its results."""
    name, base, shape = op.overloadpacket.__name__, args[0], tuple(view.shape)
    if name in _KEEP_ORDER and view.dtype == base.dtype:
        return [_reshape(shape)]
    if name == "expand":
        dtype = element_of(view, name)
        return [Step(lambda x: build.apply("copy", shape, dtype, x), _unknown(op, shape).write)]
    if name in ("t", "transpose", "permute"):
        return [_permute(_order(name, args, base.ndim))]
    if name in ("slice", "select", "split", "split_with_sizes", "unbind"):
        position = 2 if name.startswith("split") else 1
        dim = (args[position] if len(args) > position else 0) % base.ndim
        start = (view.storage_offset() - base.storage_offset()) // max(base.stride(dim), 1)
        count = shape[dim] if view.ndim == base.ndim else 1
        step = args[4] if name == "slice" and len(args) > 4 and count > 1 else 1
        if step == 1:
            return [_slice(dim, start, start + count), _reshape(shape)]
        if (first := start - start % step) + count * step <= base.shape[dim]:
            in_periods = _reshape((*shape[:dim], count, step, *shape[dim + 1 :]))
            phase = _slice(dim + 1, start - first, start - first + 1)
            return [_slice(dim, first, first + count * step), in_periods, phase, _reshape(shape)]
    return [_unknown(op, shape)]


def write_through(steps: Sequence[Step], base: Recipe, value: Recipe) -> Recipe:
    return steps[0].write(base, write_through(steps[1:], steps[0].read(base), value)) if steps else value


def _order(name: str, args: Sequence[Any], dims: int) -> list[int]:
    if name == "permute":
        return [dim % dims for dim in args[1]]
    order, (a, b) = list(range(dims)), (0, -1) if name == "t" else args[1:]
    if dims:
        order[a], order[b] = order[b], order[a]
    return order


def _reshape(shape: tuple[int, ...]) -> Step:
    return Step(lambda x: build.reshape(x, shape), lambda old, new: build.reshape(new, old.shape))


def _permute(order: list[int]) -> Step:
    inverse = [order.index(dim) for dim in range(len(order))]
    return Step(lambda x: build.permute(x, order), lambda old, new: build.permute(new, inverse))


def _slice(dim: int, start: int, stop: int) -> Step:
    def write(old: Recipe, new: Recipe) -> Recipe:
        return build.concat([build.slice_(old, dim, 0, start), new, build.slice_(old, dim, stop, old.shape[dim])], dim)

    return Step(lambda x: build.slice_(x, dim, start, stop), write)


def _unknown(op: torch._ops.OpOverload, shape: tuple[int, ...]) -> Step:
    return Step(lambda x: build.unset(shape, str(op)), lambda old, new: build.unset(old.shape, str(op)))
