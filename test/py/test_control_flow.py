"""torch.cond, while_loop and scan, against the Python that they stand for."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan

import placedc as pc
from compare import Function, assert_matches
from placedc.frontend.interpreted import Interpreted

cond, while_loop = torch.cond, torch.while_loop


@pytest.fixture(autouse=True)
def without_dynamo():
    """Eagerly these ops go through torch.compile, which is slow and changes nothing."""
    with torch.compiler.set_stance("force_eager"):
        yield


def python_cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def python_scan(step, state, xs):
    outputs = []
    for x in xs:
        state, output = step(state, x)
        outputs.append(output)
    return state, torch.stack(outputs)


class Gated(nn.Module):
    """A branch for each layer, then a scan with a branch inside it."""

    def __init__(self):
        super().__init__()
        self.layers, self.cell = nn.ModuleList(nn.Linear(6, 6) for _ in range(2)), nn.Linear(6, 6)
        self.cond, self.scan = cond, scan

    def forward(self, x):
        for layer in self.layers:  # by the time of the gradient, `layer` is another
            x = self.cond(x.sum() > 0, lambda x: layer(x).tanh(), lambda x: x.cos() * layer.bias, (x,))  # noqa: B023

        def step(state, row):
            new = self.cond(row.mean() > 0, lambda: self.cell(state) + row, lambda: state * row, ()).tanh()
            return new, new * x[:, 0]

        last, all_ = self.scan(step, torch.ones_like(x[:, 0]), x.transpose(0, 1))
        return last.square().mean() + all_.mean()

    def in_python(self):
        twin = copy.deepcopy(self)
        twin.cond, twin.scan = python_cond, python_scan
        return twin


LAYOUTS = [{}, {"placement": "cpu:0,1", "sbp": {"x": "S(0)"}}, {"placement": "cpu:0,1", "sbp": {"cell.weight": "S(1)"}}]


@pytest.mark.parametrize("options", LAYOUTS[::2])
def test_branches_and_scans_follow_the_data(options):
    model, inputs = Gated(), [torch.randn(3, 4, 6) + shift for shift in (-1, 0, 1)]
    with pc.load(pc.compile(model, (inputs[0],), **options)) as run, torch.no_grad():
        for x in inputs:
            assert_matches(run(x), model.in_python()(x))


def test_branches_and_scans_train():
    model = Gated()
    twin, inputs = model.in_python(), [torch.randn(3, 4, 6) + shift for shift in (-1, 0, 1, 0)]
    plan = pc.compile_training(model, (inputs[0],), optimizer=torch.optim.SGD(model.parameters(), 0.5), **LAYOUTS[1])
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    with pc.load(plan) as run:
        for x in inputs:
            optimizer.zero_grad()
            (loss := twin(x)).backward()
            optimizer.step()
            assert_matches(run(x), loss.detach())
        assert_matches(run.state_dict(), dict(twin.state_dict()))


def collatz(n):
    def step(n, count):
        return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1, ()), count + 1

    return while_loop(lambda n, count: n != 1, step, (n, torch.zeros((), dtype=torch.int64)))[1]


def test_a_loop_runs_as_often_as_its_data_says(device):
    example = (torch.tensor(6),)
    with pc.load(pc.compile(Function(collatz), example, placement=f"{device}:0")) as run:
        assert [int(run(torch.tensor(n))) for n in (1, 6, 7)] == [0, 8, 16]
    assert Interpreted(Function(collatz), example)(torch.tensor(27)) == 111


class Looker(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, table, index, wanted):
        self.total += 1 + cond(wanted, lambda: table[index].sum(), lambda: table.sum(), ())
        return self.total.clone()


def test_only_the_branch_that_is_taken_can_fail_and_then_no_state_changes():
    table, outside, yes = torch.tensor([1.0, 2.0]), torch.tensor([5]), torch.tensor(True)
    with pc.load(pc.compile(Looker(), (table, outside * 0, yes))) as run:
        assert run(table, outside, ~yes) == 4
        with pytest.raises(pc.InputError, match="out of range"):
            run(table, outside, yes)
        assert run(table, outside * 0, yes) == 6


def leak(x):
    kept = []
    return cond(x.sum() > 0, lambda: kept.append(x.sin()) or x + 1, lambda: x - 1, ()) + kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x.sum() > 0, lambda: x.add_(1) * 2, lambda: x * 2, ()), "in place"),
        (lambda x: cond(x.sum() > 0, lambda: x[:1] * 2, lambda: x * 2, ()), "same shapes"),
        (lambda x: while_loop(lambda x: x.sum() < 9, lambda x: (x + torch.rand(3),), (x,)), "random values"),
        (leak, "used outside"),
    ],
)
def test_what_a_body_cannot_do_is_refused(function, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(Function(function), (torch.ones(3),))


def test_the_plan_of_a_recurrent_layer_does_not_grow_with_its_length():
    model = nn.LSTM(4, 8)
    plans = [pc.compile(model, (torch.randn(length, 2, 4),)) for length in (5, 500)]
    assert len({sum(len(program.steps) for program in plan.manifest.programs) for plan in plans}) == 1


def test_a_loop_may_start_from_a_constant_and_end_at_a_size():
    def count(x):
        step = 2 if isinstance(x.shape[0], int) else 3
        return while_loop(lambda i: i < x.shape[0], lambda i: (i + step,), (torch.tensor(0),))[0]

    sizes = {"inputs": ({0: torch.export.Dim("n", max=9)},)}
    with pc.load(pc.compile(Function(count), (torch.ones(3),), dynamic_shapes=sizes)) as run:
        assert [int(run(torch.ones(n))) for n in (1, 7)] == [2, 8]
