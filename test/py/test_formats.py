"""Stored files of every version keep working. scripts/write_samples.py writes them; docs/plan-format.md says when."""

import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

import placedc as pc
from placedc.cli.main import main
from placedc.plan import checkpoint_file
from placedc.plan import file as plan_file
from placedc.plan.cpu_features import host_architecture
from test_mpi import JOBS, MPIEXEC, launch

SAMPLES = Path(__file__).parents[1] / "samples"
PLANS = [SAMPLES / f"version-{number + 1}.plan" for number in range(plan_file.VERSION)]
CHECKPOINTS = [SAMPLES / f"version-{number + 1}.checkpoint" for number in range(checkpoint_file.VERSION)]
runs_samples = pytest.mark.skipif(host_architecture() != "x86_64", reason="the samples hold x86-64 code")


@runs_samples
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("plan", "checkpoint"), [*((x, CHECKPOINTS[-1]) for x in PLANS), *((PLANS[-1], x) for x in CHECKPOINTS[:-1])]
)
def test_stored_files_give_what_pytorch_gave(plan, checkpoint, processes):
    job = launch(MPIEXEC, "-n", processes, sys.executable, "-m", "mpi4py", JOBS / "samples.py", plan, checkpoint)
    assert job.returncode == 0 and job.stdout.count("out of range") == processes, job.stdout + job.stderr


def test_the_newest_sample_has_the_fields_that_plans_have_now(tmp_path):
    """An older reader would ignore a new field, so a new field needs a new version."""
    pc.Plan.open(PLANS[-1]).save(tmp_path / "again.plan")
    assert (tmp_path / "again.plan").read_bytes() == PLANS[-1].read_bytes()
    index = (CHECKPOINTS[-1] / checkpoint_file.INDEX).read_bytes()
    assert msgspec.json.encode(checkpoint_file.Folder(CHECKPOINTS[-1]).read_index()) == index


def test_newer_versions_are_refused_before_anything_else_is_read(tmp_path):
    newer = plan_file.VERSION + 1
    (tmp_path / "new.plan").write_bytes(plan_file.MAGIC + newer.to_bytes(8, "little") + b"\xff" * 16)
    with pytest.raises(pc.PlanError, match=f"format version {newer}, .* upgrade placedc"):
        pc.load(tmp_path / "new.plan")
    newer = checkpoint_file.VERSION + 1
    (tmp_path / checkpoint_file.INDEX).write_text(f'{{"version": {newer}, "tensors": "elsewhere"}}')
    with pytest.raises(pc.PlanError, match=f"checkpoint version {newer}, .* upgrade placedc"):
        checkpoint_file.Folder(tmp_path).read_index()


def test_explain_runs_none_of_a_plans_code(tmp_path, monkeypatch, capsys):
    """This plan's code leaves a file behind as soon as it is loaded."""
    monkeypatch.chdir(tmp_path)
    source = b'#include <fcntl.h>\n__attribute__((constructor)) static void mark(void) { creat("ran", 0600); }'
    subprocess.run([shutil.which("cc"), "-shared", "-fPIC", "-xc", "-", "-o", "mark.so"], input=source, check=True)
    plan = pc.Plan.open(PLANS[-1])
    plan.code = Path("mark.so").read_bytes()
    plan.manifest.cpu.architecture, plan.manifest.cpu.features = host_architecture(), []
    plan.manifest.entries[0].name = "\x1b[2Jmain"
    plan.save("marked.plan")
    assert main(["explain", "marked.plan", "--save-layout", "layout.toml"]) == 0
    assert main(["explain", "marked.plan", "--html", "page.html"]) == 0
    assert "Entry ?[2Jmain" in capsys.readouterr().out and not Path("ran").exists()
    with pytest.raises(pc.PlanError, match="cannot load the plan's code"):
        pc.load("marked.plan")
    assert Path("ran").exists()
