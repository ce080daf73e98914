"""The nest for CPUs, which have no instruction to divide vectors of integers, and a slow one for scalars."""

from mlir.dialects import llvm

from placedc.codegen.nest import Nest, is_narrow
from placedc.codegen.register import Register, long
from placedc.ir.index import Quotient, Remainder
from placedc.sizes import Size, is_static, symbols_in


def bit_length(x: Register) -> Register:
    """Of an i64."""
    return long(64) - Register(llvm.intr_ctlz(x.value, False))


class CpuNest(Nest):
    def _divide(self, atom: Quotient | Remainder, dividend: Register) -> Register:
        """By a run-time size, as compilers do by a constant: a multiplication by its scaled reciprocal, and a shift."""
        is_local = not self._local_sizes.keys().isdisjoint(symbols_in([atom.divisor]))
        if is_static(atom.divisor) or is_local or not is_narrow(atom):
            return super()._divide(atom, dividend)
        factor, shift = self._reciprocal(atom.divisor)
        quotient = ((dividend & (2**31 - 1)) * factor) >> shift
        return quotient if isinstance(atom, Quotient) else dividend - quotient * self.compute(atom.divisor)

    def _reciprocal(self, size: Size) -> tuple[Register, Register]:
        """Exact for dividends of 31 bits. It is computed once, before all loops and conditions."""
        known = self._scopes[0].known

        def shift() -> Register:
            return bit_length(self._divisor(size) - 1) + 31

        def factor() -> Register:
            return (((long(1) << known["shift", size]) - 1) / self._divisor(size) + 1) & (2**32 - 1)

        if ("factor", size) not in known:
            self._emit_at(0, ("shift", size), shift)
            self._emit_at(0, ("factor", size), factor)
        return known["factor", size], known["shift", size]
