"""What a model can say about layouts. These are custom ops, so they survive export; eagerly they change nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from placedc import dtypes
from placedc.errors import LayoutError
from placedc.frontend.tensors import element_of
from placedc.layout import Layout, Placement, Shape, Split, as_sbp, sbp_text
from placedc.layout import placement as as_placement
from placedc.layout.global_tensor import GlobalTensor
from placedc.layout.layout import fit_sbp

_COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def to_global[T: (torch.Tensor, GlobalTensor)](x: T, placement: Placement | str | None = None, sbp: object = None) -> T:
    """`x` in that layout. A part that is left out is inferred."""
    if isinstance(x, GlobalTensor):
        return x.to_global(placement, sbp)
    _require_tensor(x, "to_global takes")
    # Sizes may be symbolic here, so the importer checks the SBP against them.
    axes = None if sbp is None else sbp_text(as_sbp(sbp))
    if sbp is not None:
        fit_sbp(sbp, x.shape)
    return _to_global(x, None if placement is None else str(as_placement(placement)), axes)


def local_map(
    fn: Callable[..., Any], placement: Placement | str, in_sbp: object, out_sbp: object
) -> Callable[..., Any]:
    """A function of global tensors that calls `fn` on each rank's shards.

    `in_sbp` has an SBP for each argument, with None for one that is not a tensor, and `out_sbp` one for each result.
    Where there is one of either, the list may be left out.
    """
    where = as_placement(placement)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        sbps = _one_each(in_sbp, len(args), "in_sbp", "arguments")
        results = [
            fn(*(_shard(x, where, sbp, rank) for x, sbp in zip(args, sbps, strict=True)), **kwargs)
            for rank in where.ranks
        ]
        if not isinstance(results[0], tuple | list):
            return _join(results, where, _one_each(out_sbp, 1, "out_sbp", "results")[0])
        sbps = _one_each(out_sbp, len(results[0]), "out_sbp", "results")
        joined = [_join(shards, where, sbp) for sbp, *shards in zip(sbps, *results, strict=True)]
        return joined if isinstance(results[0], list) else tuple(joined)

    return mapped


def _require_tensor(x: object, role: str) -> None:
    if not isinstance(x, torch.Tensor):
        raise LayoutError(f"{role} a tensor, not a {type(x).__name__}")


def _one_each(sbp: object, count: int, name: str, things: str) -> Sequence[object]:
    if isinstance(sbp, tuple | list) and len(sbp) == count:
        return sbp
    if count != 1:
        raise LayoutError(f"local_map's {name} must list an SBP for each of the {count} {things}, not be {sbp!r}")
    return [sbp]


def _shard(x: Any, where: Placement, sbp: object, rank: int) -> Any:
    if sbp is None and not isinstance(x, torch.Tensor):
        return x
    _require_tensor(x, "an argument for which local_map has an SBP must be")
    return _to_local(x, str(where), sbp_text(Layout.of(where, sbp, _shape(x)).sbp), rank)


def _join(shards: Sequence[torch.Tensor], where: Placement, sbp: object) -> torch.Tensor:
    for shard in shards:
        _require_tensor(shard, "each result of a function under local_map must be")
    layout, _ = _whole(shards, str(where), sbp)
    return _from_local(list(shards), str(where), sbp_text(layout.sbp))


def _shape(x: torch.Tensor) -> Shape:
    return tuple(map(int, x.shape))


def _whole(shards: Sequence[torch.Tensor], placement: str, sbp: object) -> tuple[Layout, Shape]:
    """The layout and the shape of the tensor that has these shards."""
    shapes = [_shape(shard) for shard in shards]
    layout = Layout.of(placement, sbp, (0,) * len(shapes[0]))
    sizes = list(shapes[0])
    if all(len(shape) == len(sizes) for shape in shapes):
        for dim in range(len(sizes)):
            splits = [isinstance(axis, Split) and axis.dim == dim for axis in layout.sbp]
            replicas = math.prod(n for n, split in zip(layout.placement.mesh, splits, strict=True) if not split)
            sizes[dim] = sum(shape[dim] for shape in shapes) // replicas
    whole = tuple(sizes)
    if not layout.fits(whole) or shapes != [layout.local_shape(whole, rank) for rank in layout.placement.ranks]:
        raise LayoutError(
            f"local_map's results, of shapes {[list(shape) for shape in shapes]}, "
            f"are not the shards of a tensor with the layout {layout}"
        )
    if len({shard.dtype for shard in shards}) > 1:
        raise LayoutError("local_map's results have different dtypes on different ranks")
    return layout, whole


def _positions(layout: Layout, shape: Shape, rank: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """The index of a rank's shard in the whole tensor."""
    held = [
        torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs or [range(0)]])
        for runs in layout.runs(shape, rank)
    ]
    return tuple(x.reshape([len(x)] + [1] * (len(held) - 1 - dim)) for dim, x in enumerate(held))


def _take_shard(x: torch.Tensor, placement: str, sbp: str, rank: int) -> torch.Tensor:
    layout = Layout.of(placement, sbp, _shape(x))
    shard = x[_positions(layout, _shape(x), rank, x.device)].clone(memory_format=torch.contiguous_format)
    if layout.combiner and any(layout.term(rank)):
        return torch.full_like(shard, dtypes.identity(layout.combiner, element_of(x, "local_map's argument")))
    return shard


def _join_shards(shards: list[torch.Tensor], placement: str, sbp: str) -> torch.Tensor:
    layout, shape = _whole(shards, placement, sbp)
    terms: dict[tuple[int, ...], torch.Tensor] = {}
    # Backwards, so that the first of several replicas is the one that counts.
    for rank, shard in reversed(list(zip(layout.placement.ranks, shards, strict=True))):
        term = terms.setdefault(layout.term(rank), shard.new_empty(shape))
        term[_positions(layout, shape, rank, shard.device)] = shard
    return functools.reduce(_COMBINE[layout.combiner or "sum"], (terms[term] for term in sorted(terms)))


def _copy(x: torch.Tensor, placement: str | None, sbp: str | None) -> torch.Tensor:
    return x.clone()


def _define(name: str, definition: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An op that export keeps whole. Its shape and its gradient are those of `definition`."""
    op = torch.library.custom_op(f"placedc::{name}", definition, mutates_args=())
    op.register_fake(definition)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.inputs = inputs

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        tensors, *options = ctx.inputs
        _, pull_back = torch.func.vjp(lambda x: definition(x, *options), tensors)
        return *pull_back(gradient), *[None] * len(options)

    op.register_autograd(backward, setup_context=remember)
    return op


_to_global = _define("to_global", _copy)
_to_local = _define("to_local", _take_shard)
_from_local = _define("from_local", _join_shards)
