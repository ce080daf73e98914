"""From the vector dialect to a shared object that holds the kernels."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from mlir import ir
from mlir.dialects import llvm

from placedc.codegen.register import integer_type
from placedc.codegen.toolchain import linker, llvm_tool, run_tool
from placedc.errors import CompileError
from placedc.ir.rewrite import run_passes
from placedc.plan.cpu_features import host_architecture
from placedc.targets.cpu.target import CpuTarget

# `canonicalize` would take longer than all of these, and LLVM does the same.
_TO_LLVM = (
    "cse,convert-math-to-libm,convert-scf-to-cf,convert-vector-to-llvm,"
    "finalize-memref-to-llvm,convert-func-to-llvm{use-bare-ptr-memref-call-conv=1},convert-arith-to-llvm,"
    "convert-cf-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts"
)
# The generators have vectorised and unrolled what should be.
_OPTIMISE = ["-passes=default<O2>", "-vectorize-loops=false", "-vectorize-slp=false", "-disable-loop-unrolling"]
# For kernels with run-time sizes. There LLVM's scheduler moves all of a tile's loads to its top, and then spills its
# sums: a strided convolution took 1.8 times as long.
_KEEP_ORDER = "-enable-misched=false"


def to_llvm_ir(module: ir.Module) -> str:
    """Lowers `module` in place. Each kernel's symbol then takes its buffers as one array, as the executor calls it."""
    run_passes(module, _TO_LLVM)
    for function in list(module.body.operations):
        if isinstance(function, llvm.LLVMFuncOp) and len(function.body.blocks):
            with ir.InsertionPoint(function), function.location:
                _add_entry(function)
    return llvm.translate_module_to_llvmir(module.operation)


def compile_llvm_ir(text: str, target: CpuTarget, filetype: str = "obj", keeps_order: bool = False) -> bytes:
    machine = [f"-mtriple={target.triple}", "-mattr=" + ",".join(f"+{feature}" for feature in target.features)]
    bitcode = run_tool([llvm_tool("opt"), *machine, *_OPTIMISE], text.encode())
    options = ["-O2", "-relocation-model=pic", f"-filetype={filetype}", *[_KEEP_ORDER] * keeps_order]
    return run_tool([llvm_tool("llc"), *machine, *options, "-o", "-"], bitcode)


def link(objects: Sequence[bytes], target: CpuTarget) -> bytes:
    if target.architecture != host_architecture():
        raise CompileError(
            f"a plan for {target.architecture} must be compiled on such a machine, not on {host_architecture()}"
        )
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
        for path, code in zip(paths, objects, strict=True):
            path.write_bytes(code)
        library = Path(folder, "plan.so")
        run_tool(
            [
                linker(),
                "-shared",
                "-s",
                "-z",
                "noexecstack",
                "-o",
                str(library),
                *map(str, paths),
                "-l:libm.so.6",
                *(["-l:libmvec.so.1"] if target.vector_abi else []),
            ]
        )
        return library.read_bytes()


def _add_entry(body: llvm.LLVMFuncOp) -> None:
    symbol, pointer = body.sym_name.value, llvm.PointerType.get()
    body.sym_name = ir.StringAttr.get(f"{symbol}.body")
    body.linkage = ir.Attribute.parse("#llvm.linkage<internal>")
    body.no_inline = True  # or LLVM would optimise all of it a second time, inside the entry
    entry = llvm.LLVMFuncOp(symbol, ir.TypeAttr.get(ir.Type.parse("!llvm.func<void (ptr, i64, i64)>")))
    block = ir.Block.create_at_start(entry.body, [pointer, integer_type(), integer_type()])
    table, *tasks = block.arguments
    with ir.InsertionPoint(block):
        count = len(body.body.blocks[0].arguments) - len(tasks)
        buffers = [llvm.load(pointer, llvm.getelementptr(pointer, table, [], [i], pointer, None)) for i in range(count)]
        llvm.CallOp(None, [*buffers, *tasks], [], [], callee=body.sym_name.value)
        llvm.ReturnOp()
