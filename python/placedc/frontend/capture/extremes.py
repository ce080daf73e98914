"""Python's `min` and `max` compare their arguments, and a comparison of traced sizes is a guard."""

import builtins
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch


@contextlib.contextmanager
def extremes_of_sizes() -> Iterator[None]:
    """Meanwhile `min(n, 10)` is a size that varies. For all other arguments, the two are as they were."""
    with (
        patch.object(builtins, "min", _either(min, torch.sym_min)),
        patch.object(builtins, "max", _either(max, torch.sym_max)),
    ):
        yield


def _either(original: Callable[..., Any], symbolic: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        kinds = set(map(type, args))
        if len(args) > 1 and not kwargs and torch.SymInt in kinds and kinds <= {int, torch.SymInt}:
            return functools.reduce(symbolic, args)
        return original(*args, **kwargs)

    return extreme
