"""Three processes share out the batches of a DataLoader."""

import numpy as np
import pytest
import torch
from mpi4py import MPI
from torch.utils.data import DataLoader, DistributedSampler

import placedc as pc

COMM = MPI.COMM_WORLD
torch.manual_seed(COMM.rank)  # so that each would shuffle in its own way


class Numbers(torch.utils.data.Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 14

    def __getitem__(self, index):
        self.read.append(index)
        return {"x": torch.full((2,), index), "label": -index}


def epoch(batches):
    rows = [np.c_[batch["x"].gather(), batch["label"].gather()] for batch in batches]
    assert [len(x) for x in rows] == [6, 6, 2]
    assert sorted(np.concatenate(rows).tolist()) == [[n, n, -n] for n in range(14)]
    return np.concatenate(rows).tolist()


numbers = Numbers()
batches = pc.global_batches(DataLoader(numbers, 6, shuffle=True), comm=COMM)
assert len(batches) == 3 and epoch(batches) != epoch(batches) and len(numbers.read) == 2 * 5

batches = pc.global_batches(
    DataLoader(numbers, 6, True, num_workers=1, multiprocessing_context="fork"), "cpu:2,1", comm=COMM
)
assert str(next(iter(batches))["x"].layout) == "cpu:2,1 [S(0)]"
epoch(batches)
epoch(pc.global_batches(list(DataLoader(numbers, 6)), comm=COMM))

padded = DataLoader(range(6), 6, collate_fn=lambda indices: torch.zeros(len(indices), max(indices)))
with pytest.raises(pc.InputError, match="Pad them to a fixed length"):
    list(pc.global_batches(padded, comm=COMM))
assert [batch.shape for batch in pc.global_batches(padded, "cpu:0", comm=COMM)] == [(6, 5)]
with pytest.raises(pc.InputError, match="DistributedSampler"):
    pc.global_batches(DataLoader(numbers, 6, sampler=DistributedSampler(numbers, 3, COMM.rank)), comm=COMM)
print(f"rank {COMM.rank} passed")
