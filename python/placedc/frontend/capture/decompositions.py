"""Which ATen ops stay whole in a trace, and what becomes of the others."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from placedc.frontend.aten import lowered_ops, lowering_of

# Their decompositions make tracing fail. The first brings in a constant, and the others are refused by name.
_BROKEN = (torch.ops.aten.lift_fresh.default, torch.ops.aten.complex.default, torch.ops.aten.polar.default)


def _are_probabilities(x: torch.Tensor, target: torch.Tensor, *_: object) -> torch.Tensor:
    return (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)


# What PyTorch's kernels check, and its decompositions do not.
_CHECKS = {
    torch.ops.aten.binary_cross_entropy.default: (_are_probabilities, "inputs and targets must be between 0 and 1"),
}


def _of_input_size(gradient: torch.Tensor, output_size: object, input_size: list[int], *_: object) -> torch.Tensor:
    return gradient.new_empty(input_size)


# Ops with lowerings, whose results PyTorch can work out only for constant sizes.
RESULT_TYPES: dict[OpOverload, Callable[..., Any]] = {
    getattr(torch.ops.aten, f"{name}{axes}d_backward").default: _of_input_size
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for axes in (1, 3)
}


def _checked(decomposition: Callable[..., Any], is_valid: Callable[..., Any], problem: str) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        torch._assert_async(is_valid(*args).all(), problem)
        return decomposition(*args, **kwargs)

    return checked


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For the ops that have no lowering. A composite op needs none: PyTorch defines it by other ops."""
    return {
        op: _checked(decomposition, *_CHECKS[op]) if op in _CHECKS else decomposition
        for op, decomposition in decomposition_table.items()
        if isinstance(op, OpOverload) and op.namespace == "aten" and not op._schema.is_mutable
        if lowering_of(op) is None and op not in _BROKEN and not _is_composite(op)
    }


@functools.cache
def whole_composites() -> frozenset[OpOverload]:
    """Composite ops that have a lowering, such as `linear`. One that may return its operand cannot stay whole."""
    return frozenset(op for op in lowered_ops() if _is_composite(op) and not _may_alias(op))


def _is_composite(op: OpOverload) -> bool:
    is_registered = torch._C._dispatch_has_kernel(op.name())
    return is_registered and op._can_decompose() and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def _may_alias(op: OpOverload) -> bool:
    return torch.Tag.maybe_aliasing_or_mutating in op.tags or any(x.alias_info for x in op._schema.arguments)
