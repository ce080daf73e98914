"""Compiles the CPU kernels of a program."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from mlir import ir

from placedc.ir.dialect import load_dialects, placed
from placedc.ir.kernels import size_arguments
from placedc.plan.program import CpuKernel
from placedc.targets.cpu.generate import generate_kernel
from placedc.targets.cpu.lower import compile_llvm_ir, link, to_llvm_ir
from placedc.targets.cpu.probes import generate_probes
from placedc.targets.cpu.target import CpuTarget

# Starting LLVM costs about as much as compiling one kernel.
KERNELS_PER_OBJECT = 8


def generate_module(
    kernels: Sequence[placed.KernelOp], target: CpuTarget, first: int = 0
) -> tuple[ir.Module, list[CpuKernel]]:
    """The kernels in the vector dialect, numbered from `first`."""
    load_dialects("arith", "llvm", "math", "memref", "scf", "vector")
    module, generated = ir.Module.create(ir.Location.unknown()), []
    for number, kernel in enumerate(kernels, first):
        with ir.InsertionPoint(module.body), kernel.location:
            generated.append(generate_kernel(kernel, f"{kernel.kind.value}_{number}", target))
    module.operation.verify()
    return module, generated


def compile_kernels(
    kernels: Sequence[placed.KernelOp], target: CpuTarget, on_module: Callable[[ir.Module], None]
) -> tuple[list[CpuKernel], bytes]:
    """The kernels' records and their shared object. LLVM works on one batch while the next is generated."""
    records, objects = [], []
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for first in range(0, max(len(kernels), 1), KERNELS_PER_OBJECT):
            batch = kernels[first : first + KERNELS_PER_OBJECT]
            module, generated = generate_module(batch, target, first)
            on_module(module)
            records += generated
            if not first:
                with ir.InsertionPoint(module.body), ir.Location.unknown():
                    generate_probes(target)
            has_sizes = any(map(size_arguments, batch))
            objects.append(pool.submit(compile_llvm_ir, to_llvm_ir(module), target, keeps_order=has_sizes))
        return records, link([future.result() for future in objects], target)
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, the batches that wait are not compiled
