"""Compares stock models, with their real weights, with eager PyTorch: on one rank, and split by batch over two."""

import sys

import torch
import transformers

import placedc as pc

TOLERANCE = 1e-4  # of the largest value
IMAGES = {"pixel_values": torch.randn(2, 3, 224, 224)}
TOKENS = torch.randint(1000, 20000, (2, 11))
TEXT = {"input_ids": TOKENS, "attention_mask": (torch.arange(11) < torch.tensor([[11], [6]])).long()}
DECODER = {"decoder_input_ids": TOKENS[:, :5].clone(), "use_cache": False}
MODELS = {
    "microsoft/resnet-50": ("AutoModelForImageClassification", IMAGES),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", IMAGES),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", TEXT | DECODER),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", {"input_features": torch.randn(2, 80, 3000)} | DECODER),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", TEXT | {"use_cache": False}),
}


@torch.no_grad()
def main() -> int:
    transformers.logging.disable_progress_bar()
    errors = []
    for name, (auto_class, inputs) in MODELS.items():
        model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32).eval()
        expected = model(**inputs).logits
        by_batch = {key: "S(0)" for key, value in inputs.items() if isinstance(value, torch.Tensor)}
        for placement, sbp in (("cpu:0", {}), ("cpu:0,1", by_batch)):
            with pc.load(pc.compile(model, (), inputs, placement=placement, sbp=sbp)) as run:
                errors.append((run(**inputs)["logits"] - expected).abs().max() / expected.abs().max())
            print(f"{name} on {placement}: the error is {errors[-1]:.1e}", flush=True)
    return int(not all(error <= TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main())
