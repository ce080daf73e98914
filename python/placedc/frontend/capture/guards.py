"""Tells a question about sizes that decides a result from one that only picks a route to it.

PyTorch asks of nearly every size whether it is 0 or 1, or equals another: to find strides, to broadcast, or to save
a copy. Its route for "no" is right in either case, and needs no guard. The model's own questions all get one.
"""

import inspect
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import Mod, PythonMod

_TORCH = f"{Path(torch.__file__).parent}/"
_PASSING_ON = (__file__, f"{Path(__file__).parent}/symbols.py", f"{_TORCH}fx/experimental/sym", f"{_TORCH}__init__.py")
# Their code works out strides and result types. Where one of ours is the nearest frame, PyTorch's C++ is asking.
_ROUTING = (
    *(_TORCH + name for name in ("_subclasses/", "_meta_registrations", "_prims", "_ops.py", "autograd/", "overrides")),
    *(_TORCH + name for name in ("functional.py", "_tensor.py")),
    *(f"{Path(__file__).parent}/{name}.py" for name in ("recorder", "user_code", "overrides")),
)
# They look for overlap in the target of a copy, only to raise an error.
_WRITING = ("meta_copy_", "multi_device_op_default")
_ASSERTIONS = ("expect_true", "_check_with")
_KNOW_SYMBOLS = {"torch", "transformers", "placedc", "sympy", *sys.stdlib_module_names}


def general_answer(node: SymNode) -> bool | None:
    """What to answer without a guard, if the question only picks a route."""
    question = node.expr
    if type(node.hint) is not bool or not question.is_Relational or (frame := _asking_frame()) is None:
        return None
    if any(caller.f_code.co_name in _WRITING for caller, _ in itertools.islice(traceback.walk_stack(frame), 3)):
        return node.hint
    if question.has(Mod, PythonMod):  # a remainder is no size
        return None
    question = question.reversed if question.lhs.is_number else question
    # While nothing is recorded, a decomposition runs only to give the shapes of an op that stays whole.
    is_routing = get_proxy_mode() is None or frame.f_code.co_filename.startswith(_ROUTING)
    match question.rel_op, question.rhs == 1:
        case ("==" | "!=") as relation, True if is_routing or _is_idle_in_transformers(frame):
            return relation == "!="
        case (">" | "<=") as relation, True if is_routing or _is_idle_in_transformers(frame):
            return relation == ">" if node.shape_env.bound_sympy(question.lhs).lower >= 1 else None
        case ("==" | "!=") as relation, False if is_routing and node.hint == (relation == "!="):
            # A particular size may mean something, as 3 does to torch.cross. A product is a stride.
            return None if question.rhs.is_number and question.rhs and not question.lhs.is_Mul else node.hint
    return None


def _asking_frame() -> FrameType | None:
    """None for an assertion."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in _ASSERTIONS:
            break
        if not frame.f_code.co_filename.startswith(_PASSING_ON):
            return frame
    return None


@contextmanager
def sizes_as_ints() -> Iterator[None]:
    """In the model's own code, `isinstance(size, int)` is true, as it is in an eager call."""

    def apparent_class(size: torch.SymInt) -> type:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return type(size) if package in _KNOW_SYMBOLS else int

    # Assigning `__class__` would change the class's own class, so this goes by a base that has the property.
    bases = torch.SymInt.__bases__
    try:
        torch.SymInt.__bases__ = (type("Size", bases, {"__class__": property(apparent_class), "__slots__": ()}),)
        yield
    finally:
        torch.SymInt.__bases__ = bases


def guard_squeeze(input: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """Here a size of 1 changes the result's rank. The parameters have PyTorch's names."""
    dims = range(input.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    for size in (input.shape[dim] for dim in dims if input.ndim):
        if isinstance(size, torch.SymInt) and not statically_known_true(size == 1):
            torch._check(size == 1 if size.node.hint == 1 else size != 1)


def guard_signs(indices: Iterable[object]) -> None:
    """Unless it knows from which end a slice counts, PyTorch takes the slice's length for data."""
    for index in indices:
        if isinstance(index, torch.SymInt) and index.node.hint is not None:
            torch._check(index >= 0 if index.node.hint >= 0 else index < 0)


def _is_idle_in_transformers(frame: FrameType) -> bool:
    """Nearly every model of the library goes through these functions."""
    match frame.f_globals.get("__name__"), frame.f_code.co_name:
        case "transformers.masking_utils", "_preprocess_mask_arguments":  # which expands the positions to the batch
            return True
        case "transformers.masking_utils", name if name.endswith("causal_mask"):
            return name.startswith("create_")  # which for a single query forgo leaving out a mask that does nothing
        case "transformers.integrations.sdpa_attention", "sdpa_attention_forward":
            # It drops `is_causal` for a single query, which matters only if there are more keys and no mask.
            given = frame.f_locals
            has_more_keys = not statically_known_true(given["query"].shape[2] == given["key"].shape[2])
            return not (has_more_keys and given["attention_mask"] is None and given["is_causal"])
    return False
