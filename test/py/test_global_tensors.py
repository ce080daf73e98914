"""GlobalTensors as OneFlow has them: sliced, moved, given as examples and held by models."""

import sys

import numpy as np
import pytest
import torch

import placedc as pc
from placed_models import Model
from placedc.layout import redistribute
from slicing_cases import check_case
from test_mpi import JOBS, MPIEXEC, launch

WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


@pytest.mark.parametrize("chunk", [8, redistribute.CHUNK_BYTES])
def test_slices_and_moves_are_numpys(chunk, monkeypatch):
    monkeypatch.setattr(redistribute, "CHUNK_BYTES", chunk)
    for seed in range(chunk, chunk + 200):
        check_case(seed)


@pytest.mark.parametrize(
    ("sbp", "index", "after"),
    [
        ("S0,S1", np.s_[1:6, :2], "S0,S1"),
        ("S0,S1", 3, "B,S0"),
        ("P,S1", np.s_[None, ..., ::2], "P,S2"),
        ("S(0,outer=2),S(1,unit=3)", np.s_[1:], "S0,S(1,unit=3)"),
    ],
)
def test_a_slice_stays_split(sbp, index, after):
    part = pc.global_tensor(WHOLE, "cpu:0,1/2,3", sbp)[index]
    assert part.layout == pc.Layout.of("cpu:0,1/2,3", after, WHOLE[index].shape)


def test_an_assignment_reads_before_it_writes():
    tensor, whole = pc.global_tensor(WHOLE, "cpu:0,1", "S0"), WHOLE.copy()
    tensor[::-1], whole[::-1] = tensor, WHOLE
    tensor[2:6], whole[2:6] = tensor.to_local(0), whole[:4].copy()
    tensor[0], whole[0] = 0.1, 0.1
    tensor[:, -1], whole[:, -1] = torch.arange(8)[None], np.arange(8)
    np.testing.assert_array_equal(list(tensor), whole, strict=True)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (8, 0, "index 8 is out of range for dimension 0"),
        ((0, 0, 0), 0, "for 3 dimensions"),
        ([1], 0, "not a list"),
        (True, 0, "not a bool"),
        (np.s_[::0], 0, "step that is not 0"),
        (np.s_[:2], np.ones((3, 6), int), r"shape \[3, 6\] to a slice of shape \[2, 6\]"),
        (0, np.ones((2, 6), int), r"shape \[2, 6\] to a slice of shape \[6\]"),
        (0, 1.5, "without loss"),
    ],
)
def test_an_assignment_that_does_not_fit_changes_nothing(index, value, message):
    tensor = pc.global_tensor(WHOLE.astype(int), "cpu:0,1", "S0")
    with pytest.raises(pc.InputError, match=message):
        tensor[index] = value
    assert (tensor.numpy() == WHOLE).all()


def test_processes_slice_and_move(tmp_path):
    model = Model(lambda _, x, y: (x.add_(1), y * 2)[1])
    pc.compile(model, (WHOLE, WHOLE.copy()), placement="cpu:0,1,2,3", sbp={"*": "S0"}).save(tmp_path / "plan")
    job = launch(MPIEXEC, "-n", 4, sys.executable, "-m", "mpi4py", JOBS / "global_tensors.py", tmp_path / "plan")
    assert job.returncode == 0 and job.stdout.count("passed") == 4, job.stdout + job.stderr


def test_examples_give_their_layouts_and_the_first_its_placement():
    x, y = pc.global_tensor(WHOLE, "cpu:1,2", "S1"), pc.global_tensor(WHOLE[:, :1], "cpu:0/3", "P,S0")
    rows = {0: torch.export.Dim("rows", max=16)}
    model = Model(lambda _, x, more: x * more["y"])
    plan = pc.compile(model, (x, {"y": y}), dynamic_shapes=(rows, {"y": rows}), microbatches=2)
    assert plan.input_layouts == {"x_0": x.layout, "x_1.y": y.layout}
    assert plan.output_layouts["output"].placement == x.placement
    with pc.load(plan) as run:
        for count in (8, 3):
            assert (run(x[:count], {"y": y[:count]}) == (WHOLE * WHOLE[:, :1])[:count]).all()
    with pytest.raises(pc.CompileError, match=r"`x_0` is a GlobalTensor in cpu:1,2 \[S\(1\)\], and `sbp` gives it B"):
        pc.compile(model, (x, {"y": y}), sbp={"x_0": "B"})


def test_a_padding_mask_may_arrive_on_a_mesh_of_its_own():
    model = Model(lambda self, x, mask: self.layer(x) * mask[..., None], layer=torch.nn.Linear(6, 4))
    x, mask = torch.randn(3, 5, 6), (torch.arange(5) < torch.tensor([[5], [1], [3]])).long()
    inputs = pc.global_tensor(x, "cpu:0,1", "S0"), pc.global_tensor(mask, "cpu:1/2", "S0,S1")
    with pc.load(pc.compile(model, inputs, padding="x_1")) as run:
        torch.testing.assert_close(torch.from_numpy(run(*inputs)), model(x, mask))


def test_constants_keep_their_layouts():
    weight, x = pc.global_tensor(WHOLE, "cpu:1,2", "S0"), torch.ones(2, 6)
    model = Model(lambda self, x: x @ weight.to_global(weight.placement).T + self.total.add_(1))
    model.total = total = pc.global_tensor(WHOLE[:, 0], "cpu:0,3", "S0")
    plan = pc.compile(model, x)
    assert model.total is total and isinstance(weight, pc.GlobalTensor)
    assert plan.output_layouts["output"] == pc.Layout.of("cpu:1,2", "S1", (2, 8))
    assert plan.manifest.states["total"].layout == total.layout
    with pc.load(plan) as run:
        for calls in (1, 2):
            assert (run(x) == x @ torch.tensor(WHOLE.T) + torch.add(total, calls)).all()


def test_a_training_pipeline_expects_each_input_where_it_is_read():
    model = Model(lambda self, ids, labels: torch.nn.functional.cross_entropy(self.head(self.table(ids)), labels))
    model.table, model.head, ids = torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8), torch.arange(8)
    options = {"stages": ["cpu:0", "cpu:1"], "stage_of": {"table": 0, "head": 1}, "microbatches": 2}
    plan = pc.compile_training(model, (ids, ids.clone()), optimizer=torch.optim.SGD(model.parameters()), **options)
    assert [str(layout.placement) for layout in plan.input_layouts.values()] == ["cpu:0", "cpu:1"]


@pytest.mark.long
def test_processes_load_their_own_rows():
    job = launch(MPIEXEC, "-n", 3, sys.executable, "-m", "mpi4py", JOBS / "batches.py")
    assert job.returncode == 0 and job.stdout.count("passed") == 3, job.stdout + job.stderr
