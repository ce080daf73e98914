"""Which models a generator takes, and what one text leaves behind for the next."""

from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import placedc as pc
from compare import assert_matches
from placedc.frontend.pretrained import load_model, require_causal_model
from placedc.text.description import ATTACHMENT
from text_models import SMALL, last_logits, small_model, word_tokenizer

OVERFLOWS = 63
SEQ2SEQ = {"vocab_size": 64, "d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
SEQ2SEQ |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")}


@pytest.fixture(scope="module")
def model():
    """With attention as plain matmuls, which multiply the whole cache by zeros."""
    model = small_model(attn_implementation="eager")
    model.model.embed_tokens.weight.data[OVERFLOWS] = torch.inf
    return model


@pytest.fixture(scope="module")
def plan(model):
    return pc.compile_generator(model, word_tokenizer(), chunk_sizes=[4])


@pytest.mark.parametrize("forgets", [False, True])
def test_the_nan_of_one_text_never_reaches_another(model, plan, forgets):
    spoilt = [5, 6, 7, OVERFLOWS, 9, 10, 11, 12]
    with pc.load_generator(plan) as generator:
        for text in ([5, 6], spoilt[:3], [*spoilt[:3], 8, 9], [20], list(range(20, 32))):
            with pytest.raises(pc.InputError, match="gave nan"):
                generator.generate(spoilt)
            if forgets:
                generator.forget()
            np.testing.assert_allclose(generator.logits(text), last_logits(model, text), atol=1e-4)


def test_a_plan_holds_no_absolute_path(plan, tmp_path):
    plan.save(tmp_path / "model.plan")
    held = (tmp_path / "model.plan").read_bytes() + msgspec.json.encode(plan.manifest.attachments)
    assert b"modeling_llama.py" in held
    assert not [x for x in (transformers, torch, pc) if str(Path(x.__file__).parents[1]).encode() in held]


def test_a_description_of_format_1_loads(model, plan, monkeypatch):
    fields = msgspec.json.decode(plan.manifest.attachments[ATTACHMENT])
    first = ("cache_length", "entries", "stop_tokens", "tokenizer", "chat_template", "special_tokens")
    monkeypatch.setitem(
        plan.manifest.attachments, ATTACHMENT, msgspec.json.encode({x: fields[x] for x in first}).decode()
    )
    with pc.load_generator(plan) as generator:
        assert generator.generate("w5 w6", 1) == f" w{last_logits(model, [1, 5, 6]).argmax()}"


@pytest.mark.parametrize(
    ("kind", "name", "shape", "message"),
    [
        ("llama", "model.layers.0.mlp.down_proj.weight", None, "lacks model.layers.0.mlp.down_proj.weight"),
        ("llama", "lm_head.weight", None, "lacks lm_head.weight"),
        ("llama", "model.norm.weight", [3], r"model.norm.weight is \[3\] and not \[16\]"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w1.weight", None, "layers.0.mlp.experts.gate_up_proj"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.1.w2.weight", None, "layers.0.mlp.experts.down_proj"),
    ],
)
def test_a_checkpoint_that_does_not_fill_the_model_is_refused(kind, name, shape, message, tmp_path):
    small_model(kind).save_pretrained(tmp_path)
    weights = safetensors.torch.load((file := tmp_path / "model.safetensors").read_bytes())
    del weights[name]
    safetensors.torch.save_file(weights | ({name: torch.ones(shape)} if shape else {}), file, {"format": "pt"})
    with pytest.raises(pc.CompileError, match=message):
        pc.compile_generator(tmp_path, word_tokenizer())


@pytest.mark.parametrize("kind", ["whisper", "bart", "pegasus"])
def test_a_model_whose_encoder_would_be_dropped_is_refused(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SEQ2SEQ)
    config.save_pretrained(tmp_path / "whole")
    decoder = transformers.AutoModelForCausalLM.from_config(config).eval()
    decoder.save_pretrained(tmp_path / "decoder")
    for model in (tmp_path / "whole", tmp_path / "decoder", decoder):
        with pytest.raises(pc.CompileError, match="would drop the encoder"):
            pc.compile_generator(model, word_tokenizer())


def test_other_kinds_of_encoder_are_refused(tmp_path):
    with pytest.raises(pc.CompileError, match=r"encoder's output in transformer\.h\.0\.crossattention"):
        pc.compile_generator(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL, add_cross_attention=True)))
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=SMALL, vision_config=vision)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(pc.CompileError, match=r"encoder for images or sound \(vision_config\)"):
        pc.compile_generator(tmp_path)
    require_causal_model(load_model(tmp_path, text_only=True)[0], text_only=True)


def test_an_integer_precision_keeps_the_cache_in_16_bits(device):
    model = small_model(hidden_size=64, head_dim=32, num_key_value_heads=1, initializer_range=0.1)
    plan = pc.compile_generator(model, word_tokenizer(), precision="w8a8", placement=f"{device}:0", gpu="sm_90")
    assert {state.dtype.name for state in plan.manifest.states.values()} == {"bfloat16"}
    with pc.load_generator(plan) as generator:
        for tokens in (list(range(20)), list(range(21))):
            assert_matches(generator.logits(tokens), torch.from_numpy(last_logits(model, tokens)), 5e-2)
