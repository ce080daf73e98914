"""The plans that soak.py and sanitize.py run. Each takes token ids, and gives the same answer at every call."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import placedc as pc

TOKENS, WIDTH = 50, 40


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 4, 99, 0, batch_first=True) for _ in range(2)))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.layers(self.table(ids))


class Mixed(nn.Module):
    """A convolution, a pooling, a sort, a scan, a transpose, and a write to a state at indices."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.conv = nn.Embedding(TOKENS, WIDTH), nn.Conv1d(WIDTH, 13, 3, padding=1)
        self.register_buffer("seen", torch.zeros(TOKENS, WIDTH))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        self.seen[ids] = self.table(ids)
        return nn.functional.max_pool1d(self.conv(self.seen[ids].mT), 2).sort(-1).values.cumsum(0).mT


class Loss(Encoder):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(ids).sin().mean()


def write_plans(folder: Path, cpu: str = "native") -> None:
    """For each, NAME.plan, and NAME.npz with `ids` and what PyTorch gives for them."""
    torch.manual_seed(0)
    ids = torch.randint(TOKENS, (7, 37))
    megatron = {"ids": "S0,B", "*linear1.weight": "B,S0", "*linear2.weight": "B,S1", "*in_proj_weight": "B,S0"}
    stages = {"stages": ["cpu:0", "cpu:1,2"], "stage_of": {"table": 0, "layers.0": 0, "layers.1": 1}, "microbatches": 3}
    stages["sbp"] = {"layers.1.linear1.weight": "S0", "layers.1.linear2.weight": "S1"}
    for name, model, options in [
        ("single", Encoder().eval(), {}),
        ("mesh", Encoder().eval(), {"placement": "cpu:0,1/2,3", "sbp": megatron}),
        ("pipeline", Encoder().eval(), stages),
        ("state", Mixed(), {"placement": "cpu:0,1,2", "sbp": {"ids": "S0", "seen": "S0"}}),
        ("training", Loss(), stages),
    ]:
        if isinstance(model, Loss):
            optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
            plan = pc.compile_training(model, (ids,), optimizer=optimizer, cpu=cpu, **options)
        else:
            plan = pc.compile(model, (ids,), cpu=cpu, **options)
        plan.save(folder / f"{name}.plan")
        with torch.no_grad():
            np.savez(folder / f"{name}.npz", ids=ids, eager=model(ids))
