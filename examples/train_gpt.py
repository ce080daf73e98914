"""Trains a small GPT on the bytes of a text, with data parallelism and ZeRO, and plots its loss.

    python examples/train_gpt.py                       two ranks in this process
    mpiexec -n 2 python examples/train_gpt.py --mpi    a process for each rank

Each rank reads only its own rows. Any long plain text will do. The default, opticks.txt, is the start of Isaac Newton's
Opticks (1730), which is in the public domain; its first lines credit those who transcribed it.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from small_gpt import Gpt

import placedc as pc

ROWS, LENGTH = 8, 64  # of each rank's part of a batch
PEAK_RATE, WARM_UP = 3e-3, 20


def compile_step(mesh: pc.Placement) -> pc.Plan:
    torch.manual_seed(0)
    model = Gpt(vocabulary=256, length=LENGTH, width=64, heads=4, layers=2)
    ids = torch.zeros(ROWS * len(mesh.ranks), LENGTH, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.parameters())
    sbp = {"ids": "S(0)", "labels": "S(0)"}
    return pc.compile_training(
        model, (ids, ids), optimizer=optimizer, placement=mesh, sbp=sbp, zero=1, clip_grad_norm=1.0
    )


def read_rows(text: np.ndarray, rank: int, step: int) -> np.ndarray:
    starts = np.random.default_rng([rank, step]).integers(len(text) - LENGTH, size=(ROWS, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int64)


def plot(losses: list[float]) -> str:
    """As SVG."""
    top = max(losses)
    points = " ".join(f"{50 + 540 * step / len(losses):.1f},{270 - 260 * x / top:.1f}" for step, x in enumerate(losses))
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 600 300" font-family="sans-serif" font-size="12">'
        '<rect width="600" height="300" fill="white"/><path d="M50 10V270H590" fill="none" stroke="gray"/>'
        f'<text x="20" y="18">{top:.1f}</text><text x="35" y="274">0</text><text x="15" y="144">loss</text>'
        f'<text x="590" y="288" text-anchor="end">{len(losses)} steps</text>'
        f'<polyline points="{points}" fill="none" stroke="steelblue"/></svg>\n'
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, nargs="?", default=Path(__file__).with_name("opticks.txt"))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--plot", type=Path, default=Path("loss.svg"))
    parser.add_argument("--mpi", action="store_true")
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size <= LENGTH or options.steps < 1:
        parser.error(f"training needs a file of more than {LENGTH} bytes, and at least one step")

    comm, mesh = None, pc.placement("cpu", range(2))
    if options.mpi:
        from mpi4py.MPI import COMM_WORLD as comm

        mesh = pc.placement("cpu", range(comm.size))
    own_ranks = [comm.rank] if comm else mesh.ranks
    text, losses = np.memmap(options.text, np.uint8, "r"), []
    with pc.load(compile_step(mesh), comm=comm) as run:
        for step in range(options.steps):
            decay = (1 + math.cos(math.pi * step / options.steps)) / 2
            run.set_learning_rate(PEAK_RATE * min((step + 1) / WARM_UP, decay))
            rows = {rank: read_rows(text, rank, step) for rank in own_ranks}
            ids, labels = (
                pc.from_local(
                    {rank: x[:, part] for rank, x in rows.items()}, mesh, "S(0)", (ROWS * len(mesh.ranks), LENGTH)
                )
                for part in (slice(0, -1), slice(1, None))
            )
            losses.append(float(run(ids, labels)))
            if 0 in own_ranks and (step % 50 == 0 or step == options.steps - 1):
                print(f"step {step:4}: loss {losses[-1]:.3f}")
    if 0 in own_ranks:
        options.plot.write_text(plot(losses))


if __name__ == "__main__":
    main()
