"""Measures the cost model's figures for CPU ranks: each is set so that a probe that it dominates is predicted right."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from mlir import ir
from torch.nn import functional

from placedc.compiled import Plan
from placedc.driver.arguments import pass_options
from placedc.driver.compile import compile
from placedc.driver.examples import entry_examples
from placedc.errors import CompileError
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context
from placedc.ir.functions import functions
from placedc.layout import Placement, placement
from placedc.layout.limits import MAX_RANKS
from placedc.passes.phases import GLOBAL_PHASES, steps_of
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.runtime.load import load
from placedc.search.simulate import simulate

SECONDS, MIN_CALLS = 0.3, 5  # for each probe
ROUNDS = 4  # of fitting, since every probe depends a little on the other figures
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
    mesh, hardware, timed = placement("cpu", range(ranks)), BUILT_IN, []
    skews = {}
    with new_context(), ir.Location.unknown():
        for probe in _probes(ranks):
            program = torch.export.export(_Module(probe), (probe.input,))
            plan = compile(program, placement=mesh, sbp=probe.sbp, progress=False)
            module = _laid_out(program, probe, mesh)
            seconds, skews[probe.figure] = _measure(plan, probe.input, threads)
            timed.append((probe.figure, module, seconds))
        for figure, module, measured in timed * ROUNDS:
            trials = hardware, _slowed(hardware, figure, 2)
            predicted, slower = (simulate(functions(module)[0], trial).seconds for trial in trials)
            share = slower - predicted
            # Noise in the other figures must not explain all of the time away.
            hardware = _slowed(hardware, figure, max(measured - (predicted - share), measured / 4) / share)
    # The probes exchange in lockstep. In a model, an exchange follows real work, and waits for the slowest rank.
    return _slowed(hardware, "cpu.link.latency", 1 + skews["cpu.element_bandwidth"] / hardware.cpu.link.latency)


def _probes(ranks: int) -> Iterator[_Probe]:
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


def _laid_out(program: torch.export.ExportedProgram, probe: _Probe, mesh: Placement) -> ir.Module:
    module = import_model(program, entry_examples((), None, None), probe.sbp).module
    options = pass_options(mesh, "native", None, 1, None, None)
    for step in steps_of(GLOBAL_PHASES):
        step(module, options)
    return module


def _measure(plan: Plan, x: torch.Tensor, threads: int | None) -> tuple[float, float]:
    """Seconds from the first kernel's start to the last one's end; and between the most and the least busy rank."""
    with load(plan, threads=threads) as run:
        run(x)
        times, skews, end = list[float](), list[float](), time.perf_counter() + SECONDS
        while time.perf_counter() < end or len(times) < MIN_CALLS:
            events = run.record("main", x)
            times.append(np.ptp(np.concatenate([event.spans for event in events])) / 1e9)
            skews.append(np.ptp(np.bincount([x.worker for x in events], [x.duration for x in events])) / 1e9)
    return statistics.median(times), statistics.median(skews)


def _slowed(record: Any, figure: str, factor: float) -> Any:
    name, _, rest = figure.partition(".")
    old = getattr(record, name)
    new = _slowed(old, rest, factor) if rest else float(f"{old * factor if name == 'latency' else old / factor:.3g}")
    return msgspec.structs.replace(record, **{name: new})
