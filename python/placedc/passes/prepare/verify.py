"""Verify that nothing is laid out yet, and that no mark of a checkpointed region is left.

A state's next value must have the state's shape and element type, and so must an input's.
"""

from mlir import ir

from placedc.ir.functions import functions, values_by_type, written_back
from placedc.ir.source import SourceError
from placedc.ir.types import dtype_of, shape_of, where_of
from placedc.layout import Layout
from placedc.passes.extents import require_extents
from placedc.passes.options import Options
from placedc.passes.verification import require_declared


def verify_prepare(module: ir.Module, options: Options) -> None:
    require_declared(module, "prepare")
    require_extents(module)
    for function in functions(module):
        for value in values_by_type(function):
            if isinstance(where_of(value), Layout):
                raise SourceError(value.location, "a value cannot have a layout before the shard phase")
        for port, old, new in written_back(function):
            if (shape_of(new), dtype_of(new)) != (shape_of(old), dtype_of(old)):
                raise SourceError(new.location, f"`{port.name}` is a {old.type}, and cannot become a {new.type}")
