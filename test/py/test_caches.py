"""Caches that a model writes at run-time positions, and entries that share them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import placedc as pc
from placed_models import Model, assert_matches, check

CAPACITY, HEADS, DEPTH = 500, 3, 64


def by_index_copy(cache, start, new):
    return cache.index_copy_(3, start + torch.arange(new.shape[3]), new)[1]


def by_index_put(cache, start, new):
    cache[:, :, :, start + torch.arange(new.shape[3])] = new
    return cache[1]


def by_slice(cache, start, new):
    first, count = start.item(), new.shape[3]
    torch._check(first >= 0)
    torch._check(first + count <= CAPACITY)
    cache[:, :, :, first : first + count] = new
    return cache[1]


def layer_by_layer(cache, start, new):
    """One buffer holds all layers, and has room for a larger batch."""
    for layer in range(2):
        cache[layer, :1, :, start + torch.arange(new.shape[3])] = new[layer, :1]
    return cache[1]


WRITES = [by_index_copy, by_index_put, by_slice, layer_by_layer]


def attending(write):
    """Grouped-query attention over a cache of [layers, batch, heads, positions, depth], with a counter."""

    def forward(self, query, new):
        start, count = self.length.clone(), query.shape[2]
        self.length.add_(count)
        keys = write(self.cache, start, new)
        mask = torch.arange(CAPACITY) <= (start + torch.arange(count))[:, None]
        return nn.functional.scaled_dot_product_attention(query, keys, keys, mask, enable_gqa=True)

    return Model(forward, cache=torch.randn(2, 2, HEADS, CAPACITY, DEPTH), length=torch.tensor(CAPACITY - 8))


def inputs(count):
    return torch.randn(2, 2 * HEADS, count, DEPTH), torch.randn(2, 2, HEADS, count, DEPTH)


@pytest.mark.parametrize(("ranks", "sbp"), [("0", "B"), ("0,1", "S2"), ("0,1,2", "S3")])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.sampled("device", "write", "sbp")
def test_a_write_is_in_place_and_all_or_nothing(device, write, ranks, sbp):
    model = attending(write)
    entries = {"one": (inputs(1), {}), "three": (inputs(3), {})}
    plan = pc.compile(model, entries=entries, placement=f"{device}:{ranks}", sbp={"cache": sbp})
    # A copy of even one head's keys would show in the working memory.
    one_head = CAPACITY * DEPTH * 4
    assert max(program.arena for entry in plan.manifest.entries for program in entry.programs) < one_head
    assert sum(boxing.bytes for boxing in plan.boxings) < one_head
    with pc.load(plan) as run:
        for count in (3, 1, 3):
            assert_matches(run(*(given := inputs(count))), model(*given))
        with pytest.raises(pc.InputError):  # only the first of the three would fit
            run(*inputs(3))
        assert_matches(dict(sorted(run.state_dict().items())), dict(sorted(model.state_dict().items())), 0)
        assert_matches(run(*(given := inputs(1))), model(*given))


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.sampled("device", "queries", "is_additive")
def test_attention_over_a_cache_split_by_position_with_queries_that_see_nothing(device, queries, is_additive):
    def forward(self, query, at, mask):
        self.keys.index_copy_(2, at, query[:, :2, :1])
        return nn.functional.scaled_dot_product_attention(query, self.keys, self.keys, mask, enable_gqa=True)

    mask = torch.rand(1, 4, queries, 7) < 0.5
    mask[0, 1] = False
    mask = torch.where(mask, torch.randn(7), -torch.inf) if is_additive else mask
    given = torch.randn(1, 4, queries, 8), torch.tensor([5]), mask
    check(Model(forward, keys=torch.randn(1, 2, 7, 8)), *given, placement=f"{device}:0,1,2", sbp={"keys": "S2"})


def test_scatters_through_any_view_of_a_state(device):
    def forward(self, at, x):
        self.a.permute(2, 0, 1).index_add_(0, at, x.permute(2, 0, 1))
        self.b[1, ::2].T[at] = x[0, :2].T
        self.c.scatter_(1, at.expand(3, 5, 3).remainder(4).transpose(1, 2).cumsum(1) % 4, 7.0)
        return self.a.sum(), self.b[1].index_fill(1, at, 2.0)

    model = Model(forward, **{name: torch.randn(3, 4, 5) for name in "abc"})
    at, x, eager = torch.tensor([4, 0, 2]), torch.randn(3, 4, 3), copy.deepcopy(model)
    with pc.load(pc.compile(model, (at, x), placement=f"{device}:0")) as run:
        for _ in range(2):
            assert_matches(run(at, x), eager(at, x))
        assert_matches([run.state_dict()[name] for name in "abc"], [eager.a, eager.b, eager.c])


def stored_bytes(plan):
    return sum(memory.nbytes for memory in plan.stored)


def test_entries_share_weights_and_what_is_folded_from_them():
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())]
    model = nn.Sequential(*layers).eval()
    for norm in model[1::3]:
        norm.running_var.uniform_(0.5, 2)
    examples = {f"side_{side}": ((torch.randn(1, 32, side, side),), {}) for side in (4, 5, 6)}
    one = pc.compile(model, *examples["side_6"])
    three = pc.compile(model, entries=examples)
    assert stored_bytes(three) == stored_bytes(one)
    ports = 2 * 4 * 32 * (4 * 4 + 5 * 5)
    assert three.peak_bytes[0] <= one.peak_bytes[0] + ports
    with pc.load(three) as run, torch.no_grad():
        for args, _ in examples.values():
            assert_matches(run(*args), model(*args))


def test_entries_agree_on_the_stage_of_every_weight():
    def forward(self, x):
        # Alone, a long input would be cut inside the attention, and a short one among the linear layers.
        for _ in range(6):
            x = nn.functional.scaled_dot_product_attention(x, x, x)
        return self.layers(x)

    model = Model(forward, layers=nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))))
    short, long = torch.randn(1, 1, 1, 64), torch.randn(1, 1, 512, 64)
    stages = ["cpu:0", "cpu:1"]
    alone = pc.compile(model, short, stages=stages)
    assert pc.compile(model, long, stages=stages).weight_bytes != alone.weight_bytes
    both = pc.compile(model, entries={"short": ((short,), {}), "long": ((long,), {})}, stages=stages)
    assert both.weight_bytes == alone.weight_bytes
    with pc.load(both) as run, torch.no_grad():
        assert_matches([run(short), run(long)], [model(short), model(long)])


def test_a_program_with_a_dynamic_length_is_specialised_and_nothing_is_padded():
    model = nn.Linear(4, 3)
    program = torch.export.export(model, (torch.randn(5, 4),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    plan = pc.compile(program, entries={f"rows_{n}": ((torch.randn(n, 4),), {}) for n in (1, 8)})
    with pc.load(plan) as run, torch.no_grad():
        for x in (torch.randn(1, 4), torch.randn(8, 4)):
            assert_matches(run(x), model(x))
        with pytest.raises(pc.InputError, match=r"(?s)fit none.*rows_1.*rows_8"):
            run(np.zeros((7, 4), np.float32))
