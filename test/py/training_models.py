"""Small models that return their loss, and the comparison of a plan's training with eager PyTorch's."""

import copy
import sys

import numpy as np
import torch
from small_gpt import MEGATRON, Gpt
from torch import nn
from torch.nn import functional

import placedc as pc
from test_mpi import JOBS, MPIEXEC, launch

# For the GPT: two stages, each a mesh of data by tensor parallelism.
EVERYTHING = {
    "stages": ["cpu:0,1/2,3", "cpu:4,5/6,7"],
    "sbp": {"ids": "S(0),B", "labels": "S(0),B", **{glob: f"B,{sbp}" for glob, sbp in MEGATRON.items()}},
    "microbatches": 2,
    "zero": 3,
    "clip_grad_norm": 0.5,
}


def tiny_gpt(layers=2):
    return Gpt(vocabulary=23, length=6, width=16, heads=2, layers=layers)


def token_batches(steps, batch=7, length=6, vocabulary=23):
    """Rows have different numbers of counted labels."""
    counted = torch.arange(length) <= torch.arange(batch)[:, None] % length
    pairs = torch.randint(vocabulary, (steps, 2, batch, length))
    return [(ids, torch.where(counted, labels, -100)) for ids, labels in pairs]


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*self._layer(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.branch = nn.Sequential(*self._layer(8, 12, 3, 2), nn.ReLU(), *self._layer(12, 12, 3))
        self.shortcut = nn.Sequential(*self._layer(8, 12, 1, 2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 5))

    @staticmethod
    def _layer(inputs, outputs, taps, stride=1):
        return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, images, labels):
        x = self.stem(images)
        return functional.cross_entropy(self.head((self.branch(x) + self.shortcut(x)).relu()), labels)


def image_batches(steps):
    return [(torch.randn(7, 3, 12, 12), torch.randint(5, (7,))) for _ in range(steps)]


class Loss(nn.Module):
    """A function of this module's parameters and submodules, and of the inputs."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if type(member) is torch.Tensor else member)

    def forward(self, x):
        return self.function(self, x)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def train_eagerly(model, optimizer, batches, clip_grad_norm=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        if clip_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_grad_norm)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_same_state(state, model, tolerance):
    got = {name: torch.as_tensor(value) for name, value in state.items()}
    torch.testing.assert_close(got, dict(model.state_dict()), rtol=tolerance, atol=tolerance)


def check_training(model, batches, optimizer=sgd, tolerance=1e-4, mpi_folder=None, **options):
    """Compiles, trains and compares the losses and the last weights. Given a folder, also under MPI. Gives the plan."""
    model = copy.deepcopy(model)
    stepper = optimizer(model)
    plan = pc.compile_training(model, batches[0], optimizer=stepper, **options)
    expected = train_eagerly(model, stepper, batches, options.get("clip_grad_norm"))
    with pc.load(plan) as run:
        losses = torch.stack([run(*batch) for batch in batches])
        torch.testing.assert_close(losses, expected, rtol=tolerance, atol=tolerance)
        assert_same_state(run.state_dict(), model, tolerance)
    if mpi_folder:
        plan.save(mpi_folder / "step.plan")
        np.savez(mpi_folder / "batches.npz", *map(torch.stack, zip(*batches, strict=True)))
        job = launch(
            MPIEXEC, "-n", len(plan.peak_bytes), sys.executable, "-m", "mpi4py", JOBS / "training.py", mpi_folder
        )
        assert job.returncode == 0, job.stdout + job.stderr
        np.testing.assert_array_equal(np.load(mpi_folder / "losses.npy"), losses.numpy())
        assert_same_state(np.load(mpi_folder / "weights.npz"), model, tolerance)
    return plan
