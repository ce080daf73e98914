"""Finds the formula behind an attention mask, so that the mask need not be stored.

A causal mask with padding is a [batch, queries, keys] tensor, but each element follows from three small terms: the
query's position, the key's position, and whether the key is padding. Moving every view of the mask down to those terms
leaves a tree of elementwise ops, which becomes the attention op's mask region.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

from placedc.dtypes import DType
from placedc.frontend.shapes import broadcast_shapes
from placedc.frontend.value import Value, iota
from placedc.ir import build
from placedc.ir.access import concat_parts
from placedc.ir.dialect import placed
from placedc.ir.masks import Masked
from placedc.ir.types import dtype_of, shape_of, size_from, tensor_type
from placedc.layout import Shape
from placedc.sizes import Positions, Size, lower, product

# A mask that is built by a long loop is stored: its formula would be computed for every score.
MAX_STEPS = 64
MAX_DEPTH = 100


@dataclass(frozen=True, eq=False)
class Step:
    """An elementwise op whose result is larger than each of its terms."""

    fn: str
    dtype: DType
    operands: tuple["Formula", ...]
    shape: Shape


# Of the rank of the tensor that it stands for, with a size of 1 wherever all elements are alike. A value is a term.
Formula = Step | Value


class Mask:
    """The terms of a [batch, heads, queries, keys] mask, and the function that combines them."""

    def __init__(self, mask: Value | None) -> None:
        self._root = _outermost_steps(_Reader().read(mask.ir)) if mask is not None and mask.size else mask
        self._parts = [] if self._root is None else _parts_of(self._root)
        leaves = [part.ir for part in self._parts if isinstance(part, Value)]
        self.terms = list(dict.fromkeys(x for x in leaves if _constant_behind(x) is None)) or leaves[:1]

    def define_in(self, op: Masked) -> None:
        """Writes the mask region of an op that was given `terms`."""
        if not isinstance(self._root, Step):
            return
        block = ir.Block.create_at_start(op.mask, [tensor_type((), dtype_of(term)) for term in self.terms])
        scalars: dict[Formula, ir.Value] = {}
        with ir.InsertionPoint(block):
            for part in self._parts:
                if isinstance(part, Step):
                    scalars[part] = _elementwise(part.fn, part.dtype, [scalars[x] for x in part.operands])
                elif (number := _constant_behind(part.ir)) is not None:
                    scalars[part] = build.constant(number, part.dtype)
                else:
                    scalars[part] = block.arguments[self.terms.index(part.ir)]
            placed.YieldOp([scalars[self._root]])


class _Reader:
    def __init__(self) -> None:
        self._known: dict[ir.Value, Formula] = {}

    def read(self, x: ir.Value, depth: int = 0) -> Formula:
        if x not in self._known:
            op = build.producer(x)
            is_readable = isinstance(op, _READABLE) and depth < MAX_DEPTH and 0 not in shape_of(x)
            formula = self._read_op(op, depth) if op is not None and is_readable else None
            self._known[x] = Value(x) if formula is None or _count_steps(formula) > MAX_STEPS else formula
        return self._known[x]

    def _read_op(self, op: ir.OpView, depth: int) -> Formula | None:
        """None if the op's result is as small a term as any."""
        operands = [self.read(operand, depth + 1) for operand in op.operands]
        is_plain = [isinstance(x, Value) and x.ir == operand for x, operand in zip(operands, op.operands, strict=True)]
        if isinstance(op, placed.BroadcastOp):
            return _with_terms(operands[0], functools.partial(_broadcast, op))
        if all(is_plain):
            return None
        if isinstance(op, placed.ElementwiseOp):
            return None if op.fn.value == "random" else _step(op.fn.value, dtype_of(op.result), operands)
        if isinstance(op, placed.ConcatOp):
            has_ends = all(lower(shape_of(part)[op.dim.value]) > 0 for part in op.inputs)
            return _concatenated(op, operands) if has_ends else None
        return _with_terms(operands[0], functools.partial(_VIEWS[type(op)], op))


def _elementwise(fn: str, dtype: DType, operands: Sequence[ir.Value]) -> ir.Value:
    return placed.ElementwiseOp(tensor_type(shape_of(operands[0]), dtype), ir.StringAttr.get(fn), operands).result


def _step(fn: str, dtype: DType, operands: Sequence[Formula]) -> Formula:
    """Computed on the spot, if that gives no larger term than there is already."""
    step = Step(fn, dtype, tuple(operands), broadcast_shapes(*(x.shape for x in operands)))
    is_small = all(isinstance(x, Value) for x in operands) and any(x.shape == step.shape for x in operands)
    return _computed(step, operands) if is_small else step


def _computed(step: Step, terms: Sequence[Formula]) -> Value:
    values = [term.expand(step.shape).ir for term in terms if isinstance(term, Value)]
    return Value(_elementwise(step.fn, step.dtype, values))


def _parts_of(formula: Formula) -> list[Formula]:
    """Each once, operands first."""
    parts: dict[Formula, None] = {}

    def visit(part: Formula) -> None:
        if part not in parts:
            for operand in part.operands if isinstance(part, Step) else ():
                visit(operand)
            parts[part] = None

    visit(formula)
    return list(parts)


def _count_steps(formula: Formula) -> int:
    return sum(isinstance(part, Step) for part in _parts_of(formula))


def _rebuilt(
    formula: Formula, on_term: Callable[[Value], Value], on_step: Callable[[Step, list[Formula]], Formula]
) -> Formula:
    new: dict[Formula, Formula] = {}
    for part in _parts_of(formula):
        new[part] = on_step(part, [new[x] for x in part.operands]) if isinstance(part, Step) else on_term(part)
    return new[formula]


def _with_terms(formula: Formula, change: Callable[[Value], Value]) -> Formula:
    return _rebuilt(formula, change, lambda step, operands: _step(step.fn, step.dtype, operands))


def _outermost_steps(formula: Formula) -> Formula:
    """What is the same for all queries, or for all keys, is computed once and becomes a term."""

    def on_step(step: Step, operands: list[Formula]) -> Formula:
        is_linear = 1 in step.shape[2:]
        return _computed(step, operands) if is_linear else Step(step.fn, step.dtype, tuple(operands), step.shape)

    return _rebuilt(formula, lambda term: term, on_step)


def _constant_behind(term: ir.Value) -> float | None:
    op = build.producer(term)
    if isinstance(op, placed.ReshapeOp | placed.TransposeOp):
        return _constant_behind(op.input)
    return build.constant_value(op) if isinstance(op, placed.ConstantOp) else None


def _concatenated(op: placed.ConcatOp, parts: list[Formula]) -> Formula:
    """A choice among the parts by position."""
    dim, shape = op.dim.value, shape_of(op.result)
    position = iota(shape[dim]).reshape(build.resized([1] * len(shape), dim, shape[dim]))

    def in_place(span: Positions, term: Value) -> Value:
        """Padded with its own ends, which are never chosen, and which widen no bound on it."""
        if term.shape[dim] == 1:
            return term
        before = term.slice(dim, 0, 1).expand(build.resized(term.shape, dim, span.start))
        after = term.slice(dim, -1, None).expand(build.resized(term.shape, dim, shape[dim] - span.stop))
        return Value(build.concat([before.ir, term.ir, after.ir], dim))

    spans = [span for _, span in concat_parts(op)]
    result = _with_terms(parts[0], functools.partial(in_place, spans[0]))
    for part, span in zip(parts[1:], spans[1:], strict=True):
        later = _with_terms(part, functools.partial(in_place, span))
        result = _step("select", dtype_of(op.result), [position >= span.start, later, result])
    return result


def _broadcast(op: placed.BroadcastOp, term: Value) -> Value:
    sizes = dict(zip(op.dims, term.shape, strict=True))
    return term.reshape([sizes.get(dim, 1) for dim in range(len(shape_of(op.result)))])


def _slice(op: placed.SliceOp, term: Value) -> Value:
    dim = op.dim.value
    if term.shape[dim] == 1:
        return term
    return term.narrow(dim, size_from(op.start), shape_of(op.result)[dim], op.step.value)


def _reshape(op: placed.ReshapeOp, term: Value) -> Value:
    """A term that varies along one of several dimensions that merge has to be repeated along the others."""
    before, after = shape_of(op.input), shape_of(op.result)
    repeated, reshaped = list(term.shape), list[Size]([1] * len(after))
    for old, new in _matching_runs(before, after):
        if product(term.shape[old]) != 1:
            repeated[old], reshaped[new] = before[old], after[new]
    return term.expand(repeated).reshape(reshaped)


def _matching_runs(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dimensions that hold the same elements in both shapes."""
    old_ends, new_ends = ({product(x[:end]): end for end in range(len(x) + 1)} for x in (before, after))
    old_start = new_start = 0
    for size in (size for size in old_ends if size in new_ends):
        yield slice(old_start, old_ends[size]), slice(new_start, new_ends[size])
        old_start, new_start = old_ends[size], new_ends[size]


def _to_global(op: placed.ToGlobalOp, term: Value) -> Value:
    """The term moves as the mask was to. Its splits follow from the attention's."""
    if _constant_behind(term.ir) is not None or (op.placement is None and op.device is None):
        return term
    return Value(placed.ToGlobalOp(term.ir.type, term.ir, placement=op.placement, device=op.device).result)


_VIEWS: dict[type, Callable[[Any, Value], Value]] = {
    placed.ReshapeOp: _reshape,
    placed.SliceOp: _slice,
    placed.TransposeOp: lambda op, term: term.transpose(op.order),
    placed.ToGlobalOp: _to_global,
}
_READABLE = (placed.ElementwiseOp, placed.BroadcastOp, placed.ConcatOp, *_VIEWS)
