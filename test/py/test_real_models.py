"""Stock models with their real weights and padded masks."""

import functools

import pytest
import torch
import transformers

import placedc as pc
from compare import assert_matches

BERT_SPLITS = {
    "*.attention.self.*.weight": "S(0)",
    "*.intermediate.dense.weight": "S(0)",
    "*.output.dense.weight": "S(1)",
}
GPT2_SPLITS = {"*.c_attn.weight": "S(1)", "*.c_fc.weight": "S(1)", "*.c_proj.weight": "S(0)"}
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (transformers.AutoModel, BERT_SPLITS),
    "google-bert/bert-base-uncased": (transformers.AutoModel, BERT_SPLITS),
    "openai-community/gpt2": (transformers.AutoModelForCausalLM, GPT2_SPLITS),
}
SMALLEST, *LARGER = MODELS


@functools.lru_cache(maxsize=1)
def exported(name):
    """Exported once for all of its layouts."""
    model = MODELS[name][0].from_pretrained(name).eval()
    ids = torch.randint(1000, 20000, (4, 19), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(19) < torch.tensor([[19], [11], [3], [16]])).long()}
    with torch.no_grad():
        expected = dict(model(**inputs, use_cache=False))
    return torch.export.export(model, (), {**inputs, "use_cache": False}), inputs, expected, model


@pytest.mark.parametrize("name", [SMALLEST, *(pytest.param(name, marks=pytest.mark.long) for name in LARGER)])
def test_matches_eager_on_one_two_and_three_ranks(name):
    program, inputs, expected, model = exported(name)
    splits, layers = MODELS[name][1], model.config.num_hidden_layers
    by_batch = {"input_ids": "S(0)", "attention_mask": "S(0)"}
    for ranks, sbp in [(1, {}), (2, by_batch), (3, by_batch), (2, splits), (3, splits)]:
        plan = pc.compile(program, placement=pc.placement("cpu", range(ranks)), sbp=sbp)
        with pc.load(plan) as run:
            assert_matches(run(**inputs, use_cache=False), expected)

        if sbp is splits:
            assert [boxing.kind for boxing in plan.boxings] == ["all-reduce"] * 2 * layers
            assert {boxing.bytes for boxing in plan.boxings} == {
                2 * (ranks - 1) * 4 * 19 * model.config.hidden_size * 4
            }
            whole = sum(weight.nbytes for weight in model.parameters())
            split = layers * 12 * model.config.hidden_size**2 * 4
            assert all(size <= whole - split + split / ranks for size in plan.weight_bytes.values())
        else:
            assert plan.boxings == []
