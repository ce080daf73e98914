"""Tells a question about sizes that decides a result from one that only picks a route to it.

PyTorch asks of nearly every size whether it is 1: to find strides, to broadcast, to save a copy. The route for larger
sizes gives the same values at 1, so that question gets no guard. The same question in the model's own code does.
"""

import inspect
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_TORCH = f"{Path(torch.__file__).parent}/"
_PASSING_ON = (__file__, f"{Path(__file__).parent}/symbols.py", f"{_TORCH}fx/experimental/sym", f"{_TORCH}__init__.py")
# Their code works out strides and result types. Where one of ours is the nearest frame, PyTorch's C++ is asking.
_ROUTING = (
    *(_TORCH + name for name in ("_subclasses/", "_meta_registrations", "_prims", "_ops.py", "autograd/", "overrides")),
    *(f"{Path(__file__).parent}/{name}.py" for name in ("recorder", "user_code", "overrides")),
)
_ASSERTIONS = ("expect_true", "_check_with")


def general_answer(question: Any) -> bool | None:
    """What to answer without a guard, if this asks whether a size is 1 only to pick a route."""
    if not question.is_Relational or (answer := _answer_above_one(question)) is None:
        return None
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in _ASSERTIONS:
            break
        if not frame.f_code.co_filename.startswith(_PASSING_ON):
            return answer if frame.f_code.co_filename.startswith(_ROUTING) or _is_idle_in_transformers(frame) else None
    return None


def guard_squeeze(input: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """Here a size of 1 changes the result's rank. The parameters have PyTorch's names."""
    dims = range(input.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    for size in (input.shape[dim] for dim in dims if input.ndim):
        if isinstance(size, torch.SymInt) and not statically_known_true(size == 1):
            torch._check(size == 1 if size.node.hint == 1 else size != 1)


def _answer_above_one(question: Any) -> bool | None:
    if question.lhs.is_number:
        question = question.reversed
    if (question.rel_op, question.rhs) in (("!=", 1), (">", 1), (">=", 2)):
        return True
    return False if (question.rel_op, question.rhs) in (("==", 1), ("<=", 1), ("<", 2)) else None


def _is_idle_in_transformers(frame: FrameType) -> bool:
    """Nearly every model of the library goes through these two functions."""
    match frame.f_globals.get("__name__"), frame.f_code.co_name:
        case "transformers.masking_utils", "_preprocess_mask_arguments":  # which expands the positions to the batch
            return True
        case "transformers.integrations.sdpa_attention", "sdpa_attention_forward":
            # It drops `is_causal` for a single query, which matters only if there are more keys and no mask.
            given = frame.f_locals
            has_more_keys = not statically_known_true(given["query"].shape[2] == given["key"].shape[2])
            return not (has_more_keys and given["attention_mask"] is None and given["is_causal"])
    return False
