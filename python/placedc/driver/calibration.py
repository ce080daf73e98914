"""Measures the cost model's figures for CPU ranks: each is set so that a probe that it dominates is predicted right."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch.nn import functional

from placedc.codegen.cuda.target import GpuTarget
from placedc.driver.arguments import entry_examples, pass_options
from placedc.driver.compile import build_plan
from placedc.driver.request import Request
from placedc.errors import CompileError
from placedc.frontend.importer import import_model
from placedc.layout import placement
from placedc.layout.placement import MAX_RANKS
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.plan.plan import Plan
from placedc.runtime.runner import load

SECONDS, MIN_CALLS = 0.3, 5  # for each probe
WIDTH, ROWS = 768, 256  # a small transformer's, with this many rows for each rank
PAST_THE_CACHES = 256 << 20


class _Probe(NamedTuple):
    figure: str  # its key in the TOML file
    forward: Callable[..., torch.Tensor]  # of the input, then the weights
    input: torch.Tensor
    weights: list[torch.Tensor]
    sbp: dict[str, object]


class _Module(torch.nn.Module):
    def __init__(self, probe: _Probe) -> None:
        super().__init__()
        self.function, self.weights = probe.forward, torch.nn.ParameterList(probe.weights)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.weights)


def calibrate(ranks: int, threads: int | None) -> Hardware:
    if not 1 <= ranks <= MAX_RANKS:
        raise CompileError(f"the number of ranks must be from 1 to {MAX_RANKS}, not {ranks}")
    hardware = BUILT_IN
    for probe in _probes(ranks):
        plan, slower = (_compile(probe, ranks, x) for x in (hardware, _slowed(hardware, probe.figure, 2)))
        predicted, measured = plan.predicted_seconds["main"], _measure(plan, probe.input, threads)
        share = slower.predicted_seconds["main"] - predicted
        # Noise in the other figures must not explain all of the time away.
        hardware = _slowed(hardware, probe.figure, max(measured - (predicted - share), measured / 4) / share)
    return hardware


def _probes(ranks: int) -> Iterator[_Probe]:
    """Each depends only on the figures before it."""

    def filled(*shape: int) -> torch.Tensor:
        return torch.full(shape, 1 / shape[0])

    def normalise(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        for _ in range(4):
            x = functional.layer_norm(x + functional.gelu(x), [WIDTH], gain, gain)
        return x

    def all_reduce(x: torch.Tensor) -> torch.Tensor:
        total = x.sum(0)
        for _ in range(16):
            total = (x * total).sum(0)
        return total

    rows, by_row = filled(ranks * ROWS, WIDTH), dict[str, object](x="S(0)")
    yield _Probe("cpu.element_bandwidth", normalise, rows, [filled(WIDTH)], by_row)
    wide = filled(4096, PAST_THE_CACHES // 4 // 4096)
    yield _Probe("cpu.memory_bandwidth", torch.matmul, filled(1, 4096), [wide], {"weights.0": "S(1)"})
    for figure, dtype in (("cpu.flops", torch.float32), ("cpu.flops_16bit", torch.bfloat16)):
        weights = [filled(WIDTH, 4 * WIDTH).to(dtype), filled(4 * WIDTH, WIDTH).to(dtype)]
        yield _Probe(figure, lambda x, up, down: x @ up @ down, rows.to(dtype), weights, by_row)
    if ranks > 1:
        yield _Probe("cpu.link.latency", all_reduce, torch.ones(ranks, 16), [], by_row)
        yield _Probe("cpu.link.bandwidth", all_reduce, torch.ones(ranks, ROWS * WIDTH), [], by_row)


def _compile(probe: _Probe, ranks: int, hardware: Hardware) -> Plan:
    options = pass_options(placement("cpu", range(ranks)), "native", None, 1, None, None)
    request = Request([replace(options, hardware=hardware)], probe.sbp, None)
    examples = entry_examples(probe.input, None, None)
    return build_plan(
        lambda _: import_model(_Module(probe), examples, probe.sbp), request, GpuTarget.named(None), None, False
    )


def _measure(plan: Plan, x: torch.Tensor, threads: int | None) -> float:
    """Seconds from the first kernel's start to the last one's end."""
    with load(plan, threads=threads) as run:
        run(x)
        times, end = list[float](), time.perf_counter() + SECONDS
        while time.perf_counter() < end or len(times) < MIN_CALLS:
            times.append(np.ptp(np.concatenate([event.spans for event in run.record("main", x)])) / 1e9)
    return statistics.median(times)


def _slowed(record: Any, figure: str, factor: float) -> Any:
    name, _, rest = figure.partition(".")
    old = getattr(record, name)
    new = _slowed(old, rest, factor) if rest else float(f"{old * factor if name == 'latency' else old / factor:.3g}")
    return msgspec.structs.replace(record, **{name: new})
