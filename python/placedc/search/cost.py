"""The cost model: how long an op or a boxing takes on the rank that has the largest shard, in the largest call."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from mlir import ir

from placedc.ir.access import is_view
from placedc.ir.dialect import placed
from placedc.ir.types import dtype_of
from placedc.layout import Broadcast, Layout, Partial, Placement, Sbp, Shape, Split
from placedc.layout.routes import moved_on_axis
from placedc.plan.hardware import Device, Hardware, Link
from placedc.sizes import estimate

_FREE = (
    placed.ParameterOp,
    placed.ConstantOp,
    placed.IotaOp,
    placed.SizeOp,
    placed.ToGlobalOp,
    placed.ToLocalOp,
    placed.FromLocalOp,
)


def is_free(op: ir.OpView) -> bool:
    """Whether the op computes nothing and stores nothing of its own."""
    return is_view(op) or isinstance(op, _FREE)


def op_seconds(op: ir.OpView, shapes: Sequence[Shape], device: Device, pieces: int = 1, packs: bool = False) -> float:
    """`shapes` are one rank's: those of the operands, and then that of the result.

    A matmul that runs in `pieces` reads its right side once for each. One that `packs` it first, as a CPU does unless
    it is constant, reads and writes it once more.
    """
    if is_free(op) or not op.results:
        return 0.0
    dims = [list(map(estimate, shape)) for shape in shapes]
    width, sizes = dtype_of(op.result).itemsize, [math.prod(shape) for shape in dims]
    if isinstance(op, placed.ElementwiseOp):
        return sizes[-1] * width / device.element_bandwidth
    flops, streamed, copied, touched = 0, 0, 0, sizes[-1]
    if isinstance(op, placed.MatmulOp):
        flops, streamed, copied = 2 * sizes[-1] * dims[0][-1], sizes[1] * pieces, sizes[1] * packs
        if op.groups is not None:  # no more matrices are read than there are rows
            streamed = min(streamed, sizes[2] * math.prod(dims[1][1:]))
    elif isinstance(op, placed.GroupedOuterOp):
        flops, streamed = 2 * sizes[0] * dims[1][-1], sizes[-1]
    elif isinstance(op, placed.AttentionOp):
        flops, streamed = 2 * (sizes[0] + sizes[-1]) * dims[1][1], sizes[1] + sizes[2]
    elif isinstance(op, placed.AttentionGradientOp):
        # The three gradients are one kernel of five products, and each pays a third.
        flops, streamed = 5 * 2 * sizes[1] * dims[2][1] // 3, (sizes[2] + sizes[3]) // 3
    elif isinstance(op, placed.GatherOp):
        streamed = sizes[-1]
    elif isinstance(op, placed.ScatterOp):
        streamed = touched = sizes[1]
    else:
        touched = max(sizes)
    arithmetic = flops / (device.flops_16bit if width == 2 else device.flops)
    # Weights arrive behind the arithmetic, so the longer of the two counts, and a little more where they are close.
    overlapped = math.hypot(arithmetic, width * streamed / device.memory_bandwidth)
    moving = width * (2 * copied / device.memory_bandwidth + touched / device.element_bandwidth)
    return device.kernel_latency + overlapped + moving


@lru_cache(maxsize=1 << 16)
def largest_shard(shape: Shape, layout: Layout) -> tuple[int, ...]:
    return tuple(map(estimate, layout.local_shape(shape, layout.placement.ranks[0])))


def boxing_seconds(shape: Shape, width: int, source: Layout, target: Layout, hardware: Hardware) -> float:
    """Each mesh axis that changes is a collective of its own, on what the other axes leave of the tensor."""
    mesh = source.placement.mesh
    if source.placement != target.placement:
        terms = math.prod(ranks for ranks, sbp in zip(mesh, source.sbp, strict=True) if isinstance(sbp, Partial))
        most = max(math.prod(largest_shard(shape, source)), terms * math.prod(largest_shard(shape, target)))
        return transfer_seconds(most * width, link_between(source.placement, target.placement, hardware))
    seconds, disturbed = 0.0, set[int]()
    pairs = list(zip(source.sbp, target.sbp, strict=True))
    is_cut = [isinstance(old, Split) or isinstance(new, Split) for old, new in pairs]
    for axis, (old, new) in enumerate(pairs):
        # A split cuts what earlier axes leave of its dimension, so it moves when they do.
        if mesh[axis] == 1 or (old == new and not (isinstance(old, Split) and old.dim in disturbed)):
            continue
        disturbed.update(sbp.dim for sbp in (old, new) if isinstance(sbp, Split))
        size = (
            width
            * math.prod(map(estimate, shape))
            / math.prod(n for i, n in enumerate(mesh) if i != axis and is_cut[i])
        )
        # Joining pieces is a copy, where a sum of terms fuses into its users.
        if isinstance(new, Partial) or isinstance(old, Split):
            copied = size / mesh[axis] if isinstance(new, Split) else size
            seconds += copied / hardware.device(source.placement.device).memory_bandwidth
        if not isinstance(old, Broadcast):
            rounds = 2 if isinstance(old, Partial) and isinstance(new, Broadcast) and mesh[axis] > 2 else 1
            size *= _received_share(_kind(old, 0), _kind(new, 1), mesh[axis])
            seconds += rounds * transfer_seconds(size / rounds, _axis_link(source.placement, axis, hardware))
    return seconds


def transfer_seconds(size: float, link: Link) -> float:
    return link.latency + size / link.bandwidth


@lru_cache(maxsize=1024)
def link_between(source: Placement, target: Placement, hardware: Hardware) -> Link:
    device = hardware.device(target.device if source.device == target.device else "cpu")
    hosts = {rank // device.ranks_per_host for rank in (*source.ranks, *target.ranks)}
    return device.link if len(hosts) == 1 else hardware.network


@lru_cache(maxsize=1024)
def _axis_link(placement: Placement, axis: int, hardware: Hardware) -> Link:
    device = hardware.device(placement.device)
    hosts = np.reshape(placement.ranks, placement.mesh) // device.ranks_per_host
    return hardware.network if np.ptp(hosts, axis=axis).any() else device.link


def _kind(sbp: Sbp, dim: int) -> Sbp:
    return Split(dim) if isinstance(sbp, Split) else Partial() if isinstance(sbp, Partial) else sbp


@lru_cache(maxsize=1024)
def _received_share(source: Sbp, target: Sbp, ranks: int) -> float:
    """How much of a tensor each rank receives, by the route that a tensor which divides evenly takes."""
    return moved_on_axis((ranks, ranks), source, target, ranks) / ranks**3
