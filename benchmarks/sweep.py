"""Times every kind of kernel against eager PyTorch, on tiny, odd and large shapes drawn from a seed.

To compare AVX2 code, give `--cpu x86-64-v3` and limit PyTorch with
ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, randn

import placedc as pc

# The range of a matrix's sides. Each case scales them to what is usual for its kind.
SIZES = {"tiny": (2, 12), "odd": (40, 300), "large": (1000, 2500)}
UNITS = {"ms": 1e-3, "us": 1e-6}
ROUNDS = 3
TURN_SECONDS = 0.02
PAUSE_SECONDS = 0.02  # for the other side's threads to stop spinning


class Function(nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def cases(m: int, n: int, k: int) -> dict[str, Callable[[], tuple]]:
    """Each gives a model and its inputs."""
    side, channels, outputs = m // 24 + 5, n // 16 + 2, k // 16 + 2

    def image():
        return randn(2, channels, side, side + 1)

    def heads(length):
        return randn(2, 6, length, k // 24 + 4)

    def on_matrix(function):
        return lambda: (function, randn(m, n))

    return {
        "linear": lambda: (nn.Linear(k, n), randn(m // 4 + 1, k)),
        "linear, one row": lambda: (nn.Linear(k, n), randn(1, k)),
        "linear, one column": lambda: (nn.Linear(k, 1), randn(m, k)),
        "matmul": lambda: (torch.matmul, randn(m // 2, k // 2), randn(k // 2, n // 2)),
        "matmul, transposed": lambda: (lambda a, b: a.T @ b.T, randn(k // 2, m // 2), randn(n // 2, k // 2)),
        "matrix x vector": lambda: (torch.mv, randn(m, k), randn(k)),
        "vector x matrix": lambda: (torch.matmul, randn(k), randn(k, n)),
        "batched matmul": lambda: (torch.bmm, randn(32, m // 16 + 1, k // 16 + 1), randn(32, k // 16 + 1, n // 16 + 1)),
        "attention": lambda: (F.scaled_dot_product_attention, heads(m // 4 + 4), heads(n // 4 + 1), heads(n // 4 + 1)),
        "attention, one query": lambda: (F.scaled_dot_product_attention, heads(1), heads(n), heads(n)),
        "conv 3x3": lambda: (nn.Conv2d(channels, outputs, 3, padding=1), image()),
        "conv 1x1": lambda: (nn.Conv2d(channels, outputs, 1), image()),
        "conv, first layer": lambda: (nn.Conv2d(3, outputs, 7, 2, 3), randn(1, 3, 3 * side, 3 * side)),
        "conv, depthwise": lambda: (nn.Conv2d(channels, channels, 3, padding=1, groups=channels), image()),
        "conv, transposed": lambda: (nn.ConvTranspose2d(channels, outputs // 4 + 1, 4, 2, 1), image()),
        "max pool": lambda: (nn.MaxPool2d(3, 2, 1), image()),
        "average pool": lambda: (nn.AvgPool2d(2), image()),
        "batch norm": lambda: (nn.BatchNorm2d(channels), image()),
        "bilinear resize": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), image()),
        "add": lambda: (torch.add, randn(m, n), randn(n)),
        "gelu": on_matrix(F.gelu),
        "sigmoid": on_matrix(torch.sigmoid),
        "log": lambda: (torch.log, torch.rand(m, n) + 0.1),
        "sin": on_matrix(torch.sin),
        "pow": lambda: (torch.pow, torch.rand(m, n) + 0.1, randn(m, n)),
        "layer norm": lambda: (nn.LayerNorm(n), randn(m, n)),
        "softmax": on_matrix(lambda x: x.softmax(1)),
        "softmax of columns": on_matrix(lambda x: x.softmax(0)),
        "cross entropy": lambda: (F.cross_entropy, randn(m, n), torch.randint(n, (m,))),
        "sum": on_matrix(lambda x: x.abs().sum()),
        "sum of rows": on_matrix(lambda x: x.sum(1)),
        "sum of columns": on_matrix(lambda x: x.sum(0)),
        "argmax": on_matrix(lambda x: x.argmax(1)),
        "transpose": on_matrix(lambda x: x.T.contiguous()),
        "concat": lambda: (lambda a, b: torch.cat([a, b], 1), randn(m, n), randn(m, k)),
        "embedding": lambda: (nn.Embedding(k, n), torch.randint(k, (m,))),
        "gather": lambda: (lambda x, i: x.gather(1, i), randn(m, n), torch.randint(n, (m, k))),
        "index add": lambda: (lambda x, i, y: x.index_add(0, i, y), randn(k, n), torch.randint(k, (m,)), randn(m, n)),
        "cumsum": on_matrix(lambda x: x.cumsum(1)),
        "sort": lambda: (lambda x: x.sort(1).values, randn(m // 16 + 1, n)),
        "top-k": lambda: (lambda x: x.topk(2, 1).values, randn(m // 16 + 1, 4 * n)),
    }


class Case(NamedTuple):
    name: str
    model: nn.Module
    inputs: tuple[torch.Tensor, ...]
    plan: pc.Plan


def compiled(arguments: argparse.Namespace) -> Iterator[Case]:
    for size in arguments.sizes:
        draw = random.Random(f"{arguments.seed} {size}")
        for name, make in cases(*(draw.randint(*SIZES[size]) for _ in range(3))).items():
            if not arguments.only or any(word in name for word in arguments.only):
                model, *inputs = make()
                model = (model if isinstance(model, nn.Module) else Function(model)).eval()
                plan = pc.compile(model, tuple(inputs), cpu=arguments.cpu)
                yield Case(f"{name} | {'x'.join(map(str, inputs[0].shape))}", model, tuple(inputs), plan)


def seconds(call: Callable, inputs: tuple) -> float:
    time.sleep(PAUSE_SECONDS)
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        call(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seconds_on_command_line(case: Case, arrays: tuple) -> float:
    """The median that `placedc bench` prints."""
    with tempfile.TemporaryDirectory() as folder:
        case.plan.save(plan := f"{folder}/case.plan")
        names = (tensor.name for role, tensor in case.plan.manifest.entries[0].arguments if role == "input")
        np.savez(inputs := f"{folder}/inputs.npz", **dict(zip(names, arrays, strict=True)))
        command = [Path(sys.executable).with_name("placedc"), "bench", plan, inputs, f"--seconds={3 * TURN_SECONDS}"]
        number, unit = re.search(r"median (\S+) (\w+)", subprocess.check_output(command, text=True)).groups()
    return float(number) * UNITS[unit]


def compare(case: Case, always_print: bool, command_line: bool) -> float:
    """Each side gets what its users would give it: arrays for a plan, and tensors for PyTorch."""
    arrays = tuple(tensor.numpy() for tensor in case.inputs)
    with pc.load(case.plan) as run:
        expected = case.model(*case.inputs)
        torch.testing.assert_close(run(*case.inputs), expected, rtol=0, atol=1e-4 * expected.abs().max().item())
        if command_line:
            rounds = [(seconds_on_command_line(case, arrays), seconds(case.model, case.inputs))]
        else:
            rounds = [(seconds(run, arrays), seconds(case.model, case.inputs)) for _ in range(ROUNDS)]
    ratio = statistics.median(eager / ours for ours, eager in rounds)
    if always_print or ratio < 1:
        print(f"| {case.name} | {1e6 * statistics.median(ours for ours, _ in rounds):.1f} | {ratio:.2f} |", flush=True)
    return ratio


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--cpu", default="native")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", nargs="+", metavar="WORD", help="the cases with one of these in their names")
    parser.add_argument("--all", action="store_true", help="print the cases that are faster than eager too")
    parser.add_argument("--command-line", action="store_true", help="time plans with `placedc bench`, in one round")
    arguments = parser.parse_args()
    everything = list(compiled(arguments))
    print(f"Seed {arguments.seed}\n\n| kernel | input | us | times as fast as eager |\n| --- | --- | --- | --- |")
    ratios = [compare(case, arguments.all, arguments.command_line) for case in everything]
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}; slower in {slower} of {len(ratios)}")


if __name__ == "__main__":
    main()
