"""Join a chain of writes to slices of a tensor into one concat, so that no write copies the whole.

Before:  %a = concat %x[:1], %p, %x[2:];  %b = concat %a[:2], (exp %a[1:2]), %a[3:]
After:   %b = concat %x[:1], %p, (exp %p), %x[3:]

The gradient of a loop that reads rows is a sum of tensors that are zero but for one row. Adding one is a write too.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc.ir import build
from placedc.ir.access import view_chain
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions, terminator
from placedc.ir.rewrite import before, clean_up, drop_dead_ops, users
from placedc.ir.types import integer_from, shape_of, size_from, size_of
from placedc.passes.options import Options
from placedc.sizes import Positions, Size, is_static, length, span, static

# A slice of more pieces than this is read from the joined tensor, or a loop of such reads would have quadratic code.
FEW_PIECES = 8
# A term that is non-zero in more of its length than this is added whole.
SPARSE = 1 / 4


class Piece(NamedTuple):
    source: ir.Value
    span: Positions  # of the source's positions


class Pieces(NamedTuple):
    """A tensor as pieces of others, one after another along `dim`. If its size there varies, it is one piece."""

    dim: int
    pieces: list[Piece]
    sizes: list[Size]

    @staticmethod
    def whole(value: ir.Value, dim: int) -> "Pieces":
        size = shape_of(value)[dim]
        return Pieces(dim, [Piece(value, span(0, size))], [size])

    @staticmethod
    def joined(parts: Sequence["Pieces"]) -> "Pieces":
        flat = itertools.chain.from_iterable
        return Pieces(parts[0].dim, list(flat(x.pieces for x in parts)), list(flat(x.sizes for x in parts)))

    def starts(self) -> list[int]:
        """Of each piece, and then the end of the last."""
        return list(itertools.accumulate(map(static, self.sizes), initial=0))

    def cut(self, start: int, stop: int) -> "Pieces":
        starts = self.starts()
        first, end = bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)
        pieces, sizes = self.pieces[first:end], self.sizes[first:end]
        for edge in {first, end - 1}:
            source, held = self.pieces[edge]
            kept = range(static(held.start), static(held.stop))[max(start - starts[edge], 0) : stop - starts[edge]]
            pieces[edge - first], sizes[edge - first] = Piece(source, kept), len(kept)
        return Pieces(self.dim, pieces, sizes)


def merge_writes(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        _Merger().run(function)
    clean_up(module)


class _Merger:
    """Notes the pieces of each value, and joins them only for an op that needs the whole."""

    def __init__(self) -> None:
        self.known: dict[ir.Value, Pieces] = {}
        self.unread: Counter[ir.Value] = Counter()  # users that may yet ask for a value's pieces
        self.replaced: dict[ir.Value, ir.Value] = {}

    def run(self, function: func.FuncOp) -> None:
        for op in [*body_ops(function), terminator(function)]:
            with before(op):
                self._visit(op)
        drop_dead_ops(function)

    def _visit(self, op: ir.OpView) -> None:
        if isinstance(op, placed.ReshapeOp):
            # In `x[i, j] = y`, this finds the row that the last write left.
            if isinstance(producer(op.input), placed.ReshapeOp):
                self._replace(op.result, build.reshape(op.input, shape_of(op.result)))
        elif _is_piecewise(op) and (pieces := self._pieces_of(op)):
            self.known[op.result], self.unread[op.result] = pieces, len(users(op.result))
            if len(pieces.sizes) == 1 or _is_read_whole(op.result):
                self._settle(op.result)
        else:
            for operand in op.operands:
                self._settle(operand)

    def _pieces_of(self, op: ir.OpView) -> Pieces | None:
        if isinstance(op, placed.ConcatOp):
            return Pieces.joined([self._read(part, op.dim.value) for part in op.inputs if size_of(part)])
        if isinstance(op, placed.SliceOp):
            return self._slice(op)
        return self._sum(*op.operands) or self._sum(*reversed(list(op.operands)))

    def _read(self, value: ir.Value, dim: int) -> Pieces:
        pieces = self.known.get(value)
        if pieces is None or pieces.dim != dim:
            return Pieces.whole(value, dim)
        self.unread[value] -= 1
        if not self.unread[value]:  # kept for every version, the lists would take quadratic memory
            del self.known[value]
        return pieces

    def _slice(self, op: placed.SliceOp) -> Pieces | None:
        pieces, dim, start = self.known.get(op.input), op.dim.value, integer_from(op.start)
        if pieces is None or pieces.dim != dim:
            return None
        part = pieces.cut(start, start + static(shape_of(op.result)[dim]))
        if len(part.sizes) > FEW_PIECES and _is_read_whole(op.result):
            return None
        self._read(op.input, dim)
        return part

    def _sum(self, total: ir.Value, term: ir.Value) -> Pieces | None:
        """If `term` is mostly zeros."""
        if self._density(term) > SPARSE:
            return None
        if term not in self.known:  # a reshape, as in the gradient of `x[0, t]`
            return Pieces.whole(self._add(total, term), 0)
        dim = self.known[term].dim
        terms, totals, parts = self._read(term, dim), self._read(total, dim), []
        for piece, (start, stop) in zip(terms.pieces, itertools.pairwise(terms.starts()), strict=True):
            part = totals.cut(start, stop)
            if not _is_zero(piece.source):
                part = Pieces.whole(self._add(self._join(part), self._take(piece, dim)), dim)
            parts.append(part)
        return Pieces.joined(parts)

    def _add(self, total: ir.Value, term: ir.Value) -> ir.Value:
        """Of one piece. In the gradient of `x[i, j]`, it is itself mostly zeros."""
        if _is_zero(total):
            return term
        inner = _unshaped(term) if self._density(term) <= SPARSE else term
        result = build.elementwise("add", build.reshape(total, shape_of(inner)), inner)
        with before(op := build.defining_op(result)):
            self._visit(op)
        return build.reshape(self.replaced.get(result, result), shape_of(term))

    def _density(self, value: ir.Value) -> float:
        """The share of its elements that may not be zero."""
        pieces = self.known.get(_unshaped(value))
        if pieces is None or len(pieces.sizes) > FEW_PIECES:
            return 1
        shares = (
            static(size) * (self._density(source) if size == shape_of(source)[pieces.dim] else 1)
            for (source, _), size in zip(pieces.pieces, pieces.sizes, strict=True)
            if not _is_zero(source)
        )
        return sum(shares) / pieces.starts()[-1]

    def _settle(self, value: ir.Value) -> None:
        """Gives the users of `value` its pieces, joined."""
        if isinstance(op := producer(value), placed.ReshapeOp):
            self._settle(op.input)
        elif op is not None and value in self.known:
            with before(op):
                self._replace(value, self._join(self.known.pop(value)))

    def _join(self, pieces: Pieces) -> ir.Value:
        for source, _ in pieces.pieces if len(pieces.sizes) > 1 else ():
            self._settle(source)
        return build.concat([self._take(piece, pieces.dim) for piece in pieces.pieces], pieces.dim)

    def _take(self, piece: Piece, dim: int) -> ir.Value:
        if length(piece.span) != shape_of(piece.source)[dim]:
            self._settle(piece.source)
        return build.slice_(self.replaced.get(piece.source, piece.source), dim, piece.span)

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        self.unread[new] += len(users(old))
        self.replaced[old] = new
        old.replace_all_uses_with(new)


def _is_piecewise(op: ir.OpView) -> bool:
    if isinstance(op, placed.SliceOp) and not (op.step.value == 1 and is_static(size_from(op.start))):
        return False
    if isinstance(op, placed.SliceOp | placed.ConcatOp):
        sizes = (shape_of(value)[op.dim.value] for value in (*op.operands, op.result))
        return is_static(*sizes) and size_of(op.result) != 0
    return isinstance(op, placed.ElementwiseOp) and op.fn.value == "add" and size_of(op.result) != 0


def _is_read_whole(value: ir.Value) -> bool:
    return not all(_is_piecewise(user) or isinstance(user, placed.ReshapeOp) for user, _ in users(value))


def _unshaped(value: ir.Value) -> ir.Value:
    return op.input if isinstance(op := producer(value), placed.ReshapeOp) else value


def _is_zero(value: ir.Value) -> bool:
    op = producer(view_chain(value).source)
    return isinstance(op, placed.ConstantOp) and build.constant_value(op) == 0
