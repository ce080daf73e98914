"""Native code through ctypes: the compiled part of the runtime, which is built from lib/Runtime, and a plan's own."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from placedc.errors import PlanError

_MFD_CLOEXEC = 1


@functools.cache
def runtime_library() -> ctypes.CDLL:
    """An editable install has it in another of the package's folders than the sources."""
    for folder in sys.modules["placedc"].__path__:
        if (path := Path(folder, "libPlacedRuntime.so")).exists():
            return ctypes.CDLL(str(path))
    raise PlanError("cpu ranks need the compiled part of placedc, which a source tree lacks: install it with pip")


@contextmanager
def loaded(shared_object: bytes) -> Iterator[ctypes.CDLL]:
    # Some builds of Python lack os.memfd_create, though the C library has it.
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.memfd_create(b"placedc-plan", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # The loader knows a library by its path, so the file stays open, and its number taken, until it is unloaded.
    with os.fdopen(descriptor, "wb") as file:
        file.write(shared_object)
        file.flush()
        library = ctypes.CDLL(f"/proc/self/fd/{file.fileno()}")
        yield library
        libc.dlclose(ctypes.c_void_p(library._handle))


def words(*names: str) -> list[tuple[str, Any]]:
    """Fields of 64 bits for a structure: numbers, and addresses that keep nothing alive."""
    return [(name, ctypes.c_int64) for name in names]


def c_array(element: Any, items: Sequence[Any]) -> Any:
    """ctypes keeps alive whatever a structure that it has built points to."""
    return (element * len(items))(*items)
