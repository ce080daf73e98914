"""Merge a GPU's reductions with the kernels that go through the same rows or columns, so that those are read once.

Before:  %mean = kernel rows (%x);  %scale = kernel rows (%x, %mean);  %y = kernel rows (%x, %mean, %scale)
After:   %mean, %scale, %y = kernel rows (%x)

So a norm keeps its statistics for the gradient, cross entropy and its gradient are one kernel, and the kernel that
makes a gradient also starts to sum it for the bias. The later kernel moves up, but never past an exchange.
"""

from typing import TYPE_CHECKING, TypeGuard

from mlir import ir
from mlir.dialects import func

from placedc.codegen.vectorise import choose_walk
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions
from placedc.ir.kernels import reduces, stored_values
from placedc.ir.memory import replaced_states, storage_of
from placedc.ir.merging import NO_WORK, drop_unused_results, is_rows, is_sent, joined, substitute
from placedc.ir.rewrite import before, clean_up
from placedc.ir.types import size_of
from placedc.sizes import estimate
from placedc.targets.cuda.coalescing import MINOR, vector_width
from placedc.targets.cuda.domain import domain_of
from placedc.targets.cuda.partial_reductions import LONG_ROW
from placedc.targets.cuda.rows import schedule_rows
from placedc.targets.cuda.target import BUSY_BLOCKS

if TYPE_CHECKING:
    from placedc.passes.options import Options

WINDOW = 32  # ops that a kernel may move past
# More would not leave a thread's share of them in its registers.
MAX_LARGE_OPERANDS = 8
MAX_OPERANDS = 24


def merge_reductions(module: ir.Module, options: "Options") -> None:
    for function in cuda_functions(module):
        # Small kernels come second, since joining them can put a dependence between two large ones.
        for least in (LONG_ROW, 0):
            _Merger(function, least).run()
        for kernel in filter(is_rows, body_ops(function)):
            drop_unused_results(kernel)
        clean_up(function)


def _elements(value: ir.Value) -> int:
    return estimate(size_of(value))


def _largest(kernel: placed.KernelOp) -> int:
    return max(map(_elements, (*kernel.inputs, *kernel.results)))


def _large_operands(kernel: placed.KernelOp) -> set[ir.Value]:
    largest = _largest(kernel)
    return {storage_of(x)[0] for x in (*kernel.inputs, *kernel.results) if _elements(x) * MINOR > largest}


class _Merger:
    def __init__(self, function: func.FuncOp, least: int) -> None:
        self._least = least  # elements, in a kernel that takes part
        # A kernel that reduces cannot update a state in place.
        self._function, self._new_states = function, set(replaced_states(function))

    def run(self) -> None:
        recent: list[ir.OpView] = []
        for op in body_ops(self._function):
            if not isinstance(op, (placed.KernelOp, placed.CheckOp, *NO_WORK)):
                recent = []
                continue
            recent = [*recent[-WINDOW:], op]
            last = len(recent) - 1
            while (found := self._merge(recent, last)) is not None:
                last = found

    def _is_free(self, op: ir.OpView) -> TypeGuard[placed.KernelOp]:
        if not is_rows(op) or _largest(op) <= self._least:
            return False
        return all(size_of(x) and x not in self._new_states and not is_sent(x) for x in op.results)

    def _merge(self, ops: list[ir.OpView], last: int) -> int | None:
        """Merges the kernel at `last` into an earlier one, and gives its place in `ops`, which follows the function."""
        second, needed = ops[last], list[int]()  # what must move up with it
        if not self._is_free(second):
            return None
        read, read_by_needed = set(second.operands), set[ir.Value]()
        for place in reversed(range(last)):
            first = ops[place]
            if self._is_free(first) and read_by_needed.isdisjoint(first.results) and (both := _both(first, second)):
                # An alias of the earlier kernel's result stays behind it.
                ahead = [n for n in reversed(needed) if not _is_alias_of(ops[n], first)]
                for n in ahead:
                    ops[n].operation.move_before(both.operation)
                behind = [ops[n] for n in range(place + 1, len(ops)) if n not in ahead and n != last]
                substitute(both, [first, second])
                ops[place:] = [*(ops[n] for n in ahead), both, *behind]
                return place + len(ahead)
            if not (read | read_by_needed).isdisjoint(first.results):
                if not is_rows(first) and not isinstance(first, NO_WORK):
                    return None
                needed.append(place)
                is_direct = isinstance(first, placed.AliasOp) and first.result not in read_by_needed
                (read if is_direct else read_by_needed).update(first.operands)
        return None


def _is_alias_of(op: ir.OpView, kernel: ir.OpView) -> bool:
    return isinstance(op, placed.AliasOp) and storage_of(op.result)[0] in set(kernel.results)


def _both(first: placed.KernelOp, second: placed.KernelOp) -> placed.KernelOp | None:
    """A kernel that does the work of both, in front of the first, if that is better."""
    passed = [x for x in second.inputs if storage_of(x)[0] in set(first.results)]
    shared = _large_operands(first) & _large_operands(second)
    if not (reduces(first) or reduces(second)) or not (passed or shared):
        return None
    if any(size_of(x) != size_of(storage_of(x)[0]) for x in passed) or not all(map(_is_dense, (first, second))):
        return None
    with before(first):
        both = joined(first, second)
    is_light = len(both.inputs) + len(both.results) <= MAX_OPERANDS and len(_large_operands(both)) <= MAX_LARGE_OPERANDS
    if is_light and domain_of(both, stored_values(both)) and schedule_rows(both).pieces == 1:
        enough = min(BUSY_BLOCKS, _largest(both) // LONG_ROW, max(_blocks(first), _blocks(second)))
        if _blocks(both) >= enough:
            return both
    both.operation.erase()
    return None


def _is_dense(kernel: placed.KernelOp) -> bool:
    """A large transpose needs its tiles."""
    is_small = _elements(kernel.results[0]) <= LONG_ROW
    return reduces(kernel) or is_small or choose_walk(stored_values(kernel), vector_width(kernel)).is_dense


def _blocks(kernel: placed.KernelOp) -> int:
    teams = schedule_rows(kernel).teams
    return estimate(teams.blocks(teams.threads))
