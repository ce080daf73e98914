"""The layout search: against brute force, against eager PyTorch, and under memory limits."""

import itertools
import math
import re
import subprocess
import sys

import pytest
import torch
from mlir import ir
from torch import nn

import placedc as pc
from placed_models import Model, check, weight
from placedc.driver.arguments import pass_options
from placedc.frontend.importer import import_model
from placedc.ir.dialect import new_context
from placedc.ir.types import dtype_of
from placedc.layout import Layout, as_sbp
from placedc.layout.routes import moved_elements
from placedc.passes.place.assign_placements import assign_placements
from placedc.passes.place.refine_splits import plausible_splits
from placedc.plan.hardware import BUILT_IN, Device, Hardware, Link
from placedc.search.cost import boxing_seconds, largest_shard
from placedc.search.descent import SCRATCH, solve
from placedc.search.limit import TooLittleMemory
from placedc.search.problem import Problem, needed
from placedc.search.sites import find_sites
from random_programs import RandomProgram
from training_models import Loss, adamw, check_training, tiny_gpt, token_batches


def hardware(latency, bandwidth, ranks_per_host=8, memory=1e7):
    """Slow enough at arithmetic that small tensors are worth splitting."""
    cpu = Device(1e7, 1e7, memory, 1e7, 0, ranks_per_host, Link(latency, bandwidth))
    return Hardware(cpu=cpu, network=Link(1, 1e3))


@pytest.fixture
def slow_cores(tmp_path):
    (tmp_path / "slow.toml").write_text("[cpu]\nflops = 1e6\nelement_bandwidth = 1e7\n")
    return tmp_path / "slow.toml"


def problem_of(model, inputs, placement, figures):
    module = import_model(model, {"main": (inputs, {})}, {}).module
    assign_placements(module, pass_options(placement, "native", None, 1, None, None))
    return module, Problem(find_sites(module, plausible_splits(module)), figures)


def every_layout(problem):
    """The seconds and the peak bytes of each way to choose, added up site by site."""
    sites, options = problem.leaders, problem.options(problem.replicated(), range(-2, 0))
    assert all(len(group) == 1 for group in problem.groups)
    priced = [
        [(layouts := problem.layouts(number, x), problem.price(number, layouts)) for x in each]
        for number, each in enumerate(options)
    ]
    for choice in itertools.product(*priced):
        layouts, seconds, held = {x: y for x, (y, _) in zip(sites, choice, strict=True)}, 0, [0] * len(sites)
        for site, (own, price) in zip(sites, choice, strict=True):
            seconds += price.seconds
            spans = [(price.bytes, *((0, len(sites)) if site.is_resident else (site.step, site.held_until)))]
            for target in {needed(use, layouts[use.user]) for use in site.uses}:
                shape, width = site.shapes[-1], dtype_of(site.value).itemsize
                seconds += (boxing := boxing_seconds(shape, width, own[-1], target, problem.hardware))
                if boxing:
                    size = math.prod(largest_shard(shape, target)) * width
                    last = max(use.user.reads_until if use.position >= 0 else use.step for use in site.uses)
                    spans.append((size, min(use.step for use in site.uses), last))
            for size, first, last in spans:
                held[first : last + 1] = [x + size for x in held[first : last + 1]]
        yield seconds, max(held)


def chain():
    return Model(lambda m, x: x @ m.a @ m.b, a=weight(12, 40), b=weight(40, 7)), (torch.randn(9, 12),), "cpu:0,1,2"


def fork():
    """Both users of the product may need the same boxing of it."""

    def forward(m, x):
        y = x @ m.a
        return y.cumsum(1), y.exp(), y.amax(0)

    return Model(forward, a=weight(64, 6)), (torch.randn(5, 64),), "cpu:0,1"


def grid():
    return Model(lambda m, x: x @ m.a, a=weight(30, 3)), (torch.randn(2, 30),), "cpu:0,1/2,3"


@pytest.mark.parametrize("graph", [chain, fork, grid])
def test_the_search_equals_brute_force(graph):
    with new_context(), ir.Location.unknown():
        _module, problem = problem_of(*graph(), BUILT_IN)
        chosen = set()
        for problem.hardware in hardware(0, 1e9), hardware(1e-5, 2e6), hardware(1e-4, 1e4):
            found = solve(problem, None)
            assert found.seconds == pytest.approx(min(every_layout(problem))[0], rel=1e-9)
            chosen.add(tuple(found.options))
        assert len(chosen) > 1


def test_the_search_equals_brute_force_under_every_memory_limit():
    with new_context(), ir.Location.unknown():
        _module, problem = problem_of(*chain(), hardware(1e-4, 1e4))
        front, scratch = [], SCRATCH["cpu"]
        for seconds, peak in sorted(every_layout(problem)):
            if not front or peak < front[-1][1]:
                front.append((seconds, peak))
        assert len(front) > 2
        for seconds, peak in front:
            assert solve(problem, peak + scratch).seconds == pytest.approx(seconds, rel=1e-9)
        with pytest.raises(TooLittleMemory) as refusal:
            solve(problem, front[-1][1] + scratch - 1)
        assert refusal.value.least == front[-1][1] + scratch


def test_boxing_is_priced_by_the_bytes_that_its_route_moves():
    mesh, shape = pc.placement("cpu:0,1,2,3/4,5,6,7"), (16, 16)
    for before, after in [("B,S0", "B,B"), ("S0,P", "S0,B"), ("S0,P", "S0,S1"), ("B,S0", "B,S1"), ("B,B", "S0,S1")]:
        source, target = Layout(mesh, as_sbp(before)), Layout(mesh, as_sbp(after))
        seconds = boxing_seconds(shape, 1, source, target, hardware(0, 1, memory=1e24))
        assert seconds == moved_elements(shape, source, target) / 8


def test_an_axis_that_crosses_hosts_pays_for_the_network():
    mesh, figures = pc.placement("cpu:0,1/2,3"), hardware(0, 1e9, ranks_per_host=2, memory=1e24)
    inner, outer = (Layout(mesh, as_sbp(sbp)) for sbp in ("B,S0", "S0,B"))
    assert boxing_seconds((2000,), 1, inner, Layout.replicated(mesh), figures) == pytest.approx(1000 / 1e9)
    assert boxing_seconds((2000,), 1, outer, Layout.replicated(mesh), figures) == pytest.approx(1 + 1000 / 1e3)


def mlp(width=128, hidden=512):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


def weight_layouts(plan):
    return {shard.tensor.name: shard.tensor.sbp for shard in plan.manifest.shards}


def test_a_small_batch_splits_the_weights_and_a_large_one_itself():
    small, large = (check(mlp(), torch.randn(rows, 128), placement="cpu:0,1", sbp="auto") for rows in (1, 2048))
    assert [weight_layouts(small)[name] for name in ("0.weight", "0.bias", "2.weight")] == ["S(0)", "S(0)", "S(1)"]
    assert len(small.boxings) == 1
    assert large.input_layouts["input"].sbp == (pc.split(0),) and not large.boxings


def test_auto_keeps_annotations_and_beats_propagation():
    model, x = mlp(), torch.randn(64, 128)
    options = {"placement": "cpu:0,1", "sbp": {"2.weight": "S(0)", "input": "S(1)"}}
    searched, propagated = check(model, x, auto=True, **options), pc.compile(model, (x,), **options)
    assert weight_layouts(searched)["2.weight"] == "S(0)" and searched.input_layouts["input"].sbp == (pc.split(1),)
    assert searched.predicted_seconds["main"] < propagated.predicted_seconds["main"]


def test_the_least_memory_that_a_refusal_names_does():
    model, x = mlp(512, 2048), torch.randn(1024, 512)
    program, options = torch.export.export(model, (x,)), {"placement": "cpu:0,1,2,3", "sbp": "auto"}
    with pytest.raises(pc.CompileError, match="the least that would do") as refusal:
        pc.compile(program, memory_limit="1MiB", **options)
    least = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    tight, free = pc.compile(program, memory_limit=least, **options), pc.compile(program, **options)
    assert max(tight.peak_bytes.values()) == least < max(free.peak_bytes.values())


def test_repeated_layers_decide_together():
    def count(layers):
        with new_context(), ir.Location.unknown():
            _module, problem = problem_of(tiny_gpt(layers), token_batches(1)[0], "cpu:0,1", BUILT_IN)
            return len(problem.groups)

    assert count(6) == count(8)


@pytest.mark.long
def test_a_pipeline_of_uneven_meshes_computes_what_eager_does(slow_cores):
    options = {"stages": ["cpu:0,1,2", "cpu:3,4/5,6"], "microbatches": 2, "hardware": slow_cores}
    plan = check(tiny_gpt(), *token_batches(1)[0], sbp="auto", **options)
    assert "transfer" in {boxing.kind for boxing in plan.boxings}
    assert all(
        "S(" in part.sbp or "P(" in part.sbp
        for part in plan.manifest.entries[0].overview.parts
        if part.op.startswith("matmul")
    )


def test_entries_share_the_layouts_of_weights_and_state(slow_cores):
    def forward(m, x):
        m.total.add_((x @ m.a).sum(0))
        return m.total * 2

    model, inputs = Model(forward, a=weight(8, 6), total=torch.zeros(6)), [torch.randn(1, 8), torch.randn(50, 8)]
    entries = {f"rows_{len(x)}": ((x,), {}) for x in inputs}
    plan = pc.compile(model, entries=entries, placement="cpu:0,1", sbp="auto", hardware=slow_cores)
    assert plan.manifest.states["total"].sbp == "S(0)"
    with pc.load(plan) as run, torch.no_grad():
        for x in inputs:
            torch.testing.assert_close(run(x), model(x))


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_random_program_computes_what_eager_does(seed, slow_cores):
    program = RandomProgram(seed)
    print(program)  # shown if the test fails
    program.check(auto=True, hardware=slow_cores)


def test_a_searched_training_step_trains_as_eager_does_and_replays(slow_cores, tmp_path):
    model, batches = tiny_gpt(1), token_batches(3)
    options = {"placement": "cpu:0,1", "sbp": "auto", "hardware": slow_cores, "microbatches": 2}
    plan = check_training(model, batches, adamw, clip_grad_norm=0.5, **options)
    assert any("exp_avg" in name and "S(" in state.sbp for name, state in plan.manifest.states.items())
    plan.save_layout(tmp_path / "layout.toml")
    replay = {"optimizer": adamw(model), "clip_grad_norm": 0.5, "layout": tmp_path / "layout.toml"}
    assert pc.compile_training(model, batches[0], **replay).fingerprint() == plan.fingerprint()


@pytest.mark.long
def test_given_only_ranks_a_slow_network_is_crossed_by_a_pipeline(tmp_path):
    model, x = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))), torch.randn(8, 512)
    assert check(model, x, ranks=2).manifest.layout.placement == "cpu:0,1"
    (tmp_path / "far.toml").write_text("[cpu]\nranks_per_host = 1\n[network]\nlatency = 1.0\n")
    plan = check(model, x, ranks=2, hardware=tmp_path / "far.toml", memory_limit="5.5MiB")
    assert plan.manifest.layout.stages == ["cpu:0", "cpu:1"]
    with pytest.raises(pc.CompileError, match="the least that would do"):
        pc.compile(model, (x,), ranks=2, memory_limit="1MiB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sbp": "automatic"}, "or be 'auto'"),
        ({"auto": "yes"}, "True or False"),
        ({"ranks": 0}, "whole number from 1"),
        ({"ranks": 2, "placement": "tpu"}, "unknown device type"),
        ({"ranks": 2, "placement": "cpu:0,1"}, "cannot be given with `placement`"),
        ({"ranks": 2, "microbatches": 2}, "cannot be given with `microbatches`"),
        ({"layout": "layout.toml", "sbp": "auto"}, "cannot be given with `auto`"),
        ({"layout": "missing.toml"}, "cannot read missing.toml"),
        ({"hardware": 3}, "the path of a TOML file"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(mlp(), (torch.randn(1, 128),), **options)


@pytest.mark.long
def test_zero_binds_the_search(tmp_path):
    """Left to itself, the search would replicate everything, because ranks are this far apart."""
    (tmp_path / "far.toml").write_text("[cpu]\nlink = { latency = 1.0, bandwidth = 1e3 }\n")
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    model, batches = Loss(lambda m, x: m.layers(x).square().mean(), layers=layers), [(torch.randn(8, 64),)] * 3
    options = {"placement": "cpu:0,1/2,3", "sbp": "auto", "hardware": tmp_path / "far.toml", "microbatches": 2}
    plans = {zero: check_training(model, batches, adamw, zero=zero, **options) for zero in (0, 2, 3)}
    whole = sum(x.nbytes for x in model.parameters())
    assert [plans[zero].weight_bytes[0] / whole for zero in (0, 3)] == pytest.approx([3, 0.75], abs=0.01)
    assert {x.local_bytes(0) for name, x in plans[2].manifest.states.items() if "exp_avg" in name} == {64 * 64}
    plans[3].save_layout(tmp_path / "layout.toml")
    replay = pc.compile_training(model, batches[0], optimizer=adamw(model), zero=3, layout=tmp_path / "layout.toml")
    assert replay.fingerprint() == plans[3].fingerprint()


def test_the_runtime_does_not_load_the_solver():
    subprocess.run(
        [sys.executable, "-c", "import sys, placedc.cli.main; assert 'scipy' not in sys.modules"], check=True
    )
