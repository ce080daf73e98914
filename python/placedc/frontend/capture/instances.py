"""A call with fixed sizes needs no trace of its own if that of another entry, whose sizes vary, holds for them."""

from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from placedc.frontend.capture.call import Call, Job
from placedc.frontend.capture.symbols import traced_shape
from placedc.frontend.tensors import from_numpy
from placedc.sizes import evaluate, symbols_in


def instance_sizes(job: Job, general: Call) -> dict[str, int] | None:
    """The values of the symbols of `general` at which it is this call, if there are any."""
    if job.varying or not general.job.varying or repr(job.signature) != repr(general.job.signature):
        return None
    if job.layouts != general.job.layouts:
        return None
    own, values = _leaves(job), dict[str, int]()
    for position, (x, other) in enumerate(zip(own, _leaves(general.job), strict=True)):
        if isinstance(x, torch.Tensor) and not _are_alike(x, other):
            return None
        for dim, (variable, scale, offset) in general.job.varying.get(position, {}).items():
            values[variable.name] = (x.shape[dim] - offset) // scale
    shapes = [traced_shape(node.meta["val"]) for node in general.inputs]
    given = [tuple(x.shape) for x in own if isinstance(x, torch.Tensor)]
    fits = given == [tuple(evaluate(size, values) for size in shape) for shape in shapes]
    is_within = all(x.low <= values[x.name] <= x.high for shape in shapes for x in symbols_in(shape))
    return values if fits and is_within and all(x.holds(values) for x in general.symbols.conditions) else None


def _leaves(job: Job) -> list[Any]:
    return [from_numpy(x) if isinstance(x, np.ndarray) else x for x in pytree.tree_leaves((job.args, job.kwargs))]


def _are_alike(*tensors: torch.Tensor) -> bool:
    """In all that a model can ask of them but their sizes."""
    kinds = {(x.dtype, x.device, x.ndim, x.requires_grad) for x in tensors}
    return len(kinds) == 1 and all(x.is_contiguous() for x in tensors)
