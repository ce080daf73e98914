"""Compiles a Llama-shaped model of 70B parameters from the meta device, without weights, and reports what that costs.

Each mesh is compiled in a process of its own, so that its peak memory is its own. A mesh is written as stages x data x
tensor. Meshes that differ only in their data axis have the same shard shapes, and should cost the same.
"""

import argparse
import math
import multiprocessing
import resource
import time

import numpy as np
import torch
import transformers

import placedc as pc

TOKENS = 2048
SPLITS = {
    "input_ids": "S(0),B",
    "*.[qkv]_proj.weight": "B,S(0)",
    "*.o_proj.weight": "B,S(1)",
    "*.gate_proj.weight": "B,S(0)",
    "*.up_proj.weight": "B,S(0)",
    "*.down_proj.weight": "B,S(1)",
    "*.embed_tokens.weight": "B,S(0)",
    "lm_head.weight": "B,S(0)",
}


def llama(layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()


def cpu_seconds() -> float:
    """With those of the tools that the compiler runs."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def measure(mesh: str, layers: int, microbatches: int, device: str) -> str:
    shape = _, data, _ = tuple(map(int, mesh.split("x")))
    stages = [pc.placement(device, ranks) for ranks in np.arange(math.prod(shape)).reshape(shape)]
    model, ids = llama(layers), torch.zeros(data * microbatches, TOKENS, dtype=torch.long, device="meta")
    wall, cpu = time.perf_counter(), cpu_seconds()
    plan = pc.compile(model, (ids,), stages=stages, sbp=SPLITS, microbatches=microbatches)
    wall, cpu = time.perf_counter() - wall, cpu_seconds() - cpu
    cells = (
        mesh,
        len(plan.peak_bytes),
        f"{sum(weight.numel() for weight in model.parameters()) / 1e9:.1f}B",
        f"{wall:.0f}",
        f"{cpu:.0f}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f}",
        len(plan.manifest.entries[0].programs),
        f"{(len(plan.code) + sum(map(len, plan.images))) / 2**10:.0f}",
        f"{max(plan.peak_bytes.values()) / 2**30:.1f}",
    )
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meshes", nargs="+", default=["4x2x8", "4x16x8"])
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    print(
        "| mesh | ranks | parameters | s | CPU s | peak GiB | programs | code, KiB | GiB a rank |\n"
        + "| --- " * 9
        + "|"
    )
    for mesh in arguments.meshes:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(measure, (mesh, arguments.layers, arguments.microbatches, arguments.device)), flush=True)


if __name__ == "__main__":
    main()
