"""layout.toml and the hardware file: written, read, edited and misspelt."""

import functools

import pytest
import torch
from torch import nn

import placedc as pc
from compare import assert_matches
from placedc.cli.main import main
from placedc.driver import calibration
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.search import descent


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(96, 384), nn.Tanh(), nn.Linear(384, 96)) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


@pytest.fixture(scope="module")
def stack():
    return torch.export.export(Stack().requires_grad_(False), (torch.randn(6, 96),))


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "given.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "given.toml"

    return write


@pytest.mark.parametrize(
    "options",
    [
        ["--placement", "cpu:0,1/2,3", "--sbp", "auto"],
        ["--stage", "cpu:0,1", "--stage", "cpu:2,3", "--microbatches", "2", "--sbp", "auto", "--sbp", "x=S(0)"],
        ["--placement", "cpu:0,1", "--sbp", "*.0.weight=S(0)"],
    ],
)
def test_a_saved_layout_gives_the_same_plan_without_a_search(stack, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(stack, "model.pt2")
    assert main(["compile", "model.pt2", "-o", "first.plan", "--save-layout", "first.toml", *options]) == 0
    monkeypatch.delattr(descent, "solve")
    assert main(["compile", "model.pt2", "-o", "second.plan", "--layout", "first.toml"]) == 0
    assert main(["explain", "second.plan", "--save-layout", "second.toml"]) == 0
    assert (tmp_path / "first.plan").read_bytes() == (tmp_path / "second.plan").read_bytes()
    assert (tmp_path / "first.toml").read_text() == (tmp_path / "second.toml").read_text()


def test_an_edited_layout_is_followed(stack, written):
    lines = [
        '\ufeffplacement = "CPU: 0, 1"',
        "[tensors]",
        '"layers.*.*.weight" = "S(1)"',
        '"layers.1.0.weight" = "s0"',
        "[ops]",
        '"layers.1.1.tanh_0" = "S(0) -> S(0)"',
    ]
    plan, x = pc.compile(stack, layout=written("\r\n".join(lines))), torch.randn(6, 96)
    layouts = {shard.tensor.name: shard.tensor.sbp for shard in plan.manifest.shards}
    assert (layouts["layers.0.0.weight"], layouts["layers.1.0.weight"]) == ("S(1)", "S(0)")
    assert ("all-to-all", "layers.1.1", "S(0)") in {(x.kind, x.module, x.after) for x in plan.boxings}
    with pc.load(plan) as run:
        assert_matches(run(x), stack.module()(x))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no layout"),
        ("placment = 'cpu:0'", "no key `placment`. Did you mean `placement`"),
        ("microbatches = 'two'", "Expected `int`.*microbatches"),
        ("microbatches = 0", "`microbatches` must be a whole number"),
        ("[tensors", "given.toml: .*at end of document"),
        ("[tensors]\n'layers.0.0.wieght' = 'B'", "Did you mean `layers.0.0.weight`"),
        ("[tensors]\nlayers.0.0.weight = 'B'", "in quotes"),
        ("[sbp]\nx = 'B'\nmicrobatches = 2", "`microbatches` must be text.*above the first"),
        ("[stage_of]\n'layers.0' = 'first'", "`layers.0` must be a whole number"),
        ("[tensors]\n'' = 'B'", "a name is empty"),
        ("# pasted\nplacement =\xa0'cpu:0'", r"(?s)line 2.*placement =\\xa0"),
        ("[tensors]\nx = 'S(2)'", "layout of `x` does not fit it"),
        ("[ops]\n'layers.0.1.tan_0' = 'B -> B'", "Did you mean `layers.0.1.tanh_0`"),
        ("[ops]\n'layers.0.1.tanh_0' = 'P -> P'", r"takes one of 'B -> B', 'S\(0\) -> S\(0\)'"),
        ("[ops]\n'layers.0.1.tanh_0' = 'B'", "expected the form 'operand -> result'"),
        ("placement = 'cpu:0'".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_layout_file_is_refused_with_the_cause(stack, written, text, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(stack, layout=written(text))


def test_a_hardware_file_changes_only_what_it_names(written):
    read = Hardware.read(written("[cuda.link]\nbandwidth = 64_000_000_000"))
    assert read.cuda.link.bandwidth == 64e9 and read.cuda.link.latency == BUILT_IN.cuda.link.latency
    assert (read.cpu, read.network) == (BUILT_IN.cpu, BUILT_IN.network)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[network]\nbandwith = 1e9", "no key `network.bandwith`. Did you mean `bandwidth`"),
        ("[cpu]\nflops = 0", r">= 1.0 - at `\$.cpu.flops`"),
        ("[cpu]\nflops = nan", r"\$.cpu.flops"),
        ("[network]\nlatency = -1", r"\$.network.latency"),
    ],
)
def test_a_bad_hardware_file_is_refused_with_the_cause(written, text, message):
    with pytest.raises(pc.CompileError, match=message):
        Hardware.read(written(text))


def test_calibrating_finds_the_figures_of_a_known_machine(written, tmp_path, monkeypatch):
    """The probes run, but the clock is replaced by the cost model of a machine that differs in every figure."""
    rates = "flops = 3e10\nflops_16bit = 2e11\nmemory_bandwidth = 6e9\nelement_bandwidth = 9e10"
    truth = Hardware.read(written(f"[cpu]\n{rates}\nlink = {{latency = 4e-5, bandwidth = 2e9}}"))
    for name, value in (("SECONDS", 0), ("MIN_CALLS", 1), ("PAST_THE_CACHES", 1 << 22), ("ROWS", 32)):
        monkeypatch.setattr(calibration, name, value)
    measure = calibration._measure

    def clock(plan, x, threads):
        seconds, skew = measure(plan, x, threads)
        assert seconds > skew >= 0
        return plan.predicted_seconds["main"], 1e-5

    monkeypatch.setattr(calibration, "compile", functools.partial(pc.compile, hardware=tmp_path / "given.toml"))
    monkeypatch.setattr(calibration, "_measure", clock)
    assert main(["calibrate", "-o", str(tmp_path / "found.toml"), "--ranks", "2"]) == 0
    found = Hardware.read(tmp_path / "found.toml").cpu
    for figure in ("flops", "flops_16bit", "memory_bandwidth", "element_bandwidth"):
        assert getattr(found, figure) == pytest.approx(getattr(truth.cpu, figure), rel=0.03)
    assert (found.link.latency, found.link.bandwidth) == pytest.approx((4e-5 + 1e-5, 2e9), rel=0.03)
