"""Remembers what depends on MLIR's types and attributes alone. They never change, and layers repeat them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

_caches: list[Any] = []


def memoized[Function: Callable[..., Any]](function: Function) -> Function:
    _caches.append(lru_cache(maxsize=1 << 14)(function))
    return cast(Function, _caches[-1])


def forget() -> None:
    """A type keeps its whole context alive."""
    for cache in _caches:
        cache.cache_clear()
