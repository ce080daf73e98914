"""Checks that no process holds a whole model, by its peak resident memory.

`generate` writes a Llama with random weights, 12 GB of them by default, compiles it to an int4 plan on two ranks, and
generates under MPI. It needs 17 GB of disk.
`train` initialises a GPT on 2 x 2 x 2 ranks, trains it, saves it, and resumes it on another layout.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import placedc as pc
from placedc.formatting import size_text

ROOT, PROGRAMS = Path(__file__).resolve().parents[1], Path(sys.executable).parent
COMPILE_LIMIT, SHARE_LIMIT = 1.5 * 2**30, 1.2
BATCH, LENGTH, STEPS = 8, 16, 2
Verdicts = Iterator[tuple[bool, str]]


def write_llama(folder: Path, width: int, layers: int, vocabulary: int) -> int:
    """A file for each layer. Gives their bytes."""
    import safetensors.torch
    import tokenizers
    import torch
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "num_attention_heads": width // 128}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, dtype="bfloat16", **sizes)
    config.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(vocabulary)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    # Each weight is another stretch of one sequence, which is much quicker than drawing them all.
    pool = (torch.randn(max(x.numel() for x in shapes.values()) + len(shapes)) * 0.02).bfloat16()
    values = {name: pool[n:][: x.numel()].view(x) for n, (name, x) in enumerate(shapes.items())}
    homes = {name: "part-" + "".join(re.findall(r"\d+", name)) + ".safetensors" for name in shapes}
    for home in set(homes.values()):
        held = {name: x.clone() if x.ndim > 1 else x + 1 for name, x in values.items() if homes[name] == home}
        safetensors.torch.save_file(held, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return sum(x.nbytes for x in values.values())


def check_generation(
    folder: Path, width: int = 4096, layers: int = 29, vocabulary: int = 32000, overhead: int = 0
) -> Verdicts:
    """`overhead` allows for the runtime's own memory, which shows only beside a small model."""
    size, plan, start = write_llama(folder, width, layers, vocabulary), folder / "model.plan", time.monotonic()
    options = ["--precision", "int4", "--placement", "cpu:0,1"]
    (compiler,) = _processes(None, "compile", f"hf:{folder}", "-o", plan, *options)
    made = f"{size / 1e9:.1f} GB became {plan.stat().st_size / 1e9:.1f} GB in {time.monotonic() - start:.0f} s"
    yield compiler["peak"] < COMPILE_LIMIT, f"{made}, with {size_text(compiler['peak'])} resident"
    reports = _processes(2, "generate", plan)
    yield reports[0]["result"] == reports[1]["result"] != "", f"it generates{reports[0]['result']}"
    for (rank, share), report in zip(pc.Plan.open(plan, mmap=True).peak_bytes.items(), reports, strict=True):
        grown = report["peak"] - report["start"]
        text = f"rank {rank} grew by {grown / share:.2f} of its share, {size_text(share)}"
        yield grown < SHARE_LIMIT * share + overhead, f"{text}, to {size_text(report['peak'])}"


def check_training(folder: Path, width: int = 1024, layers: int = 8, vocabulary: int = 1024) -> Verdicts:
    import torch

    sys.path.append(str(ROOT / "examples"))
    from small_gpt import MEGATRON, Gpt

    def init(model: Gpt) -> None:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding | torch.nn.LayerNorm):
                module.reset_parameters()

    with torch.device("meta"):
        model = Gpt(vocabulary, LENGTH, width, width // 32, layers)
    grid = {glob: f"B,{sbp}" for glob, sbp in MEGATRON.items()} | dict.fromkeys(("ids", "labels"), "S(0),B")
    layouts: dict[str, dict[str, Any]] = {
        "one": {},
        "cube": {"stages": ["cpu:0,1/2,3", "cpu:4,5/6,7"], "sbp": grid, "microbatches": 2, "zero": 3},
        "line": {"placement": "cpu:0,1,2,3", "sbp": MEGATRON},
    }
    batch, plans = tuple(map(torch.from_numpy, _batch(0))), {}
    for name, options in layouts.items():
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        plans[name] = pc.compile_training(model, batch, optimizer=optimizer, init=init, **options)
        plans[name].save(folder / name)
    (alone,) = _processes(1, "train", folder / "one", 0, 2 * STEPS)
    first = _processes(8, "train", folder / "cube", 0, STEPS, folder / "checkpoint")
    second = _processes(4, "train", folder / "line", STEPS, 2 * STEPS, folder / "checkpoint")
    losses = first[0]["result"] + second[0]["result"]
    yield np.allclose(losses, alone["result"], rtol=1e-4), f"losses {losses}, and on one rank {alone['result']}"
    weights, most = sum(x.nbytes for x in model.parameters()), max(x["peak"] - x["start"] for x in first)
    whole = (
        f"the weights have {size_text(weights)}, and one rank alone grew by {size_text(alone['peak'] - alone['start'])}"
    )
    yield most < weights, f"no process of eight grew by more than {size_text(most)}; {whole}"
    resumed = max(x["peak"] - x["start"] for x in second)
    yield resumed < (alone["peak"] - alone["start"]) / 2, f"no process of four grew by more than {size_text(resumed)}"


def _batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(step).integers(64, size=(BATCH, LENGTH))
    return ids, np.roll(ids, -1, 1)


def _processes(count: int | None, *arguments: object) -> list[dict[str, Any]]:
    """Runs `_process`, under MPI if there is a count, and gives each one's report."""
    mpiexec = shutil.which("mpiexec", path=f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
    launcher = [mpiexec, "-n", count, sys.executable, "-m", "mpi4py"] if count else [sys.executable]
    return json.loads(subprocess.check_output(list(map(str, [*launcher, __file__, "process", *arguments]))))


def _process(task: str, *arguments: str) -> None:
    if task == "compile":
        from placedc.cli.main import main as placedc

        if placedc([task, *arguments]):
            sys.exit(1)
        print(json.dumps([{"peak": _peak()}]))
        return
    from mpi4py.MPI import COMM_WORLD

    start = _peak()
    if task == "generate":
        with pc.load_generator(arguments[0], comm=COMM_WORLD) as generator:
            result: object = generator.generate("w5 w6 w7", 8)
    else:
        plan, first, last, *checkpoint = arguments
        with pc.load(plan, seed=0, comm=COMM_WORLD) as run:
            if int(first):
                run.load_state(*checkpoint)
            result = [round(float(run(*_batch(step))), 5) for step in range(int(first), int(last))]
            if checkpoint:
                run.save_state(*checkpoint)
    if reports := COMM_WORLD.gather({"start": start, "peak": _peak(), "result": result}):
        print(json.dumps(reports))


def _peak() -> int:
    """Unlike getrusage, this does not count the memory of the process that started this one."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def main() -> int:
    checks = {"generate": check_generation, "train": check_training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    for size in ("width", "layers", "vocabulary"):
        parser.add_argument(f"--{size}", type=int, default=argparse.SUPPRESS)
    sizes, verdicts = vars(parser.parse_args()), []
    with tempfile.TemporaryDirectory() as folder:
        for is_met, text in checks[sizes.pop("check")](Path(folder), **sizes):
            verdicts.append(is_met)
            print("ok    " if is_met else "MISSED", text, flush=True)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(_process(*sys.argv[2:]) if sys.argv[1:2] == ["process"] else main())
