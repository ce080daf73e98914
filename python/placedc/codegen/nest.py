"""Loops and conditions, with the index variables that they bind."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import arith, scf, vector

from placedc.codegen.register import Register, aligned, integer_type, long, shaped
from placedc.ir.downcast import downcast
from placedc.ir.index import Atom, Index, Position, Quotient, Remainder, Variable
from placedc.sizes import Extent, Size, Symbol, ceil_div, is_static, lower, static, upper
from placedc.sizes.extent import Atom as SizeAtom
from placedc.sizes.extent import Floor

Bound = Index | Register | Size
Registers = Sequence[Register]
Step = Callable[[Index, Registers], Registers]  # the body of a loop that carries values


@dataclass
class Scope:
    is_conditional: bool = False  # nothing may be hoisted out of it
    mask: Register | None = None  # the lanes that may touch memory
    child: ir.OpView | None = None  # the loop in it that is being filled
    known: dict[Hashable, Register] = field(default_factory=dict)


def is_narrow(atom: Quotient | Remainder) -> bool:
    """Whether the division fits in 32 bits."""
    return max(atom.dividend.bounds[1], upper(atom.divisor)) < 2**31


def _carrying_nothing(body: Callable[[Index], object]) -> Step:
    def step(index: Index, nothing: Registers) -> Registers:
        body(index)
        return nothing

    return step


class Nest:
    def __init__(self) -> None:
        self._scopes = [Scope()]
        self._levels: dict[Variable, int] = {}
        self._values: dict[Variable, Register] = {}
        self._live: dict[Variable, Register] = {}  # for a vector that may overhang, the lanes that do not
        self.sizes: dict[Symbol, Register] = {}  # the kernel's frame loads them
        self._local_sizes: dict[Symbol, Index] = {}  # each with a variable of the scope that computes it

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

    def bind_size(self, value: Register, low: int, high: int) -> Size:
        """A symbol for a value that the caller knows to be in [low, high]. It lasts as long as the current scope."""
        symbol = Symbol(f"#{len(self.sizes)}", low, high)
        self.sizes[symbol], self._local_sizes[symbol] = value, self.bind(value, high + 1)
        return Extent.of(symbol)

    def lanes(self, count: int) -> Index:
        """The vector 0, 1, ... count - 1."""
        variable = Variable(count, count)
        self._levels[variable] = len(self._scopes) - 1
        return Index.of(variable)

    def lanes_from(self, start: Index, count: int, size: Size) -> Index:
        """The vector start, start + 1, ... Its lanes from `size` on are dead: they touch no memory. The first is live.

        The limits of the result hold for the live lanes. Those of its two terms alone do not, but no view parts them.
        """
        lane = self.lanes(count)
        if (start + lane).is_within(size):
            return start + lane
        first, narrow = self.compute(start), integer_type(32)
        live = (self.compute(size) - first).at_most(count).resize(narrow)
        self._live |= dict.fromkeys(lane.variables, self.compute(lane).resize(narrow) < live)
        return self.bind(first, size - count + 1) + lane

    def live_lanes(self, index: Index) -> Register | None:
        """None if no lane is dead."""
        return next((self._live[variable] for variable in index.variables if variable in self._live), None)

    def mask_at(self, offset: Index) -> Register | None:
        """The lanes that may touch memory there, unless all may."""
        live = self.live_lanes(offset)
        return live & self.mask if live and self.mask else live or self.mask

    def lane_variable(self, index: Index) -> Variable | None:
        """The variable from `lanes`, if it is all that makes `index` a vector."""
        varying = [variable for variable in index.variables if variable.lanes]
        return varying[0] if len(varying) == 1 and varying[0] not in self._values else None

    def first_lane(self, index: Index) -> Index:
        """Of a vector of consecutive values."""
        lane = self.lane_variable(index)
        return index - Index.of(lane) if lane else index

    def compute(self, index: Bound) -> Register:
        if isinstance(index, Extent):
            return self._cached_extent(index)
        return self._compute_index(index, {}) if isinstance(index, Index) else long(index)

    def _cached_extent(self, extent: Extent) -> Register:
        scopes = tuple(self._local_sizes[symbol] for symbol in extent.symbols if symbol in self._local_sizes)
        return self.cached(extent, scopes, lambda: self._compute_extent(extent))

    def _compute_extent(self, extent: Extent) -> Register:
        terms = (math.prod(map(self._compute_size, atoms), start=long(n)) for atoms, n in extent.terms.items())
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
        total = self.compute(index.constant) if index.constant else None
        # Scalars first, so that as little as possible is done on vectors.
        for atom, coefficient in sorted(index.terms.items(), key=lambda term: Index.of(term[0]).lanes):
            if atom not in known:
                known[atom] = self._compute_atom(atom, known)
            term = known[atom] if coefficient == 1 else known[atom] * self.compute(coefficient)
            total = total + term if total else term
        return total or long(0)

    def _compute_atom(self, atom: Atom, known: dict[Atom, Register]) -> Register:
        if isinstance(atom, Variable):
            if atom in self._values:
                return self._values[atom]
            return Register(vector.step(shaped(ir.IndexType.get(), atom.lanes))).convert(
                arith.index_cast, integer_type()
            )
        # Vectors divide by a constant cheaply only in 32 bits.
        element = integer_type(32 if is_narrow(atom) else 64)
        divide = arith.divui if isinstance(atom, Quotient) else arith.remui
        operands = self._compute_index(atom.dividend, known), self._divisor(atom.divisor)
        return Register(divide(*aligned(*(x.resize(element) for x in operands)))).resize(integer_type())

    def cached(self, key: Hashable, position: Position, make: Callable[[], Register]) -> Register:
        """What `make` emits, once, and outside as many loops as `position` allows."""
        for scope in reversed(self._scopes):
            if (key, position) in scope.known:
                return scope.known[key, position]
        floor = max(level for level, scope in enumerate(self._scopes) if scope.is_conditional or not level)
        level = max([floor, *(self._levels[variable] for index in position for variable in index.variables)])
        return self._emit_at(level, (key, position), make)

    def _emit_at(self, level: int, key: Hashable, make: Callable[[], Register]) -> Register:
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
        scope.known[key] = result
        return result

    def fold(
        self,
        extent: Size,
        initial: Registers,
        body: Step,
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

    def fold_unrolled(self, count: Size, initial: Registers, body: Step, step: int = 1) -> Registers:
        """A copy of the body for each value below `count`, or a loop if that varies."""
        if not is_static(count):
            return self.fold(count, initial, body, step=step)
        for value in range(0, static(count), step):
            initial = body(Index(value), initial)
        return initial

    def unroll(self, count: Size, body: Callable[[Index], object], step: int = 1) -> None:
        self.fold_unrolled(count, [], _carrying_nothing(body), step)

    def fold_vectors(self, size: Size, width: int, initial: Registers, body: Step, narrow: int = 0) -> Registers:
        """Covers [0, size) with vectors of `width`, and what is left as `fold_rest` does."""
        if upper(size) >= width:
            initial = self.fold(size // width, initial, lambda i, carried: body(i * width + self.lanes(width), carried))
        return self.fold_rest(size, width, initial, body, narrow)

    def sweep(self, size: Size, width: int, body: Callable[[Index], object], narrow: int = 0) -> None:
        self.fold_vectors(size, width, [], _carrying_nothing(body), narrow)

    def fold_rest(self, size: Size, width: int, initial: Registers, body: Step, narrow: int = 0) -> Registers:
        """Covers what whole vectors of `width` leave of [0, size).

        A constant rest is one narrower vector. One that varies is vectors of `narrow`, and the last may overhang.
        """
        rest, narrow = size % width, narrow or width
        if is_static(rest):
            return body(self.lanes(static(rest)) + (size - rest), initial) if rest else initial

        def step(number: Index, carried: Registers) -> Registers:
            return body(self.lanes_from(number * narrow, narrow, size), carried)

        return self.fold(ceil_div(size, narrow), initial, step, start=size // width * (width // narrow))

    def sweep_rest(self, size: Size, width: int, body: Callable[[Index], object], narrow: int = 0) -> None:
        self.fold_rest(size, width, [], _carrying_nothing(body), narrow)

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
