"""`placedc verify` for a plan that generates text: how far its predictions are from the model's own in fp32."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

import placedc
from placedc.cli.loading import load
from placedc.errors import InputError
from placedc.frontend.pretrained import load_model, load_reference
from placedc.plan.encoding import coarsest_precision, has_blocks, narrow_forms
from placedc.plan.paths import explained, is_gguf
from placedc.text.generator import Generator

TOKENS = 384
FIRST_WORD = "The"
# Of the mean KL divergence, in nats. That of an unrelated model is several.
TOLERANCES = {"bf16": 0.05, "int8": 0.05, "w8a8": 0.05, "int4": 0.5}
TOLERANCE_IN_FP32, TOLERANCE_IN_16_BITS = 1e-5, 0.05


def verify_generator(plan: placedc.Plan, arguments: argparse.Namespace) -> int:
    if arguments.size or arguments.entry:
        raise InputError("--size and --entry are only for a .pt2 file")
    name = arguments.model.removeprefix("hf:")
    with load(plan, arguments) as runner:
        tokens, logits = _predictions(Generator(runner), arguments.inputs, arguments.seed or 0)
    ours, theirs = torch.from_numpy(logits).log_softmax(-1), _reference(name, tokens, logits.shape[1])
    # The last two rows are for the same text: one was decoded, and the other computed as a prompt.
    divergences = torch.where(theirs > -torch.inf, theirs.exp() * (theirs - ours), 0).sum(-1).clamp(min=0)
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()

    # A quantised file has the plan's own weights, so only the rounding of activations is left.
    is_quantized = is_gguf(name) and has_blocks(narrow_forms(load_model(name, text_only=True)[1]))
    precision = "w8a8" if is_quantized else coarsest_precision(plan.manifest.encodings.values())
    is_fp32 = all(state.dtype.itemsize > 2 for state in plan.manifest.states.values())
    default = TOLERANCES.get(precision or "", TOLERANCE_IN_FP32 if is_fp32 else TOLERANCE_IN_16_BITS)
    tolerance = default if arguments.tolerance is None else arguments.tolerance
    is_close = bool(divergences.mean() <= tolerance)
    print(f"logits: {'ok' if is_close else 'MISMATCH'}, over {len(tokens)} tokens (tolerance {tolerance:g})")
    print(f"  KL divergence from fp32: mean {divergences.mean():.2g}, largest {divergences.max():.2g}")
    print(f"  top-1 agreement: {agreement:.1%}")
    if arguments.inputs:
        print(f"  perplexity: {_perplexity(ours, tokens):.3f}, and in fp32 {_perplexity(theirs, tokens):.3f}")
    return int(not is_close)


def _predictions(generator: Generator, path: str | None, seed: int) -> tuple[list[int], np.ndarray]:
    """A file's first tokens, or a text that the plan writes. With the logits after each, and after all as a prompt."""
    limit, random = min(TOKENS, generator.cache_length), np.random.default_rng(seed)
    tokens = generator.tokenizer.encode(_read_text(path) if path else FIRST_WORD)[:limit]
    if len(tokens) < (2 if path else 1):
        raise InputError(f"{path or repr(FIRST_WORD)} has too few tokens: give a file with more text")
    rows = [generator.logits(tokens[:end]).copy() for end in range(1, len(tokens) + 1)]
    while not path and len(tokens) < limit:
        tokens.append(placedc.Sampling().pick(rows[-1], random))
        rows.append(generator.logits(tokens).copy())
    generator.forget()
    return tokens, np.stack([*rows, generator.logits(tokens)])


def _read_text(path: str) -> str:
    with explained(f"read {path}", InputError):
        try:
            return Path(path).read_text("utf-8-sig")
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text, which is what a language model is checked on") from None


@torch.no_grad()
def _reference(name: str, tokens: list[int], vocabulary: int) -> Any:
    """Log-probabilities, in the rows of `_predictions`."""
    model = load_reference(name)
    if (own := model.get_output_embeddings().weight.shape[0]) != vocabulary:
        raise InputError(f"{name} has {own} tokens and the plan {vocabulary}: they are different models")
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
    return torch.cat([logits, logits[-1:]]).float().log_softmax(-1)


def _perplexity(predictions: Any, tokens: list[int]) -> float:
    return predictions[range(len(tokens) - 1), tokens[1:]].mean().neg().exp().item()
