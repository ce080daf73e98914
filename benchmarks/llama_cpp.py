"""Writes a Llama-style model as a GGUF file, and times it with llama.cpp's own benchmark."""

import functools
import json
import subprocess
from pathlib import Path

import gguf
import transformers

# The nearest in size to each of our precisions. Q8_0 takes 8.5 bits a weight.
FORMATS = {"fp32": "F32", "bf16": "BF16", "int8": "Q8_0"}


def write_gguf(model: transformers.LlamaForCausalLM, precision: str, path: Path) -> None:
    """With no vocabulary, because llama-bench feeds random tokens."""
    config, kind = model.config, gguf.GGMLQuantizationType[FORMATS[precision]]
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and transformers halves
            values = values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = kind if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def quantize(program: Path, source: Path, kind: str, path: Path) -> None:
    """With llama-quantize, which gives the head more bits than the rest."""
    subprocess.run([program, source, partial := path.with_suffix(".partial"), kind], capture_output=True, check=True)
    partial.replace(path)


def bench(program: Path, model: Path, threads: int, *options: object) -> list[dict[str, float]]:
    command = [program, "-m", model, "-t", threads, "-r", 1, "-o", "json", *options]
    return json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)


def tokens_per_second(program: Path, model: Path, threads: int, prompt: int, new: int) -> tuple[float, float]:
    """Of prefill and of decoding, each at the best of a few settings."""
    run = functools.partial(bench, program, model, threads, "-p", prompt)
    # A build with BLAS keeps to its own kernels only for small batches, and they can be the faster.
    tests = run("-n", new, "-fa", "0,1") + run("-n", 0, "-fa", 1, "-ub", 16)
    prefill, decode = (max(test["avg_ts"] for test in tests if test[key]) for key in ("n_prompt", "n_gen"))
    return prefill, decode
