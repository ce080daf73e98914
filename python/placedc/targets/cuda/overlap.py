"""Programmatic dependent launch: from sm_90 on, a kernel starts while the ones before it are still running.

Each kernel lets the next one start at once, and then waits until the one before it has ended. Only weights may be read
before that wait, and nothing may be written. As every kernel waits, all earlier ones have then ended too, so the arena
can be reused as if the kernels ran one by one.

One PTX serves all architectures, so the two instructions are comments in it until it is assembled for sm_90 on.
"""

import re

from mlir.dialects import llvm

from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.memory import storage_of
from placedc.plan.program import OVERLAP_ARCHITECTURE

# Whether launches ask for it. If not, the two instructions do nothing. On an H100 it gave the same results, and has not
# yet been shown to save time.
OVERLAPS = False
_COMMENT = f"// from sm_{OVERLAP_ARCHITECTURE}: "


def weights_of(kernel: placed.KernelOp) -> tuple[bool, ...]:
    """For each input, whether no kernel of the call can write it."""
    return tuple(isinstance(producer(storage_of(x)[0]), placed.ParameterOp | placed.FoldedOp) for x in kernel.inputs)


def let_next_start() -> None:
    _emit("griddepcontrol.launch_dependents;")


def wait_for_previous() -> None:
    _emit("griddepcontrol.wait;")


def with_overlap(ptx: bytes, architecture: int) -> bytes:
    if architecture < OVERLAP_ARCHITECTURE:
        return ptx
    ptx = ptx.replace(b"ld.global.nc", b"ld.global")  # ptxas would move the wait ahead of such loads
    return re.sub(rb"\.target sm_80\b", b".target sm_%d" % OVERLAP_ARCHITECTURE, ptx).replace(_COMMENT.encode(), b"")


def _emit(instruction: str) -> None:
    llvm.inline_asm(None, [], _COMMENT + instruction, "~{memory}", has_side_effects=True)
