"""The compiled part of the runtime, which is built from lib/Runtime."""

import ctypes
import functools
import sys
from pathlib import Path

from placedc.errors import PlanError


@functools.cache
def runtime_library() -> ctypes.CDLL:
    """An editable install has it in another of the package's folders than the sources."""
    for folder in sys.modules["placedc"].__path__:
        if (path := Path(folder, "libPlacedRuntime.so")).exists():
            return ctypes.CDLL(str(path))
    raise PlanError("cpu ranks need the compiled part of placedc, which a source tree lacks: install it with pip")
