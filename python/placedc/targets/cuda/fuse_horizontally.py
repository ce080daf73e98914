"""Give a GPU's rows kernels that do not depend on each other one launch, such as the updates of all the parameters.

Before:  %a = kernel rows (%x);  %b = kernel rows (%a);  %c = kernel rows (%y);  %d = kernel rows (%c)
After:   %a, %c = kernel combo (%x, %y) { kernel rows ...; kernel rows ... };  %b, %d = kernel combo (%a, %c) { ... }

A kernel waits for company for as long as nothing else needs its result. It waits past other kinds of kernels only if
that keeps little memory, and never past an exchange.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import INIT
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, cuda_functions, terminator
from placedc.ir.kernels import empty_kernel, reduces
from placedc.ir.memory import is_scatter, most_bytes, replaced_states, storage_of
from placedc.ir.merging import NO_WORK, is_rows, move_aliases_after, substitute
from placedc.ir.rewrite import before, copy_op
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import size_of, symbol_from
from placedc.targets.cuda.rows import schedule_rows
from placedc.targets.cuda.target import MAX_OPERANDS

if TYPE_CHECKING:
    from placedc.passes.options import Options

LITTLE = 2 << 20  # bytes that a kernel may keep alive for longer, or from earlier on
MAX_GROWTH = 32 << 20  # bytes of large temporaries that one launch may make


def fuse_horizontally(module: ir.Module, options: "Options") -> None:
    inits = {symbol_from(x.attributes[INIT]) for x in cuda_functions(module) if INIT in x.attributes}
    for function in cuda_functions(module):
        if function.name.value not in inits:  # there, a kernel that only stacks weights is never launched
            _Queue(function).run()


@dataclass(eq=False)
class _Waiting:
    kernel: placed.KernelOp
    after: set["_Waiting"]  # those that must have run
    kept: int  # bytes of the temporaries that it reads
    made: int  # and of those that it writes


def _storages(values: Sequence[ir.Value]) -> set[ir.Value]:
    return {storage_of(value)[0] for value in values}


def _can_share(op: ir.OpView) -> TypeGuard[placed.KernelOp]:
    """Holding long rows takes registers, which every kernel in the launch would then pay for."""
    if not is_rows(op) or symbols_named_by(op) or not all(map(size_of, op.results)):
        return False
    return not reduces(op) or max(map(most_bytes, op.results)) <= LITTLE or schedule_rows(op).domain.inner != 1


class _Queue:
    def __init__(self, function: func.FuncOp) -> None:
        self._function, self._old_states = function, replaced_states(function)
        self._waiting: dict[_Waiting, None] = {}
        self._writer: dict[ir.Value, _Waiting] = {}
        self._readers: dict[ir.Value, list[_Waiting]] = defaultdict(list)

    def run(self) -> None:
        for op in body_ops(self._function):
            if _can_share(op):
                self._add(op)
            elif isinstance(op, placed.KernelOp | placed.CheckOp):
                self._launch(self._needed_by(op) | {x for x in self._waiting if x.kept > LITTLE}, op)
            elif not isinstance(op, NO_WORK):
                self._launch(set(self._waiting), op)
        self._launch(set(self._waiting), terminator(self._function))

    def _add(self, kernel: placed.KernelOp) -> None:
        read = _storages(kernel.inputs)
        kept = sum(most_bytes(x) for x in read if isinstance(producer(x), placed.KernelOp | placed.ExchangeOp))
        made = sum(most_bytes(x) for x in kernel.results if x not in self._old_states)
        waiting = _Waiting(kernel, self._needed_by(kernel), kept, made)
        self._waiting[waiting] = None
        self._writer |= dict.fromkeys(kernel.results, waiting)
        for value in read:
            self._readers[value].append(waiting)

    def _needed_by(self, op: ir.OpView) -> set[_Waiting]:
        """Those that make its operands, or that read what it overwrites. A late read would force a copy."""
        overwritten = [self._old_states[x] for x in op.results if x in self._old_states]
        overwritten += _storages([op.operands[0]]) if is_scatter(op) else ()
        writers = (self._writer.get(x) for x in _storages(op.operands))
        return {
            x for x in (*writers, *(x for value in overwritten for x in self._readers[value])) if x in self._waiting
        }

    def _launch(self, wanted: set[_Waiting], op: ir.OpView) -> None:
        """These, and all that they come after, in front of `op`."""
        for waiting in reversed(self._waiting):
            if waiting in wanted:
                wanted |= waiting.after
        due = [waiting for waiting in self._waiting if waiting in wanted]
        for waiting in due:
            del self._waiting[waiting]
            for value in waiting.kernel.results:
                del self._writer[value]
        launches = [members for level in _levels(due) for part in _by_weight(level) for members in _within_limit(part)]
        for members in launches:
            for member in members:
                member.operation.move_before(op.operation)
            for result in (result for member in members for result in member.results):
                move_aliases_after(result)
        for members in (members for members in launches if len(members) > 1):
            old, combo = [result for member in members for result in member.results], _combo(members)
            self._rename(old, list(combo.results))
            substitute(combo, members)

    def _rename(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
        for before_, after in zip(old, new, strict=True):
            self._old_states.pop(before_, None)
            self._readers[after] = self._readers.pop(before_, [])


def _levels(due: Sequence[_Waiting]) -> list[list[placed.KernelOp]]:
    """Each kernel as early as it can be. Those that make much memory keep their order, which is frugal."""
    level_of: dict[_Waiting, int] = {}
    levels: dict[int, list[placed.KernelOp]] = defaultdict(list)
    last, grown = 0, 0
    for waiting in due:
        level = max((level_of[other] + 1 for other in waiting.after if other in level_of), default=0)
        if waiting.made > LITTLE:
            level = max(level, last + (grown > 0 and grown + waiting.made > MAX_GROWTH))
            last, grown = level, waiting.made + grown * (level == last)
        level_of[waiting] = level
        levels[level].append(waiting.kernel)
    return [levels[level] for level in sorted(levels)]


def _by_weight(kernels: list[placed.KernelOp]) -> list[list[placed.KernelOp]]:
    """A long elementwise launch should not have to do with the fewer threads that a reduction's registers leave."""
    light, heavy = ([kernel for kernel in kernels if reduces(kernel) == is_heavy] for is_heavy in (False, True))
    is_long = sum(most_bytes(x) for kernel in light for x in kernel.results) > MAX_GROWTH
    return [heavy, light] if heavy and is_long else [kernels]


def _within_limit(kernels: Sequence[placed.KernelOp]) -> Iterator[list[placed.KernelOp]]:
    members, operands = list[placed.KernelOp](), set[ir.Value]()
    for kernel in kernels:
        own = {*kernel.inputs, *kernel.results}
        if len(operands | own) > MAX_OPERANDS:
            yield members
            members, operands = [], set()
        members.append(kernel)
        operands |= own
    yield members


def _combo(members: Sequence[placed.KernelOp]) -> placed.KernelOp:
    inputs = list(dict.fromkeys(x for member in members for x in member.inputs))
    with before(members[0]):
        combo, block = empty_kernel("combo", inputs, [x for member in members for x in member.results])
        inner = dict(zip(inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            copies = [copy_op(member, [inner[x] for x in member.inputs]) for member in members]
            placed.YieldOp([result for copy in copies for result in copy.results])
    return combo
