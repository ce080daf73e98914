"""`pc.compile_training`."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from placedc.compiled import Plan
from placedc.driver.arguments import Where
from placedc.driver.compile import build_plan
from placedc.driver.examples import entry_examples, example_placement
from placedc.driver.request import layout_request
from placedc.driver.weights import Supply
from placedc.errors import CompileError
from placedc.frontend.capture.models import capture
from placedc.frontend.importer import Imported
from placedc.frontend.recipes.initial import Init
from placedc.frontend.stages import StageClaims, StageOf
from placedc.ir.training import Settings
from placedc.passes.options import Options
from placedc.passes.pipeline.microbatch_order import SCHEDULES
from placedc.plan.weights import Weights
from placedc.targets.cuda.target import GpuTarget
from placedc.training.optimizers import parameters_of, require_supported
from placedc.training.step import Recipe, import_step


def compile_training(
    model: object,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Any,
    schedule: str = "1f1b",
    zero: int = 0,
    clip_grad_norm: float | None = None,
    dynamic_shapes: object = None,
    padding: str | None = None,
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
    """Compiles a training step. Each call of the plan makes one step, and gives the loss before it.

    `model` is an nn.Module that returns the loss, or a dict that has it under "loss". `optimizer` is a torch.optim SGD,
    Adam or AdamW over its parameters. The plan starts from their present state, and changes neither of them.
    `schedule` orders the microbatches: "gpipe", "1f1b", "interleaved" or "zero_bubble".
    `zero` shares out the optimizer's state (1), also the gradients (2), and also the parameters (3), over the ranks
    that share the batch; with a search, over all ranks.
    `clip_grad_norm` limits the 2-norm of all gradients together.
    `precision="bf16"` rounds the factors of matmuls. The other options are those of `pc.compile`.
    """
    require_supported(optimizer)
    if precision not in (None, "bf16"):
        raise CompileError(f"`precision` for training must be 'bf16', or None for the model's own, not {precision!r}")
    if type(zero) is not int or not 0 <= zero <= 3:
        raise CompileError(f"`zero` must be 0, 1, 2 or 3, not {zero!r}")
    if clip_grad_norm is not None and not (isinstance(clip_grad_norm, Real) and 0 < clip_grad_norm < math.inf):
        raise CompileError(f"`clip_grad_norm` must be a positive number, not {clip_grad_norm!r}")
    examples = entry_examples(args, kwargs, entries, dynamic_shapes)
    if placement is None and stages is None and layout is None:
        placement = example_placement(examples, has_mesh=ranks is None)
    request = layout_request(
        placement, sbp, auto, stages, stage_of, microbatches, memory_limit, hardware, layout, ranks, cpu, None, padding
    )
    for options in request.candidates:
        _require_schedule(schedule, options)
    recipe = Recipe(optimizer, Settings(schedule, precision), zero, clip_grad_norm)

    captured = functools.cache(lambda: capture(model, examples, parameters_of(optimizer)))

    def import_module(options: Options) -> Imported:
        claims = StageClaims(options.stages, request.stage_of)
        return import_step(captured(), request.sbp, claims, recipe, options)

    supply = Supply(model, init, weights)
    with supply.constants():
        plan = build_plan(import_module, request, GpuTarget.named(gpu), dump_ir, progress)
    return supply.complete(plan, progress, trains=True)


def _require_schedule(schedule: str, options: Options) -> None:
    if schedule not in SCHEDULES:
        raise CompileError(f"`schedule` must be one of {', '.join(map(repr, SCHEDULES))}, not {schedule!r}")
    if schedule == "interleaved" and options.stages and len(set(options.stages)) == len(options.stages):
        raise CompileError(
            "the interleaved schedule needs several stages on each placement, "
            "as in stages=['cpu:0', 'cpu:1', 'cpu:0', 'cpu:1']"
        )
