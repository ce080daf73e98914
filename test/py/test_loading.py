"""What a loaded plan takes from its files and its machine, and what it says of paths and arguments that are wrong."""

import gc
import mmap
import os
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import placedc as pc
from compare import Function
from placedc.plan import blob_file, checkpoint_file, cpu_features, huge_pages
from placedc.runtime import capacity

IDS = np.array([3, 0, 4])


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 300), nn.Linear(300, 200)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return self.head(self.table(ids)).cumsum(0)


@pytest.fixture(scope="module")
def plan():
    return pc.compile(Lookup(), (IDS,), placement="cpu:0,1", sbp={"head.weight": "S1"})


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "model.plan")
    return tmp_path / "model.plan"


def spoil(path):
    path.write_bytes(b"\xff" * path.stat().st_size)
    yield
    path.write_bytes(b"")
    yield


def test_nothing_done_to_its_files_reaches_a_runner_or_an_opened_plan(plan, path, tmp_path):
    with pc.load(plan) as run:
        expected, weights = run(IDS), run.state_dict()
        safetensors.numpy.save_file(weights, tmp_path / "weights.safetensors")
        run.save_state(tmp_path / "checkpoint")
    opened, runners = pc.Plan.open(path), [pc.load(path), pc.load(path, weights=tmp_path / "weights.safetensors")]
    runners.append(pc.load(path))
    runners[-1].load_state(tmp_path / "checkpoint")
    for _ in zip(*map(spoil, [path, *tmp_path.rglob("*.safetensors")]), strict=True):
        for run in (*runners, pc.load(opened)):
            np.testing.assert_equal(run(IDS), expected)
            np.testing.assert_equal(run.state_dict()["head.weight"], weights["head.weight"])


def test_a_plan_is_read_once_by_several_threads_or_else_mapped(plan, path, monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(count := preadv(*arguments)) or count)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(blob_file, "SHARE_BYTES", 1000)
    monkeypatch.setattr(blob_file, "CHUNK_BYTES", 7000)
    np.testing.assert_equal(pc.Plan.open(path).stored, plan.stored)
    assert sum(counts) == path.stat().st_size - 32
    mapped = pc.Plan.open(path, mmap=True)
    np.testing.assert_equal(mapped.stored, plan.stored)
    assert str(path) in Path("/proc/self/maps").read_text()
    del mapped
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    for is_mapped in (False, True):
        with pytest.raises(pc.PlanError, match="is damaged"):
            pc.Plan.open(path, mmap=is_mapped)


def test_huge_pages_that_are_slow_come_after_the_start(tmp_path, monkeypatch):
    plan = pc.compile(nn.Embedding(1100, 1000), (IDS,))
    plan.save(tmp_path / "large.plan")
    advice, advise, before = [], huge_pages._advise, set(threading.enumerate())
    monkeypatch.setattr(huge_pages, "_advise", lambda *given: advice.append(given[-1]) or advise(*given))
    for name, value in {"SLOW_SECONDS": -1, "LEAST_BYTES": 4 << 20, "DELAY_SECONDS": 0.1}.items():
        monkeypatch.setattr(huge_pages, name, value)
    opened = pc.Plan.open(tmp_path / "large.plan")
    for thread in set(threading.enumerate()) - before:
        thread.join()
    assert advice[0] == mmap.MADV_NOHUGEPAGE and advice[-3:] == [mmap.MADV_HUGEPAGE, *[huge_pages.MADV_COLLAPSE] * 2]
    np.testing.assert_equal(opened.stored, plan.stored)


def test_a_plan_names_no_folder_of_its_authors(path, tmp_path):
    pc.compile(Lookup(), (IDS,), placement="cuda:0,1", sbp={"ids": "S0"}, gpu="sm_80").save(tmp_path / "cuda.plan")
    for data in (path.read_bytes(), (tmp_path / "cuda.plan").read_bytes()):
        assert b"test_loading.py:" in data
        for folder in (Path(__file__).parents[2], Path(pc.__file__).parent, sys.prefix, tempfile.gettempdir()):
            assert f"{folder}/".encode() not in data


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpuacct,cpu:/a", {"cpu/a/cpu.cfs_quota_us": "200000", "cpu/a/cpu.cfs_period_us": "50000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_cpu_quota_counts(membership, files, cores, tmp_path, monkeypatch):
    for name, text in {"own": f"2:cpuset:/other\n{membership}", **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(capacity, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(capacity, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert capacity.available_cores() == cores


def test_the_default_threads_honour_omp_num_threads(monkeypatch, tmp_path):
    plan = pc.compile(nn.Linear(512, 512), (torch.ones(512, 512),))
    monkeypatch.setattr(capacity, "MEMBERSHIPS", tmp_path / "none")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    for setting, threads, expected in [("1", None, 1), ("3,2", None, 3), ("1", 2, 2), ("9", None, 4), ("x", None, 4)]:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
        before = set(os.listdir("/proc/self/task"))
        with pc.load(plan, threads=threads):
            assert len(set(os.listdir("/proc/self/task")) - before) == expected - 1


def test_wrong_paths_and_types_are_explained(plan, path, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    never = [None, 3, 1.5, b"a", ["a"], nn.ReLU(), "", "a\0b", "\ud800", "x" * 5000, path / "inside", tmp_path / "loop"]
    unreadable = [tmp_path / "absent", tmp_path, Path(__file__)]
    with pc.load(plan) as run:
        for action, wrong in [
            (pc.load, [*never, *unreadable, tmp_path / "pipe"]),
            (pc.Plan.open, [*never, *unreadable]),
            (plan.save, [*never[:-1], tmp_path, tmp_path / "absent" / "a.plan"]),
            (plan.save_layout, [*never[:-1], tmp_path]),
            (lambda x: plan.save(path, weights=x), ["weights.safetensors", {}]),
            (lambda x: pc.load(plan, weights=x), [*never[1:], *unreadable]),
            (run.load_state_dict, [*never, *unreadable]),
            (run.save_state, [*never, path]),
            (lambda x: run.save_state(tmp_path / "state", x), ["yes", {}]),
            (run.load_state, [*never, *unreadable, tmp_path / "pipe"]),
        ]:
            for given in wrong:
                with pytest.raises(pc.PlacedError):
                    action(given)
        weights = run.state_dict()
        for wrong in (None, "text", [[1], [1, 2]], torch.ones(200, device="meta"), torch.ones(200).to_sparse()):
            with pytest.raises(pc.PlanError, match=r"head\.bias"):
                run.load_state_dict(weights | {"head.bias": wrong})
    with pytest.raises(pc.PlanError, match=r"absent.*No such file or directory\. Check the path"):
        pc.load(tmp_path / "absent")


def test_saving_and_loading_are_linear_in_the_number_of_tensors(tmp_path):
    class Many(nn.Module):
        def __init__(self, tensors):
            super().__init__()
            self.tensors = nn.ParameterList(tensors)

        def forward(self, x):
            return x + self.tensors[0]

    def lines_run(count):
        lines, before = [0], sys.gettrace()

        def trace(frame, event, argument):
            lines[0] += 1
            return trace

        with pc.load(pc.compile(Many(torch.ones(2) for _ in range(count)), (torch.ones(2),))) as run:
            run.save_state(tmp_path)
            with pytest.MonkeyPatch.context() as patch:
                opens, kind = [], checkpoint_file.SafetensorsFile
                patch.setattr(checkpoint_file, "SafetensorsFile", lambda *given: opens.append(given) or kind(*given))
                sys.settrace(trace)
                run.save_state(tmp_path), run.load_state(tmp_path), run.load_state_dict(run.state_dict())
                sys.settrace(before)
        assert len(opens) == 1
        return lines[0]

    assert lines_run(200) < 10 * lines_run(20)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_save_holds_no_lock(plan, tmp_path, monkeypatch):
    statuses, save_file = [], safetensors.numpy.save_file

    def fork_and_save(*arguments):
        if not (child := os.fork()):
            os._exit(any(fd.resolve() == tmp_path for fd in Path("/proc/self/fd").iterdir()))
        assert any(fd.resolve() == tmp_path for fd in Path("/proc/self/fd").iterdir())
        statuses.append(os.waitpid(child, 0)[1])
        save_file(*arguments)

    monkeypatch.setattr(safetensors.numpy, "save_file", fork_and_save)
    with pc.load(plan) as run:
        run.save_state(tmp_path)
    assert statuses == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_drops_its_parents_runner_gets_its_own_plans_code(plan):
    run, other = pc.load(plan), pc.compile(Function(lambda ids: ids * 2), (IDS,))
    if not (child := os.fork()):
        try:
            del run
            gc.collect()
            os._exit(not np.array_equal(pc.load(other)(IDS), IDS * 2))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    run.close()


@pytest.mark.skipif(cpu_features.host_architecture() != "x86_64", reason="CPUID is x86's")
def test_cpu_features_come_from_cpuid(plan, monkeypatch):
    listed = {flag.replace("_", "") for flag in Path("/proc/cpuinfo").read_text().split()}
    known = cpu_features.FEATURES["x86_64"]
    assert cpu_features.host_features() == tuple(name for name in known if name.replace(".", "") in listed)
    # As if the system did not save the registers that it needs.
    monkeypatch.setitem(known, "ssse3", known["ssse3"]._replace(states=1 << 31))
    with pytest.raises(pc.PlanError, match="lacks: ssse3"):
        pc.load(plan)
