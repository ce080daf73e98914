"""Scatter into a state itself, not into a view of it, so that a cache write copies nothing.

Before:  %t = transpose %cache;  %s = scatter %t[%at], %new;  return (transpose %s)
After:   %s = scatter %cache[%rows], %new;  return %s

The same views and a gather, applied to the positions of the state's elements, tell where each update goes. A write to a
slice is followed by a concat that puts the other slices around it again, and that becomes a view too.
"""

import functools
import math

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import ViewChain, any_position, concat_parts, moved, view_chain
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions
from placedc.ir.index import Index
from placedc.ir.markers import pin
from placedc.ir.rewrite import before, clean_up, replace, users
from placedc.ir.types import dtype_of, shape_of, size_from, size_of
from placedc.passes.options import Options
from placedc.sizes import Positions, Size, divides

_ONE_TO_ONE = (placed.ReshapeOp, placed.TransposeOp, placed.SliceOp)


def scatter_in_place(module: ir.Module, options: Options) -> None:
    changes = [_Rewriter(function).run() for function in functions(module)]
    if any(changes):
        clean_up(module)
    for function in functions(module):
        for op in body_ops(function):
            if isinstance(op, placed.ScatterOp) and isinstance(producer(op.input), placed.ScatterOp):
                _read_before(op)


def _read_before(op: placed.ScatterOp) -> None:
    """In a chain of scatters, stores what is read of the places that `op` overwrites. Read later, it needs a copy."""
    for reader, _ in users(op.input):
        is_read_of_same = isinstance(reader, placed.GatherOp) and list(reader.indices) == list(op.indices)
        if is_read_of_same and op.operation.is_before_in_block(reader.operation):
            reader.operation.move_before(op.operation)
            pin(reader.result)


class _Rewriter:
    def __init__(self, function: func.FuncOp) -> None:
        ports = arguments_of(function)
        self.function = function
        # Each state, and each scatter into one with the version that it replaces.
        self.versions: dict[ir.Value, ir.Value | None] = {x: None for x, port in ports if port.role == "state"}
        self.covers: set[ir.Value] = set()  # views of a version that show all in which it differs from the last

    def run(self) -> bool:
        """Says whether anything changed."""
        for op in body_ops(self.function) if self.versions else ():
            if isinstance(op, placed.ScatterOp):
                self._redirect(op)
            elif isinstance(op, placed.ConcatOp):
                self._rejoin(op)
        return bool(self.covers)

    def _redirect(self, op: placed.ScatterOp) -> None:
        chain = _chain(op.input)
        if (state := chain.source) not in self.versions:
            return
        if all(isinstance(step, placed.ReshapeOp) for step in chain.views):
            self.versions[op.result] = state
            return
        with before(op):
            columns = _dense_columns(op, chain)
            rows = _rows(op, chain, columns)
            updates = build.reshape(op.updates, (*shape_of(rows), columns))
            matrix = build.reshape(state, (size_of(state) // columns, columns))
            new = build.scatter(op.combiner.value, matrix, [rows], updates)
            self.versions[new] = state
            self._replace(op, chain.applied_to(build.reshape(new, shape_of(state))))

    def _rejoin(self, op: placed.ConcatOp) -> None:
        """Finds `concat(base[:a], changed, base[b:])`, where `changed` is `base[a:b]` of the next version."""
        dim, parts = op.dim.value, concat_parts(op)
        changed = [(part, span) for part, span in parts if self._is_cover(part)]
        if len(changed) != 1 or len(parts) < 2:
            return
        ((part, span),) = changed
        bases = {_base(other, dim, others) for other, others in parts if other != part}
        if len(bases) != 1 or (base := bases.pop()) is None or shape_of(base) != shape_of(op.result):
            return
        new, old = _chain(part), _chain(base)
        position = any_position(part)
        was_at = old.offset(moved(position, dim, position[dim] + span.start))
        if self.versions[new.source] == old.source and new.offset(position) == was_at:
            with before(op):
                self._replace(op, old.applied_to(build.reshape(new.source, shape_of(old.source))))

    def _is_cover(self, value: ir.Value) -> bool:
        steps = (step.result for step in _chain(value).views)
        return any(step in self.covers and size_of(step) == size_of(value) for step in steps)

    def _replace(self, op: ir.OpView, cover: ir.Value) -> None:
        self.covers.add(cover)
        replace(op, cover)


def _chain(value: ir.Value) -> ViewChain:
    return view_chain(value, _ONE_TO_ONE)


def _base(part: ir.Value, dim: int, span: Positions) -> ir.Value | None:
    """The value of which `part` is this span."""
    op = producer(part)
    if isinstance(op, placed.SliceOp) and (op.dim.value, size_from(op.start), op.step.value) == (dim, span.start, 1):
        return op.input
    return None


def _dense_columns(op: placed.ScatterOp, chain: ViewChain) -> Size:
    """The length of the updates' last dimension if it is a whole row of the state, and else 1."""
    shape, position = shape_of(op.input), any_position(op.input)
    if len(shape) == op.batch.value + len(op.indices) or not divides(shape[-1], size_of(chain.source)):
        return 1
    start = chain.offset((*position[:-1], Index()))
    is_row = chain.offset(position) == start + position[-1] and start % shape[-1] == Index()
    return shape[-1] if is_row else 1


def _rows(op: placed.ScatterOp, chain: ViewChain, columns: Size) -> ir.Value:
    """The row of the state for each run of `columns` updates, or -1 where an index is out of range."""
    offsets = chain.applied_to(build.reshape(build.iota(size_of(chain.source)), shape_of(chain.source)))
    if columns != 1:
        offsets = build.slice_(offsets, len(shape_of(offsets)) - 1, range(1))
    picked = build.gather(offsets, list(op.indices), op.batch.value)
    shape, picks = shape_of(picked), shape_of(op.indices[0])
    tests = [
        build.elementwise(comparison, index, build.full(picks, limit, dtype_of(index)))
        for index, size in zip(op.indices, shape_of(op.input)[op.batch.value :], strict=False)
        for comparison, limit in (("ge", 0), ("lt", size))
    ]
    is_valid = functools.reduce(functools.partial(build.elementwise, "and"), tests)
    is_valid = build.broadcast(is_valid, shape, range(len(picks)))
    rows = build.elementwise("div", picked, build.full(shape, columns, dtypes.INT64))
    rows = build.elementwise("select", is_valid, rows, build.full(shape, -1, dtypes.INT64))
    return build.reshape(rows, (math.prod(shape),))
