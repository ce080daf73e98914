"""`placedc doctor`, and what an install of the runtime alone can do. scripts/check_install.py makes real installs."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import placedc as pc
from placedc.cli.main import main

ROOT = Path(__file__).parents[2]
COMPILER = ["torch", "mlir", "llvm", "scipy", "tqdm", "transformers", "mpi4py"]


def without_the_compiler(statement, *arguments):
    program = f"import sys; sys.modules.update(dict.fromkeys({COMPILER})); from placedc.cli.main import *; {statement}"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=False)


def test_the_runtime_requirements_are_the_projects_own():
    listed = [line for line in (ROOT / "requirements-runtime.txt").read_text().splitlines() if line[0] != "#"]
    assert set(listed) < set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_the_runtime_alone_runs_a_plan(tmp_path):
    model, x = torch.nn.Linear(4, 2).requires_grad_(False), torch.randn(3, 4)
    pc.compile(model, (x,)).save(tmp_path / "a.plan")
    np.save(tmp_path / "x.npy", x.numpy())
    done = without_the_compiler(
        "exit(main())", "run", tmp_path / "a.plan", tmp_path / "x.npy", "-o", tmp_path / "y.npz"
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["output"], model(x), atol=1e-6)


@pytest.mark.parametrize(
    ("entry", "arguments"), [("main", "compile a.pt2 -o a.plan"), ("main", "calibrate -o a.toml"), ("opt", "a.mlir")]
)
def test_the_runtime_alone_says_what_compiling_lacks(entry, arguments):
    done = without_the_compiler(f"exit({entry}())", *arguments.split())
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "`placedc doctor`" in done.stderr


def test_the_doctor_says_what_is_missing_and_how_to_get_it():
    done = without_the_compiler("exit(main())", "doctor")
    assert done.returncode == 0
    for text in ("run-cpu: ready", "compile-cpu: not ready", "pip install 'torch>=", "pip install mpich"):
        assert text in done.stdout


def test_the_doctor_fails_only_for_a_named_job_that_is_not_ready(standin, monkeypatch, capsys):
    assert main(["doctor", "compile-cpu", "compile-cuda", "run-cuda", "run-text"]) == 0
    assert "2 found" in capsys.readouterr().out
    monkeypatch.setenv("PATH", "")
    assert main(["doctor", "compile-cpu"]) == 1
    assert "install gcc or binutils" in capsys.readouterr().out
    assert main(["doctor", "tpu"]) == 1
    assert "choose from run-cpu" in capsys.readouterr().err
