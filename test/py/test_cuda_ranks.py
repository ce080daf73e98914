"""Several ranks on the stand-in device: on one GPU, on two, beside cpus, and in processes of their own."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from compare import assert_matches, check
from placedc.runtime.transports.cuda.driver import Driver
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.nccl import Nccl
from test_mpi import JOBS, MPIEXEC


def perceptron():
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8)), torch.randn(6, 16)


SPLIT = {"0.weight": "S(0)", "2.weight": "S(1)"}


class Roaming(nn.Module):
    """Its value visits every kind of neighbour: the host and a GPU, of its own rank and of another."""

    def forward(self, ids, x):
        x = x[ids]
        for where, sbp in [("cuda:0,1", "S1"), ("cuda:1,0", "S0"), ("cpu:0,1", "S1"), ("cpu:1", "B"), ("cuda:0", "B")]:
            x = pc.to_global(x, where, sbp).sin() + 1
        return x, pc.to_global(x, "cpu:1", "B") * 2


def test_ranks_on_one_gpu_replay_one_graph_and_leave_nothing_behind(standin):
    model, x = perceptron()
    with pc.load(pc.compile(model, x, placement="cuda:0,1,2", sbp=SPLIT), devices=[1, 1, 1]) as run:
        run(x), run(x)
        standin.calls.clear()
        assert_matches(run(-x), model(-x).detach())
        work = {name: count for name, count in standin.calls.items() if "Ctx" not in name}
        copies = {"cuMemcpyHtoDAsync_v2": 1, "cuMemcpyDtoHAsync_v2": 1}
        assert work == {"cuGraphLaunch": 1, "cuStreamSynchronize": 1, **copies}
        assert standin.driver.retained == [0, 1]
    assert not (standin.driver.objects or standin.driver.blocks or any(standin.driver.retained))


class Deep(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).sin()
        return x


def host_calls(standin, layers):
    """Of one later call on two GPUs."""
    model, splits = Deep(layers), {f"*.{name}": sbp for name, sbp in SPLIT.items()}
    with pc.load(pc.compile(model, torch.randn(6, 8), placement="cuda:0,1", sbp=splits)) as run:
        for x in torch.randn(5, 6, 8):
            standin.calls.clear()
            assert_matches(run(x), model(x).detach())
        return standin.calls.copy()


def test_the_host_s_work_for_two_gpus_does_not_grow_with_the_layers(standin):
    calls = host_calls(standin, 1)
    assert calls == host_calls(standin, 3) and calls["cuGraphLaunch"] == 1


def test_what_the_driver_refuses_to_capture_is_issued(standin):
    standin.driver.refuses = {"peer copies"}
    calls = host_calls(standin, 1)
    assert calls["cuGraphLaunch"] > 1 and calls["cuMemcpyDtoDAsync_v2"] and not calls["cuLaunchKernelEx"]
    standin.driver.refuses = {"graphs"}
    calls = host_calls(standin, 1)
    assert calls["cuLaunchKernelEx"] and not (calls["cuGraphLaunch"] or calls["cuStreamBeginCapture_v2"])


@pytest.mark.parametrize("devices", [[0, 0], [0, 1]])
def test_one_plan_on_cpus_and_gpus(standin, devices):
    inputs = torch.tensor([4, 0, 2, 2, 1]), torch.randn(6, 7)
    with pc.load(pc.compile(Roaming(), inputs), devices=devices) as run:
        for scale in (1, 2, 3):
            assert_matches(run(inputs[0], inputs[1] * scale), Roaming()(inputs[0], inputs[1] * scale))
            with pytest.raises(pc.InputError, match="ind"):
                run(inputs[0] + 2, inputs[1])
        on_gpu, on_host = run(*(standin.arrays.asarray(x.numpy()) for x in inputs))
        assert_matches([on_gpu.memory, on_host], Roaming()(*inputs))


def test_a_pipeline_with_microbatches_over_a_cpu_and_two_gpus(standin):
    model, x = perceptron()
    check(model, [x], stages=["cuda:0", "cpu:0", "cuda:1"], stage_of={"0": 0, "1": 1, "2": 2}, microbatches=3)


class Regrouping(nn.Module):
    """An all-to-all and two all-gathers. On three ranks, the pieces of the second are uneven."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def forward(self, x):
        by_columns = pc.to_global(x.sin(), self.where, "S1").cos()
        return pc.to_global(x * 2, self.where, "B"), pc.to_global(by_columns, self.where, "B")


def compile_regrouping(where, **options):
    return pc.compile(Regrouping(where), torch.empty(6, 16), placement=where, sbp={"x": "S0"}, **options)


ANY_ROWS = {"x": {0: torch.export.Dim("rows", max=4096)}}


def test_pieces_follow_the_sizes_of_a_call_in_buckets(standin):
    with pc.load(compile_regrouping("cuda:0,1", dynamic_shapes=ANY_ROWS)) as run:
        for rows in (5, 8, 1, 7, 40, 6, 33):
            x, standin.driver.copied = torch.randn(rows, 16), 0
            assert_matches(run(x), Regrouping("cuda:0,1")(x))
            assert standin.driver.copied <= 20 * x.nbytes
    assert (standin.calls["cuGraphInstantiateWithFlags"], standin.calls["cuGraphLaunch"]) == (3, 6)


def run_job(count, name, folder):
    command = [MPIEXEC, "-n", str(count), sys.executable, JOBS / name, folder]
    environment = {**os.environ, "PYTHONPATH": str(JOBS.parent)}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    assert (finished.returncode, finished.stdout.count("done")) == (0, count), finished.stderr


def test_processes_use_nccl_between_gpus_and_mpi_otherwise(standin, tmp_path):
    inputs = torch.tensor([4, 0, 2, 2, 1]), torch.randn(6, 7)
    pc.compile(Roaming(), inputs).save(tmp_path / "roaming.plan")
    np.savez(tmp_path / "values.npz", *inputs, *Roaming()(*inputs))
    run_job(2, "gpus.py", tmp_path)


def test_processes_use_collectives_inside_one_graph(standin, tmp_path):
    compile_regrouping("cuda:0,1,2").save(tmp_path / "fixed.plan")
    compile_regrouping("cuda:0,1,2", dynamic_shapes=ANY_ROWS).save(tmp_path / "sized.plan")
    compile_regrouping("cuda:2,1").save(tmp_path / "two.plan")
    run_job(3, "gpu_collectives.py", tmp_path)


def test_nccl_is_watched_while_it_blocks_and_asked_for_its_errors(standin):
    def wait_until(is_done):
        if not any(is_done() for _ in range(patience)):
            raise pc.RankError("rank 1 stalled")

    gpu, patience = Gpu(Driver(), 0), 10_000
    nccl = Nccl(gpu, (0, 1), 0, wait_until)
    nccl.join({(0,): nccl.invitation((0,))})
    patience, peer = 3, threading.Event()
    with pytest.raises(pc.RankError, match="rank 1 stalled"):
        nccl.watched(peer.wait)
    peer.set()
    standin.nccl.error = 6
    with pytest.raises(pc.RankError, match=r"a transfer by NCCL failed.*status 6"):
        nccl.wait_until(lambda: True)
    nccl.close()
    assert (standin.calls["ncclCommAbort"], standin.calls["ncclCommDestroy"]) == (1, 0)
