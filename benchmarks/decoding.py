"""Times text generation beside transformers and llama.cpp, measures each precision's perplexity, and prints Markdown.

The contenders take turns in rounds. A ratio is the median of the rounds' ratios, so a change in the machine's speed
hits both sides of it alike. Plans are compiled afresh in each run; llama.cpp's files are kept in the folder.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import llama_cpp
import numpy as np
import torch
import transformers

import placedc as pc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parents[1] / "examples" / "opticks.txt"
PRECISIONS = {"fp32": None, "bf16": "bf16", "int8": "int8"}
THREADS = len(os.sched_getaffinity(0))
PROMPT_TOKENS, NEW_TOKENS = 128, 64
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.25


class Speed(NamedTuple):
    """In tokens a second. Decoding starts from a prompt of one token."""

    prefill: float
    decode: float


class Contender(NamedTuple):
    weight_bytes: int
    measure: Callable[[], tuple[float, float]]


def rate(tokens: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return tokens / (time.perf_counter() - start)


def time_placedc(generator: pc.Generator, prompt: list[int]) -> Speed:
    def continue_from(tokens: list[int], count: int) -> None:
        generator.forget()
        assert len(list(generator.tokens(tokens, count, stop=False))) == count

    continue_from(prompt, 2)  # llama-bench warms up too
    prefill = rate(len(prompt), lambda: continue_from(prompt, 1))
    return Speed(prefill, rate(NEW_TOKENS, lambda: continue_from(prompt[:1], NEW_TOKENS)))


def time_transformers(model: transformers.PreTrainedModel, prompt: list[int]) -> Speed:
    def continue_from(tokens: list[int], count: int) -> None:
        model.generate(torch.tensor([tokens]), do_sample=False, min_new_tokens=count, max_new_tokens=count)

    continue_from(prompt, 2)
    prefill = rate(len(prompt), lambda: continue_from(prompt, 1))
    return Speed(prefill, rate(NEW_TOKENS, lambda: continue_from(prompt[:1], NEW_TOKENS)))


def perplexity(generator: pc.Generator, tokens: list[int]) -> float:
    losses = []
    for position in range(1, len(tokens)):
        logits = generator.logits(tokens[:position]).astype(np.float64)
        losses.append(np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[tokens[position]])
    return float(np.exp(np.mean(losses)))


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def print_speeds(contenders: dict[str, Contender], rounds: dict[str, list[Speed]], bandwidths: list[float]) -> None:
    prefill, decode = ({name: [speed[n] for speed in speeds] for name, speeds in rounds.items()} for n in (0, 1))
    print(f"{MODEL} on {THREADS} threads. Read bandwidth: {statistics.median(bandwidths) / 1e9:.1f} GB/s.\n")
    print(f"| | Weights, MB | Prefill of {PROMPT_TOKENS}, tokens/s | Decoding, tokens/s | Range | Of the floor |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, (size, _) in contenders.items():
        floor = median_ratio(decode[name], [bandwidth / size for bandwidth in bandwidths])
        speeds = f"{statistics.median(prefill[name]):.0f} | {statistics.median(decode[name]):.1f}"
        print(
            f"| {name} | {size / 1e6:.0f} | {speeds} | {min(decode[name]):.0f}-{max(decode[name]):.0f} | {floor:.0%} |"
        )
    print("\n| Ratio | Prefill | Decoding |\n| --- | ---: | ---: |")
    pairs = [("fp32", "transformers fp32"), ("bf16", "placedc fp32"), ("int8", "placedc fp32")]
    pairs += [(precision, f"llama.cpp {kind}") for precision, kind in llama_cpp.FORMATS.items()]
    for ours, theirs in ((f"placedc {precision}", theirs) for precision, theirs in pairs):
        ratios = (f"{median_ratio(speeds[ours], speeds[theirs]):.2f}x" for speeds in (prefill, decode))
        print(f"| {ours} / {theirs} | {' | '.join(ratios)} |")


def print_perplexities(model: torch.nn.Module, generators: dict[str, pc.Generator], tokens: list[int]) -> None:
    ids = torch.tensor([tokens])
    reference = model(ids, labels=ids).loss.exp().item()
    print(f"\n| | Perplexity over {len(tokens)} tokens | Change |\n| --- | ---: | ---: |")
    print(f"| transformers fp32 | {reference:.3f} | |")
    for precision, generator in generators.items():
        value = perplexity(generator, tokens)
        print(f"| placedc {precision} | {value:.3f} | {value / reference - 1:+.2%} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for the plans and the GGUF files: about 2 GB")
    parser.add_argument("--text", type=Path, default=TEXT, help="plain text; the passage used starts at its middle")
    parser.add_argument("--llama-bench", type=Path, default="llama-bench", help="llama.cpp's program")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--perplexity-tokens", type=int, default=1024)
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    words = arguments.text.read_text().split()
    tokens = tokenizer(" ".join(words[len(words) // 2 :][:4096]))["input_ids"]
    prompt = tokens[:PROMPT_TOKENS]
    with ExitStack() as stack:
        size = sum(parameter.nbytes for parameter in model.parameters())
        contenders = {"transformers fp32": Contender(size, functools.partial(time_transformers, model, prompt))}
        runners, generators = {}, {}
        for name, precision in PRECISIONS.items():
            plan, theirs = arguments.folder / f"{name}.plan", arguments.folder / f"{name}.gguf"
            pc.compile_generator(model, tokenizer, chunk_sizes=[PROMPT_TOKENS], precision=precision).save(plan)
            runners[name] = stack.enter_context(pc.load(plan))
            generators[name] = pc.Generator(runners[name])
            size = sum(shard.stored_bytes for shard in runners[name].manifest.shards)
            contenders[f"placedc {name}"] = Contender(size, functools.partial(time_placedc, generators[name], prompt))
            if not theirs.exists():
                llama_cpp.write_gguf(model, name, theirs)
            options = arguments.llama_bench, theirs, THREADS, PROMPT_TOKENS, NEW_TOKENS
            measure = functools.partial(llama_cpp.tokens_per_second, *options)
            contenders[f"llama.cpp {llama_cpp.FORMATS[name]}"] = Contender(theirs.stat().st_size, measure)
        os.sync()  # or writing the files back would compete with the first round
        rounds, bandwidths = {name: [] for name in contenders}, []
        for _ in range(arguments.rounds):
            time.sleep(PAUSE_SECONDS)
            bandwidths.append(runners["fp32"].ceilings(THREADS).memory_bytes)
            for name, contender in contenders.items():
                time.sleep(PAUSE_SECONDS)
                rounds[name].append(Speed(*contender.measure()))
        print_speeds(contenders, rounds, bandwidths)
        print_perplexities(model, generators, tokens[: arguments.perplexity_tokens])


if __name__ == "__main__":
    main()
