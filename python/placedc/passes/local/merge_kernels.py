"""Merge rows kernels that go through the same memory, so that it is read once.

Before:  %m = kernel rows (%g, %old_m);  %v = kernel rows (%g, %old_v);  %w = kernel rows (%old_w, %m, %v)
After:   %m, %v, %w = kernel rows (%g, %old_m, %old_v, %old_w)

An elementwise kernel joins a later one of its size in two cases. Either that is elementwise too, and reads the earlier
one's results or inputs element for element, as an optimizer's updates do. Or it reduces the rows that the earlier one
stores, as the norm after a residual sum does. No kernel moves past an exchange, or past any other kind of kernel.
"""

import math
from collections.abc import Set

from mlir import ir
from mlir.dialects import func

from placedc.codegen.vectorise import choose_walk
from placedc.ir.access import Reach, reach_into
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, result_ports, terminator
from placedc.ir.kernels import body_of, reduces, stored_values
from placedc.ir.memory import storage_of
from placedc.ir.merging import NO_WORK, drop_unused_results, is_rows, is_sent, joined, substitute
from placedc.ir.rewrite import before, clean_up
from placedc.ir.types import shape_of, size_of
from placedc.passes.options import Options
from placedc.sizes import estimate
from placedc.targets.cuda.target import MAX_OPERANDS

MAX_RESULTS = 4  # each is a stream of memory for the prefetcher to follow
MAX_ROW = 8192  # elements. A longer row would leave the first-level cache before it is read again.
_LANES = 16  # any width tells a dense walk from one that gathers


def merge_kernels(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        _Merger(function).run()
        for op in body_ops(function):
            if is_rows(op) and not reduces(op):
                drop_unused_results(op)
    clean_up(module)


def _elements(value: ir.Value) -> int:
    return estimate(size_of(value))


def _reach(kernel: placed.KernelOp, storages: Set[ir.Value]) -> Reach:
    """How far from the element that it computes the kernel reads these."""
    pairs = zip(kernel.inputs, body_of(kernel).arguments, strict=True)
    return reach_into(stored_values(kernel), {inner for outer, inner in pairs if storage_of(outer)[0] in storages})


class _Merger:
    def __init__(self, function: func.FuncOp) -> None:
        self.function = function
        self.states = {number for number, port in enumerate(result_ports(function)) if port.role == "state"}

    def run(self) -> None:
        # The elementwise kernels whose results nothing has read yet, each with the large arrays that it touches.
        movable: list[tuple[placed.KernelOp, set[ir.Value]]] = []
        for op in body_ops(self.function):
            if isinstance(op, NO_WORK):
                continue
            if not is_rows(op):
                movable = []
                continue
            # A peer should not wait for more than its piece.
            may_merge = _elements(op.results[0]) > 1 and not any(map(is_sent, op.results))
            read, remaining = {storage_of(x)[0] for x in op.inputs}, []
            for earlier, touched in reversed(movable):
                if read.isdisjoint(touched):
                    remaining.append((earlier, touched))
                elif may_merge and self._belong_together(earlier, op, touched & read):
                    op = _merged(earlier, op)
                elif read.isdisjoint(earlier.results):
                    remaining.append((earlier, touched))
            movable = remaining[::-1]
            if may_merge and not reduces(op):
                large = (x for x in (*op.inputs, *op.results) if _elements(x) >= _elements(op.results[0]))
                movable.append((op, {storage_of(x)[0] for x in large}))

    def _belong_together(self, first: placed.KernelOp, second: placed.KernelOp, shared: set[ir.Value]) -> bool:
        size, results = size_of(first.results[0]), set(first.results)
        if size_of(second.results[0]) != size or len(first.results) + len(second.results) > MAX_RESULTS:
            return False
        if len(first.inputs) + len(second.inputs) + MAX_RESULTS > MAX_OPERANDS:
            return False
        if any(storage_of(x)[0] in results and size_of(x) != size for x in second.inputs):
            return False
        walks = [choose_walk(stored_values(kernel), _LANES) for kernel in (first, second)]
        if not all(walk.is_dense for walk in walks):
            return False
        if not reduces(second):
            return max(_reach(first, shared), _reach(second, shared)) <= Reach.ELEMENT
        # Such a kernel cannot update a state in place.
        updates_state = any(self._is_state(x) for x in (*first.results, *second.results))
        is_short = estimate(math.prod(shape_of(second.results[-1])[-1:])) <= MAX_ROW
        return walks[1].has_row_work and is_short and not updates_state and _reach(second, results) == Reach.ROW

    def _is_state(self, value: ir.Value) -> bool:
        returned = terminator(self.function).operands
        return any(storage_of(returned[number])[0] == value for number in self.states)


def _merged(first: placed.KernelOp, second: placed.KernelOp) -> placed.KernelOp:
    """Takes the place of both, where `second` is."""
    with before(second):
        merged = joined(first, second)
    substitute(merged, [first, second])
    return merged
