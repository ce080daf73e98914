"""`pc.compile`."""

import functools
import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlir import ir

from placedc.compiled import Plan
from placedc.driver.arguments import Where
from placedc.driver.arrangement import best_arrangement
from placedc.driver.examples import entry_examples, example_placement
from placedc.driver.fitting import fitting_plan
from placedc.driver.interface import describe_boxings, describe_entries
from placedc.driver.programs import ProgramWriter
from placedc.driver.progress import Progress
from placedc.driver.request import Request, layout_request
from placedc.driver.shards import ShardTable, stored_weights
from placedc.driver.weights import Supply
from placedc.errors import CompileError
from placedc.formatting import size_text
from placedc.frontend.importer import Imported, import_model
from placedc.frontend.recipes.initial import Init
from placedc.frontend.stages import StageClaims, StageOf
from placedc.ir.dialect import new_context
from placedc.ir.functions import workers_of
from placedc.passes.options import Options
from placedc.passes.phases import GLOBAL_PHASES, LOCAL_PHASES, PHASES, Phase, name_of
from placedc.passes.prepare.narrow_weights import encodings_of
from placedc.passes.shard.layout_overrides import take_chosen
from placedc.plan.encoding import has_blocks, narrow_forms
from placedc.plan.footprint import footprints
from placedc.plan.manifest import CpuCode, Manifest
from placedc.plan.storing import store
from placedc.plan.weights import Weights
from placedc.targets.cpu import backend as cpu_backend
from placedc.targets.cuda import backend as cuda_backend
from placedc.targets.cuda.target import GpuTarget


def compile(
    model: object,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: object = None,
    padding: str | None = None,
    max_sizes: Mapping[str, int] | None = None,
    placement: Where | None = None,
    sbp: Mapping[str, object] | str | None = None,
    auto: bool = False,
    stages: Sequence[Where] | None = None,
    stage_of: StageOf = None,
    microbatches: int = 1,
    memory_limit: float | str | None = None,
    hardware: str | os.PathLike[str] | None = None,
    layout: str | os.PathLike[str] | None = None,
    ranks: int | None = None,
    precision: str | None = None,
    cpu: str = "native",
    gpu: str | Sequence[str] | None = None,
    entries: Mapping[str, tuple[Any, ...]] | None = None,
    weights: Weights | None = None,
    init: Init | None = None,
    dump_ir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Plan:
    """Compiles an nn.Module, an ExportedProgram or a .pt2 file for the shapes of `args` and `kwargs`.

    `dynamic_shapes` says which sizes vary, as in torch.export. Each needs a bound, as in `Dim("batch", max=64)`.
    An exported program keeps its own, unless `dynamic_shapes={}`. Where one has no bound, the example's size is the
    bound, or its number in `max_sizes`.
    `padding` names a [batch, positions] input whose zeros mark padding, which is then not computed.
    `placement` is where whatever has no other placement lives: by default the first stage, that of the first
    GlobalTensor among the examples, or cpu:0. Such an example gives its input its layout.
    `sbp` maps globs over the names of parameters, buffers and inputs to their SBPs, and the rest are inferred.
    With `auto=True` the rest are searched for, and with `sbp="auto"` all of them.
    `stages` has a placement for each pipeline stage. `stage_of` maps module globs to stage ids, or is a function from
    an FX node to one; without it the compiler picks the cuts. `microbatches` cuts dimension 0 of the inputs.
    `memory_limit` is for each rank: bytes, or text such as "2GiB".
    `ranks` is a number of ranks, for which the stages, meshes and microbatches are searched for too; `placement` is
    then "cpu" or "cuda". `hardware` is a TOML file with the cost model's figures, and `layout` one from `save_layout`.
    `precision` is "bf16", "int8", "w8a8" or "int4", for matmuls with weights. By default the model's dtypes are kept.
    `cpu` is "native" or an LLVM name such as "x86-64-v3".
    `gpu` is a name such as "sm_90" or a list of them; by default, sm_80, sm_89, sm_90 and sm_100.
    `entries` maps names to (args, kwargs) or (args, kwargs, dynamic_shapes), for several calls over one set of weights.
    `weights` are those of a model on the meta device, as `pc.load` takes them. They are read, a piece at a time, only
    when the plan is saved or loaded. In their place, `init(model)` fills the weights with torch.nn.init and the like.
    It is traced, and at load each rank makes its own shards. A model from transformers has an `init` of its own.
    `dump_ir` is a folder for the IR after every pass.
    `progress` shows a bar on long compiles; by default, only on a terminal.
    """
    examples = entry_examples(args, kwargs, entries, dynamic_shapes, max_sizes)
    if placement is None and stages is None and layout is None:
        placement = example_placement(examples, has_mesh=ranks is None)
    request = layout_request(
        placement,
        sbp,
        auto,
        stages,
        stage_of,
        microbatches,
        memory_limit,
        hardware,
        layout,
        ranks,
        cpu,
        precision,
        padding,
    )
    claims, gpus = StageClaims(request.candidates[0].stages, request.stage_of), GpuTarget.named(gpu)
    imported = functools.cache(lambda context: import_model(model, examples, request.sbp, claims))
    supply, formats = Supply(model, init, weights), narrow_forms(weights)
    if precision is not None and has_blocks(formats):
        raise CompileError(
            f"the weights are quantised already, and precision={precision!r} would round them again: "
            "leave it out, or compile a file of F16, BF16 or F32 weights"
        )
    request = replace(request, candidates=[replace(options, formats=formats) for options in request.candidates])
    with supply.constants():
        plan = build_plan(lambda _: imported(ir.Context.current), request, gpus, dump_ir, progress)
    return supply.complete(plan, progress)


def build_plan(
    import_module: Callable[[Options], Imported],
    request: Request,
    gpus: GpuTarget,
    dump_ir: str | os.PathLike[str] | None,
    progress: bool | None,
) -> Plan:
    def build(budget: int | None) -> Plan:
        candidates = [replace(options, budget=budget) for options in request.candidates]
        return _build(import_module, replace(request, candidates=candidates), gpus, dump_ir, progress)

    first = request.candidates[0]
    return fitting_plan(build, first.memory_limit) if first.search and first.memory_limit else build(None)


def _build(
    import_module: Callable[[Options], Imported],
    request: Request,
    gpus: GpuTarget,
    dump_ir: str | os.PathLike[str] | None,
    progress: bool | None,
) -> Plan:
    steps = sum(len(phase.passes) + 1 for phase in PHASES) + 3
    with _rare_collections(), new_context(), ir.Location.unknown(), Progress(steps, progress, dump_ir) as tracker:

        def run_phases(phases: Sequence[Phase]) -> None:
            for phase in phases:
                for step in phase.passes:
                    with tracker.step(name_of(step)):
                        step(module, options)
                        tracker.dump(module)
                with tracker.step(f"verify-{phase.name}"):
                    module.operation.verify()
                    for verifier in phase.verifiers:
                        verifier(module, options)

        with tracker.step("import"):
            options, *others = request.candidates
            if others:
                options = best_arrangement(import_module, request.candidates)
            imported = import_module(options)
            module = imported.module
            tracker.dump(module)
        run_phases(GLOBAL_PHASES)
        described, boxings = describe_entries(module, imported.signatures, options.hardware), describe_boxings(module)
        chosen = take_chosen(module)
        run_phases(LOCAL_PHASES)

        workers, encodings = workers_of(module), encodings_of(module)
        weights = stored_weights(imported.weights, encodings)
        shards = ShardTable()
        writer = ProgramWriter(module, shards)
        for entry in described:
            writer.complete(entry)
        with tracker.step("codegen"):
            devices, cpu_code, code, cuda_code, images = {x.device for x in workers}, None, b"", None, list[bytes]()
            if "cuda" in devices:
                cuda_code, images = cuda_backend.compile_kernels(writer.kernels["cuda"], gpus, tracker.dump)
            if devices != {"cuda"}:
                kernels, code = cpu_backend.compile_kernels(writer.kernels["cpu"], options.cpu, tracker.dump)
                cpu_code = CpuCode(options.cpu.architecture, list(options.cpu.features), kernels)
        with tracker.step("weights"):
            manifest = Manifest(
                worker_names=[str(worker) for worker in workers],
                cpu=cpu_code,
                cuda=cuda_code,
                entries=described,
                weights={key: list(weight.names) for key, weight in weights.items()},
                encodings=encodings,
                shards=shards.complete(weights, described, options.placement),
                boxings=boxings,
                attachments=dict(imported.attachments),
                layout=request.record(options, chosen),
            )
            _require_fit(manifest, None if options.search else options.memory_limit)
            values = {key: weight.value for key, weight in imported.weights.items() if weight.value is not None}
            stored = store(manifest, values, range(len(manifest.shards)), CompileError)
            return Plan(manifest, code, [stored.get(number) for number in range(len(manifest.shards))], images)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive. Looking through them for garbage took a tenth of a compile."""
    young, *older = gc.get_threshold()
    if young:  # or else the collector is off
        gc.set_threshold(max(young, 200_000), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def _require_fit(manifest: Manifest, limit: int | None) -> None:
    for worker, used in footprints(manifest).items():
        if limit and used.total > limit:
            raise CompileError(
                f"{worker} needs {size_text(used.total)} ({size_text(used.weights)} of weights), "
                f"which is over the memory limit of {size_text(limit)}"
            )
