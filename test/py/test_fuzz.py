"""Damaged input gives a result or one of our errors, and nothing else. `--fuzz N` tries N times as many cases.

A case that crashes the process is left in the test's temporary folder.
"""

import contextlib
import json
import random
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import xxhash

import placedc as pc
from compare import assert_matches
from mutations import mutate_json, mutated_bytes, mutated_text
from placedc.arrays import round_up
from placedc.cli import opt
from placedc.cli.tensor_files import read_tensors
from placedc.layout import as_sbp, sbp_text
from placedc.plan.layout_file import LayoutFile
from placedc.report.page import page
from test_formats import CHECKPOINTS, PLANS, runs_samples

LIT = Path(__file__).parents[1] / "lit"
LAYOUT = """\
stages = ["cpu:0,1", "cpu:2,3"]
microbatches = 2
memory_limit = "2GiB"
stage_of = {"0" = 0, "2" = 1}
sbp = {input = "S(0)"}
[tensors]
"0.weight" = "S(0, outer=2, unit=1)"
"2.weight" = "S(1)"
[ops]
"1.tanh_0" = "S(1) -> S(1)"
[hardware.cpu]
flops = 1e11
link = {latency = 1e-6}
"""


@pytest.fixture
def cases(request):
    """A random source for each case, which depends only on the case's number."""
    return lambda count: map(random.Random, range(count * request.config.getoption("fuzz")))


def test_plans_whose_checksums_are_right(cases, tmp_path):
    whole, path, opened = PLANS[-1].read_bytes(), tmp_path / "case.plan", 0
    (size,) = struct.unpack_from("<Q", whole, 16)
    for source in cases(500):
        mutate_json(source, index := json.loads(whole[32 : 32 + size]))
        text = json.dumps(index).encode()
        text = mutated_bytes(source, text) if source.random() < 0.05 else text
        text = text.ljust(round_up(32 + len(text)) - 32)
        header = whole[:16] + struct.pack("<QQ", len(text), xxhash.xxh3_64_intdigest(text))
        path.write_bytes(header + text + whole[32 + size :])
        try:
            plan = pc.Plan.open(path)
        except pc.PlanError as error:
            assert "case.plan" in str(error)
            continue
        opened += 1
        assert plan.explain() and page(plan.manifest, "") and plan.peak_bytes and plan.output_layouts
    assert opened > 50


@runs_samples
def test_checkpoints(cases, tmp_path):
    """One that loads has the values that were saved, though the index may have renamed them."""
    folder, refused = Path(shutil.copytree(CHECKPOINTS[-1], tmp_path / "case")), 0
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    with pc.load(PLANS[-1]) as run:
        run.load_state(folder)
        saved = run.state_dict()
        for source in cases(200):
            path, data = source.choice(list(files.items()))
            if path.suffix == ".json":
                mutate_json(source, index := json.loads(data))
            path.write_bytes(json.dumps(index).encode() if path.suffix == ".json" else mutated_bytes(source, data))
            try:
                run.load_state(folder)
            except pc.PlanError:
                refused += 1
            np.testing.assert_equal(run.state_dict(), saved)
            path.write_bytes(data)
    assert refused > 100


def test_placements_and_sbps_that_are_read_print_as_themselves(cases):
    placements = ["cpu:0,1/2,3", "cuda: 0, 1 // 2, 3", "cpu:[[0, 1], [2, 3]]"]
    sbps = ["S(0, outer=3, unit=2), B", "[p_max, split(-1)]", "s1,P(sum)"]
    read = 0
    for source in cases(3000):
        with contextlib.suppress(pc.CompileError):
            where = pc.placement(mutated_text(source, source.choice(placements)))
            read += 1
            assert pc.placement(str(where)) == where
        with contextlib.suppress(pc.CompileError):
            sbp = as_sbp(mutated_text(source, source.choice(sbps)))
            assert as_sbp(sbp_text(sbp)) == sbp
            whole = np.arange(source.choice([0, 36])).reshape(-1, 3)
            np.testing.assert_array_equal(pc.global_tensor(whole, "cpu:0,1/2,3", sbp).numpy(), whole)
    assert read > 100


def test_layout_files_are_read_or_refused(cases, tmp_path):
    path, read = tmp_path / "case.toml", 0
    for source in cases(500):
        is_text = source.random() < 0.9
        path.write_bytes(mutated_text(source, LAYOUT).encode() if is_text else mutated_bytes(source, LAYOUT.encode()))
        try:
            read += bool(LayoutFile.read(path))
        except pc.CompileError as error:
            assert "case.toml" in str(error)
    assert read > 50


def test_layout_files_that_compile_give_the_right_answer(cases, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.Tanh(), torch.nn.Linear(12, 3)).requires_grad_(False)
    x, path, compiled = torch.randn(5, 4), tmp_path / "case.toml", 0
    program = torch.export.export(model, (x,))
    for source in cases(25):
        path.write_text(mutated_text(source, LAYOUT))
        try:
            plan = pc.compile(program, layout=path)
        except pc.CompileError:
            continue
        compiled += 1
        with pc.load(plan) as run:
            assert_matches(run(x), model(x))
    assert compiled


@pytest.mark.filterwarnings("ignore")
def test_tensor_files(cases, tmp_path):
    arrays, refused = {"x": np.ones((2, 3), np.float32), "ids": np.arange(4)}, 0
    np.save(tmp_path / "case.npy", arrays["x"])
    np.savez_compressed(tmp_path / "case.npz", **arrays)
    safetensors.numpy.save_file(arrays, tmp_path / "case.safetensors")
    files = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}
    for source in cases(1000):
        path, data = source.choice(list(files.items()))
        as_text = mutated_text(source, data.decode("latin-1")).encode("latin-1", "replace")
        path.write_bytes(source.choice([as_text, mutated_bytes(source, data)]))
        try:
            assert all(isinstance(array, np.ndarray) for array in read_tensors(str(path)).values())
        except pc.InputError as error:
            refused += path.name in str(error)
    assert refused > 500


def opt_case(source):
    """A part of a lit test, damaged, with the test's own options or the whole pipeline."""
    text = source.choice(sorted(LIT.glob("*.mlir"))).read_text()
    words = source.choice(re.findall(r"RUN: placedc-opt (.*?)%s", text)).split()
    options = [word for word in words if word not in ("--verify-diagnostics", "--split-input-file")]
    part = re.sub(r"(?m)^\s*//.*\n", "", source.choice(text.split(opt.SEPARATOR))) + "\n"
    return mutated_text(source, part), options if source.random() < 0.8 else ["--pipeline", "--codegen"]


def test_placedc_opt(cases, tmp_path, capsys):
    path, passed = tmp_path / "case.mlir", 0
    for source in cases(300):
        text, options = opt_case(source)
        path.write_text(f"// {' '.join(options)}\n{text}")
        status = opt.main([str(path), *options])
        assert status == ("error: " in capsys.readouterr().err)
        passed += not status
    assert passed > 20
