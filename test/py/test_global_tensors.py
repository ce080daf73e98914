"""GlobalTensors as OneFlow has them: sliced, moved, given as examples and held by models."""

import sys

import numpy as np
import pytest
import torch

import placedc as pc
from placed_models import Model
from slicing_cases import check_case
from test_mpi import JOBS, MPIEXEC, launch

WHOLE = np.arange(48, dtype=np.float32).reshape(8, 6)


def test_slices_and_moves_are_numpys():
    for seed in range(400):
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
