"""Times int4 and w8a8 beside llama.cpp's Q4_0 and Q8_0, on Llamas with random weights, and prints Markdown.

The contenders take turns in rounds, and a ratio is the median of the rounds' ratios. Plans and GGUF files are kept in
the folder, so delete the plans after a change to the compiler. With `--rounds 0`, they are only made.
"""

import argparse
import functools
import itertools
import statistics
import time
from pathlib import Path

import llama_cpp
import torch
import transformers
from decoding import MODEL, PAUSE_SECONDS, THREADS, median_ratio, rate

import placedc as pc

# Layers, width, feed-forward width, heads, heads of keys, words.
SHAPES = {
    "552M": (8, 2048, 8192, 32, 8, 32000),
    "250M-wide": (3, 2560, 6912, 20, 4, 16384),
    "165M-deep": (12, 960, 2560, 15, 5, 49152),
}
RIVALS = {"int4": "Q4_0", "w8a8": "Q8_0"}
PROMPT, NEW, LONG, CACHE = 512, 48, 3072, 4096
TESTS = {"prefill": f"Prefill of {PROMPT}", "decoding": "Decoding", "long": f"After {LONG}"}
# VNNI and sdot do four products in a lane, as often as an FMA does one. AVX2 alone cannot reach this.
INTEGER_PEAK = 4


def configuration(shape: str) -> transformers.LlamaConfig:
    layers, width, inner, heads, key_heads, words = SHAPES[shape]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": CACHE}
    sizes |= {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    return transformers.LlamaConfig(**sizes, tie_word_embeddings=True)


def prepare(shape: str, folder: Path, tools: Path) -> None:
    model = functools.cache(lambda: transformers.LlamaForCausalLM(configuration(shape)).eval())
    source = folder / "bf16.gguf"
    for precision, kind in RIVALS.items():
        if not (folder / f"{kind}.gguf").exists():
            if not source.exists():
                llama_cpp.write_gguf(model(), "bf16", source)
            llama_cpp.quantize(tools / "llama-quantize", source, kind, folder / f"{kind}.gguf")
        if not (path := folder / f"{precision}.plan").exists():
            tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
            pc.compile_generator(model(), tokenizer, precision=precision, cache_length=CACHE).save(path)
    source.unlink(missing_ok=True)


def time_placedc(generator: pc.Generator, test: str) -> float:
    def start(length: int):
        generator.forget()
        next(tokens := generator.tokens(list(range(100, 100 + length)), NEW + 1, stop=False))
        return tokens

    tokens = start({"prefill": PROMPT, "decoding": 1, "long": LONG}[test])  # llama-bench warms up too
    return rate(PROMPT, lambda: start(PROMPT)) if test == "prefill" else rate(NEW, lambda: list(tokens))


def time_llama_cpp(program: Path, model: Path, test: str, flash: str) -> float:
    """With flash attention or without, whichever is faster."""
    sizes = ("-p", PROMPT, "-n", 0) if test == "prefill" else ("-p", 0, "-n", NEW, "-d", LONG if test == "long" else 0)
    return max(result["avg_ts"] for result in llama_cpp.bench(program, model, THREADS, "-fa", flash, *sizes))


def operations(shape: str) -> int:
    """Of matmuls, for each token of a prompt. Of the last layer, both sides compute little but the keys and values."""
    layers, width, inner, heads, key_heads, _ = SHAPES[shape]
    keys_and_values = 2 * width * (width // heads * key_heads)
    return 2 * ((layers - 1) * width * (2 * width + 3 * inner) + layers * keys_and_values)


def compare(shape: str, precision: str, test: str, arguments: argparse.Namespace) -> None:
    ours, theirs, limits, folder = [], [], [], arguments.folder / shape
    rival = arguments.tools / "llama-bench", folder / f"{RIVALS[precision]}.gguf"
    with pc.load(folder / f"{precision}.plan") as run:
        generator, size = pc.Generator(run), sum(shard.stored_bytes for shard in run.manifest.shards)
        for _ in range(arguments.rounds):
            roof = run.ceilings(THREADS)
            peak, bandwidth = INTEGER_PEAK * roof.flops / operations(shape), roof.memory_bytes / size
            limits.append(peak if test == "prefill" else bandwidth)
            ours.append(time_placedc(generator, test))
            time.sleep(PAUSE_SECONDS)
            theirs.append(time_llama_cpp(*rival, test, arguments.flash))
    speeds = f"{statistics.median(ours):.0f} | {statistics.median(theirs):.0f} | {median_ratio(ours, theirs):.2f}x"
    share = median_ratio(ours, limits)
    print(f"| {shape} | {precision}, {RIVALS[precision]} | {TESTS[test]} | {speeds} | {share:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for the plans and the GGUF files: about 4 GB")
    parser.add_argument("--tools", type=Path, required=True, help="the folder with llama-bench and llama-quantize")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--precisions", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS))
    parser.add_argument("--flash", default="0,1", help="the settings of flash attention that llama.cpp may choose from")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    print("| Model | Precisions | Test | placedc, tokens/s | llama.cpp | Ratio | Of the peak or the bandwidth |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
    for shape in arguments.shapes:
        (folder := arguments.folder / shape).mkdir(parents=True, exist_ok=True)
        prepare(shape, folder, arguments.tools)
        for precision, test in itertools.product(arguments.precisions, arguments.tests if arguments.rounds else ()):
            compare(shape, precision, test, arguments)


if __name__ == "__main__":
    main()
