"""`save_state`, `load_state` and `reset_state`."""

import json
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from placed_models import Model
from test_mpi import JOBS, MPIEXEC, launch

X = np.arange(20, dtype=np.float32).reshape(4, 5)
LINE = {"first.weight": "S0", "second.weight": "S1", "seen": "S0", "last": "S1"}
SQUARE = {"first.weight": "S1,S0", "second.weight": "S0,S0", "second.bias": "P,B", "seen": "P,S0", "last": "B,S0"}


def make(seed, width=7):
    """With a tied weight, an unused one, a folded constant, states in and out of the state_dict, and noise."""

    def forward(self, x):
        self.seen.add_(x.sum(0))
        self.last.copy_(self.last / 2 + x[:2].bfloat16())
        hidden = self.first(x + self.seen).relu() + self.again(x) * self.first.bias.exp()
        return self.second(hidden), torch.rand(6), self.last.float()

    torch.manual_seed(seed)
    layers = {"first": nn.Linear(5, width), "again": nn.Linear(5, width), "second": nn.Linear(width, 3)}
    model = Model(forward, **layers, unused=nn.Parameter(torch.randn(2)), seen=torch.randn(5))
    model.again.weight = model.first.weight
    model.register_buffer("last", torch.randn(2, 5).bfloat16(), persistent=False)
    return model


@pytest.fixture(scope="module")
def line():
    return pc.compile(make(0), X, placement="cpu:0,1,2", sbp=LINE)


@pytest.fixture(scope="module")
def single():
    return pc.compile(make(1), X)


def assert_same_call(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-4)
    np.testing.assert_equal(actual[1:], expected[1:])


@pytest.mark.parametrize("layout", ["square", "stages"])
def test_a_run_continues_under_another_layout(device, layout, line, tmp_path):
    options = {
        "square": {"placement": f"{device}:0,1/2,3", "sbp": SQUARE},
        "stages": {"stages": [f"{device}:1", f"{device}:0"], "stage_of": {"first": 0, "second": 1}},
    }
    with pc.load(line) as old, pc.load(pc.compile(make(2), X, **options[layout])) as new:
        old(X)
        old.save_state(tmp_path)
        assert len(list(tmp_path.glob("*.safetensors"))) == 3
        new.load_state(tmp_path)
        np.testing.assert_equal(new.state_dict(), old.state_dict())
        assert_same_call(new(X), old(X))
        new.save_state(tmp_path)
        expected = new(X)
        old.load_state(tmp_path)
        assert_same_call(old(X), expected)
    assert len({path.name.split(".")[1] for path in tmp_path.glob("*.safetensors")}) == 1


def test_state_alone_leaves_the_weights_and_reset_goes_back_to_the_start(line, single, tmp_path):
    with pc.load(line) as old, pc.load(single) as new:
        start, first = new.state_dict(), new(X)
        old(X)
        old.save_state(tmp_path, weights=False)
        new.load_state(tmp_path)
        np.testing.assert_equal(new.state_dict(), start | {"seen": old.state_dict()["seen"]})
        new.reset_state()
        again = new(X)
    np.testing.assert_equal(again[::2], first[::2])
    assert not np.array_equal(again[1], first[1])


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_narrow_weights_are_saved_in_the_models_dtype(precision, single, tmp_path):
    plans = (pc.compile(make(seed), X, placement="cpu:0,1", sbp=LINE, precision=precision) for seed in (3, 4))
    with pc.load(next(plans)) as old, pc.load(next(plans)) as new, pc.load(single) as wide:
        old.save_state(tmp_path)
        for run in (new, wide):
            run.load_state(tmp_path)
        np.testing.assert_equal(wide.state_dict(), old.state_dict())
        assert_same_call(new(X), old(X))


def edit_index(folder, change):
    index = json.loads((folder / "checkpoint.json").read_text())
    change(index)
    (folder / "checkpoint.json").write_text(json.dumps(index))


def edit_rank(folder, change):
    (path,) = folder.glob("rank-1.*")
    path.write_bytes(change(path.read_bytes()))


FAULTS = {
    "No such file": lambda folder: next(folder.glob("rank-2.*")).unlink(),
    r"cannot read .*rank-1": lambda folder: edit_rank(folder, lambda data: data[:-3]),
    "is damaged": lambda folder: edit_rank(folder, lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "is malformed": lambda folder: (folder / "checkpoint.json").write_text("{"),
    "version 2": lambda folder: edit_index(folder, lambda index: index.update(version=2)),
    "lacks placedc.random": lambda folder: edit_index(
        folder, lambda index: index.update(tensors=[x for x in index["tensors"] if x["name"] != "placedc.random"])
    ),
    "unknown dtype": lambda folder: edit_index(folder, lambda index: index["tensors"][0].update(dtype_name="f4")),
    "impossible layout": lambda folder: edit_index(folder, lambda index: index["tensors"][0].update(sbp="S(9)")),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_checkpoint_changes_nothing(message, line, single, tmp_path):
    with pc.load(line) as old, pc.load(single, seed=1) as new, pc.load(single, seed=1) as untouched:
        old.save_state(tmp_path)
        FAULTS[message](tmp_path)
        with pytest.raises(pc.PlanError, match=message):
            new.load_state(tmp_path)
        np.testing.assert_equal(new(X), untouched(X))


def test_other_shapes_and_unusable_folders_are_refused(single, tmp_path):
    with pc.load(single) as old, pc.load(pc.compile(make(0, width=8), X)) as wider:
        old.save_state(tmp_path)
        with pytest.raises(pc.PlanError, match=r"has .* as .*7.*, and the plan needs .*8"):
            wider.load_state(tmp_path)
        with pytest.raises(pc.PlanError, match="cannot write the checkpoint"):
            old.save_state(tmp_path / "checkpoint.json")
        with pytest.raises(pc.InputError, match="path of a folder"):
            old.save_state(None)


# The limit on a file's size stops a save in mid-write: with an error, or with a signal that kills the process.
INTERRUPTED_SAVE = """
import resource, signal, sys, placedc
run = placedc.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
run.save_state(sys.argv[2])
"""


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
def test_an_interrupted_save_leaves_the_last_checkpoint(action, line, single, tmp_path):
    single.save(tmp_path / "single.plan")
    folder = tmp_path / "checkpoint"
    with pc.load(line) as old, pc.load(single) as new:
        old.save_state(folder)
        job = launch(sys.executable, "-c", INTERRUPTED_SAVE, tmp_path / "single.plan", folder, action)
        if action == "SIG_IGN":
            assert "PlanError: cannot write the checkpoint" in job.stderr
        else:
            assert job.returncode in (-signal.SIGXFSZ, 128 + signal.SIGXFSZ)
        new.load_state(folder)
        assert_same_call(new(X), old(X))
        new.save_state(folder)
    assert len([path for path in folder.rglob("*") if path.is_file()]) == 2


def test_a_job_of_three_processes_continues_from_one_process_and_back(line, single, tmp_path):
    line.save(tmp_path / "three.plan")
    np.save(tmp_path / "x.npy", X)
    with pc.load(single) as run:
        run(X)
        run.save_state(tmp_path / "before")
        run(X)
        expected = run(X)
        job = launch(MPIEXEC, "-n", 3, sys.executable, JOBS / "checkpoints.py", tmp_path)
        assert job.returncode == 0, job.stderr
        run.load_state(tmp_path / "after")
        assert_same_call(run(X), expected)
    assert len(list((tmp_path / "after").glob("*.safetensors"))) == 3
