"""The transformers config for each architecture that a GGUF file may name.

transformers' own table leaves out rope scaling, biases, and head sizes that do not follow from the width. It would
build another model than the file's, without a word.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import transformers

from placedc.plan.gguf.file import GgufFile
from placedc.plan.gguf.tensors import GgufTensor
from placedc.plan.lazy_array import read_whole

Config = dict[str, Any]

# Tensors that become a part of the config.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_YARN_OPTIONS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


class _Architecture(NamedTuple):
    model_type: str
    adjust: Callable[[GgufFile, Config], Config] = lambda file, common: {}
    rotates_part: bool = False  # whether rope may leave a part of each head alone


def config_of(file: GgufFile) -> transformers.PreTrainedConfig:
    architecture, depth, heads = _ARCHITECTURES[file.architecture], file.head_size, file.count("attention.head_count")
    if "token_embd.weight" not in file.tensors:
        raise file.damaged("it lacks the tensor token_embd.weight")
    common = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": file.count("embedding_length"),
        "intermediate_size": file.count("feed_forward_length"),
        "num_hidden_layers": file.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.count("attention.head_count_kv", heads),
        "head_dim": depth,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.own_setting("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if (rotated := file.count("rope.dimension_count", depth)) != depth:
        if not architecture.rotates_part:
            raise file.unsupported(f"rope on {rotated} of the {depth} dimensions of a head")
        common["rope_parameters"]["partial_rotary_factor"] = (rotated + 0.5) / depth  # transformers rounds down
    return transformers.AutoConfig.for_model(architecture.model_type, **common | architecture.adjust(file, common))


def _rope(file: GgufFile) -> Config:
    rope = {"rope_type": "default", "rope_theta": float(file.own_setting("rope.freq_base", float, 10_000))}
    kind = file.own_setting("rope.scaling.type", str, "linear")
    factor = float(file.own_setting("rope.scaling.factor", float, file.own_setting("rope.scale_linear", float, 1)) or 1)
    length = file.count("context_length")
    trained = file.count("rope.scaling.original_context_length", length)
    always, short, long = (_factors(file, name) for name in ROPE_FACTORS)
    is_scaled = kind != "none" and factor != 1
    if (always or long) and not is_scaled:
        # Llama 3's factors are LongRoPE's with no change of length.
        return rope | {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "original_max_position_embeddings": length if always else trained,
            "factor": 1.0 if always else length / trained,
            "attention_factor": float(file.own_setting("rope.scaling.attn_factor", float, 1)),
        }
    if (
        always
        or long
        or kind not in ("none", "linear", "yarn")
        or file.own_setting("rope.scaling.attn_factor", float, 1) != 1
    ):
        raise file.unsupported(f"rope scaling of the type {kind!r} with further factors")
    if not is_scaled:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        options = {name: file.own_setting(f"rope.scaling.{key}", float, None) for key, name in _YARN_OPTIONS.items()}
        rope |= {"original_max_position_embeddings": trained} | {k: v for k, v in options.items() if v is not None}
    return rope


def _factors(file: GgufFile, name: str) -> list[float] | None:
    return read_whole(GgufTensor(file, name)).tolist() if name in file.tensors else None


def _biases(file: GgufFile, common: Config) -> Config:
    names = file.tensors
    return {"attention_bias": "blk.0.attn_output.bias" in names, "mlp_bias": "blk.0.ffn_down.bias" in names}


def _phi3(file: GgufFile, common: Config) -> Config:
    trained = common["rope_parameters"].get("original_max_position_embeddings", common["max_position_embeddings"])
    window = file.own_setting("attention.sliding_window", int, 0)
    return {"sliding_window": window or None, "original_max_position_embeddings": trained}


def _local_attention(file: GgufFile, common: Config, window: int, period: int, layers_of_27b: int) -> Config:
    """Gemma's: all but the last of each `period` layers see a window. No setting tells the 27B's scale of scores."""
    layers, key = common["num_hidden_layers"], "attention.sliding_window_pattern"
    pattern = file.own_setting(key, object, period)
    is_local = pattern if isinstance(pattern, list) else [(n + 1) % file.count(key, period) for n in range(layers)]
    scalar = common["hidden_size"] // common["num_attention_heads"] if layers == layers_of_27b else common["head_dim"]
    return {
        "layer_types": ["sliding_attention" if window and local else "full_attention" for local in is_local],
        "sliding_window": window or common["max_position_embeddings"],
        "query_pre_attn_scalar": scalar,
    }


def _gemma2(file: GgufFile, common: Config) -> Config:
    return _local_attention(file, common, file.own_setting("attention.sliding_window", int, 4096), 2, 46) | {
        "attn_logit_softcapping": float(file.own_setting("attn_logit_softcapping", float, 50)),
        "final_logit_softcapping": float(file.own_setting("final_logit_softcapping", float, 30)),
        "attn_implementation": "eager",  # the default leaves the first of those out
    }


def _gemma3(file: GgufFile, common: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": float(file.own_setting("rope.freq_base_swa", float, 10_000))}
    return _local_attention(file, common, file.own_setting("attention.sliding_window", int, 0), 6, 62) | {
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": float(file.own_setting("final_logit_softcapping", float, 0)) or None,
    }


_ARCHITECTURES = {
    "llama": _Architecture("llama", _biases),
    "qwen2": _Architecture("qwen2"),
    "qwen3": _Architecture("qwen3"),
    "phi3": _Architecture("phi3", _phi3, rotates_part=True),
    "gemma": _Architecture("gemma"),
    "gemma2": _Architecture("gemma2", _gemma2),
    "gemma3": _Architecture("gemma3_text", _gemma3),
}
