"""The transformers config for each architecture that a GGUF file may name.

transformers' own table leaves out rope scaling, biases, and head sizes that do not follow from the width. It would
build another model than the file's, without a word.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import transformers

from placedc.frontend.gguf.file import GgufFile

Config = dict[str, Any]

# Tensors that become a part of the config.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_YARN_OPTIONS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


class _Settings:
    """Those under the architecture's name."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.prefix = file, file.setting("general.architecture", str)

    def get(self, key: str, kind: type, *default: object) -> Any:
        return self.file.setting(f"{self.prefix}.{key}", kind, *default)

    def count(self, key: str, *default: int) -> int:
        if (value := self.get(key, int, *default)) < 1:
            raise self.file.damaged(f"{self.prefix}.{key} is {value}")
        return value

    def factors(self, name: str) -> list[float] | None:
        if name not in self.file.tensors:
            return None
        return gguf.dequantize(self.file.read_rows(name, range(1)), self.file.tensors[name].kind)[0].tolist()


class Architecture(NamedTuple):
    model_type: str
    adjust: Callable[[_Settings, Config], Config] = lambda settings, common: {}
    interleaves: bool = False  # the halves of each head of its queries and keys, since llama.cpp rotates neighbours
    norm_offset: float = 0  # what its norms' weights have had added to them
    rotates_part: bool = False  # whether rope may leave a part of each head alone


def architecture_of(file: GgufFile) -> Architecture:
    settings = _Settings(file)
    if settings.prefix not in ARCHITECTURES:
        remedy = f"use one of {', '.join(ARCHITECTURES)}, or compile the model that it was made from"
        raise file.unsupported(f"the architecture {settings.prefix!r}", remedy)
    if settings.get("expert_count", int, 0):
        raise file.unsupported("a mixture of experts")
    return ARCHITECTURES[settings.prefix]


def config_of(file: GgufFile) -> transformers.PreTrainedConfig:
    settings, architecture = _Settings(file), architecture_of(file)
    if "token_embd.weight" not in file.tensors or settings.count("block_count") > len(file.tensors):
        raise file.damaged("it lacks the tensor token_embd.weight, or those of some layers")
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    depth = settings.count("attention.key_length", width // heads)
    common = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_hidden_layers": settings.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": depth,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(settings),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if (rotated := settings.count("rope.dimension_count", depth)) != depth:
        if not architecture.rotates_part:
            raise file.unsupported(f"rope on {rotated} of the {depth} dimensions of a head")
        common["rope_parameters"]["partial_rotary_factor"] = (rotated + 0.5) / depth  # transformers rounds down
    return transformers.AutoConfig.for_model(architecture.model_type, **common | architecture.adjust(settings, common))


def _rope(settings: _Settings) -> Config:
    rope = {"rope_type": "default", "rope_theta": float(settings.get("rope.freq_base", float, 10_000))}
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = float(settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 1)) or 1)
    length = settings.count("context_length")
    trained = settings.count("rope.scaling.original_context_length", length)
    always, short, long = map(settings.factors, ROPE_FACTORS)
    is_scaled = kind != "none" and factor != 1
    if (always or long) and not is_scaled:
        # Llama 3's factors are LongRoPE's with no change of length.
        return rope | {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "original_max_position_embeddings": length if always else trained,
            "factor": 1.0 if always else length / trained,
            "attention_factor": float(settings.get("rope.scaling.attn_factor", float, 1)),
        }
    if (
        always
        or long
        or kind not in ("none", "linear", "yarn")
        or settings.get("rope.scaling.attn_factor", float, 1) != 1
    ):
        raise settings.file.unsupported(f"rope scaling of the type {kind!r} with further factors")
    if not is_scaled:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        options = {name: settings.get(f"rope.scaling.{key}", float, None) for key, name in _YARN_OPTIONS.items()}
        rope |= {"original_max_position_embeddings": trained} | {k: v for k, v in options.items() if v is not None}
    return rope


def _biases(settings: _Settings, common: Config) -> Config:
    names = settings.file.tensors
    return {"attention_bias": "blk.0.attn_output.bias" in names, "mlp_bias": "blk.0.ffn_down.bias" in names}


def _phi3(settings: _Settings, common: Config) -> Config:
    trained = common["rope_parameters"].get("original_max_position_embeddings", common["max_position_embeddings"])
    window = settings.get("attention.sliding_window", int, 0)
    return {"sliding_window": window or None, "original_max_position_embeddings": trained}


def _local_attention(settings: _Settings, common: Config, window: int, period: int, layers_of_27b: int) -> Config:
    """Gemma's: all but the last of each `period` layers see a window. No setting tells the 27B's scale of scores."""
    layers, key = common["num_hidden_layers"], "attention.sliding_window_pattern"
    pattern = settings.get(key, object, period)
    is_local = pattern if isinstance(pattern, list) else [(n + 1) % settings.count(key, period) for n in range(layers)]
    scalar = common["hidden_size"] // common["num_attention_heads"] if layers == layers_of_27b else common["head_dim"]
    return {
        "layer_types": ["sliding_attention" if window and local else "full_attention" for local in is_local],
        "sliding_window": window or common["max_position_embeddings"],
        "query_pre_attn_scalar": scalar,
    }


def _gemma2(settings: _Settings, common: Config) -> Config:
    return _local_attention(settings, common, settings.get("attention.sliding_window", int, 4096), 2, 46) | {
        "attn_logit_softcapping": float(settings.get("attn_logit_softcapping", float, 50)),
        "final_logit_softcapping": float(settings.get("final_logit_softcapping", float, 30)),
        "attn_implementation": "eager",  # the default leaves the first of those out
    }


def _gemma3(settings: _Settings, common: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": float(settings.get("rope.freq_base_swa", float, 10_000))}
    return _local_attention(settings, common, settings.get("attention.sliding_window", int, 0), 6, 62) | {
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": float(settings.get("final_logit_softcapping", float, 0)) or None,
    }


# Files of Mistral and SmolLM name the architecture "llama".
ARCHITECTURES = {
    "llama": Architecture("llama", _biases, interleaves=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture("phi3", _phi3, rotates_part=True),
    "gemma": Architecture("gemma", norm_offset=1),
    "gemma2": Architecture("gemma2", _gemma2, norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1),
}
