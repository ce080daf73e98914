"""From the gpu dialect through NVVM and PTX to cubins. ptxas and libdevice come from a wheel, so no CUDA is needed."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from mlir import ir
from mlir.dialects import llvm

from placedc.codegen.toolchain import cuda_toolkit_file, finish_tool, llvm_tool, run_tool
from placedc.ir.rewrite import run_passes
from placedc.targets.cuda.overlap import with_overlap
from placedc.targets.cuda.target import OLDEST, REGISTERS
from placedc.targets.cuda.warp_groups import with_warp_groups

# `canonicalize` is slow on the repeated ops that `cse` removes.
_TO_NVVM = (
    "cse,canonicalize,cse,convert-nvgpu-to-nvvm,convert-scf-to-cf,"
    "gpu.module(convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=1}),"
    "convert-vector-to-llvm,convert-arith-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts"
)
# One PTX serves every architecture: it uses nothing that the oldest lacks.
_MACHINE = ["-mtriple=nvptx64-nvidia-cuda", f"-mcpu=sm_{OLDEST}", "-mattr=+ptx80"]
# Unless it is told otherwise, libdevice divides and takes roots approximately.
_PRECISE = ["-nvvm-reflect-add=__CUDA_PREC_SQRT=1", "-nvvm-reflect-add=__CUDA_PREC_DIV=1"]
_OPTIMISE = ["-passes=default<O2>", "-vectorize-slp=false", *_PRECISE]
_NO_JUMP_TABLES = "-min-jump-table-entries=1000000"  # a combo's branches stay direct
_USAGE = re.compile(
    r"entry function '(?P<symbol>\w+)'.*?(?P<spilled>\d+) bytes spill stores.*?Used (?P<registers>\d+) registers", re.S
)
_UNBOUNDED_ENTRY = re.compile(rb"\.entry (?P<symbol>\w+)\([^)]*\)\s+\.maxntid (?P<threads>\d+).*\n(?=\{)")


def to_llvm_ir(module: ir.Module) -> str:
    """Lowers `module`, which holds one `gpu.module`, in place."""
    run_passes(module, _TO_NVVM)
    return llvm.translate_module_to_llvmir(module.body.operations[0].operation)


def to_ptx(llvm_ir: str) -> bytes:
    code = llvm_ir.encode()
    if "@__nv_" in llvm_ir:
        library = cuda_toolkit_file("nvvm/libdevice/libdevice.10.bc")
        code = run_tool([llvm_tool("llvm-link"), "--only-needed", "--internalize", "-", library], code)
    code = run_tool([llvm_tool("opt"), *_MACHINE, *_OPTIMISE], code)
    return run_tool([llvm_tool("llc"), *_MACHINE, "-O2", _NO_JUMP_TABLES, "-o", "-"], code)


class Cubin(NamedTuple):
    image: bytes
    usage: dict[str, tuple[int, int]]  # by symbol: a thread's registers, and the bytes that it spills


def to_cubin(ptx: bytes, architecture: int) -> Cubin:
    """Left to itself, ptxas may spill to fit one more block on a multiprocessor. It is then asked for one fewer."""
    ptx, name = with_warp_groups(with_overlap(ptx, architecture), architecture)
    cubin = _assemble(ptx, name)

    def with_room(entry: re.Match[bytes]) -> bytes:
        registers, spilled = cubin.usage[entry["symbol"].decode()]
        resident = REGISTERS // (registers * int(entry["threads"]))
        return entry[0] + b".minnctapersm %d\n" % (resident - 1) if spilled and resident > 1 else entry[0]

    roomier = _UNBOUNDED_ENTRY.sub(with_room, ptx)
    return cubin if roomier == ptx else _assemble(roomier, name)


def _assemble(ptx: bytes, name: str) -> Cubin:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_bytes(ptx)
        report = finish_tool(
            [cuda_toolkit_file("bin/ptxas"), f"--gpu-name={name}", "--verbose", str(source), "-o", str(cubin)]
        ).stderr
        usage = {x["symbol"]: (int(x["registers"]), int(x["spilled"])) for x in _USAGE.finditer(report.decode())}
        return Cubin(cubin.read_bytes(), usage)
