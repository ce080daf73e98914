"""Plans under mpiexec. The scripts in mpi_jobs/ are what the processes run; they import no torch."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from placedc.plan.exchanges import Exchange, inbox_offsets

JOBS, PROGRAMS = Path(__file__).with_name("mpi_jobs"), Path(sys.executable).parent
MPIEXEC = shutil.which("mpiexec", path=f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}")
ALL = "cpu:0,1,2"


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 40)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(40, 4, 100, 0.0, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(40, 7)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, ids):
        return (self.head(self.layers(self.embedding(ids))).softmax(-1),)


class Relay(nn.Module):
    """Rank 0 has the input and rank 2 the output. Each piece of the batch goes through all ranks in turn."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))

    def forward(self, x):
        pieces = []
        for piece in x.split(200):
            for rank, layer in enumerate(self.layers):
                piece = layer(pc.to_global(piece, f"cpu:{rank}", "B")).tanh()
            pieces.append(piece)
        return (torch.cat(pieces),)


class Layouts(nn.Module):
    """Outputs of every kind: split, partial, on some ranks, with an empty shard, and folded by several ranks."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(7, 5))

    def forward(self, x, y):
        moved = (pc.to_global(x * 2, where, sbp) for where, sbp in [(ALL, "S0"), (ALL, "S1"), ("cpu:2,1", "S0")])
        small = pc.to_global(y + 1, ALL, "S0"), pc.to_global(y.sum(), "cpu:1", "B")
        return *moved, *small, pc.to_global(x.sum(0), ALL, "P"), self.weight.square().sum(0) + y[0]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(8.0))

    def forward(self, x):
        self.total.add_(x)
        x.mul_(2)
        return self.total + torch.rand(8), pc.to_global(torch.rand(4), ALL, "B")


class Shrinker(nn.Module):
    """A loop whose test needs every rank, then a size from data."""

    def forward(self, x):
        (x,) = torch.while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))
        return pc.to_global(x, ALL, "B"), x[x[:, 0] > 0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """For each model a plan, its inputs, and what eager PyTorch gives for them."""
    folder = tmp_path_factory.mktemp("plans")
    torch.manual_seed(0)
    megatron = {"*linear1.weight": "S0", "*linear2.weight": "S1", "*in_proj_weight": "S0", "head.weight": "S0"}
    stage_of = {"embedding": 0, "layers.0": 0, "layers.1": 1, "head": 1}
    pipeline = {"stages": ["cpu:0", "cpu:1,2"], "stage_of": stage_of, "microbatches": 3}
    pipeline["sbp"] = {"layers.1.linear1.weight": "S0", "layers.1.linear2.weight": "S1"}
    for name, model, inputs, options in [
        ("transformer", Transformer(), {"ids": torch.randint(11, (5, 9))}, {"placement": ALL, "sbp": megatron}),
        ("pipeline", Transformer(), {"ids": torch.randint(11, (7, 9))}, pipeline),
        ("relay", Relay(), {"x": torch.randn(900, 256)}, {}),
        (
            "layouts",
            Layouts(),
            {"x": torch.randn(100, 120), "y": torch.randn(2)},
            {"placement": ALL, "sbp": {"x": "S0", "weight": "S0"}},
        ),
        ("counter", Counter(), {"x": torch.randn(8)}, {"placement": ALL, "sbp": {"x": "S0", "total": "S0"}}),
        (
            "pair",
            nn.Linear(300, 200),
            {"input": torch.randn(400, 300)},
            {"placement": "cpu:0,1", "sbp": {"weight": "S1"}},
        ),
    ]:
        pc.compile(model.eval(), tuple(inputs.values()), **options).save(folder / f"{name}.plan")
        np.savez(folder / f"{name}.inputs.npz", **inputs)
        with torch.no_grad():
            outputs = model(*inputs.values())
        np.savez(folder / f"{name}.outputs.npz", *(outputs if isinstance(outputs, tuple) else [outputs]))
    rows = [{0: torch.export.Dim("rows", min=1, max=100_000)}]
    plan = pc.compile(Shrinker(), (torch.ones(5, 8),), dynamic_shapes=rows, placement=ALL, sbp={"x": "S0"})
    plan.save(folder / "shrinker.plan")
    return folder


def launch(*command, env=None):
    """A job that hangs fails the test: `timeout` ends mpiexec, which ends its processes."""
    job = subprocess.run(["timeout", "60", *map(str, command)], capture_output=True, text=True, env=env)
    assert job.returncode != 124, job.stdout + job.stderr
    return job


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def run_command(folder, output):
    return [PROGRAMS / "placedc", "run", folder / "pair.plan", folder / "pair.inputs.npz", "-o", output, "--mpi"]


def assert_pair_output(folder, output):
    (actual,), (expected,) = (np.load(path).values() for path in (output, folder / "pair.outputs.npz"))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_calls(folder):
    job = launch(MPIEXEC, "-n", 3, sys.executable, "-m", "mpi4py", JOBS / "calls.py", folder)
    assert job.returncode == 0 and job.stdout.count("passed") == 3, job.stdout + job.stderr


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("killed", None),  # mpiexec ends the others before they can tell, so its crash reporter names it
        ("raises-before-barrier", None),  # the others are not in the runtime
        ("raises", "rank 1 raised ValueError: no such data set"),
        ("raises-outside-with", "rank 1 raised ValueError: no such data set"),
        ("interrupted", "rank 1 raised KeyboardInterrupt"),
        ("exits", "rank 1 closed the runner"),
        ("sleeps", "rank 1 stalled or died"),
        ("stopped", "rank 1 stalled or died"),
        ("never-loads", "rank 1 stalled or died"),
        ("killed-in-a-stream", None),
        ("raises-in-a-stream", "rank 1 raised ValueError: no such data set"),
        ("interrupted-in-a-stream", "rank 1 raised KeyboardInterrupt"),
        ("exits-in-a-stream", "rank 1 closed the runner"),
        ("stopped-in-a-stream", "rank 1 stalled or died"),
    ],
)
def test_a_failed_rank_ends_the_job(folder, fault, verdict):
    job = launch(MPIEXEC, "-n", 3, sys.executable, JOBS / "faults.py", folder, fault)
    processes = re.findall(r"process (\d+)", job.stdout)
    assert job.returncode != 0 and len(processes) == 3
    for rank in (0, 2) if verdict else ():
        assert f"rank {rank} saw: {verdict}" in job.stdout, job.stdout + job.stderr
    dead = re.findall(r"error: rank (\d) \(process \d+ on .*\) died", job.stderr)
    assert dead == (["1"] if fault.startswith("killed") else []), job.stderr
    for _ in range(100):  # a killed process takes a moment to go
        if any(map(is_running, processes)):
            time.sleep(0.1)
    assert not any(map(is_running, processes))


def test_the_command(folder, tmp_path):
    job = launch(MPIEXEC, "-n", 2, *run_command(folder, tmp_path / "out.npz"))
    assert job.returncode == 0, job.stderr
    assert_pair_output(folder, tmp_path / "out.npz")
    for count, output, message in [(3, "more.npz", "is for 2 processes"), (2, "absent/out.npz", "rank 0 raised")]:
        job = launch(MPIEXEC, "-n", count, *run_command(folder, tmp_path / output))
        assert job.returncode != 0 and message in job.stderr and "Traceback" not in job.stderr, job.stderr


def test_two_network_namespaces(folder, tmp_path):
    unshare = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    if launch(*unshare, "sh", "-c", "ip link add type veth && mount -t sysfs sysfs /sys").returncode:
        pytest.skip("needs the right to make network namespaces")
    job = launch(*unshare, "bash", JOBS / "two_hosts.sh", MPIEXEC, *run_command(folder, tmp_path / "out.npz"))
    assert job.returncode == 0, job.stdout + job.stderr
    assert_pair_output(folder, tmp_path / "out.npz")
    # At least the half of the result that one rank lacks has crossed the link.
    assert int(re.search(r"received (\d+)", job.stdout)[1]) > 400 * 200 * 4 / 2


@pytest.mark.long
def test_a_piece_of_more_than_two_gibibytes(tmp_path):
    class Move(nn.Module):
        def forward(self, x):
            moved = pc.to_global(x, "cpu:1", "B")
            return moved[::1_000_003], moved[-1], moved.sum()

    size = 2**28 + 1000
    plan = pc.compile(Move(), (torch.empty(size, dtype=torch.int64),), sbp={"x": "B"})
    assert max(boxing.bytes for boxing in plan.boxings) > 2**31
    plan.save(tmp_path / "large.plan")
    job = launch(MPIEXEC, "-n", 2, sys.executable, "-m", "mpi4py", JOBS / "large.py", tmp_path / "large.plan", size)
    assert job.returncode == 0, job.stdout + job.stderr


def test_receive_buffers_are_reused_but_not_while_they_are_read():
    exchanges = [Exchange(n, 2 * n, False, [], [4096], 2 * n + 1, [2 * n + 1 if n else 199]) for n in range(100)]
    offsets = [offset for (offset,) in inbox_offsets(exchanges).values()]
    # One for the first piece, which is read to the end; one that is being read; one that is being filled.
    assert set(offsets) == {0, 4096, 8192} and offsets[0] not in offsets[1:]
    assert all(offsets[number] != offsets[number + 1] for number in range(99))


def test_peak_bytes_count_the_receive_buffers():
    class Move(nn.Module):
        def forward(self, x):
            return pc.to_global(x, "cpu:1", "B").sum()

    x = torch.empty(1000, 1000)
    assert x.nbytes <= pc.compile(Move(), (x,), sbp={"x": "B"}).peak_bytes[1] < 1.1 * x.nbytes


def test_bad_options(folder):
    for timeout in (0, float("nan"), "soon"):
        with pytest.raises(pc.InputError, match="`timeout` must be"):
            pc.load(folder / "pair.plan", timeout=timeout)
