"""Checks tensors of more than 2^31 elements against PyTorch. It takes a few minutes and about 9 GB of memory."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import placedc as pc

ROWS, COLUMNS = 2**15 + 3, 2**16 + 5
SIZE = ROWS * COLUMNS
FAR = torch.tensor([0, 2**31 - 1, 2**31, SIZE - 1, -2])
BY_ROWS = {"placement": "cpu:0,1", "sbp": {"x": "S0"}}


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor, far: torch.Tensor) -> torch.Tensor:
        return self.function(x, far)


class Table(torch.nn.Module):
    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values.flatten())

    def forward(self, far: torch.Tensor) -> torch.Tensor:
        return self.values[far]


CASES = {
    "elementwise": (lambda x, far: x.flatten() * 3 + 1, {}),
    "argmax": (lambda x, far: x.argmax(), {}),
    "reduce columns": (lambda x, far: x.amax(0), BY_ROWS),
    "transpose": (lambda x, far: x.T.contiguous(), {}),
    "flip and concat": (lambda x, far: torch.cat([x[5:].flip(0), x[:5]]), {}),
    "gather": (lambda x, far: x.flatten()[far], BY_ROWS),
    "gather rows": (lambda x, far: x[far // COLUMNS], {}),
    "gather columns": (lambda x, far: x[:, far % COLUMNS], {}),
    "scatter": (lambda x, far: x.flatten().index_fill(0, far, 7), {}),
    "scan": (lambda x, far: x.cumsum(1, dtype=torch.uint8), {}),
    "all-to-all": (lambda x, far: pc.to_global(x, sbp="S1").amax(0), BY_ROWS),
}


def main() -> int:
    x = torch.empty(SIZE, dtype=torch.uint8)
    x[: SIZE - SIZE % 1_000_003].view(-1, 1_000_003)[:] = torch.randint(200, (1_000_003,), dtype=torch.uint8)
    x[SIZE - SIZE % 1_000_003 :], x[-9] = 5, 255
    x, verdicts = x.view(ROWS, COLUMNS), []

    def report(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        verdicts.append(torch.equal(got, expected))
        print(f"{name}: {'ok' if verdicts[-1] else 'MISMATCH'}", flush=True)

    for name, (function, options) in CASES.items():
        with pc.load(pc.compile(Function(function), (x, FAR), **options)) as run:
            got = run(x, FAR)
        report(name, got, function(x, FAR))
        del got
    with tempfile.TemporaryDirectory() as folder:
        pc.compile(Table(x), (FAR,)).save(path := Path(folder, "table.plan"))
        with pc.load(path) as run:
            report("a weight in a plan file", run(FAR), x.flatten()[FAR])
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
