"""Embeds sentences with MiniLM, tensor-parallel over two ranks, and compares the result with PyTorch's."""

import statistics
import time

import numpy as np
import torch
import transformers
from torch.export import Dim

import placedc as pc

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the warm windowsill.",
    "A kitten naps in the sun by the window.",
    "Interest rates rose again this quarter.",
    "The central bank has made borrowing more expensive.",
]
# One plan takes any batch of up to 64 texts of up to 256 tokens.
SIZES = [{0: Dim("batch", max=64), 1: Dim("length", max=256)}] * 2
# The first matmul of each pair is split by its outputs and the second by its inputs. The compiler infers the rest.
TENSOR_PARALLEL = {
    "*.attention.self.*.weight": "S(0)",
    "*.intermediate.dense.weight": "S(0)",
    "*.output.dense.weight": "S(1)",
}


class SentenceEmbedder(torch.nn.Module):
    """The mean of the tokens' vectors, scaled to length 1."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((tokens * attention_mask[..., None]).sum(1), dim=-1)


def median_milliseconds(call, *args) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        call(*args)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    transformers.logging.set_verbosity_error()
    model = SentenceEmbedder(transformers.AutoModel.from_pretrained(MODEL)).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    inputs = tokens["input_ids"], tokens["attention_mask"]

    plan = pc.compile(
        model, inputs, dynamic_shapes=SIZES, padding="attention_mask", placement="cpu:0,1", sbp=TENSOR_PARALLEL
    )
    print(plan.explain())
    with pc.load(plan) as run:
        embeddings = run(*inputs).numpy()
        ours = median_milliseconds(run, *inputs)
    with torch.inference_mode():
        expected = model(*inputs).numpy()
        eager = median_milliseconds(model, *inputs)

    print("\nSimilarities")
    for sentence, row in zip(SENTENCES, embeddings @ embeddings.T, strict=True):
        print(" ", " ".join(f"{similarity:5.2f}" for similarity in row), " ", sentence)
    error = np.abs(embeddings - expected).max() / np.abs(expected).max()
    print(f"\nError against PyTorch: {error:.1e} of the largest value")
    print(f"placedc on two ranks: {ours:.2f} ms\nEager PyTorch:        {eager:.2f} ms")


if __name__ == "__main__":
    main()
