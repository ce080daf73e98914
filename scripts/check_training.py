"""Trains three models for 20 steps under each layout that fits them, and compares with eager PyTorch.

    python scripts/check_training.py [GLOB ...]       globs over names such as gpt/pipeline

Each plan runs in this process and then under mpiexec. Losses and last weights must be within 1e-3.
"""

import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import transformers

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("test/py", "examples")]
from small_gpt import MEGATRON

import training_models as models

STEPS, PAIR = 20, "cpu:0,1"
BERT_SPLITS = {"*.self.*.weight": "S(0)", "*.intermediate.dense.weight": "S(0)", "*.output.dense.weight": "S(1)"}


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        name = "sentence-transformers/all-MiniLM-L6-v2"
        # Without dropout, whose random stream is not PyTorch's.
        self.bert = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3).eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.bert(ids, mask, labels=labels).loss


def sentence_batches(steps: int) -> list[tuple[torch.Tensor, ...]]:
    mask = (torch.arange(12) < torch.tensor([[12], [7], [3], [10]])).long()
    return [(torch.randint(1000, 20000, (4, 12)), mask, torch.randint(3, (4,))) for _ in range(steps)]


def fine_tuning(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=2e-5)


def layouts(inputs: list[str], splits: dict[str, str], microbatches: int) -> dict[str, dict[str, object]]:
    data = {"placement": PAIR, "sbp": dict.fromkeys(inputs, "S(0)")}
    both = dict.fromkeys(inputs, "S(0),B") | {glob: f"B,{sbp}" for glob, sbp in splits.items()}
    return {
        "data": data,
        "tensor": {"placement": PAIR, "sbp": splits},
        "pipeline": {"stages": ["cpu:0", "cpu:1"], "microbatches": microbatches},
        **{f"zero{zero}": {**data, "zero": zero, "microbatches": microbatches} for zero in (1, 2, 3)},
        "everything": {**models.EVERYTHING, "sbp": both, "microbatches": microbatches},
    }


CASES = {
    "gpt": (models.tiny_gpt, models.token_batches, models.adamw, layouts(["ids", "labels"], MEGATRON, 2)),
    "resnet": (
        models.ResNet,
        models.image_batches,
        models.sgd,
        layouts(["images", "labels"], {"branch.0.weight": "S(0)", "branch.3.weight": "S(1)"}, 1),
    ),
    "minilm": (Classifier, sentence_batches, fine_tuning, layouts(["ids", "mask", "labels"], BERT_SPLITS, 2)),
}


def main(globs: list[str]) -> None:
    torch.set_num_threads(1)
    for name, (model, batches, optimizer, options_by_layout) in CASES.items():
        for layout, options in options_by_layout.items():
            if any(fnmatchcase(f"{name}/{layout}", glob) for glob in globs):
                torch.manual_seed(0)
                with tempfile.TemporaryDirectory() as folder:
                    models.check_training(model(), batches(STEPS), optimizer, 1e-3, Path(folder), **options)
                print(f"{name}/{layout}: follows eager PyTorch, in one process and under MPI", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["*"])
