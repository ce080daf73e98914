"""The `placedc` command, from a .pt2 file to outputs."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

from compare import assert_matches
from placedc.cli.main import main


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(6, 10), torch.nn.Linear(10, 3)

    def forward(self, features, shift):
        return {"scores": self.down(self.up(features).relu()) + shift}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("cli"), Model().requires_grad_(False)
    inputs = {"features": torch.randn(5, 6), "shift": torch.randn(3)}
    for name, each in (("model", model), ("other", Model())):
        torch.export.save(torch.export.export(each, tuple(inputs.values())), folder / f"{name}.pt2")
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    np.savez(folder / "named.npz", **arrays)
    np.savez_compressed(folder / "unnamed.npz", *arrays.values())
    np.savez(folder / "misspelt.npz", feature=arrays["features"], shift=arrays["shift"])
    np.savez(folder / "short.npz", features=arrays["features"][:2], shift=arrays["shift"])
    safetensors.numpy.save_file(arrays, folder / "named.safetensors")
    (folder / "text.npz").write_text("1,2,3")
    options = [
        "--placement",
        "CPU: 0, 1",
        "--sbp",
        "up.weight=S(0)",
        "--sbp",
        "down.weight = s1",
        "--dump-ir",
        f"{folder}/ir",
    ]
    assert main(["compile", f"{folder}/model.pt2", "-o", f"{folder}/model.plan", *options]) == 0
    return folder, model(**inputs)["scores"]


@pytest.fixture(autouse=True)
def in_folder(saved, monkeypatch):
    monkeypatch.chdir(saved[0])


@pytest.mark.parametrize("inputs", ["named.npz", "unnamed.npz", "named.safetensors"])
def test_run(saved, inputs, tmp_path):
    assert main(["run", "model.plan", inputs, "-o", f"{tmp_path}/out.npz"]) == 0
    assert_matches(np.load(tmp_path / "out.npz")["scores"], saved[1])


def test_verify_reports_what_a_precision_costs(capsys):
    assert main(["compile", "model.pt2", "-o", "int8.plan", "--precision", "int8"]) == 0
    assert main(["verify", "model.pt2", "int8.plan"]) == 0
    assert 0 < float(re.search(r"int8 costs: an RMS error of (\S+)%", capsys.readouterr().out)[1]) < 1
    assert main(["verify", "other.pt2", "int8.plan"]) == 1


def test_verify_tells_the_right_model_from_another(capsys):
    assert main(["verify", "model.pt2", "model.plan"]) == 0
    assert main(["verify", "model.pt2", "model.plan", "named.npz"]) == 0
    assert capsys.readouterr().out.count("scores: ok") == 2
    assert main(["verify", "other.pt2", "model.plan"]) == 1
    assert "scores: MISMATCH" in capsys.readouterr().out


def test_explain_shows_layouts_and_boxing(capsys):
    assert main(["explain", "model.plan"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "1 x up.bias float32[10] cpu:0,1 [S(0)]" in lines
    assert any(line.startswith("1 x all-reduce float32[5, 3] P(sum) -> B 120 B") for line in lines)


def test_bench_profiles_and_traces_every_kernel_of_every_rank(capsys, tmp_path):
    assert main(["bench", "model.plan", "--seconds", "0.01", "--trace", f"{tmp_path}/trace.json"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("main: median ") and "cpu:1: busy " in printed
    assert re.search(r"2 +\d+% +matmul +test_cli.py:\d+ +up\n", printed)
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    for rank in (0, 1):
        mine = [event for event in events if event["pid"] == rank]
        assert [event["name"] for event in mine[:2]] == ["up", "down"]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(mine))


def test_the_ir_is_dumped_after_every_pass(saved):
    names = [path.stem.partition("-")[2] for path in sorted((saved[0] / "ir").iterdir())]
    assert names[0] == "import" and names[-1] == "codegen" and {"infer-sbp", "partition", "fuse"} < set(names)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile absent.pt2 -o x.plan", "absent.pt2"),
        ("compile named.npz -o x.plan", "named.npz"),
        ("compile model.pt2 -o model.pt2", "would overwrite an input"),
        ("compile model.pt2 -o nowhere/x.plan", "no such folder"),
        ("compile model.pt2 -o x.plan --placement cpu:0,0", "each rank once"),
        ("compile model.pt2 -o x.plan --sbp up.weight", "GLOB=SBP"),
        ("compile model.pt2 -o x.plan --sbp up.wieght=S0", "up.wieght"),
        ("compile model.pt2 -o x.plan --sbp up.weight=S2", "no dimension 2"),
        (
            "compile model.pt2 -o x.plan --placement cpu:0,1/2,3 --sbp up.weight=S0",
            "up.weight: cpu:0,1/2,3 needs one SBP for each",
        ),
        ("run model.pt2 named.npz", "not a placedc plan"),
        ("run model.plan absent.npz", "cannot read absent.npz"),
        ("run model.plan text.npz", "text.npz is damaged, or is not"),
        ("run model.plan misspelt.npz", "Did you mean `features`?"),
        ("run model.plan short.npz", "`features` has the wrong shape"),
        ("run model.plan named.npz --entry other", "no entry 'other'"),
        ("run model.plan named.npz --weights named.npz", "it is a zip file"),
        (f"run model.plan named.npz -o {'long' * 80}", "File name too long"),
        ("bench model.plan --threads 0", "`threads` must be"),
    ],
)
def test_a_mistake_prints_one_message(command, message, capsys):
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("placedc: error: ") and message in error


def test_running_a_plan_imports_no_compiler():
    command = [sys.executable, "-X", "importtime", "-m", "placedc", "run", "model.plan", "named.npz"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "scores: float32[5, 3]" in finished.stdout
    assert not {"torch", "mlir"} & {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
