"""Verify that the extents of an op's values agree. To the dialect's own verifiers, any `?` equals any other.

Refused:  %z = add %x, %y : tensor<?xf32, extents<["n[1:8]"]>>, tensor<?xf32, extents<["m[1:8]"]>>

An SBP rule gives a factor one size wherever it appears, so the rule says what each dimension must be.
"""

from mlir import ir

from placedc.formatting import tensor_text
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.rewrite import recipe_of
from placedc.ir.rules import factors_of, rule
from placedc.ir.source import SourceError, kind_of
from placedc.ir.types import dtype_of, shape_of, size_from, size_of, tensor_type_of, where_of
from placedc.layout import Layout, sbp_text
from placedc.passes.verification import nested_ops
from placedc.sizes import product, surely_less


def require_extents(module: ir.Module) -> None:
    pending, seen = [op for function in functions(module) for op in body_ops(function)], set()
    for op in pending:
        if isinstance(op, placed.KernelOp):
            pending += nested_ops(op)
        elif _has_extents(op) and (key := (recipe_of(op), *(value.type for value in op.operands))) not in seen:
            seen.add(key)  # layers repeat their ops
            _require_agreement(op)


def _has_extents(op: ir.OpView) -> bool:
    return not all(tensor_type_of(value).has_static_shape for value in (*op.operands, *op.results))


def _require_agreement(op: ir.OpView) -> None:
    values = [*op.operands, *op.results]
    for value in values:
        if isinstance(layout := where_of(value), Layout) and not layout.fits(shape_of(value)):
            raise SourceError(op.location, f"[{sbp_text(layout.sbp)}] cannot split a {_described(value)} in every call")
    if not _has_its_factors(op) or (isinstance(op, placed.ReshapeOp) and size_of(op.input) != size_of(op.result)):
        found = " -> ".join(filter(None, (", ".join(map(_described, side)) for side in (op.operands, op.results))))
        raise SourceError(op.location, f"the sizes of {kind_of(op)} do not agree in every call: {found}")
    if isinstance(op, placed.SliceOp) and _always_overruns(op):
        raise SourceError(op.location, "a slice reads outside its input")


def _has_its_factors(op: ir.OpView) -> bool:
    if op not in rule:
        return not isinstance(op, placed.BoxingOp) or shape_of(op.input) == shape_of(op.result)
    factors = factors_of(op)
    # An attention's ranges of keys come last, and have no factors.
    described = [*zip(op.operands, factors.operands, strict=False), *((x, factors.result) for x in op.results)]
    return all(
        not dim or product(factor.size for factor in dim) == size
        for value, dims in described
        for size, dim in zip(shape_of(value), dims, strict=True)
    )


def _always_overruns(op: placed.SliceOp) -> bool:
    """That it never does may follow from the entry's conditions, and is not proved here."""
    count, size = shape_of(op.result)[op.dim.value], shape_of(op.input)[op.dim.value]
    last = size_from(op.start) + op.step.value * (count - 1)
    return surely_less(0, count) and (surely_less(last, 0) or surely_less(size - 1, last))


def _described(value: ir.Value) -> str:
    return tensor_text(shape_of(value), dtype_of(value).name)
