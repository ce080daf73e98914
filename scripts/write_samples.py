"""Writes the stored samples of the current plan and checkpoint formats, which test/py/test_formats.py opens.

Run it when a format's version rises, and leave the samples of released versions as they are.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn

import placedc as pc
from placedc.plan import checkpoint_file
from placedc.plan import file as plan_file

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT / "test" / "samples"
CALLS = 4  # the checkpoint is from halfway


class Sample(nn.Module):
    """With a check, a state, a tied weight, a packed one, a folded constant, partial sums and a second stage."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(11, 6), nn.Linear(6, 10), nn.Linear(10, 6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.table.weight
        self.gain = nn.Parameter(torch.randn(6))
        self.register_buffer("total", torch.zeros(6))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        hidden = self.down(self.up(self.table(ids)).tanh()) * self.gain.exp()
        self.total += hidden.sum(0)
        return self.head(pc.to_global(hidden + self.total, "cpu:1", "B"))


def main() -> None:
    torch.manual_seed(0)
    model, batches = Sample().requires_grad_(False), torch.randint(11, (CALLS, 5))
    sbp = {"up.weight": "S0", "down.weight": "S1", "total": "S0"}
    plan = pc.compile(model, (batches[0],), placement="cpu:0,1", sbp=sbp, cpu="x86-64-v3")
    SAMPLES.mkdir(exist_ok=True)
    plan.save(SAMPLES / f"version-{plan_file.VERSION}.plan")

    checkpoint = SAMPLES / f"version-{checkpoint_file.VERSION}.checkpoint"
    if checkpoint.exists():  # only the plan's version has risen
        return
    with pc.load(plan) as run:
        for ids in batches[: CALLS // 2]:
            run(ids)
        run.save_state(checkpoint)
    np.savez(SAMPLES / "calls.npz", ids=batches, eager=torch.stack([model(ids) for ids in batches]))


if __name__ == "__main__":
    main()
