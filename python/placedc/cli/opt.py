"""`placedc-opt`: runs passes on a .mlir file, and prints the result."""

import argparse
import dataclasses
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import func

from placedc.cli.diagnostics import Diagnostic, diagnostics_of, mismatches
from placedc.cli.mlir_text import read_mlir
from placedc.codegen.kernel_key import kernel_key
from placedc.driver.arguments import pass_options
from placedc.errors import CompileError, PlacedError
from placedc.ir.dialect import new_context, placed
from placedc.ir.functions import body_ops, device_of, functions
from placedc.ir.source import SourceError
from placedc.passes.options import Options
from placedc.passes.phases import PHASES, name_of, steps_of
from placedc.passes.verification import require_declared
from placedc.plan.encoding import PRECISIONS
from placedc.targets.cpu.backend import generate_module
from placedc.targets.cuda import backend as cuda_backend

PASSES = tuple(steps_of(PHASES))
# The first pass of a phase counts on what the phase before it leaves.
PRECONDITIONS = {phase.passes[0]: earlier.verifiers for earlier, phase in itertools.pairwise(PHASES)}
SEPARATOR = "// -----"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        options = pass_options(
            arguments.placement,
            arguments.cpu,
            arguments.stage,
            arguments.microbatches,
            arguments.memory_limit,
            arguments.precision,
        )
        options = dataclasses.replace(options, search=arguments.auto, padding=arguments.padding)
        text = read_mlir(arguments.file)
    except PlacedError as error:
        print(f"placedc-opt: error: {error}", file=sys.stderr)
        return 1

    outputs, errors = [], []
    for part in _parts(text) if arguments.split_input_file else [text]:
        found: list[Diagnostic] = []
        with new_context(), ir.Location.unknown():
            try:
                outputs.append(_transform(part, arguments, options))
            except (ir.MLIRError, PlacedError) as error:
                found = diagnostics_of(error)
        errors += mismatches(part, found) if arguments.verify_diagnostics else found
    print(*outputs, sep=f"{SEPARATOR}\n", end="")
    for diagnostic in errors:
        print(diagnostic.format(arguments.file), file=sys.stderr)
    return 1 if errors else 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="placedc-opt", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", nargs="?", default="-", help="by default, the standard input")
    parser.add_argument("--placement", help="of whatever has no other (default: cpu:0)")
    parser.add_argument("--stage", action="append", metavar="PLACEMENT", help="once for each stage to cut")
    parser.add_argument("--microbatches", type=int, default=1, metavar="N", help="slices of the batch (default: 1)")
    parser.add_argument("--auto", action="store_true", help="let search-sbp choose the layouts that are left open")
    parser.add_argument("--memory-limit", metavar="SIZE", help="for each rank, such as 2GiB")
    parser.add_argument("--padding", metavar="INPUT", help="the mask for pack-tokens")
    parser.add_argument("--precision", choices=PRECISIONS, help="of matmuls with weights")
    parser.add_argument("--cpu", default="native", help="an LLVM name such as x86-64-v3 (default: native)")
    parser.add_argument("--locations", action="store_true", help="print each op's source location")
    parser.add_argument("--split-input-file", action="store_true", help=f"treat the parts between `{SEPARATOR}` apart")
    parser.add_argument(
        "--verify-diagnostics", action="store_true", help="succeed if the errors match the expected-error comments"
    )

    group = parser.add_argument_group(
        "passes", "They run in the order in which they are given. The first of a phase verifies its input."
    )
    parser.set_defaults(passes=[])
    for step in PASSES:
        summary = (inspect.getdoc(inspect.getmodule(step)) or "").partition("\n")[0].replace("%", "%%")
        group.add_argument(f"--{name_of(step)}", dest="passes", action="append_const", const=[step], help=summary)
    group.add_argument("--pipeline", dest="passes", action="append_const", const=PASSES, help="All phases, in order.")
    group.add_argument(
        "--phase",
        dest="passes",
        action="append",
        type=_passes_of,
        metavar="PHASE",
        help=f"The passes of one phase, and then its verifier: {', '.join(phase.name for phase in PHASES)}.",
    )
    group.add_argument(
        "--resume-after",
        dest="passes",
        action="append",
        type=_passes_after,
        metavar="PASS",
        help="The rest of the pipeline, for the dump that was written after PASS or after `import`.",
    )
    group.add_argument(
        "--codegen", action="store_true", help="At the end, print the CPU kernels in the vector dialect."
    )
    group.add_argument(
        "--codegen-cuda", action="store_true", help="At the end, print the CUDA kernels in the gpu dialect."
    )
    return parser


def _passes_of(name: str) -> Sequence[object]:
    for phase in PHASES:
        if phase.name == name:
            return phase.steps
    raise argparse.ArgumentTypeError(f"there is no phase {name!r}: choose from {', '.join(x.name for x in PHASES)}")


def _passes_after(name: str) -> Sequence[object]:
    names = ["import", *map(name_of, PASSES)]
    if name not in names:
        raise argparse.ArgumentTypeError(f"there is no pass {name!r}: choose from {', '.join(names)}")
    return PASSES[names.index(name) :]


def _parts(text: str) -> Iterator[str]:
    """Each is padded with empty lines, so that its line numbers are the file's."""
    skipped = 0
    for part in re.split(f"^{SEPARATOR}$", text, flags=re.MULTILINE):
        yield "\n" * skipped + part
        skipped += part.count("\n")


def _transform(text: str, arguments: argparse.Namespace, options: Options) -> str:
    module = ir.Module.parse(text)
    require_declared(module, None)
    for step in (step for steps in arguments.passes for step in steps):
        with _attempt(name_of(step), module):
            for verifier in PRECONDITIONS.get(step, ()):
                verifier(module, options)
            step(module, options)
            module.operation.verify()
    if arguments.codegen:
        with _attempt("codegen", module):
            generated, _ = generate_module(_kernels(module, "cpu"), options.cpu)
        return generated.operation.get_asm(enable_debug_info=arguments.locations)
    if arguments.codegen_cuda:
        with _attempt("codegen", module):
            generated, _ = cuda_backend.generate_module(_kernels(module, "cuda"))
        return generated.operation.get_asm(enable_debug_info=arguments.locations)
    return module.operation.get_asm(enable_debug_info=arguments.locations)


def _kernels(module: ir.Module, device: str) -> list[placed.KernelOp]:
    ops = (op for function in functions(module) if device_of(function) == device for op in body_ops(function))
    return list({kernel_key(op): op for op in ops if isinstance(op, placed.KernelOp)}.values())


@contextmanager
def _attempt(name: str, module: ir.Module) -> Iterator[None]:
    """A pass counts on what the passes before it leave, and a file can hold anything."""
    for function in module.body.operations:
        if not isinstance(function, func.FuncOp) or len(function.body.blocks) != 1:
            raise SourceError(function.location, f"{name} takes only functions, of one block each")
        for op in function.entry_block.operations:
            if not isinstance(op, func.ReturnOp) and not op.operation.name.startswith("placed."):
                raise SourceError(op.location, f"{name} takes only placed ops, not {op.operation.name}")
    try:
        yield
    except (ir.MLIRError, PlacedError):
        raise
    except Exception as error:
        raise CompileError(
            f"{name} failed ({type(error).__name__}: {error}). "
            "It needs IR as the passes before it leave it: --help lists them in order."
        ) from error
