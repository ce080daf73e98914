"""The loops that a function's data flow implies, and an order in which to run its ops."""

from collections import defaultdict
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import func

from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, terminator
from placedc.ir.source import SourceError
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import size_from

LOOP_OPS = (placed.CarryOp, placed.CarryNextOp, placed.CarriedOp)
_ESCAPE = "a value from inside a loop or a branch is used outside it: return it from there"

type Path = tuple[str, ...]  # of nested loops, outermost first


@dataclass(eq=False)
class Loop:
    """`body` leaves out the loop's own `carry` and `carry_next` ops, which are here by slot."""

    body: list["ir.OpView | Loop"] = field(default_factory=list)
    carries: dict[int, placed.CarryOp] = field(default_factory=dict)
    nexts: dict[int, placed.CarryNextOp] = field(default_factory=dict)


def has_loops(function: func.FuncOp) -> bool:
    return any(isinstance(op, placed.CarryOp) for op in function.entry_block.operations)


def ops_in_loops(function: func.FuncOp) -> set[ir.OpView]:
    return {op for op, path in _Analysis(function).paths.items() if path} if has_loops(function) else set()


def nested(function: func.FuncOp) -> list[ir.OpView | Loop]:
    """The ops in their order, but with those of each loop together, after all that they need."""
    analysis = _Analysis(function)
    loops: dict[Path, Loop] = defaultdict(Loop)
    members: dict[Path, dict[ir.OpView | Loop, None]] = defaultdict(dict)
    needs: dict[ir.OpView | Loop, list[ir.OpView | Loop]] = defaultdict(list)

    def enclosing(op: ir.OpView) -> list[ir.OpView | Loop]:
        """The op as each level of the nest sees it."""
        path = analysis.paths[op]
        return [*(loops[path[: depth + 1]] for depth in range(len(path))), op]

    for op, path in analysis.paths.items():
        own = enclosing(op)
        for depth, item in enumerate(own):
            if item is op or isinstance(op, placed.CarryNextOp):
                members[path[:depth]].pop(item, None)  # a loop stands where it ends
            members[path[:depth]].setdefault(item)
        for other in map(enclosing, analysis.sources[op]):
            if pair := next(((a, b) for a, b in zip(own, other, strict=False) if a != b), None):
                needs[pair[0]].append(pair[1])
    for path, items in members.items():
        loop = loops[path]
        for item in _sorted(list(items), needs):
            if isinstance(item, placed.CarryOp):
                loop.carries[item.slot.value] = item
            elif isinstance(item, placed.CarryNextOp):
                loop.nexts[item.slot.value] = item
            else:
                loop.body.append(item)
    return loops[()].body


def _sorted(
    items: list[ir.OpView | Loop], needs: dict[ir.OpView | Loop, list[ir.OpView | Loop]]
) -> list[ir.OpView | Loop]:
    """As they are, but that what an item needs is moved in front of it."""
    done: dict[ir.OpView | Loop, None] = {}
    for first in items:
        pending = [first]
        while pending:
            needed = next((x for x in needs[pending[-1]] if x not in done), None)
            if needed is None:
                done[pending.pop()] = None
            elif needed in pending:
                raise SourceError(next(x for x in reversed(pending) if not isinstance(x, Loop)).location, _ESCAPE)
            else:
                pending.append(needed)
    return list(done)


class _Analysis:
    def __init__(self, function: func.FuncOp) -> None:
        self.paths: dict[ir.OpView, Path] = {}
        self.sources: dict[ir.OpView, list[ir.OpView]] = {}  # of its operands, and of the sizes that it names
        setters: dict[str, list[ir.OpView]] = defaultdict(list)
        for op in body_ops(function):
            self.sources[op] = [x for x in map(producer, op.operands) if x is not None]
            self.sources[op] += [x for symbol in symbols_named_by(op) for x in setters[symbol.name]] if setters else []
            self.paths[op] = self._path(op)
            if isinstance(op, placed.SetSizeOp):
                setters[str(size_from(op.symbol))].append(op)
        for op in filter(None, map(producer, terminator(function).operands)):
            if self._seen_from(op):
                raise SourceError(op.location, _ESCAPE)

    def _path(self, op: ir.OpView) -> Path:
        seen = [self._seen_from(source) for source in self.sources[op]]
        path = tuple(op.loop.value.split("/")) if isinstance(op, LOOP_OPS) else max(seen, key=len, default=())
        limit = path[:-1] if isinstance(op, placed.CarryOp) else path
        if any(other != limit[: len(other)] for other in seen):
            raise SourceError(op.location, _ESCAPE)
        return path[:-1] if isinstance(op, placed.CarriedOp) else path

    def _seen_from(self, op: ir.OpView) -> Path:
        """Where the op's result may be used."""
        return self.paths[op][:-1] if isinstance(op, placed.CarryNextOp) else self.paths[op]
