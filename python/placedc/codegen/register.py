"""Scalars and vectors of generated code, with Python's operators. Integers are signed."""

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import arith, llvm, vector

from placedc.ir.downcast import downcast

_Int, _Float = arith.CmpIPredicate, arith.CmpFPredicate
# Only `ne` is true of NaN.
_PREDICATES = {
    "eq": (_Int.eq, _Float.OEQ),
    "ne": (_Int.ne, _Float.UNE),
    "lt": (_Int.slt, _Float.OLT),
    "le": (_Int.sle, _Float.OLE),
    "gt": (_Int.sgt, _Float.OGT),
    "ge": (_Int.sge, _Float.OGE),
}


class Register:
    """An operand that is a number, or a scalar beside a vector, is broadcast to fit."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.type = value.type
        self.lanes = self.type.shape[0] if isinstance(self.type, ir.VectorType) else 0
        self.element = self.type.element_type if isinstance(self.type, ir.VectorType) else self.type
        self.is_float = isinstance(self.element, ir.FloatType)

    def splat(self, lanes: int) -> "Register":
        if self.lanes == 1 and not lanes:
            return Register(vector.extract(self.value, [], [0]))
        return self if self.lanes == lanes else Register(vector.broadcast(shaped(self.element, lanes), self.value))

    def like(self, number: float) -> "Register":
        return constant(number, self.element, self.lanes)

    def convert(self, op: Callable[..., ir.Value], element: ir.Type) -> "Register":
        return Register(op(shaped(element, self.lanes), self.value))

    def resize(self, element: ir.Type) -> "Register":
        """The same number in a wider or narrower type of the same kind."""
        if bits_of(element) == bits_of(self.element):
            return self
        widen, narrow = (arith.extf, arith.truncf) if self.is_float else (arith.extsi, arith.trunci)
        return self.convert(widen if bits_of(element) > bits_of(self.element) else narrow, element)

    def apply(
        self, on_ints: Callable[..., ir.Value], on_floats: Callable[..., ir.Value], *others: "Operand"
    ) -> "Register":
        return Register((on_floats if self.is_float else on_ints)(*aligned(self, *others)))

    def __add__(self, other: "Operand") -> "Register":
        return self.apply(arith.addi, arith.addf, other)

    def __sub__(self, other: "Operand") -> "Register":
        return self.apply(arith.subi, arith.subf, other)

    def __mul__(self, other: "Operand") -> "Register":
        return self.apply(arith.muli, arith.mulf, other)

    def __truediv__(self, other: "Operand") -> "Register":
        return self.apply(arith.divsi, arith.divf, other)

    def __neg__(self) -> "Register":
        return Register(arith.negf(self.value)) if self.is_float else self.like(0) - self

    def __and__(self, other: "Operand") -> "Register":
        return Register(arith.andi(*aligned(self, other)))

    def __or__(self, other: "Operand") -> "Register":
        return Register(arith.ori(*aligned(self, other)))

    def __xor__(self, other: "Operand") -> "Register":
        return Register(arith.xori(*aligned(self, other)))

    def __invert__(self) -> "Register":
        return self ^ -1

    def __lshift__(self, other: "Operand") -> "Register":
        return Register(arith.shli(*aligned(self, other)))

    def __rshift__(self, other: "Operand") -> "Register":
        """Shifts zeros in."""
        return Register(arith.shrui(*aligned(self, other)))

    def compare(self, name: str, other: "Operand") -> "Register":
        op = arith.cmpf if self.is_float else arith.cmpi
        return Register(op(_PREDICATES[name][self.is_float], *aligned(self, other)))

    def __lt__(self, other: "Operand") -> "Register":
        return self.compare("lt", other)

    def __le__(self, other: "Operand") -> "Register":
        return self.compare("le", other)

    def __gt__(self, other: "Operand") -> "Register":
        return self.compare("gt", other)

    def __ge__(self, other: "Operand") -> "Register":
        return self.compare("ge", other)

    def select(self, if_true: "Operand", if_false: "Operand") -> "Register":
        true, false = aligned(if_true, if_false, lanes=self.lanes)
        return Register(arith.select(self.value, true, false))

    def at_least(self, bound: "Operand") -> "Register":
        """One instruction. A NaN in `self` stays; one in `bound` is ignored."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: "Operand") -> "Register":
        return (self > bound).select(bound, self)

    def multiply_add(self, factor: "Operand", addend: "Operand") -> "Register":
        """Fused, where the target can."""
        return Register(llvm.intr_fmuladd(*aligned(self, factor, addend))) if self.is_float else self * factor + addend

    def shuffle(self, other: "Register", picks: Sequence[int]) -> "Register":
        return Register(vector.shuffle(self.value, other.value, list(picks)))


Operand = Register | float


def integer_type(width: int = 64) -> ir.Type:
    return ir.IntegerType.get_signless(width)


def bits_of(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.FloatType) else downcast(element, ir.IntegerType).width


def shaped(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType.get([lanes], element) if lanes else element


def constant(number: float, element: ir.Type, lanes: int = 0) -> Register:
    attribute: ir.Attribute
    if isinstance(element, ir.FloatType):
        attribute = ir.FloatAttr.get(element, float(number))
    else:
        half = 1 << (bits_of(element) - 1)
        attribute = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    return Register(arith.constant(element, attribute)).splat(lanes)


def long(number: "Operand") -> Register:
    """An i64, the type of all index arithmetic."""
    return number if isinstance(number, Register) else constant(number, integer_type())


def aligned(*operands: Operand, lanes: int = 0) -> list[ir.Value]:
    """The operands as values of one type."""
    registers = [operand for operand in operands if isinstance(operand, Register)]
    lanes = max(lanes, *(register.lanes for register in registers))
    element = registers[0].element
    return [(x if isinstance(x, Register) else constant(x, element)).splat(lanes).value for x in operands]
