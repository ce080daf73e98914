"""Compiles the CUDA kernels of a program."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mlir import ir
from mlir.dialects import gpu
from msgspec.structs import replace

from placedc.codegen.kernel_cost import kernel_cost
from placedc.ir.dialect import load_dialects, placed
from placedc.ir.downcast import downcast
from placedc.ir.kernels import members_of
from placedc.ir.types import size_of
from placedc.plan.manifest import CudaCode
from placedc.plan.program import CudaKernel, Gemm, Launch, Usage
from placedc.targets.cuda import overlap
from placedc.targets.cuda.buffer import alignments_of
from placedc.targets.cuda.frame import declare_dynamic_shared
from placedc.targets.cuda.generate import generate_kernel
from placedc.targets.cuda.library import library_call
from placedc.targets.cuda.lower import to_cubin, to_llvm_ir, to_ptx
from placedc.targets.cuda.target import GpuTarget

KERNELS_PER_MODULE = 16


def _generate(kernel: placed.KernelOp, module: int, symbol: str) -> CudaKernel:
    if not size_of(kernel.results[0]):
        return Launch(module, symbol, 0, 0)
    frame = generate_kernel(kernel, symbol, alignments_of(kernel))
    launch = Launch(
        module, symbol, frame.blocks, frame.threads, frame.dynamic_bytes, overlap.OVERLAPS, frame.is_persistent
    )
    return replace(downcast(library_call(kernel), Gemm), fallback=launch) if kernel.kind.value == "gemm" else launch


def generate_module(kernels: Sequence[placed.KernelOp], number: int = 0) -> tuple[ir.Module, list[CudaKernel]]:
    """The `gpu.module` of this number, with a function for each kernel that has work."""
    load_dialects("arith", "gpu", "llvm", "math", "memref", "nvgpu", "nvvm", "scf", "vector")
    module, records = ir.Module.create(ir.Location.unknown()), list[CudaKernel]()
    module.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    with ir.InsertionPoint(module.body):
        body = gpu.GPUModuleOp("kernels").bodyRegion.blocks.append()
    with ir.InsertionPoint(body), module.operation.location:
        declare_dynamic_shared()
    for position, kernel in enumerate(kernels, number * KERNELS_PER_MODULE):
        with ir.InsertionPoint(body), kernel.location:
            records.append(_generate(kernel, number, f"{kernel.kind.value}_{position}"))
    module.operation.verify()
    return module, records


class CompiledModule(NamedTuple):
    images: list[bytes]  # a cubin for each architecture, and then the PTX
    usage: list[dict[str, tuple[int, int]]]  # of each cubin


def compile_module(llvm_ir: str, target: GpuTarget) -> CompiledModule:
    ptx = to_ptx(llvm_ir)
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(lambda architecture: to_cubin(ptx, architecture), target.architectures))
    return CompiledModule([*(cubin.image for cubin in cubins), ptx], [cubin.usage for cubin in cubins])


def _usage(kernel: placed.KernelOp, record: CudaKernel, modules: Sequence[CompiledModule]) -> Usage:
    moved = sum(sum(kernel_cost(member).sizes) for member in members_of(kernel))
    if not isinstance(record, Launch) or not record.blocks:
        return Usage(moved)
    registers, spilled = zip(*(usage[record.symbol] for usage in modules[record.module].usage), strict=True)
    return Usage(moved, max(registers), max(spilled))


def compile_kernels(
    kernels: Sequence[placed.KernelOp], target: GpuTarget, on_module: Callable[[ir.Module], None]
) -> tuple[CudaCode, list[bytes]]:
    """The kernels' records, and the images of each module in turn. The tools work while the next is generated."""
    records, modules = [], []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for number, first in enumerate(range(0, len(kernels), KERNELS_PER_MODULE)):
            module, generated = generate_module(kernels[first : first + KERNELS_PER_MODULE], number)
            on_module(module)
            records += generated
            modules.append(pool.submit(compile_module, to_llvm_ir(module), target))
    compiled = [future.result() for future in modules]
    usage = [_usage(kernel, record, compiled) for kernel, record in zip(kernels, records, strict=True)]
    images = [image for module in compiled for image in module.images]
    return CudaCode(list(target.architectures), len(modules), records, usage), images
