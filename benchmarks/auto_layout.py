"""How good and how fast the layout search is.

`measured` calibrates this machine, and times the searched layout of each model against those written by hand.
`8b` and `70b` search for clusters that are not here, on the meta device: their step times are predicted, not measured.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import transformers
from mlir import ir
from workloads import WORKLOADS, Text

import placedc as pc
from placedc.cli.main import main as placedc_command
from placedc.driver.arguments import pass_options
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context
from placedc.ir.functions import functions
from placedc.passes.phases import GLOBAL_PHASES, search_sbp, steps_of
from placedc.search.simulate import simulate

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from small_gpt import MEGATRON, Gpt

MODELS = {"bert": "bert-1x128", "gpt2": "gpt2-1x128", "resnet": "resnet-50", "training": None}
# A bottleneck's middle convolution by its outputs, and its last by its inputs.
RESNET_SPLITS = {"*.layer.1.convolution.weight": "S(0)", "*.layer.2.convolution.weight": "S(1)"}
TURNS = 5


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def plans_of(name: str, batch: int, **options: object) -> tuple[dict[str, pc.Plan], tuple[torch.Tensor, ...]]:
    if MODELS[name]:
        workload = WORKLOADS[MODELS[name]]
        inputs = dataclasses.replace(workload, shape=(batch, *workload.shape[1:])).inputs()
        model, splits, compiler = torch.export.export(workload.model(), inputs), workload.splits, pc.compile
        names = model.graph_signature.user_inputs
    else:
        model, splits, compiler, names = Gpt(), MEGATRON, pc.compile_training, ("ids", "labels")
        inputs, options["optimizer"] = (
            tuple(torch.randint(8192, (2, batch, 128))),
            torch.optim.AdamW(model.parameters()),
        )
    layouts = {"auto": "auto", "tensor": splits or RESNET_SPLITS}
    if batch > 1:
        layouts["data"] = dict.fromkeys(names, "S(0)")
    return {label: compiler(model, inputs, sbp=sbp, **options) for label, sbp in layouts.items()}, inputs


def median_seconds(plans: dict[str, pc.Plan], inputs: tuple[torch.Tensor, ...], seconds: float) -> dict[str, float]:
    """The plans take turns, so that a change in the machine's speed meets them all."""
    times = {label: [] for label in plans}
    with ExitStack() as stack:
        runners = {label: stack.enter_context(pc.load(plan)) for label, plan in plans.items()}
        for run in runners.values():
            run(*inputs), run(*inputs)
        for label, run in [*runners.items()] * TURNS:
            end = time.perf_counter() + seconds / TURNS
            while (start := time.perf_counter()) < end:
                run(*inputs)
                times[label].append(time.perf_counter() - start)
    return {label: statistics.median(each) for label, each in times.items()}


def measured(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        hardware = arguments.hardware or f"{folder}/hardware.toml"
        if not arguments.hardware:
            placedc_command(["calibrate", "-o", hardware, "--ranks", str(arguments.ranks)])
        heading("model", "batch", "tensor ms", "data ms", "auto ms", "auto / best", "predicted ms", "predicted / auto")
        for name, batch in ((name, batch) for name in arguments.models for batch in arguments.batches):
            plans, inputs = plans_of(
                name, batch, placement=pc.placement("cpu", range(arguments.ranks)), hardware=hardware
            )
            times, predicted = median_seconds(plans, inputs, arguments.seconds), plans["auto"].predicted_seconds["main"]
            cells = [f"{times[label] * 1e3:.1f}" if label in times else "" for label in ("tensor", "data", "auto")]
            auto = times.pop("auto")
            row(
                name,
                batch,
                *cells,
                f"{auto / min(times.values()):.2f}",
                f"{predicted * 1e3:.1f}",
                f"{predicted / auto:.2f}",
            )


def llama(width: int, hidden: int, layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


class Loss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def search_8b(arguments: argparse.Namespace) -> None:
    mesh, ids = pc.placement("cuda", np.arange(32).reshape(4, 8)), torch.zeros(8, 2048, dtype=torch.long, device="meta")
    options = dataclasses.replace(pass_options(mesh, "native", None, 1, "8GiB", None), search=True)
    with new_context(), ir.Location.unknown():
        module = import_model(Text(llama(4096, 14336, 32).eval()), {"main": ((ids, ids.clone()), {})}, {}).module
        for step in steps_of(GLOBAL_PHASES):
            wall, cpu = time.perf_counter(), time.process_time()
            step(module, options)
            if step is search_sbp:
                spent = f"{time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} s of CPU)"
        predicted = simulate(functions(module)[0], options.hardware).seconds
    print(f"8B, 8 x 2048 tokens, 4x8 GPUs of 8 GiB: searched in {spent}; predicted {predicted * 1e3:.1f} ms a call")


def train_70b(arguments: argparse.Namespace) -> None:
    model, ids = Loss(llama(8192, 28672, arguments.layers)), torch.zeros(8, 2048, dtype=torch.long, device="meta")
    mesh, cpu = pc.placement("cuda", np.arange(64).reshape(8, 8)), time.process_time()
    optimizer = torch.optim.AdamW(model.parameters())
    plan = pc.compile_training(
        model, (ids,), optimizer=optimizer, placement=mesh, sbp="auto", memory_limit="80GB", gpu="sm_90"
    )
    print(
        f"{sum(x.numel() for x in model.parameters()) / 1e9:.1f}B with AdamW, 8 x 2048 tokens, 8x8 GPUs of 80 GB: "
        f"compiled in {time.process_time() - cpu:.0f} s of CPU; "
        f"peak {max(plan.peak_bytes.values()) / 1e9:.1f} GB; predicted {plan.predicted_seconds['main']:.2f} s a step"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    here, cluster = commands.add_parser("measured"), commands.add_parser("70b")
    commands.add_parser("8b").set_defaults(run=search_8b)
    here.set_defaults(run=measured)
    here.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    here.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    here.add_argument("--ranks", type=int, default=2)
    here.add_argument("--seconds", type=float, default=1.5, help="for each plan")
    here.add_argument("--hardware", metavar="TOML", help="use these figures instead of calibrating")
    cluster.set_defaults(run=train_70b)
    cluster.add_argument("--layers", type=int, default=80)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
