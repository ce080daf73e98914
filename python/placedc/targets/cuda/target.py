"""The GPUs that a plan is compiled for, and what the generators assume of all of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from placedc.errors import CompileError

ARCHITECTURES = ("sm_80", "sm_89", "sm_90", "sm_100")
OLDEST = 80  # the first with bf16, and with the tensor-core shape that attention uses

WARP = 32
MULTIPROCESSORS = 132  # of an H100
REGISTERS = 64 * 1024  # of a multiprocessor
VECTOR_BYTES = 16  # the widest access of one thread
STATIC_SHARED_BYTES = 48 * 1024  # a block gets more shared memory than this only if its launch asks
MAX_SHARED_BYTES = 99 * 1024  # of a block on sm_89, which has the least
# About half the threads that an A100 or an H100 holds. A kernel with fewer gives each of its tasks more threads.
BUSY_THREADS = 128 * 1024
BUSY_BLOCKS = 128  # about one for each multiprocessor
MAX_OPERANDS = 480  # a kernel has 4 KiB of parameters, and some go to run-time sizes
SECTOR_BYTES = 32  # the least that memory delivers


@dataclass(frozen=True)
class GpuTarget:
    architectures: tuple[int, ...]  # ascending compute capabilities: 90 for sm_90

    @staticmethod
    def named(names: str | Sequence[str] | None) -> "GpuTarget":
        listed = ARCHITECTURES if names is None else names.split(",") if isinstance(names, str) else names
        is_list = isinstance(listed, Sequence)
        found = [re.fullmatch(r"sm_(\d{2,3})", str(name).strip()) for name in listed] if is_list else []
        numbers = [int(match[1]) for match in found if match]
        if not found or len(numbers) < len(found) or min(numbers) < OLDEST:
            raise CompileError(
                f"unknown gpu {names!r}: expected a name such as 'sm_90', from sm_{OLDEST} on, or a list"
            )
        return GpuTarget(tuple(sorted(set(numbers))))
