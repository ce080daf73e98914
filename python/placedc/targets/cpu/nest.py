"""The nest for CPUs, which have no instruction to divide vectors of integers, and a slow one for scalars."""

from collections.abc import Callable, Hashable

from mlir.dialects import llvm

from placedc.codegen.nest import Nest, is_narrow
from placedc.codegen.register import Register, long
from placedc.ir.index import Atom, Quotient, Variable
from placedc.sizes import Extent, Size, is_static, symbols_in


def bit_length(x: Register) -> Register:
    """Of an i64."""
    return long(64) - Register(llvm.intr_ctlz(x.value, False))


class CpuNest(Nest):
    """Sizes are computed once, before all loops and conditions: a kernel with many branches would repeat them."""

    def _cached_extent(self, extent: Extent) -> Register:
        if self._is_local(extent):
            return super()._cached_extent(extent)
        return self._once(0, extent, lambda: self._compute_extent(extent))

    def _compute_atom(self, atom: Atom, known: dict[Atom, Register]) -> Register:
        """Divides by a run-time size as compilers do by a constant: with a multiplication and a shift."""
        if isinstance(atom, Variable) or is_static(atom.divisor) or self._is_local(atom.divisor) or not is_narrow(atom):
            return super()._compute_atom(atom, known)
        dividend, divisor = atom.dividend, atom.divisor

        def quotient() -> Register:
            factor, shift = self._reciprocal(divisor)
            return ((self._compute_index(dividend, known) & (2**31 - 1)) * factor) >> shift

        def remainder() -> Register:
            whole = self._compute_atom(Quotient(dividend, divisor), known)
            return self._compute_index(dividend, known) - whole * self.compute(divisor)

        return self._once(len(self._scopes) - 1, atom, quotient if isinstance(atom, Quotient) else remainder)

    def _reciprocal(self, size: Size) -> tuple[Register, Register]:
        """A factor and a shift, which are exact for dividends of 31 bits."""
        shift = self._once(0, ("shift", size), lambda: bit_length(self._divisor(size) - 1) + 31)

        def factor() -> Register:
            return (((long(1) << shift) - 1) / self._divisor(size) + 1) & (2**32 - 1)

        return self._once(0, ("factor", size), factor), shift

    def _is_local(self, size: Size) -> bool:
        return not self._local_sizes.keys().isdisjoint(symbols_in([size]))

    def _once(self, level: int, key: Hashable, make: Callable[[], Register]) -> Register:
        found = next((scope.known[key] for scope in self._scopes if key in scope.known), None)
        return found or self._emit_at(level, key, make)
