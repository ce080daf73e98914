"""Loops and conditions, with the index variables that they bind."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import arith, scf, vector

from placedc.codegen.register import Register, aligned, integer_type, long, shaped
from placedc.ir.downcast import downcast
from placedc.ir.index import Atom, Index, Position, Quotient, Variable
from placedc.sizes import Extent, Size, Symbol, lower, upper
from placedc.sizes.extent import Atom as SizeAtom
from placedc.sizes.extent import Floor

Bound = Index | Register | Size
Registers = Sequence[Register]


@dataclass
class Scope:
    is_conditional: bool = False  # nothing may be hoisted out of it
    mask: Register | None = None  # the lanes that may touch memory
    child: ir.OpView | None = None  # the loop in it that is being filled
    known: dict[Hashable, Register] = field(default_factory=dict)


class Nest:
    def __init__(self) -> None:
        self._scopes = [Scope()]
        self._levels: dict[Variable, int] = {}
        self._values: dict[Variable, Register] = {}
        self.sizes: dict[Symbol, Register] = {}  # the kernel's frame loads them

    @property
    def mask(self) -> Register | None:
        return self._scopes[-1].mask

    @property
    def is_outermost(self) -> bool:
        """Whether code that is emitted now is outside every loop and condition."""
        return len(self._scopes) == 1

    def bind(self, value: Register, extent: Size) -> Index:
        """A variable for a value that the caller knows to be in [0, extent)."""
        variable = Variable(extent, value.lanes)
        self._levels[variable], self._values[variable] = len(self._scopes) - 1, value
        return Index.of(variable)

    def lanes(self, count: int) -> Index:
        """The vector 0, 1, ... count - 1."""
        variable = Variable(count, count)
        self._levels[variable] = len(self._scopes) - 1
        return Index.of(variable)

    def lane_variable(self, index: Index) -> Variable | None:
        """The variable from `lanes`, if it is all that makes `index` a vector."""
        varying = [variable for variable in index.variables if variable.lanes]
        return varying[0] if len(varying) == 1 and varying[0] not in self._values else None

    def compute(self, index: Bound) -> Register:
        if isinstance(index, Extent):
            return self.cached(index, (), lambda: self._compute_extent(index))
        return self._compute_index(index, {}) if isinstance(index, Index) else long(index)

    def _compute_extent(self, extent: Extent) -> Register:
        terms = (
            math.prod(map(self._compute_size, atoms), start=long(factor)) for atoms, factor in extent.terms.items()
        )
        return sum(terms, start=long(0))

    def _compute_size(self, atom: SizeAtom) -> Register:
        if isinstance(atom, Symbol):
            return self.sizes[atom]
        if not isinstance(atom, Floor):
            return self.compute(atom.operand).at_least(0)
        dividend, divisor = self.compute(atom.dividend), self._divisor(atom.divisor)
        if lower(atom.dividend) >= 0:
            return Register(arith.divui(*aligned(dividend, divisor)))
        return (dividend < 0).select(dividend - divisor + 1, dividend) / divisor

    def _divisor(self, size: Size) -> Register:
        """A size of 0 means that no loop runs, but a division may have been hoisted out of it."""
        return self.compute(size) if lower(size) > 0 else self.compute(size).at_least(1)

    def _compute_index(self, index: Index, known: dict[Atom, Register]) -> Register:
        """Nested quotients share dividends. If each mention were emitted, the code would double at each level."""
        total = self.compute(index.constant)
        # Scalars first, so that as little as possible is done on vectors.
        for atom, coefficient in sorted(index.terms.items(), key=lambda term: Index.of(term[0]).lanes):
            if atom not in known:
                known[atom] = self._compute_atom(atom, known)
            total = total + known[atom] * self.compute(coefficient)
        return total

    def _compute_atom(self, atom: Atom, known: dict[Atom, Register]) -> Register:
        if isinstance(atom, Variable):
            if atom in self._values:
                return self._values[atom]
            return Register(vector.step(shaped(ir.IndexType.get(), atom.lanes))).convert(
                arith.index_cast, integer_type()
            )
        # Vectors divide by a constant cheaply only in 32 bits.
        width = 32 if max(atom.dividend.bounds[1], upper(atom.divisor)) < 2**31 else 64
        dividend = self._compute_index(atom.dividend, known).resize(integer_type(width))
        divide = arith.divui if isinstance(atom, Quotient) else arith.remui
        divisor = self._divisor(atom.divisor).resize(integer_type(width))
        return Register(divide(*aligned(dividend, divisor))).resize(integer_type())

    def cached(self, key: Hashable, position: Position, make: Callable[[], Register]) -> Register:
        """What `make` emits, once, and outside as many loops as `position` allows."""
        for scope in reversed(self._scopes):
            if (key, position) in scope.known:
                return scope.known[key, position]
        floor = max(level for level, scope in enumerate(self._scopes) if scope.is_conditional or not level)
        level = max([floor, *(self._levels[variable] for index in position for variable in index.variables)])
        scope, inner = self._scopes[level], self._scopes[level + 1 :]
        if inner:
            child = downcast(scope.child, ir.OpView)
            del self._scopes[level + 1 :]
            with ir.InsertionPoint(child):
                result = make()
            self._scopes += inner
            scope.child = child
        else:
            result = make()
        scope.known[key, position] = result
        return result

    def fold(
        self,
        extent: Size,
        initial: Registers,
        body: Callable[[Index, Registers], Registers],
        start: Bound = 0,
        stop: Bound | None = None,
        step: int = 1,
    ) -> list[Register]:
        """A loop that carries values. Its variable stays below `extent`, which is also where it stops by default."""
        loop = self._new_loop(start, extent if stop is None else stop, step, initial)
        with self._inside(loop, loop.body, Scope(mask=self.mask)):
            index = self.bind(Register(loop.induction_variable), extent)
            results = body(index, [Register(value) for value in loop.inner_iter_args])
            scf.YieldOp([result.splat(first.lanes).value for result, first in zip(results, initial, strict=True)])
        return [Register(result) for result in loop.results]

    @contextmanager
    def loop(self, extent: Size, start: Bound = 0, stop: Bound | None = None, step: int = 1) -> Iterator[Index]:
        loop = self._new_loop(start, extent if stop is None else stop, step)
        with self._inside(loop, loop.body, Scope(mask=self.mask)):
            yield self.bind(Register(loop.induction_variable), extent)
            scf.YieldOp([])

    def sweep(self, size: int, width: int, body: Callable[[Index], object]) -> None:
        """Covers [0, size) with vectors of `width`, and one narrower vector for what is left."""
        if size >= width:
            with self.loop(size // width) as step:
                body(step * width + self.lanes(width))
        if size % width:
            body(self.lanes(size % width) + (size - size % width))

    def repeat_while(
        self, initial: Registers, condition: Callable[[Registers], Register], body: Callable[[Registers], Registers]
    ) -> list[Register]:
        types = [register.type for register in initial]
        loop = scf.WhileOp(types, [register.value for register in initial])
        test, step = (ir.Block.create_at_start(region, types) for region in loop.regions)
        with self._inside(loop, test, Scope(True, self.mask)):
            scf.ConditionOp(condition([Register(value) for value in test.arguments]).value, list(test.arguments))
        with self._inside(loop, step, Scope(True, self.mask)):
            scf.YieldOp([result.value for result in body([Register(value) for value in step.arguments])])
        return [Register(result) for result in loop.results]

    @contextmanager
    def only_if(self, condition: Register) -> Iterator[None]:
        branch = scf.IfOp(condition.value)
        with self._inside(branch, branch.then_block, Scope(True, self.mask)):
            yield
            scf.YieldOp([])

    def updated_if(self, condition: Register, old: Registers, update: Callable[[], Registers]) -> list[Register]:
        branch = scf.IfOp(condition.value, [register.type for register in old], has_else=True)
        for block, make in ((branch.then_block, update), (downcast(branch.else_block, ir.Block), lambda: old)):
            with self._inside(branch, block, Scope(True, self.mask)):
                scf.YieldOp([register.value for register in make()])
        return [Register(result) for result in branch.results]

    def either(
        self,
        condition: Register,
        element: ir.Type,
        lanes: int,
        then: Callable[[], Register],
        otherwise: Callable[[], Register],
    ) -> Register:
        """One of two values. With a vector condition both are computed, each touching memory only in its own lanes."""
        if condition.lanes:
            return condition.select(self._masked(condition, then), self._masked(~condition, otherwise))
        branch = scf.IfOp(condition.value, [shaped(element, lanes)], has_else=True)
        for block, make in ((branch.then_block, then), (downcast(branch.else_block, ir.Block), otherwise)):
            with self._inside(branch, block, Scope(True, self.mask)):
                scf.YieldOp([make().splat(lanes).value])
        return Register(branch.result)

    def _new_loop(self, start: Bound, stop: Bound, step: int, initial: Registers = ()) -> scf.ForOp:
        first, end, stride = (self.compute(bound).value for bound in (start, stop, step))
        return scf.ForOp(first, end, stride, [register.value for register in initial])

    def _masked(self, mask: Register, make: Callable[[], Register]) -> Register:
        self._scopes.append(Scope(True, mask if self.mask is None else mask & self.mask))
        result = make()
        self._scopes.pop()
        return result

    @contextmanager
    def _inside(self, op: ir.OpView, block: ir.Block, scope: Scope) -> Iterator[None]:
        self._scopes[-1].child = op
        self._scopes.append(scope)
        with ir.InsertionPoint(block):
            yield
        self._scopes.pop()
