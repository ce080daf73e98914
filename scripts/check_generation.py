"""Checks that real models give transformers' 64 greedy tokens in fp32, under four layouts each."""

import sys
import time

import torch
import transformers

import placedc as pc

NEW_TOKENS = 64
PROMPT = (
    "A compiler reads a program in one language and writes it out in another. The first ones were built in the 1950s, "
    "when most programmers doubted that a machine could match code written by hand. What changed their minds was"
)
# With the splits of a model that has no tensor-parallel plan of its own.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": None,
    "openai-community/gpt2": {"*.c_attn.weight": "S(1)", "*.c_fc.weight": "S(1)", "*.c_proj.weight": "S(0)"},
}
LAYOUTS = {
    "one rank": {},
    "2 ranks": {"placement": "cpu:0,1"},
    "3 ranks": {"placement": "cpu:0,1,2"},
    "2 stages": {"stages": ["cpu:0", "cpu:1"]},
}


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = 0
    for name, splits in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = torch.tensor([tokenizer(PROMPT)["input_ids"]])
        generated = model.generate(ids, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)
        expected = generated[0, ids.shape[1] :].tolist()
        for layout, options in LAYOUTS.items():
            start, sbp = time.process_time(), splits if "placement" in options else None
            plan = pc.compile_generator(model, tokenizer, cache_length=256, chunk_sizes=[32], sbp=sbp, **options)
            seconds = time.process_time() - start
            with pc.load_generator(plan) as generator:
                tokens = list(generator.tokens(PROMPT, NEW_TOKENS, stop=False))
            same = sum(ours == theirs for ours, theirs in zip(tokens, expected, strict=True))
            failures += same != NEW_TOKENS
            moves = [boxing for boxing in plan.boxings if boxing.entry == "decode"]
            print(
                f"{name}, {layout}: {same} of {NEW_TOKENS} tokens agree; "
                f"{max(plan.weight_bytes.values()) / 1e6:.0f} MB on the largest rank; "
                f"{len(moves)} boxings move {sum(boxing.bytes for boxing in moves)} bytes a token; "
                f"compiled in {seconds:.0f} s",
                flush=True,
            )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
