"""Make every change of layout explicit.

Before:  %y = matmul ... [P];  exp %y {placed.needs = [B]}
After:   %y = matmul ... [P];  %b = boxing %y [P] to [B];  exp %b

Equal boxings of one value are shared, and each starts from the version of the value that is cheapest to start from,
so that chains of `to_global` collapse.
"""

from mlir import ir

from placedc.ir.attributes import NEEDS
from placedc.ir.build import boxing, producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, functions, terminator, update_type
from placedc.ir.rewrite import before, clean_up, copy_op, replace, users
from placedc.ir.rules import before_broadcast
from placedc.ir.types import dtype_of, items_from, layout_from, layout_of, shape_of, tensor_type
from placedc.layout import Layout
from placedc.layout.routes import moved_elements
from placedc.passes.options import Options


def insert_boxing(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        boxer = _Boxer()
        for op in [*body_ops(function), terminator(function)]:
            if NEEDS not in op.attributes:
                continue
            needs = [layout_from(attribute) for attribute in items_from(op.attributes[NEEDS])]
            del op.attributes[NEEDS]
            if isinstance(op, placed.ToGlobalOp) and _is_passed_over(op):
                needs = []
            for position, layout in enumerate(needs):
                # The return has no line of its own in the user's source.
                with before(op), op.location if op.results else op.operands[position].location:
                    op.operands[position] = boxer.box(op.operands[position], layout)
            if isinstance(op, placed.ToGlobalOp):
                replace(op, op.input)
            elif isinstance(op, placed.ToLocalOp) and layout_from(op.layout).combiner:
                # A mapped function can tell one set of terms from another, so it gets those that it gets eagerly.
                with before(op):
                    op.operands[0] = boxing(op.input, layout_from(op.layout))
        update_type(function)
    clean_up(module)


def _is_passed_over(op: placed.ToGlobalOp) -> bool:
    """Whether all users need one other layout, which they can just as well get from the operand."""
    wanted = [
        layout_from(downcast(user.attributes[NEEDS], ir.ArrayAttr)[position]) for user, position in users(op.result)
    ]
    return len(set(wanted)) <= 1 and layout_of(op.result) not in wanted


class _Boxer:
    def __init__(self) -> None:
        # Values that are equal but for their layout share one dictionary.
        self._versions: dict[ir.Value, dict[Layout, ir.Value]] = {}

    def box(self, value: ir.Value, layout: Layout) -> ir.Value:
        versions = self._versions.setdefault(value, {layout_of(value): value})
        if layout not in versions:
            versions[layout] = self._make(versions, value, layout)
            self._versions[versions[layout]] = versions
        return versions[layout]

    def _make(self, versions: dict[Layout, ir.Value], value: ir.Value, layout: Layout) -> ir.Value:
        shape, op = shape_of(value), producer(value)
        if isinstance(op, placed.BroadcastOp) and not layout.combiner:
            smaller = Layout(layout.placement, tuple(before_broadcast(op, sbp) for sbp in layout.sbp))
            return copy_op(op, [self.box(op.input, smaller)], [tensor_type(shape, dtype_of(value), layout)]).result
        source = min(versions, key=lambda known: moved_elements(shape, known, layout))
        return boxing(versions[source], layout)
