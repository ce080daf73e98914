"""Saving and opening plans, whole or damaged, with their own weights or others."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch

import placedc as pc
from compare import Function, assert_matches

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(1))


def new_model():
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.BatchNorm1d(9), torch.nn.ReLU(), torch.nn.Linear(9, 4))
    model[1].running_var.uniform_(0.5, 2)
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def compiled():
    model = new_model()
    return model, pc.compile(model, (X,), placement="cpu:0,1", sbp={"0.weight": "S(0)", "3.weight": "S(1)"})


@pytest.fixture
def path(compiled, tmp_path):
    compiled[1].save(tmp_path / "model.plan")
    return tmp_path / "model.plan"


def test_a_source_tree_opens_a_cpu_plan_and_says_what_running_it_needs(path):
    script = """
import sys
sys.modules.update(torch=None, mlir=None, llvm=None)
sys.meta_path[:] = [finder for finder in sys.meta_path if "placedc" not in type(finder).__module__]
import placedc
print(placedc.Plan.open("model.plan").explain())
placedc.load("model.plan")
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2] / "python")}
    job = subprocess.run(
        [sys.executable, "-c", script], cwd=path.parent, env=environment, capture_output=True, text=True
    )
    assert "Entry main" in job.stdout and "PlanError: cpu ranks need the compiled part" in job.stderr


def test_an_opened_plan_is_the_saved_one(compiled, path):
    opened = pc.Plan.open(path)
    assert (opened.explain(), opened.boxings, opened.peak_bytes) == (
        compiled[1].explain(),
        compiled[1].boxings,
        compiled[1].peak_bytes,
    )
    opened.save(path.with_name("again.plan"))
    assert path.with_name("again.plan").read_bytes() == path.read_bytes()


def test_any_changed_byte_or_length_is_noticed(path):
    whole = path.read_bytes()
    places = [*range(64), *range(64, len(whole), 61), *range(len(whole) - 64, len(whole))]
    flipped = (whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in places)
    for damaged in [*flipped, *(whole[:at] for at in places[::7]), whole + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(pc.PlanError, match=r"model\.plan"):
            pc.Plan.open(path)


def test_missing_cpu_features_are_named(path):
    plan = pc.Plan.open(path)
    plan.manifest.cpu.features.append("avx1024")
    with pytest.raises(pc.PlanError, match="lacks: avx1024"):
        pc.load(plan)


def test_a_failed_save_leaves_the_old_file(compiled, path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(pc.PlanError, match="No space left"):
        compiled[1].save(path, weights=False)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


KILLED_SAVE = """
import resource, signal, sys, placedc
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
placedc.Plan.open(sys.argv[1]).save(sys.argv[1], weights=False)
"""


def test_a_save_that_is_killed_leaves_the_old_file(path):
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before


def test_two_plans_are_loaded_and_called_at_once(compiled, path):
    other = pc.compile(Function(torch.cos), (X,), placement="cpu:0,1,2", sbp={"*": "S(0)"})

    def use(plan):
        with pc.load(plan) as run:
            return [run(X) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(use, [path, other] * 4)), [[compiled[0](X)] * 20, [X.cos()] * 20] * 4)


def test_replacing_the_file_does_not_disturb_a_runner(compiled, path):
    with pc.load(path) as run:
        compiled[1].save(path, weights=False)
        assert_matches(run(X), compiled[0](X))


def test_other_weights_are_packed_split_and_folded_at_load(compiled, path):
    other = new_model()
    compiled[1].save(path, weights=False)
    with pytest.raises(pc.PlanError, match="weights"):
        pc.load(path)
    safetensors.torch.save_file(other.state_dict(), path.with_name("other.safetensors"))
    for weights in (other.state_dict(), path.with_name("other.safetensors")):
        with pc.load(path, weights=weights) as run:
            assert_matches(run(X), other(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("0.bias"), "lack 0.bias"),
        (lambda weights: weights.update({"module.0.bias": weights.pop("0.bias")}), "They have `module.0.bias`"),
        (lambda weights: weights.update({"3.weight": torch.ones(9, 4)}), r"3.weight has the shape \[9, 4\]"),
        (
            lambda weights: weights.update({"3.bias": torch.rand(4, dtype=torch.float64)}),
            "3.bias is float64.*without loss",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused_and_change_nothing(compiled, change, message):
    model, plan = compiled
    weights = new_model().state_dict()
    change(weights)
    with pytest.raises(pc.PlanError, match=message):
        pc.load(plan, weights=weights)
    with pc.load(plan) as run:
        with pytest.raises(pc.PlanError, match=message):
            run.load_state_dict(weights)
        assert_matches(run(X), model(X))


def test_the_plan_does_not_share_memory_with_the_model():
    model = new_model()
    plan, expected = pc.compile(model, (X,)), model(X)
    for weight in model.parameters():
        weight.zero_()
    with pc.load(plan) as run:
        assert_matches(run(X), expected)
