"""Rotary embeddings whose frequencies depend on the text's length, against transformers."""

import copy

import numpy as np
import pytest
import torch

import placedc as pc
from placedc.frontend.rotary import traceable_rotary
from text_models import last_logits, small_model, word_tokenizer

TRAINED = 12
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": TRAINED}
LONGROPE |= {"short_factor": [1.0, 1.0, 1.5, 1.5], "long_factor": [2.0, 4.0, 8.0, 16.0]}
TOKENS = np.random.default_rng(0).integers(3, 64, 32).tolist()


def dynamic_model():
    return small_model(rope_parameters=dict(DYNAMIC), max_position_embeddings=TRAINED)


def test_longrope_on_both_sides_of_its_switch_and_across_it():
    model = small_model("phi3", rope_parameters=dict(LONGROPE), original_max_position_embeddings=TRAINED)
    with pc.load_generator(pc.compile_generator(model, word_tokenizer(), chunk_sizes=[4])) as generator:
        for length in (9, 30, 12, 13, 11, 12, 20, 21, 3):  # each reuses what it can of the one before
            expected = last_logits(model, TOKENS[:length])
            np.testing.assert_allclose(generator.logits(TOKENS[:length]), expected, atol=1e-4)
        expected = model.generate(torch.tensor([TOKENS[:9]]), max_new_tokens=10, do_sample=False, eos_token_id=None)
        assert list(generator.tokens(TOKENS[:9], 10, stop=False)) == expected[0, 9:].tolist()


def test_dynamic_rope_generates_within_its_trained_length():
    model = dynamic_model()
    expected = last_logits(model, TOKENS[:TRAINED])
    last_logits(model, TOKENS)  # leaves the module with scaled frequencies
    with pc.load_generator(pc.compile_generator(model, word_tokenizer(), chunk_sizes=[])) as generator:
        np.testing.assert_allclose(generator.logits(TOKENS[:TRAINED]), expected, atol=1e-4)
    with pytest.raises(pc.CompileError, match=f"dynamic RoPE .* ask for {TRAINED} or fewer"):
        pc.compile_generator(model, word_tokenizer(), cache_length=TRAINED + 1)


@pytest.mark.parametrize("rope", [DYNAMIC, LONGROPE], ids=lambda rope: rope["rope_type"])
def test_a_compiled_rotary_embedding_follows_eager_from_call_to_call(rope):
    rotary = small_model(rope_parameters=dict(rope), max_position_embeddings=TRAINED).model.rotary_emb
    x, positions = torch.zeros(1), torch.arange(4)[None]
    rotary(x, positions + 14)
    attributes = dict(vars(rotary)), list(rotary._buffers)
    with pc.load(pc.compile(rotary, (x, positions))) as run:
        assert (vars(rotary), list(rotary._buffers)) == attributes
        for start in (10, 20, 15, 8, 7, 8, 9, 0):
            torch.testing.assert_close(run(x, positions + start), rotary(x, positions + start), atol=1e-5, rtol=0)


def test_each_type_of_layer_has_its_own_scaling():
    rope = {"full_attention": dict(DYNAMIC), "sliding_attention": dict(LONGROPE)}
    options = {"layer_types": list(rope), "num_hidden_layers": 2, "max_position_embeddings": TRAINED}
    model = small_model("gemma3_text", rope_parameters=rope, **options)
    eager = copy.deepcopy(model)
    with traceable_rotary(model):
        for length in (5, 30, 20, 12, 11):
            expected = last_logits(eager, TOKENS[:length])
            np.testing.assert_allclose(last_logits(model, TOKENS[:length]), expected, atol=1e-5)


class RotaryLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rotary, self.weight = dynamic_model().model.rotary_emb, torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        cos, sin = self.rotary(x, torch.arange(len(x))[None])
        return (x * self.weight * cos + sin).square().mean()


def test_dynamic_rope_trains_past_its_trained_length():
    model, x = RotaryLoss(), torch.randn(20, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pc.load(pc.compile_training(model, (x,), optimizer=optimizer)) as step:
        for _ in range(3):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            optimizer.step()
            assert float(step(x)) == pytest.approx(loss.item(), rel=1e-4)
