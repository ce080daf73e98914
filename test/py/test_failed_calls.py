"""A call that fails a check changes no state, whatever the check depends on."""

import pytest
import torch
from torch import nn

import placedc as pc
from placed_models import Model, assert_matches
from training_models import adamw, assert_same_state, train_eagerly


def snapshot(run):
    return {name: torch.as_tensor(value) for name, value in sorted(run.state_dict().items())}


def assert_refused(run, *bad):
    before = snapshot(run)
    with pytest.raises(pc.InputError):
        run(*bad)
    assert_matches(snapshot(run), before, 0)


class DividedGradient(torch.autograd.Function):
    """Only its backward pass can fail."""

    @staticmethod
    def forward(x, divisor):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (4 // ctx.saved_tensors[0].long()), None


class LooksUpWhatItComputes(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.first, self.table = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Embedding(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, x):
        self.calls += 1
        hidden = DividedGradient.apply(self.first(self.tokens(ids)).tanh(), x[:, 1:])
        row = self.table((hidden.detach().sum(1) * 0 + x[:, 0]).long())
        return (row * hidden).square().mean()


STAGES = {"stage_of": {"tokens": 0, "first": 0, "table": 1}, "microbatches": 2}


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cuda", {"placement": "cuda:0,1", "sbp": {"ids": "S0", "x": "S0"}, "zero": 1}),
        ("cpu", {"stages": ["cpu:0,1", "cpu:2,3"], "sbp": {"ids": "S0", "x": "S0"}, "zero": 3, **STAGES}),
    ],
    indirect=["device"],
)
def test_a_failed_step_is_not_made(device, options):
    model = LooksUpWhatItComputes()
    good = torch.tensor([0, 4, 2, 1]), torch.tensor([[3.0, 1], [0, 2], [1, 1], [2, 4]])
    with pc.load(pc.compile_training(model, good, optimizer=adamw(model), **options)) as run:
        run(*good)
        for position, value in (((3, 0), 4), ((0, 1), 0)):
            (bad := good[1].clone())[position] = value
            assert_refused(run, good[0], bad)
        assert_refused(run, good[0] + 1, good[1])
        run(*good)
        train_eagerly(model, adamw(model), [good] * 2)  # the moments and the count of steps show in the weights
        assert_same_state(run.state_dict(), model, 1e-5)


def test_a_failed_step_draws_no_random_values():
    def loss(self, ids):
        return nn.functional.dropout(self.table(ids), 0.5).square().sum()

    model, ids = Model(loss, table=nn.Embedding(4, 16)).train(), torch.arange(4)
    plan = pc.compile_training(model, (ids,), optimizer=adamw(model))
    with pc.load(plan, seed=1) as run, pc.load(plan, seed=1) as undisturbed:
        assert_refused(run, ids + 1)
        assert run(ids) == undisturbed(ids)


def cached(self, at, new, scale):
    """The last index depends on what the cache holds after both writes, which overlap."""
    self.count += 1
    self.cache[1].transpose(0, 1)[at] = new
    self.cache[1, :, at[:1]] += 1
    self.sums.add_(new.sum(0))
    return self.count[None][(self.cache[1].amax() * scale).long()]


@pytest.mark.parametrize(
    ("device", "ranks", "sbp"), [("cpu", "0", "B"), ("cpu", "0,1,2", "S2"), ("cuda", "0,1", "S1")], indirect=["device"]
)
def test_writes_are_taken_back_without_a_copy_of_the_cache(device, ranks, sbp):
    model = Model(cached, cache=torch.randn(2, 2, 600, 8), count=torch.zeros(()), sums=torch.randn(2, 8))
    at, new, zero = torch.tensor([599, 3]), torch.randn(2, 2, 8), torch.zeros(1)
    plan = pc.compile(model, (at, new, zero), placement=f"{device}:{ranks}", sbp={"cache": sbp, "sums": "P"})
    assert max(program.arena for program in plan.manifest.entries[0].programs) < 600 * 8 * 4
    with pc.load(plan) as run:
        assert_refused(run, at, new, zero + 9)
        assert_refused(run, at + 1, new, zero)
        assert_matches(run(at, new, zero), model(at, new, zero))
        assert_matches(snapshot(run), dict(sorted(model.state_dict().items())))


def test_a_state_that_also_moves_or_is_shared_stays_as_it_was():
    def forward(self, at, new):
        self.ring.copy_(self.ring.index_copy(0, at, new).roll(1, 0))
        self.square.copy_(self.square.index_copy(0, at, new).T)
        self.a.copy_(total := self.a + new)
        self.b.copy_(total)
        return total

    states = {"ring": torch.randn(3, 3), "square": torch.randn(3, 3), "a": torch.randn(1, 3), "b": torch.randn(1, 3)}
    model, at, new = Model(forward, **states), torch.tensor([1]), torch.randn(1, 3)
    with pc.load(pc.compile(model, (at, new))) as run:
        assert_refused(run, at + 2, new)
        assert_matches(run(at, new), model(at, new))
        assert_matches(snapshot(run), dict(sorted(model.state_dict().items())))


def test_a_pipeline_takes_each_input_on_the_stage_that_uses_it():
    def loss(self, ids, labels):
        return nn.functional.cross_entropy(self.head(self.table(ids)), labels)

    model, ids = Model(loss, table=nn.Embedding(8, 4), head=nn.Linear(4, 8)), torch.arange(8)
    options = {"stages": ["cpu:0", "cpu:1"], "stage_of": {"table": 0, "head": 1}, "microbatches": 2}
    plan = pc.compile_training(model, (ids, ids.clone()), optimizer=adamw(model), **options)
    assert [str(layout.placement) for layout in plan.input_layouts.values()] == ["cpu:0", "cpu:1"]
