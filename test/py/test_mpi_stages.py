"""The pipelines of test_stages.py and test_streams.py, with a process for each rank."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import placedc as pc
from test_mpi import JOBS, MPIEXEC, launch
from test_stages import GPT2_ON_EIGHT_RANKS, SixOps, in_turn, mlp, small_gpt2, small_resnet
from test_streams import Chain


def on_two_ranks():
    four = [torch.randn(7, 5) for _ in range(4)]
    two = {"stages": ["cpu:0", "cpu:1"]}
    yield "two-by-two", mlp(*[128] * 5), [torch.randn(128, 128)], two | {"stage_of": {"[01]": 0, "[23]": 1}}
    for cut in range(7):
        yield f"cut-{cut}", SixOps(), four, two | {"stage_of": in_turn(lambda n, cut=cut: int(n >= cut))}
    for batch in (7, 2):
        yield f"batch-{batch}", mlp(6, 9, 4), [torch.randn(batch, 6)], two | {"microbatches": 3}
    yield "resnet", small_resnet(), [torch.randn(2, 3, 32, 32)], {"stages": ["cpu:0"]}


def on_four_ranks():
    ranks = [f"cpu:{rank}" for rank in range(4)]
    dealt = {"stages": ranks[:3], "stage_of": in_turn(lambda n: n % 3), "microbatches": 3}
    yield "dealt", SixOps(), [torch.randn(7, 5) for _ in range(4)], dealt
    stage_of = {"table": 0, **{f"layers.{i}": i + 1 for i in range(3)}}
    yield "chain", Chain(), [torch.randint(50, (400,))], {"stages": ranks, "stage_of": stage_of, "microbatches": 2}


def on_eight_ranks():
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = small_gpt2()

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits

    inputs = [torch.randint(101, (8, 9)), (torch.arange(9) < torch.arange(2, 10)[:, None]).long()]
    yield "gpt2", Logits(), inputs, GPT2_ON_EIGHT_RANKS
    model = mlp(6, 8, 8, 8, 4)
    for number, layer in enumerate(model):
        pc.set_stage(layer, number // 2, pc.placement("cpu", np.arange(4).reshape(2, 2) + 4 * (number // 2)))
    yield "meshes", model, [torch.randn(5, 6)], {"sbp": {"input": "S(0),B", "*.weight": "B,S(0)"}, "microbatches": 2}


@pytest.mark.parametrize(
    ("processes", "cases"),
    [(2, on_two_ranks), (4, on_four_ranks), pytest.param(8, on_eight_ranks, marks=pytest.mark.long)],
)
def test_pipelines_match_eager(processes, cases, tmp_path):
    names = []
    for name, model, inputs, options in cases():
        pc.compile(model, tuple(inputs), **options).save(tmp_path / f"{name}.plan")
        np.savez(tmp_path / f"{name}.inputs.npz", *inputs)
        with torch.no_grad():
            np.savez(tmp_path / f"{name}.outputs.npz", *pytree.tree_leaves(model(*inputs)))
        names.append(name)
    job = launch(MPIEXEC, "-n", processes, sys.executable, "-m", "mpi4py", JOBS / "stages.py", tmp_path)
    assert job.returncode == 0 and all(f"{name} passed" in job.stdout for name in names), job.stdout + job.stderr
