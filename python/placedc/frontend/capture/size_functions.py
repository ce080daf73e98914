"""Stands in for functions that would fix a traced size, guard it, or mistake it for its symbol's name."""

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp.decompositions import one_hot

from placedc.frontend.frames import is_users


@contextlib.contextmanager
def size_functions() -> Iterator[None]:
    """Meanwhile `min(n, 10)` is a size that varies. For all other arguments, these functions are as they were."""
    with (
        patch.object(builtins, "min", _either(min, torch.sym_min)),
        patch.object(builtins, "max", _either(max, torch.sym_max)),
        patch.object(math, "sqrt", _sqrt),
        patch.object(torch.SymInt, "__str__", _text),
    ):
        yield


def _either(original: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        kinds = set(map(type, args))
        if len(args) > 1 and not kwargs and torch.SymInt in kinds and kinds <= {int, torch.SymInt}:
            return functools.reduce(symbolic, args)
        return original(*args, **kwargs)

    return extreme


def _sqrt(x: Any, original: Callable[[Any], float] = math.sqrt) -> Any:
    return torch.sym_sqrt(x) if isinstance(x, torch.SymInt | torch.SymFloat) else original(x)


class _SizeText(str):
    """It may go into a message. To compare it, or to look it up, takes the digits, and so fixes the size."""

    size: torch.SymInt

    def __eq__(self, other: object) -> bool:
        return str(int(self.size)) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(int(self.size)))


def _text(size: torch.SymInt) -> str:
    if not is_users(sys._getframe(1).f_code.co_filename):
        return repr(size)
    text = _SizeText(repr(size))
    text.size = size
    return text


def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    if dtype is not None and not dtype.is_floating_point:  # which way each value rounds is up to PyTorch's kernel
        return torch.linspace(start, end, steps, dtype=dtype, **options)
    share = torch.arange(steps, dtype=torch.float64, **options) / torch.sym_max(steps - 1, 1)
    return (start * (1 - share) + end * share).to(dtype or torch.get_default_dtype())


# PyTorch's own take only a constant for their count.
TAKING_SIZES: dict[Any, Callable[..., torch.Tensor]] = {torch.linspace: _linspace, torch.nn.functional.one_hot: one_hot}
