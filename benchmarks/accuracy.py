"""What each precision costs SmolLM2-135M in KL divergence from fp32, beside the rounding of llama.cpp's formats.

Those are given their best case: only the weights are rounded, and the head has 8 bits, as llama-quantize gives it.
"""

import copy

import gguf
import torch
import transformers
from decoding import MODEL, TEXT
from workloads import Text

import placedc as pc

TOKENS = 384


def rounded(model: torch.nn.Module, kind: str) -> tuple[torch.nn.Module, int]:
    """Also gives its bytes."""
    model, size = copy.deepcopy(model), 0
    for name, weight in model.named_parameters():
        stored = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else "Q8_0" if "embed" in name else kind]
        blocks = gguf.quantize(weight.detach().numpy(), stored)
        weight.copy_(torch.as_tensor(gguf.dequantize(blocks, stored)))
        size += blocks.nbytes
    return model, size


@torch.no_grad()
def main() -> None:
    model = Text(transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")).eval()
    words = TEXT.read_text().split()
    text = " ".join(words[len(words) // 2 :][:TOKENS])
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    inputs = ids, torch.ones_like(ids)
    expected = model(*inputs).log_softmax(-1)

    def report(name: str, logits: torch.Tensor, size: int) -> None:
        divergence = (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean()
        print(f"| {name} | {size / 1e6:.1f} | {divergence:.4f} |", flush=True)

    print("| | Weights, MB | KL divergence |\n| --- | ---: | ---: |")
    for precision, kind in (("int4", "Q4_0"), ("w8a8", "Q8_0")):
        with pc.load(pc.compile(model, inputs, precision=precision)) as run:
            report(precision, torch.as_tensor(run(*inputs)), sum(shard.stored_bytes for shard in run.manifest.shards))
        theirs, size = rounded(model, kind)
        report(kind, theirs(*inputs), size)


if __name__ == "__main__":
    main()
