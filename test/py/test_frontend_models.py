"""Small stock Hugging Face models, with random weights, import and match eager PyTorch."""

import subprocess
import sys

import pytest
import torch
import transformers as hf

from placedc.frontend.interpreted import Interpreted

LAYERS = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6, "intermediate_size": 32}
WHISPER = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 1), ("attention_heads", 2)]}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text():
    return {
        "input_ids": torch.randint(50, (2, 7)),
        "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long(),
    }


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def decoded():
    return {"decoder_input_ids": torch.randint(50, (2, 3))}


MODELS = {
    "bert": lambda: (hf.BertModel(hf.BertConfig(**LAYERS, **TOKENS)), text()),
    "gpt2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=24, n_layer=2, n_head=3, **TOKENS)), text()),
    "llama": lambda: (
        hf.LlamaForCausalLM(hf.LlamaConfig(**LAYERS, **TOKENS, num_key_value_heads=2)),
        {**text(), "labels": torch.randint(50, (2, 7))},
    ),
    "t5": lambda: (
        hf.T5ForConditionalGeneration(hf.T5Config(d_model=16, d_kv=4, d_ff=32, num_layers=2, num_heads=3, **TOKENS)),
        text() | decoded(),
    ),
    "whisper": lambda: (
        hf.WhisperForConditionalGeneration(hf.WhisperConfig(d_model=16, max_source_positions=10, **WHISPER, **TOKENS)),
        {"input_features": torch.randn(2, 80, 20), **decoded()},
    ),
    "vit": lambda: (hf.ViTForImageClassification(hf.ViTConfig(**LAYERS, image_size=32, patch_size=8)), image()),
    "resnet": lambda: (
        hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])),
        image(),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_eager(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    results = Interpreted(model.eval(), (), inputs)(**inputs)
    expected = {key: value for key, value in model(**inputs).items() if not isinstance(value, hf.Cache)}
    torch.testing.assert_close(results, expected)


@pytest.mark.long
def test_a_saved_model_loads_where_transformers_is_not_yet_imported(tmp_path):
    model, inputs = MODELS["bert"]()
    torch.export.save(torch.export.export(model.eval(), (), {**inputs, "use_cache": False}), tmp_path / "bert.pt2")
    script = (
        "import sys; from placedc.frontend.interpreted import Interpreted;"
        "print(*Interpreted(sys.argv[1]).imported.signatures['main'].output_names)"
    )
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "bert.pt2"], capture_output=True, text=True)
    assert printed.stdout.split() == ["last_hidden_state", "pooler_output"], printed.stderr
