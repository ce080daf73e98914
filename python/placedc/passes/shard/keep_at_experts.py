"""Where the experts are split, keep each row on its expert's rank until it is summed with others.

Before:  %h = matmul %x, %up by (%e) [P];  %a = tanh %h {needs = [B]};  %y = matmul %a, %down by (%e) [P]
After:   %h = matmul %x, %up by (%e) [P];  %a = tanh (relabel %h to [B]);  %y = matmul %a, %down by (%e) [P]

A row of %h is right on one rank, and only that rank's row of %a is read. So ops that keep rows apart run on what each
rank has. Where such a value is needed whole, the other ranks' rows are zeroed, which makes it a partial sum again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.attributes import NEEDS
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, terminator, update_type
from placedc.ir.rewrite import before, users
from placedc.ir.rules import factors_of
from placedc.ir.types import (
    dtype_of,
    items_from,
    layout_from,
    layout_of,
    set_where,
    shape_of,
    size_of,
    tensor_type,
    to_attribute,
)
from placedc.layout import Layout, Sbp, Split, broadcast, partial_sum
from placedc.passes.options import Options
from placedc.sizes import Size, product

_FOLLOWED = (
    *(placed.ElementwiseOp, placed.ReduceOp, placed.BarrierOp, placed.PinOp),
    *(placed.ReshapeOp, placed.SliceOp, placed.ConcatOp, placed.BroadcastOp, placed.TransposeOp),
)


class Route(NamedTuple):
    """Which rank has each row."""

    groups: ir.Value
    experts: Size
    layout: Layout  # of a vector with an element for each expert

    @property
    def axes(self) -> list[int]:
        return [axis for axis, sbp in enumerate(self.layout.sbp) if sbp != broadcast]

    def with_sbp(self, layout: Layout, sbp: Sbp) -> Layout:
        return Layout(layout.placement, tuple(sbp if n in self.axes else x for n, x in enumerate(layout.sbp)))

    def row_dims(self, value: ir.Value) -> int | None:
        """How many of the first dimensions are the rows."""
        shape = shape_of(value)
        return next((n for n in range(len(shape) + 1) if product(shape[:n]) == size_of(self.groups)), None)


def keep_at_experts(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        if any(isinstance(op, placed.MatmulOp) and _route_of(op) for op in body_ops(function)):
            _Keeper().run([*body_ops(function), terminator(function)])
            update_type(function)


def _needs(op: ir.OpView) -> list[Layout]:
    return [layout_from(x) for x in items_from(op.attributes[NEEDS])] if NEEDS in op.attributes else []


def _set_needs(op: ir.OpView, layouts: Sequence[Layout]) -> None:
    op.attributes[NEEDS] = ir.ArrayAttr.get([to_attribute(layout) for layout in layouts])


def _route_of(op: ir.OpView) -> Route | None:
    """Of an op that looks its experts up, if they are split."""
    groups: ir.Value
    if isinstance(op, placed.MatmulOp) and op.groups is not None:
        groups, table = op.groups, 1
    elif isinstance(op, placed.GroupedOuterOp):
        groups, table = op.groups, 3
    elif isinstance(op, placed.GatherOp | placed.ScatterOp) and op.batch.value == 0 and len(op.indices) == 1:
        groups, table = op.indices[0], 0
    else:
        return None
    layout = _needs(op)[table]
    sbp = tuple(x if isinstance(x, Split) and x.dim == 0 else broadcast for x in layout.sbp)
    route = Route(groups, shape_of(op.operands[table])[0], Layout(layout.placement, sbp))
    return route if route.axes else None


class _Keeper:
    def __init__(self) -> None:
        self.routes: dict[ir.Value, Route] = {}  # of the values that seem broadcast, and are not
        self.terms: dict[ir.Value, ir.Value] = {}  # the same values as partial sums

    def run(self, ops: Sequence[ir.OpView]) -> None:
        known = {_route_of(op) for op in ops if isinstance(op, placed.MatmulOp)} - {None}
        for op in ops:
            if route := _route_of(op) if _route_of(op) in known else None:
                self._look_up(op, route)
            elif route := next((self.routes[x] for x in op.operands if x in self.routes), None):
                self._follow(op, route)

    def _look_up(self, op: ir.OpView, route: Route) -> None:
        """The op reads only the rows of its own experts."""
        rows = {placed.MatmulOp: [0], placed.GroupedOuterOp: [0, 1], placed.ScatterOp: [1]}.get(type(op), [])
        for position, operand in enumerate(op.operands):
            if operand in self.routes and (position not in rows or self.routes[operand] != route):
                self._restore(op, position)
            elif position in rows and _is_repeated(operand):
                _compute_everywhere(operand, route)
        if isinstance(op, placed.MatmulOp | placed.GatherOp):
            readers = users(op.result)
            with ir.InsertionPoint.after(op), op.location:
                own = _relabel(op.result, route.with_sbp(layout_of(op.result), broadcast))
            for reader, position in readers:
                reader.operands[position] = own
            self.routes[own], self.terms[own] = route, op.result

    def _follow(self, op: ir.OpView, route: Route) -> None:
        is_followed = isinstance(op, _FOLLOWED) and size_of(op.result)
        kept = [n for n, x in enumerate(op.operands) if self.routes.get(x) == route]
        if not (is_followed and all(_keeps_rows(op, n, route) for n in kept)):
            kept = []
        for position, operand in enumerate(op.operands):
            if operand in self.routes and position not in kept:
                self._restore(op, position)
        if kept:
            _change_layouts(op, route, broadcast)
            self.routes[op.result] = route
        elif isinstance(op, placed.ReduceOp) and op.combiner.value == "sum":  # fewer bytes travel after it
            _change_layouts(op, route, partial_sum)

    def _restore(self, op: ir.OpView, position: int) -> None:
        value = op.operands[position]
        if value not in self.terms:
            with before(op):
                self.terms[value] = _own_rows(value, self.routes[value])
        op.operands[position] = self.terms[value]


def _keeps_rows(op: ir.OpView, position: int, route: Route) -> bool:
    count, factors = route.row_dims(op.operands[position]), factors_of(op)
    if count is None or route.row_dims(op.result) is None:
        return False
    rows = factors.operands[position][:count]
    is_apart = all(dim and all(factor.splittable for factor in dim) for dim in rows)
    return isinstance(op, placed.ReshapeOp) or (is_apart and rows == factors.result[:count])


def _change_layouts(op: ir.OpView, route: Route, sbp: Sbp) -> None:
    _set_needs(op, [route.with_sbp(layout, sbp) for layout in _needs(op)])
    set_where(op.result, route.with_sbp(layout_of(op.result), sbp))


def _is_repeated(value: ir.Value) -> bool:
    """Whether the value is made from smaller ones, as a token is repeated for each of its experts."""
    op = build.producer(value)
    is_step = isinstance(op, placed.ElementwiseOp) and all(map(_is_repeated, op.inputs))
    return is_step or isinstance(op, placed.BroadcastOp)


def _compute_everywhere(value: ir.Value, route: Route) -> None:
    """Then it is the smaller values that are gathered."""
    if isinstance(op := build.producer(value), placed.ElementwiseOp) and layout_of(value).combiner is None:
        _change_layouts(op, route, broadcast)
        for operand in op.inputs:
            _compute_everywhere(operand, route)


def _relabel(value: ir.Value, layout: Layout) -> ir.Value:
    return placed.RelabelOp(tensor_type(shape_of(value), dtype_of(value), layout), value).result


def _own_rows(value: ir.Value, route: Route) -> ir.Value:
    """As a partial sum. A lookup in a table that is split as the experts are tells a rank which rows are its own."""
    whole, layout = Layout.replicated(route.layout.placement), layout_of(value).combined()

    def laid_out(x: ir.Value, result: Layout, *needs: Layout) -> ir.Value:
        set_where(x, result)
        _set_needs(build.defining_op(x), needs)
        return x

    def spread(x: ir.Value, shape: Sequence[Size], dims: Sequence[int]) -> ir.Value:
        return laid_out(placed.BroadcastOp(tensor_type(shape, dtype_of(x)), x, list(dims)).result, whole, whole)

    def full(shape: Sequence[Size], number: Size, dtype: dtypes.DType) -> ir.Value:
        return spread(laid_out(build.constant(number, dtype), whole), shape, ())

    shape, count = shape_of(value), route.row_dims(value) or 0
    groups = route.groups
    for fn, limit in (("max", 0), ("min", route.experts - 1)):  # a row without an expert needs a rank all the same
        groups = laid_out(build.elementwise(fn, groups, full(shape_of(groups), limit, dtypes.INT64)), *[whole] * 3)
    found = build.gather(full([route.experts], 1, dtypes.BOOL), [groups])
    is_own = _relabel(laid_out(found, route.with_sbp(whole, partial_sum), route.layout, whole), whole)
    is_own = laid_out(placed.ReshapeOp(tensor_type(shape[:count], dtypes.BOOL), is_own).result, whole, whole)
    masked = build.elementwise("select", spread(is_own, shape, range(count)), value, full(shape, 0, dtype_of(value)))
    return _relabel(laid_out(masked, layout, *[layout] * 3), route.with_sbp(layout, partial_sum))
