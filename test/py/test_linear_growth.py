"""Loops of writes, and sampling with replacement, move memory in proportion to their size."""

import pytest
import torch

import placedc as pc
from compare import Function, assert_matches, check
from placedc.plan.program import Run


def rows(x):
    out = x.clone()
    for t in range(1, len(x)):
        out[t] += out[t - 1].tanh()
    return out


def overlapping_columns(x):
    out = torch.zeros_like(x).T
    for t in reversed(range(len(x) - 1)):
        out[:, t : t + 2] += x[t, :, None]
    return out


def strides(x):
    out = x.new_zeros(x.numel())
    for t in range(len(x)):
        out[t :: len(x)] = x[t] * 2
    return out


def elements(x):
    x = x.view(2, len(x), -1)
    out = torch.zeros_like(x)
    for t in range(x.shape[1]):
        out[t % 2, t] = x[t % 2, t].sin()
    return out


def looked_up(x):
    out, places = torch.zeros_like(x), torch.arange(len(x)).flip(0).split(1)
    for t, place in enumerate(places):
        out[place] = x[t] * 2
    return out


class Scaled(torch.nn.Module):
    def __init__(self, function, shape):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.rand(shape))

    def forward(self, x):
        return self.function(x * self.weight).square().sum()


def traffic(plan):
    """The bytes that the kernels of one call write."""
    (entry,) = plan.manifest.entries
    runs = [step for program in entry.programs for step in program.steps if isinstance(step, Run)]
    return sum(plan.manifest.cpu.kernels[step.kernel].cost.sizes[-1] for step in runs)


@pytest.mark.parametrize("loop", [rows, overlapping_columns, strides, elements, looked_up])
def test_a_loop_of_writes_and_its_gradient_copy_nothing(loop):
    x = torch.rand(12, 64)
    model = Scaled(loop, x.shape)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    plan = pc.compile_training(model, (x,), optimizer=optimizer)
    assert traffic(plan) < len(x) * x.nbytes  # a copy for each write
    with pc.load(plan) as run:
        loss = model(x)
        loss.backward()
        optimizer.step()
        assert_matches([run(x), run.state_dict()["weight"]], [loss.detach(), model.weight.detach()])


def test_a_loop_of_writes_over_ranks(device):
    check(rows, [torch.rand(5, 6)], placement=f"{device}:0,1", sbp={"inputs*": pc.split(1)})


def test_sampling_with_replacement_follows_the_weights(device):
    """A race of every class for every sample would take 10^10 steps."""
    weights = torch.zeros(10**5)
    weights[[7, 500, -2]] = torch.tensor([1.0, 2, 5])
    plan = pc.compile(Function(lambda x: x.multinomial(len(x), True)), (weights,), placement=f"{device}:0")
    with pc.load(plan, seed=0) as run:
        classes, counts = run(weights).unique(return_counts=True)
    assert classes.tolist() == [7, 500, len(weights) - 2]
    assert (counts / counts.sum()).tolist() == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
