"""The instruction-set extensions that generated code may use, and which of them this processor has."""

import ctypes
import platform
from collections.abc import Iterable
from typing import NamedTuple

from placedc.errors import PlanError
from placedc.native import runtime_library

EAX, EBX, ECX = range(3)
# The registers that the operating system must save for an extension to work, as bits of XCR0.
YMM, ZMM = 0x06, 0xE6
AT_HWCAP = 16


class CpuidBit(NamedTuple):
    leaf: int
    subleaf: int
    output: int
    bit: int
    states: int = 0


class HwcapBit(NamedTuple):
    """Of what Linux tells a process on Arm."""

    bit: int


# By LLVM's name. Code is built for the architecture's baseline plus some of these and nothing else, so a plan can say
# exactly what it needs. None is for what every processor of the architecture has.
FEATURES: dict[str, dict[str, CpuidBit | HwcapBit | None]] = {
    "x86_64": {
        "ssse3": CpuidBit(1, 0, ECX, 9),
        "sse4.1": CpuidBit(1, 0, ECX, 19),
        "sse4.2": CpuidBit(1, 0, ECX, 20),
        "avx": CpuidBit(1, 0, ECX, 28, YMM),
        "avx2": CpuidBit(7, 0, EBX, 5, YMM),
        "fma": CpuidBit(1, 0, ECX, 12, YMM),
        "f16c": CpuidBit(1, 0, ECX, 29, YMM),
        "bmi2": CpuidBit(7, 0, EBX, 8),
        "avx512f": CpuidBit(7, 0, EBX, 16, ZMM),
        "avx512bw": CpuidBit(7, 0, EBX, 30, ZMM),
        "avx512dq": CpuidBit(7, 0, EBX, 17, ZMM),
        "avx512vl": CpuidBit(7, 0, EBX, 31, ZMM),
        "avx512bf16": CpuidBit(7, 1, EAX, 5, ZMM),
        "avx512vnni": CpuidBit(7, 0, ECX, 11, ZMM),
        "avxvnni": CpuidBit(7, 1, EAX, 4, YMM),
    },
    "aarch64": {"neon": None, "dotprod": HwcapBit(20)},
}


def host_architecture() -> str:
    return platform.machine()


def host_features() -> tuple[str, ...]:
    return tuple(name for name, bit in FEATURES.get(host_architecture(), {}).items() if bit is None or _has(bit))


def _has(bit: CpuidBit | HwcapBit) -> bool:
    if isinstance(bit, HwcapBit):
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP)) >> bit.bit & 1)
    function = runtime_library().placed_cpuid_has
    function.restype = ctypes.c_bool
    return function(*bit)


def require_cpu(architecture: str, features: Iterable[str]) -> None:
    if architecture != host_architecture():
        raise PlanError(f"the plan is for {architecture}, and this machine is {host_architecture()}")
    if missing := sorted(set(features) - set(host_features())):
        raise PlanError(
            f"the plan needs CPU features that this machine lacks: {', '.join(missing)}. "
            "Compile it here, or with a `cpu` such as 'x86-64-v3'"
        )
