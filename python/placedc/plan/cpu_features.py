"""The instruction-set extensions that generated code may use, and which of them this machine has."""

import platform
from pathlib import Path

# LLVM's name, and the kernel's in /proc/cpuinfo. Code is built for the architecture's baseline plus some of these and
# nothing else, so a plan can say exactly what it needs.
FEATURES = {
    "x86_64": {
        "ssse3": "ssse3",
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "avx": "avx",
        "avx2": "avx2",
        "fma": "fma",
        "f16c": "f16c",
        "bmi2": "bmi2",
        "avx512f": "avx512f",
        "avx512bw": "avx512bw",
        "avx512dq": "avx512dq",
        "avx512vl": "avx512vl",
        "avx512bf16": "avx512_bf16",
    },
    "aarch64": {"neon": "asimd"},
}


def host_architecture() -> str:
    return platform.machine()


def host_features() -> tuple[str, ...]:
    with Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith(("flags", "Features"))), "").split()
    return tuple(name for name, flag in FEATURES.get(host_architecture(), {}).items() if flag in flags)
