"""One plan for every size, against plans that were each compiled for one size.

The sizes are drawn from a fresh seed, far below the bounds as most requests are. The two plans take turns, so that
both see the same machine.
"""

import argparse
import dataclasses
import math
import random
import statistics
import time
from typing import NamedTuple

import torch
from torch.export import Dim
from workloads import WORKLOADS

import placedc as pc


class Axis(NamedTuple):
    dim: int
    bounds: tuple[int, int]  # of the plan
    drawn: tuple[int, int]


def text_axes(batch: int, length: int) -> dict[str, Axis]:
    return {"batch": Axis(0, (1, 64), (1, batch)), "length": Axis(1, (1, length), (4, 384))}


IMAGE_AXES = {
    "batch": Axis(0, (1, 16), (1, 4)),
    "height": Axis(2, (64, 512), (128, 320)),
    "width": Axis(3, (64, 512), (128, 320)),
}
MODELS = {
    "minilm": (WORKLOADS["minilm-1x32"], text_axes(16, 512)),
    "bert": (WORKLOADS["bert-1x128"], text_axes(4, 512)),
    "gpt2": (WORKLOADS["gpt2-1x128"], text_axes(2, 1024) | {"batch": Axis(0, (1, 8), (1, 2))}),
    "resnet-50": (WORKLOADS["resnet-50"], IMAGE_AXES),
}


def draw(shape: tuple[int, ...], axes: dict[str, Axis], rng: random.Random) -> tuple[int, ...]:
    """Each doubling of a size is as likely as the next."""
    drawn = {
        axis.dim: int(math.exp(rng.uniform(math.log(axis.drawn[0]), math.log(axis.drawn[1] + 1))))
        for axis in axes.values()
    }
    return tuple(drawn.get(dim, size) for dim, size in enumerate(shape))


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def race(runners, inputs, seconds: float) -> list[float]:
    """The median time of a call of each."""
    torch.testing.assert_close(*(run(*inputs) for run in runners), rtol=1e-3, atol=1e-3)
    times, end = [[] for _ in runners], time.perf_counter() + seconds
    while len(times[0]) < 5 or time.perf_counter() < end:
        for run, own in zip(runners, times, strict=True):
            time.sleep(0.002)  # until the other plan's threads have stopped spinning
            own.append(timed(run, *inputs)[0])
    return [statistics.median(own) for own in times]


def measure(name: str, rng: random.Random, arguments: argparse.Namespace) -> None:
    workload, axes = MODELS[name]
    model, example = workload.model(), workload.inputs()
    varying = {axis.dim: Dim(size, min=axis.bounds[0], max=axis.bounds[1]) for size, axis in axes.items()}
    compiling, plan = timed(pc.compile, model, example, dynamic_shapes=(varying,) * len(example))
    with pc.load(plan, threads=arguments.threads) as dynamic:
        for _ in range(arguments.sizes):
            shape = draw(workload.shape, axes, rng)
            inputs = dataclasses.replace(workload, shape=shape).inputs()
            compiling_one, plan = timed(pc.compile, model, inputs)
            with pc.load(plan, threads=arguments.threads) as static:
                one, every = race([static, dynamic], inputs, arguments.seconds)
            print(
                f"| {name} | {' x '.join(map(str, shape))} | {one * 1e3:.2f} | {every * 1e3:.2f} | {every / one:.2f} "
                f"| {compiling_one:.1f} | {compiling:.1f} | {compiling / compiling_one:.2f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sizes", type=int, default=3, help="how many to draw for each model")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--seconds", type=float, default=3, help="of calls at each size")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    # The first compile imports the compiler.
    pc.compile(torch.nn.Linear(8, 8), (torch.ones(2, 8),), dynamic_shapes=({0: Dim("rows", max=8)},))
    print(f"Seed {arguments.seed}. Calls are in ms, and compiles in seconds.\n")
    print("| Model | Input | Static call | Dynamic call | Ratio | Static compile | Dynamic compile | Ratio |")
    print("| --- | --- " + "| ---: " * 6 + "|")
    for name in arguments.models:
        measure(name, random.Random(f"{arguments.seed} {name}"), arguments)


if __name__ == "__main__":
    main()
