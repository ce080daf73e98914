"""How ops that pick by data are traced, so that each new size has one op that finds it, and a bound."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph
from torch.utils._sympy.numbers import int_oo

aten = torch.ops.aten
UNIQUES = (aten._unique.default, aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default)


def picks_by_mask(op: OpOverload, args: Any) -> bool:
    return op is aten.masked_select.default or (op is aten.index.Tensor and any(map(_is_mask, args[1])))


def picked_by_positions(op: OpOverload, x: Tensor, indices: Any) -> Tensor:
    """With `nonzero` for each mask."""
    if op is aten.masked_select.default:
        x, mask = torch.broadcast_tensors(x, indices)
        x, indices = x.reshape(-1), [mask.reshape(-1)]
    positions: list[Tensor | None] = []
    for index in indices:
        for own, size in zip(index.shape, x.shape[len(positions) :], strict=False) if _is_mask(index) else ():
            torch._check_index(own == size, lambda: "the shape of a mask does not match the tensor that it indexes")
        positions += index.nonzero().unbind(1) if _is_mask(index) else [index]
    return aten.index.Tensor(x, positions)


def with_positive_dim(op: OpOverload, args: Any) -> tuple[Any, ...]:
    """PyTorch works out a wrong shape for the unique rows along a negative dimension."""
    given = zip(op._schema.arguments, args, strict=False)
    return tuple(x + args[0].ndim if formal.name == "dim" and (x or 0) < 0 else x for formal, x in given)


def bound_by_input(result: Tensor, x: Tensor) -> None:
    """PyTorch leaves out this bound where the input's size varies."""
    for count, size in zip(result.shape, x.shape if result.ndim == x.ndim else [x.numel()], strict=True):
        most = size.node.shape_env.bound_sympy(size.node.expr).upper if isinstance(size, torch.SymInt) else size
        if most != int_oo:
            torch._check(count <= int(most))


def drop_claims_on_offsets(graph: Graph) -> None:
    """Of a slice whose start is data, PyTorch asserts that it lies in its storage. A plan has no such offsets."""
    for offset in graph.find_nodes(op="call_function", target=aten.sym_storage_offset.default):
        for assertion in [user for claim in offset.users for user in claim.users]:
            if assertion.target is aten._assert_scalar.default:
                graph.erase_node(assertion)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
