"""Writes test/samples/gguf with llama.cpp's own converter and llama-quantize, from tiny random models.

    python scripts/write_gguf_samples.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE

logits.npz holds what the original models give for the tokens 0, 1, 2...
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

SAMPLES = Path(__file__).parents[1] / "test/samples/gguf"
TOKENS = 24
TINY = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64, "pad_token_id": 0}
TRAINED = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0], **TRAINED}
GEMMA = {"head_dim": 4, "query_pre_attn_scalar": 4, "sliding_window": 5}
GEMMA3_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 100.0}}
GEMMA3_ROPE |= {"sliding_attention": {"rope_type": "default", "rope_theta": 10.0}}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "head_dim": 12, "rope_parameters": LLAMA3 | {"rope_theta": 50.0}},
    "mistral": {"tie_word_embeddings": True},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0, **TRAINED}},
    "qwen3": {"head_dim": 12},
    "phi3": {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, "sliding_window": 9, **TRAINED},
    "gemma": {"head_dim": 4},
    "gemma2": GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
}
# One model that has every type.
MIXED = {"vocab_size": 288, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
MIXED |= {"num_key_value_heads": 2, "tie_word_embeddings": False}
TYPES = {"attn_q": "q4_0", "attn_k": "q8_0", "attn_v": "q5_1", "attn_output": "q5_0"}
TYPES |= {"ffn_gate": "q4_k", "ffn_up": "q4_1", "ffn_down": "q5_k"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_model(kind: str, options: dict, spread: float) -> transformers.PreTrainedModel:
    """Its numbers are exact in bf16 and f16, even with 1 added to a norm's."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY | options, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_((torch.randn_like(parameter) * spread * 256).round().clip(-127, 127) / 256)
        parameter += parameter.ndim == 1 and not kind.startswith("gemma")
    return model


def small_tokenizer() -> transformers.PreTrainedTokenizerFast:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(add_prefix_space=False)])
    special, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=288, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator(["the model reads the tokens, and then    writes the next one"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0], chat_template=TEMPLATE)


def convert(model: transformers.PreTrainedModel, path: Path, kind: str, tokenizer: object = None) -> None:
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        (tokenizer or small_tokenizer()).save_pretrained(folder)
        converter = conversion.get_model_class(type(model).__name__)(Path(folder), gguf.LlamaFileType[kind], path)
        converter.get_vocab_base_pre = lambda _: "smollm"  # it knows only the tokenizers of published models
        converter.set_vocab = converter._set_vocab_gpt2 if tokenizer else converter._set_vocab_none
        converter.write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("quantize", type=Path)
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.source), str(arguments.source / "gguf-py")]
    SAMPLES.mkdir(exist_ok=True)
    logits = {}
    for kind, options in ARCHITECTURES.items():
        model = random_model(kind, options, 0.3)
        logits[kind] = model(torch.arange(TOKENS)[None]).logits[0, -1].numpy()
        convert(model, SAMPLES / f"{kind}.gguf", "MOSTLY_BF16" if kind == "qwen3" else "MOSTLY_F16")
    np.savez(SAMPLES / "logits.npz", **logits)
    with tempfile.TemporaryDirectory() as folder:
        convert(random_model("llama", MIXED, 0.05), whole := Path(folder, "whole.gguf"), "ALL_F32", small_tokenizer())
        types = [f"--tensor-type={name}={kind}".split("=", 1) for name, kind in TYPES.items()]
        options = ["--token-embedding-type", "q4_k", *(word for pair in types for word in pair)]
        subprocess.run([arguments.quantize, *options, whole, SAMPLES / "mixed.gguf", "Q4_K_M", "1"], check=True)


if __name__ == "__main__":
    main()
