"""Pass each kernel the run-time sizes that it names.

Before:  %y = kernel rows (%x) : tensor<?xf32, extents<["n[1:64]"]>>
After:   %n = size "n[1:64]";  %y = kernel rows (%x, %n) {placed.sizes = ["n[1:64]"]}

A `size` outside a kernel is a place in the table that the runtime fills from the shapes of a call's inputs. A size
that comes from data is the tensor that its `set_size` was given, so it stays in memory for as long as it is needed.
"""

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.attributes import SIZES
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.kernels import body_of, empty_kernel
from placedc.ir.rewrite import before, copy_ops
from placedc.ir.source import SourceError
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import size_attribute, size_from
from placedc.passes.options import Options
from placedc.sizes import Extent, Size


def bind_sizes(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        ops = body_ops(function)
        from_data = {size_from(op.symbol) for op in ops if isinstance(op, placed.SetSizeOp)}
        values: dict[Size, ir.Value] = {}
        for op in ops:
            if isinstance(op, placed.SetSizeOp):
                values[size_from(op.symbol)] = op.value
            elif isinstance(op, placed.KernelOp) and (sizes := [Extent.of(x) for x in symbols_named_by(op)]):
                with before(op):
                    for size in (size for size in sizes if size not in values):
                        if size in from_data:
                            raise SourceError(op.location, f"the size {size} is needed before it is known")
                        values[size] = build.constant(size, dtypes.INT64)
                    _append_inputs(op, {size: values[size] for size in sizes})


def _append_inputs(kernel: placed.KernelOp, sizes: dict[Size, ir.Value]) -> None:
    new, block = empty_kernel(kernel.kind.value, [*kernel.inputs, *sizes.values()], list(kernel.results))
    for name in kernel.attributes:
        new.attributes[name] = kernel.attributes[name]
    new.attributes[SIZES] = ir.ArrayAttr.get([size_attribute(size) for size in sizes])
    with ir.InsertionPoint(block):
        body = body_of(kernel)
        copy_ops(list(body.operations), dict(zip(body.arguments, block.arguments, strict=False)))
    for old, result in zip(kernel.results, new.results, strict=True):
        old.replace_all_uses_with(result)
    kernel.operation.erase()
