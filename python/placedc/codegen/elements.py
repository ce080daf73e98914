"""How each element type is held in memory and in registers.

Registers know only f32, f64, signed integers and i1. The 16-bit floats are held as f32 and uint8 as i16, and are
rounded after every op, so a value is the same whether it was stored or computed again.
"""

from mlir import ir
from mlir.dialects import arith, llvm

from placedc import dtypes
from placedc.codegen.register import Register, bits_of, constant, integer_type
from placedc.dtypes import BFLOAT16, BOOL, FLOAT16, UINT8, DType
from placedc.ir.types import element_type


def memory_type(dtype: DType) -> ir.Type:
    return integer_type(8 * dtype.itemsize) if dtype in (BFLOAT16, UINT8, BOOL) else element_type(dtype)


def register_type(dtype: DType) -> ir.Type:
    return integer_type(16) if dtype == UINT8 else element_type(dtypes.accumulator(dtype))


def number(value: float, dtype: DType, lanes: int = 0) -> Register:
    return rounded(constant(value, register_type(dtype), lanes), dtype)


def from_memory(x: Register, dtype: DType) -> Register:
    if dtype == BOOL:
        return x.compare("ne", 0)
    if dtype == UINT8:
        return x.convert(arith.extui, register_type(dtype))
    if dtype == BFLOAT16:
        return (x.convert(arith.extui, integer_type(32)) << 16).convert(arith.bitcast, register_type(dtype))
    return x.resize(register_type(dtype))


def to_memory(x: Register, dtype: DType) -> Register:
    if dtype == BOOL:
        return x.convert(arith.extui, memory_type(dtype))
    if dtype == BFLOAT16:  # to nearest even, in integers: most CPUs have no instruction for it
        bits = x.convert(arith.bitcast, integer_type(32))
        nearest = (bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16
        return x.compare("ne", x).select(0x7FC0, nearest).resize(memory_type(dtype))
    return x.resize(memory_type(dtype))


def rounded(x: Register, dtype: DType) -> Register:
    return from_memory(to_memory(x, dtype), dtype) if dtype in (BFLOAT16, FLOAT16, UINT8) else x


def cast(x: Register, source: DType, target: DType) -> Register:
    element = register_type(target)
    if source == target:
        return x
    if target == BOOL:
        return x.compare("ne", 0)
    if source == BOOL:
        return x.select(constant(1, element), 0)
    if dtypes.is_float(target) and not x.is_float:
        x = x.convert(arith.sitofp, element)
    elif x.is_float and not dtypes.is_float(target):
        # Out of range the result is unspecified, but it must be a value: it may become an index.
        x = Register(llvm.freeze(x.convert(arith.fptosi, integer_type(64 if bits_of(element) == 64 else 32)).value))
    return rounded(x.resize(element), target)


def bitcast(x: Register, source: DType, target: DType) -> Register:
    return from_memory(to_memory(x, source).convert(arith.bitcast, memory_type(target)), target)
