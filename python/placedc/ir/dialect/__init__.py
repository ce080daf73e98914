"""Loads the compiled dialect into the stock MLIR bindings. `placed` holds its generated op classes."""

import ctypes
from pathlib import Path

from mlir import ir
from mlir.dialects._ods_common import _cext

import placedc.ir.dialect.placed as placed
from placedc.ir import memo
from placedc.ir.downcast import downcast

__all__ = ["cpu_has", "load_dialects", "new_context", "placed"]

# The bindings use our op classes only if `<prefix>.placed` can be imported.
_cext.globals.append_dialect_search_prefix(__name__)

# `mlir.ir` is imported first, so the libraries that this one needs are already loaded.
_library = ctypes.CDLL(str(Path(placed.__file__).with_name("libPlacedDialect.so")))
_library.placedCpuHas.restype = ctypes.c_bool
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def new_context() -> ir.Context:
    """Loading all of MLIR's dialects would take longer than a small compile's passes. See `load_dialects`."""
    memo.forget()
    context = ir.Context(load_on_create_dialects=["func"])
    # The work is Python's, and a pool of idle threads would not survive a fork.
    context.enable_multithreading(False)
    _library.placedLoadDialect(ctypes.c_void_p(_capsule_pointer(context._CAPIPtr, b"mlir.ir.Context._CAPIPtr")))
    return context


def load_dialects(*names: str) -> None:
    """Builders need theirs to be loaded. The parser and MLIR's passes load their own."""
    for name in names:
        downcast(ir.Context.current, ir.Context).get_dialect_descriptor(name)


def cpu_has(triple: str, cpu: str, feature: str) -> bool:
    """Whether LLVM knows this CPU for the triple, and it has the feature."""
    return _library.placedCpuHas(triple.encode(), cpu.encode(), feature.encode())
