"""Run-time sizes on several ranks: split unevenly or to nothing, through stages and microbatches, and in training."""

import pytest
import torch
from torch.export import Dim

import placedc as pc
from placed_models import Model, weight
from training_models import EVERYTHING, check_training, tiny_gpt, token_batches
from varying_sizes import check_calls

BATCH, LENGTH = Dim("batch", max=8), Dim("length", max=6)
TOKENS = {name: {0: BATCH, 1: LENGTH} for name in ("ids", "labels")}
SIZES = [(5, 3), (8, 6), (1, 2), (3, 5), (1, 6), (7, 2)]


def token_calls():
    return [token_batches(1, batch, length)[0] for batch, length in SIZES]


def rows(*counts, columns=4):
    return [(torch.randn(count, columns),) for count in counts]


@pytest.mark.parametrize("sbp", ["S(0)", "S(1)"], ids=["batch", "length"])
def test_a_transformer_on_more_ranks_than_it_has_rows(sbp):
    plan = check_calls(tiny_gpt(1), token_calls(), TOKENS, placement="cpu:0,1,2,3", sbp={"ids": sbp, "labels": sbp})
    # The split survives the flattening of batch x length, so only attention needs another rank's activations.
    gathered = [boxing for boxing in plan.boxings if boxing.kind != "all-reduce"]
    assert len(gathered) == (0 if sbp == "S(0)" else 2), gathered


def test_ranks_share_their_kernels():
    model = Model(lambda m, x: (x @ m.w).softmax(1).mean(0), w=weight(4, 8))
    plans = [
        check_calls(model, rows(5, 1, 8), (({0: BATCH},),), placement=ranks, sbp={"x_0": "S(0)"})
        for ranks in ("cpu:0,1,2", "cpu:0,1,2,3,4,5")
    ]
    assert len(plans[0].manifest.cpu.kernels) == len(plans[1].manifest.cpu.kernels)


def test_stages_of_different_widths_with_empty_microbatches():
    def forward(m, x):
        hidden = pc.to_global((x @ m.v).tanh(), "cpu:2,3,4", "S(0)") @ m.w
        return hidden, hidden.mean(0), hidden.amax()

    model = Model(forward, v=weight(4, 6), w=weight(6, 3))
    check_calls(model, rows(5, 8, 1, 2), (({0: BATCH},),), placement="cpu:0,1", sbp={"x_0": "S(0)"}, microbatches=3)


@pytest.mark.parametrize("sbp", ["S(0)", "S(1)"])
def test_a_split_cache_takes_any_number_of_rows(sbp):
    def forward(m, x):
        m.cache[m.length + torch.arange(x.shape[0])] = x
        m.length += x.shape[0]
        return m.cache.sum(0) + x

    model = Model(forward, cache=torch.zeros(20, 4), length=torch.tensor(0))
    check_calls(model, rows(3, 8, 1, 5), (({0: BATCH},),), placement="cpu:0,1,2", sbp={"cache": sbp, "x_0": "S(0)"})


def test_a_size_from_data_reaches_a_later_stage():
    def forward(m, x):
        picked = pc.to_global(x[x[:, 0] > 0], "cpu:2,3,4", "S(0)")
        return picked @ m.w, picked.sum(0)

    calls = [*rows(7, 8, 1), (-torch.ones(3, 4),)]
    options = {"placement": "cpu:0,1", "sbp": {"x_0": "S(0)"}, "microbatches": 2}
    check_calls(Model(forward, w=weight(4, 3)), calls, (({0: BATCH},),), **options)


def test_training_with_stages_meshes_microbatches_and_zero():
    check_training(tiny_gpt(), token_calls(), dynamic_shapes=TOKENS, **EVERYTHING)


def test_the_search_splits_a_size_that_varies():
    model = Model(lambda m, x: (x @ m.w).tanh() @ m.w, w=weight(64, 64))
    plan = check_calls(
        model, rows(5, 4096, 1, columns=64), (({0: Dim("n", max=4096)},),), placement="cpu:0,1", auto=True
    )
    assert plan.manifest.entries[0].arguments[0][1].sbp == "S(0)"
