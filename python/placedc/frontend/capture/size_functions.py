"""Stands in for functions that would fix a traced size, or guard it."""

import builtins
import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp.decompositions import one_hot


@contextlib.contextmanager
def size_functions() -> Iterator[None]:
    """Meanwhile `min(n, 10)` is a size that varies. For all other arguments, these functions are as they were."""
    with (
        patch.object(builtins, "min", _either(min, torch.sym_min)),
        patch.object(builtins, "max", _either(max, torch.sym_max)),
        patch.object(math, "sqrt", _sqrt),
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


def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    if dtype is not None and not dtype.is_floating_point:  # which way each value rounds is up to PyTorch's kernel
        return torch.linspace(start, end, steps, dtype=dtype, **options)
    share = torch.arange(steps, dtype=torch.float64, **options) / torch.sym_max(steps - 1, 1)
    return (start * (1 - share) + end * share).to(dtype or torch.get_default_dtype())


# PyTorch's own take only a constant for their count.
TAKING_SIZES: dict[Any, Callable[..., torch.Tensor]] = {torch.linspace: _linspace, torch.nn.functional.one_hot: one_hot}
