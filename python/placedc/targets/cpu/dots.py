"""The instructions that add four products of bytes to each 32-bit lane.

Every operand is a vector of i32. The bytes of the activations are signed, and never -128.
"""

from collections.abc import Callable
from typing import NamedTuple

from mlir.dialects import arith, llvm, vector

from placedc.codegen.register import Register, bits_of, integer_type, shaped
from placedc.targets.cpu.target import CpuTarget

_PAIR_SUMS = {
    8: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    16: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}


class Dot(NamedTuple):
    features: tuple[str, ...]
    vector_bytes: int | None  # if it has only one width
    largest: int | None  # of the weights' bytes if they are unsigned, or None if they are signed
    multiply_add: Callable[[Register, Register, Register], Register]  # of activations, weights and sums
    temporaries: int = 0  # registers
    weight_registers: int = 1  # for each vector of weights


def dot_for(target: CpuTarget, largest: int) -> Dot:
    """The fastest, for weights that are at most `largest` as unsigned bytes."""
    return next(
        dot
        for dot in _DOTS
        if set(dot.features) <= set(target.features) and dot.vector_bytes in (None, target.vector_bytes)
        if dot.largest is None or largest <= dot.largest
    )


def _seen_as(x: Register, bits: int) -> Register:
    return Register(vector.bitcast(shaped(integer_type(bits), x.lanes * bits_of(x.element) // bits), x.value))


def _call(name: str, like: Register, *operands: Register) -> Register:
    return Register(llvm.CallIntrinsicOp(like.type, f"llvm.{name}", [x.value for x in operands], [], []).result)


def _vnni(a: Register, w: Register, sums: Register) -> Register:
    return _call(f"x86.avx512.vpdpbusd.{32 * sums.lanes}", sums, sums, _seen_as(w, 8), _seen_as(a, 8))


def _in_pairs(a: Register, w: Register, sums: Register) -> Register:
    """Two products at a time are added in 16 bits, which they fit if no weight is above 128."""
    of_bytes, of_halves = _PAIR_SUMS[sums.lanes]
    pairs = _call(of_bytes, _seen_as(sums, 16), *_bytes(w, a))
    return sums + _call(of_halves, sums, pairs, pairs.like(1))


def _signed_in_pairs(a: Register, w: Register, sums: Register) -> Register:
    """The weights' signs move to the activations."""
    a, w = _bytes(a, w)
    signed = _call("x86.avx2.psign.b", a, a, w) if sums.lanes == 8 else (w < 0).select(-a, a)
    return _in_pairs(signed, (w < 0).select(-w, w), sums)


def _sdot(a: Register, w: Register, sums: Register) -> Register:
    return _call("aarch64.neon.sdot", sums, sums, *_bytes(w, a))


def _portable(a: Register, w: Register, sums: Register) -> Register:
    """Two products at a time, in 16 bits."""
    a, w = (x.convert(arith.extsi, integer_type(16)) for x in _bytes(a, w))

    def pair_sums(x: Register) -> Register:
        return x.shuffle(x, range(0, x.lanes, 2)) + x.shuffle(x, range(1, x.lanes, 2))

    return sums + pair_sums(pair_sums(a * w).resize(sums.element))


def _bytes(a: Register, b: Register) -> tuple[Register, Register]:
    return _seen_as(a, 8), _seen_as(b, 8)


_DOTS = (
    Dot(("avx512vnni",), 64, 255, _vnni),
    Dot(("avxvnni",), 32, 255, _vnni),
    Dot(("avx512bw",), 64, 128, _in_pairs, 2),
    Dot(("avx2",), 32, 128, _in_pairs, 2),
    Dot(("avx512bw",), 64, None, _signed_in_pairs, 3),
    Dot(("avx2",), 32, None, _signed_in_pairs, 2, 2),
    Dot(("dotprod",), 16, None, _sdot),
    Dot((), None, None, _portable, 3, 2),
)
