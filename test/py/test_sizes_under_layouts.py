"""Run-time sizes on several ranks: split unevenly or to nothing, through stages and microbatches, and in training."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.export import Dim

import placedc as pc
from placed_models import Model, weight
from placedc.plan.program import Run
from training_models import Loss, check_training
from varying_sizes import check_calls

BATCH, LENGTH = Dim("batch", max=8), Dim("length", max=6)
SIZES = [(5, 3), (8, 6), (1, 1), (3, 5), (1, 6), (7, 2)]


def rows(*counts, columns=4):
    return [(torch.randn(count, columns),) for count in counts]


@pytest.mark.parametrize("sbp", ["S(0),S(0)", "S(1),S(1)"], ids=["batch", "length"])
def test_a_split_to_nothing_survives_flattening(sbp):
    model = Model(lambda m, x: (x.flatten(0, 1) @ m.w).tanh(), w=weight(4, 3))
    calls = [(torch.randn(*sizes, 4),) for sizes in SIZES]
    plan = check_calls(model, calls, (({0: BATCH, 1: LENGTH},),), placement="cpu:0,1/2,3", sbp={"x_0": sbp})
    assert not plan.boxings


@pytest.mark.parametrize(
    "options", [{"placement": "cpu:0,1,2,3", "sbp": {"x_0": "S(0)"}}, {"microbatches": 4}], ids=str
)
def test_ranks_and_microbatches_share_their_kernels(options):
    model = Model(lambda m, x: (x.cumsum(1).cumsum(1) @ m.w).mean(0), w=weight(4, 8))
    plan = check_calls(model, rows(5, 1, 8), (({0: BATCH},),), **options)
    runs = [step for program in plan.manifest.programs for step in program.steps if isinstance(step, Run)]
    assert sum(count == 4 for count in Counter(run.kernel for run in runs).values()) >= 2


def test_stages_of_different_widths_with_empty_microbatches():
    def forward(m, x):
        hidden = pc.to_global((x @ m.v).tanh(), "cpu:2,3,4", "S(0)") @ m.w
        return hidden, hidden.mean(0), hidden.amax()

    model = Model(forward, v=weight(4, 6), w=weight(6, 3))
    check_calls(model, rows(5, 8, 1, 2), (({0: BATCH},),), placement="cpu:0,1", sbp={"x_0": "S(0)"}, microbatches=3)


def test_a_split_cache_takes_any_number_of_rows():
    def forward(m, x):
        m.cache[m.length + torch.arange(x.shape[0])] = x
        m.length += x.shape[0]
        return m.cache.sum(0) + x

    model = Model(forward, cache=torch.zeros(20, 4), length=torch.tensor(0))
    check_calls(model, rows(3, 8, 1, 5), (({0: BATCH},),), placement="cpu:0,1,2", sbp={"cache": "S(0)", "x_0": "S(0)"})


def test_a_size_from_data_reaches_a_later_stage():
    def forward(m, x):
        picked = pc.to_global(x[x[:, 0] > 0], "cpu:2,3,4", "S(0)")
        return picked @ m.w, picked.sum(0)

    calls = [*rows(7, 8, 1), (-torch.ones(3, 4),)]
    options = {"placement": "cpu:0,1", "sbp": {"x_0": "S(0)"}, "microbatches": 2}
    check_calls(Model(forward, w=weight(4, 3)), calls, (({0: BATCH},),), **options)


def test_training_with_stages_meshes_microbatches_and_zero():
    model = Loss(lambda m, x: m.last(m.first(x).tanh()).square().mean(), first=nn.Linear(4, 6), last=nn.Linear(6, 2))
    options = {"stages": ["cpu:0,1", "cpu:2,3"], "stage_of": {"first": 0, "last": 1}, "sbp": {"x": "S(0)"}}
    check_training(model, rows(5, 1, 8, 3), dynamic_shapes=({0: BATCH},), microbatches=2, zero=3, **options)


def test_the_search_splits_a_size_that_varies():
    model = Model(lambda m, x: (x @ m.w).tanh() @ m.w / x.shape[0], w=weight(64, 64))
    plan = check_calls(
        model, rows(5, 4096, 1, columns=64), (({0: Dim("n", max=4096)},),), placement="cpu:0,1", auto=True
    )
    assert plan.manifest.entries[0].arguments[0][1].sbp == "S(0)"
