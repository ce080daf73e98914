"""`pc.compile`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mlir import ir

from placedc import layout
from placedc.codegen.cpu.backend import compile_kernels
from placedc.codegen.cpu.target import CpuTarget
from placedc.driver.interface import describe_boxings, describe_entries
from placedc.driver.programs import ProgramWriter
from placedc.driver.progress import Progress
from placedc.driver.shards import ShardTable
from placedc.errors import CompileError
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context
from placedc.ir.functions import workers_of
from placedc.passes.options import Options
from placedc.passes.pipeline import GLOBAL_PASSES, LOCAL_PASSES, Pass, name_of, run_pass
from placedc.plan.manifest import CpuCode, Manifest
from placedc.plan.plan import Plan
from placedc.plan.weights import store_shards

Example = tuple[tuple[Any, ...], dict[str, Any]]


def compile(
    model: object,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    placement: layout.Placement | str = "cpu:0",
    sbp: Mapping[str, object] | None = None,
    cpu: str = "native",
    entries: Mapping[str, tuple[Any, Mapping[str, Any] | None]] | None = None,
    dump_ir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Plan:
    """Compiles an nn.Module, an ExportedProgram or a .pt2 file for the shapes of `args` and `kwargs`.

    `placement` is where whatever has no other placement lives. `sbp` maps globs over the names of parameters, buffers
    and inputs to their SBPs, and the rest are inferred. `cpu` is "native" or an LLVM name such as "x86-64-v3".
    `entries` maps names to (args, kwargs), for several shapes over one set of weights. `dump_ir` is a folder for the IR
    after every pass. `progress` shows a bar on long compiles; by default, only on a terminal.
    """
    options = Options(layout.placement(placement), CpuTarget.named(cpu))
    if not isinstance(sbp, Mapping | None):
        raise CompileError(f"`sbp` must map globs to SBPs, as in {{'*.weight': 'S(0)'}}, not be {sbp!r}")
    examples = _examples(args, kwargs, entries)
    steps = len(GLOBAL_PASSES) + len(LOCAL_PASSES) + 3
    with new_context(), ir.Location.unknown(), Progress(steps, progress, dump_ir) as tracker:

        def run_passes(passes: Sequence[Pass]) -> None:
            for step in passes:
                with tracker.step(name_of(step)):
                    run_pass(step, module, options)
                    tracker.dump(module)

        with tracker.step("import"):
            imported = import_model(model, examples, sbp or {})
            module = imported.module
            tracker.dump(module)
        run_passes(GLOBAL_PASSES)
        described, boxings = describe_entries(module, imported.signatures), describe_boxings(module)
        run_passes(LOCAL_PASSES)

        workers = workers_of(module)
        if any(worker.device != "cpu" for worker in workers):
            raise CompileError("only cpu placements can be compiled")
        shards = ShardTable()
        writer = ProgramWriter(module, shards)
        for entry in described:
            entry.programs = writer.programs_of(entry.name)
        with tracker.step("codegen"):
            kernels, code = compile_kernels(writer.kernels, options.cpu, tracker.dump)
        with tracker.step("weights"):
            manifest = Manifest(
                worker_names=[str(worker) for worker in workers],
                cpu=CpuCode(options.cpu.architecture, list(options.cpu.features), kernels),
                entries=described,
                weights={key: list(weight.names) for key, weight in imported.weights.items()},
                shards=shards.complete(imported.weights, options.placement),
                boxings=boxings,
            )
            values = {key: weight.value for key, weight in imported.weights.items() if weight.value is not None}
            return Plan(manifest, code, store_shards(manifest.shards, values))


def _examples(args: Any, kwargs: Mapping[str, Any] | None, entries: Mapping[str, Any] | None) -> dict[str, Example]:
    if entries is None:
        return {"main": _example(args, kwargs)}
    if not isinstance(args, tuple) or args or kwargs:
        raise CompileError("give either `entries` or `args` and `kwargs`, not both")
    if not isinstance(entries, Mapping) or not entries:
        raise CompileError("`entries` must map one or more names to (args, kwargs)")
    for name, pair in entries.items():
        if not (name and isinstance(name, str) and isinstance(pair, tuple | list) and len(pair) == 2):
            raise CompileError(f"the entry {name!r} must have text for a name, and be a pair (args, kwargs)")
    return {name: _example(*pair) for name, pair in entries.items()}


def _example(args: Any, kwargs: Mapping[str, Any] | None) -> Example:
    if not isinstance(kwargs, Mapping | None):
        raise CompileError(f"`kwargs` must be a dict of keyword arguments, not a {type(kwargs).__name__}")
    return tuple(args) if isinstance(args, tuple | list) else (args,), dict(kwargs or {})
