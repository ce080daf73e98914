"""A plan does what the model's own code does, on every call, or the model is refused by name."""

import copy
import itertools
import logging
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

import placedc as pc
from compare import Function
from placedc.frontend.interpreted import Interpreted
from random_modules import check_module
from test_frontend_ops import agrees
from test_training_gradients import assert_gradients
from training_models import Loss, assert_same_state, check_training, sgd, train_eagerly


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_modules(seed):
    assert check_module(seed) in ("same", "refused")


def model_of(function, **attributes):
    """Its forward is `function(module, x)`. Unlike `Loss`, it makes no parameters of tensors."""
    model = Loss(function)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def refusal(model, *args, train=False):
    with pytest.raises(pc.CompileError) as caught:
        pc.compile_training(model, args, optimizer=sgd(model)) if train else Interpreted(model, args)
    return str(caught.value)


# ---- Gradients


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def teacher_in_autocast(m, x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        target = m.b(x)
    return (m.a(x) - target).square().mean()


def teacher_in_inference_mode(m, x):
    with torch.inference_mode():
        target = m.b(x[0, :2]).t().t()[0]
    return (m.a(x) - target.clone()).square().mean()


def toggled(m, x):
    m.b.requires_grad_(False)
    y = m.b(m.a(x))
    m.b.requires_grad_(True)
    return y.square().mean()


def hook_on_grad_fn(m, x):
    y = m.a(x).sin()
    y.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    return m.b(y).square().mean()


def hook_on_tensor(m, x):
    (y := m.a(x)).register_hook(lambda gradient: gradient * m.b.bias.detach())
    return m.b(y).square().mean()


def straight_through(m, x):
    y = m.a(x) * 3
    y.data = y.data.round()
    return m.b(y).square().mean()


def gradient_penalty(m, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(m.b(m.a(x).tanh()).sum(), x, create_graph=True)
    return slope.square().mean()


@pytest.mark.parametrize(
    "loss",
    [
        teacher_in_autocast,
        teacher_in_inference_mode,
        toggled,
        hook_on_grad_fn,
        hook_on_tensor,
        straight_through,
        gradient_penalty,
        lambda m, x, reverse=Reversed.apply: m.b(reverse(m.a(x)) * reverse(m.b.bias)).square().mean(),
    ],
)
def test_gradients_are_autograds(loss):
    assert_gradients(Loss(loss, a=nn.Linear(6, 6), b=nn.Linear(6, 6)))


def test_a_frozen_alias_adds_nothing_to_the_gradient():
    model = Loss(lambda m, x: (m.b(m.a(x)) + functional.linear(x, m.old)).sin().sum(), a=nn.Linear(6, 6))
    model.b = nn.Linear(6, 6)
    model.b.weight = nn.Parameter(model.a.weight.detach(), requires_grad=False)
    model.register_buffer("old", model.a.weight.detach())
    assert_gradients(model)


def test_hooks_on_parameters_and_modules():
    model = Loss(lambda m, x: m.b(m.a(x)).sin().sum(), a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    model.a.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    model.b.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
    assert_gradients(model)
    accumulator = torch.autograd.graph.get_gradient_edge(model.b.bias).node
    accumulator.register_prehook(lambda gradients: gradients)
    assert "`b.bias` has a hook on its AccumulateGrad" in refusal(model, torch.ones(6), train=True)


def test_a_model_on_the_meta_device_learns():
    def build():
        return Loss(lambda m, x: functional.cross_entropy(m.a(x) + torch.arange(4), x.argmax(1)), a=nn.Linear(4, 4))

    real, batches = build(), [(torch.randn(5, 4),)] * 3
    with torch.device("meta"):
        model = build()
        plan = pc.compile_training(model, (torch.empty(5, 4),), optimizer=sgd(model))
    with pc.load(plan, weights=real.state_dict()) as run:
        torch.testing.assert_close(torch.stack([run(*x) for x in batches]), train_eagerly(real, sgd(real), batches))
        assert_same_state(run.state_dict(), real, 1e-5)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(is_reentrant):
    """The loss is linear in the weights, so their gradient tells which of them the backward pass kept."""
    model = Loss(lambda m, x: checkpoint(lambda w: functional.dropout(w) * x, m.w, use_reentrant=is_reentrant).sum())
    model.w, x = nn.Parameter(torch.rand(64)), torch.ones(64)
    with pc.load(pc.compile_training(model, (x,), optimizer=torch.optim.SGD(model.parameters(), 1.0))) as run:
        loss, gradient = run(x), model.w.detach() - torch.as_tensor(run.state_dict()["w"])
    assert 0 < gradient.count_nonzero() < 64
    torch.testing.assert_close(loss, gradient @ model.w.detach())


def test_forward_may_write_to_a_trained_parameter():
    def loss(m, x):
        m.w.data.clamp_(-0.5, 0.5)
        return (x @ m.w).sin().sum()

    options = {"placement": "cpu:0,1", "sbp": {"x": "S0"}, "zero": 3, "microbatches": 2}
    check_training(Loss(loss, w=torch.randn(4, 2)), [(torch.randn(6, 4),)] * 3, **options)


def test_an_lstm_along_a_split_dimension():
    model = Loss(lambda m, x: m.rnn(x)[0].square().sum(), rnn=nn.LSTM(2, 2))
    check_training(model, [(torch.randn(3, 2),)], placement="cpu:0,1", sbp={"x": "S0"})


def test_cross_entropy_survives_a_shift():
    model = Loss(lambda m, x: functional.cross_entropy(m.a(x) - 1e9, x.argmax(1)), a=nn.Linear(4, 4))
    check_training(model, [(torch.randn(5, 4),)] * 2)


def test_an_optimizer_whose_step_does_more_is_refused():
    model, x = Loss(lambda m, x: m.a(x).sum(), a=nn.Linear(4, 4)), torch.ones(4)
    with register_optimizer_step_post_hook(print):
        assert "step hook" in refusal(model, x, train=True)
    torch.optim.lr_scheduler.StepLR(optimizer := sgd(model), 1)
    with torch.inference_mode():
        pc.compile_training(model, (x,), optimizer=optimizer)
    optimizer.step = lambda step=optimizer.step: step()
    with pytest.raises(pc.CompileError, match="has been replaced"):
        pc.compile_training(model, (x,), optimizer=optimizer)


def test_an_exported_program_is_not_trained():
    model, x = Loss(lambda m, x: m.a(x).sum(), a=nn.Linear(4, 4)), torch.ones(4)
    assert "Pass the nn.Module" in refusal(torch.export.export(model, (x,)), x, train=True)


# ---- What forward keeps


def running_sum(m, x):
    m.h = m.h + x
    return m.h * 1


def through_data(m, x):
    old = m.h.data
    m.h.data = old + x
    return old * 1


def delayed(m, x):
    oldest, m.h, m.g = m.h, m.g, x * 1
    return oldest * 1


def paired(m, x):
    m.pair = (m.pair[1] + x, m.pair[0] * 2)
    return m.pair[0] * 1


def cached(m, x):
    if m.cache is None:
        m.cache = (torch.arange(2.0) * m.h, len(x))
    m.last = x * 2
    return x + m.cache[0]


@pytest.mark.parametrize("forward", [running_sum, through_data, delayed, paired, cached])
def test_attributes_that_work(forward):
    model = model_of(forward, h=torch.ones(2), g=torch.zeros(2), pair=(torch.ones(2), torch.zeros(2)), cache=None)
    before = dict(vars(model))
    Interpreted(model, (torch.ones(2),))
    assert vars(model).keys() == before.keys() and all(vars(model)[name] is x for name, x in before.items())
    agrees(model, torch.randn(2), calls=3)


def counter(m, x):
    m.n += 1
    return x * (2 if m.n > 1000 else 1)


def history(m, x):
    m.seen.append(x)
    return torch.stack(m.seen).sum(0)


def first_input(m, x):
    m.cost = x.sum()
    m.first = x if m.first is None else m.first
    return x - m.first


def other_dtype(m, x):
    m.count = m.count * 0.9 + x.mean()
    return x * m.count


def caught(m, x):
    try:
        return x / float(x.max().item())
    except Exception:
        return x


def reads_old_gradient(m, x):
    with torch.enable_grad():
        (m.w * x).sum().backward()
    return m.w.grad * 1


def reseeded(m, x):
    torch.manual_seed(0)
    return x + torch.rand(2)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (counter, r"py:\d+: forward changes `n`.*\n +m.n \+= 1\n.*Keep it in a buffer"),
        (history, r"changes `seen`.*\n +m.seen.append"),
        (first_input, r"changes `first`.*\n +m.first = "),
        (other_dtype, r"`count` from int64\[\] to float32\[\].*\n +m.count = "),
        (reseeded, "pc.load.seed="),
        (lambda m, x: x * random.random(), r"py:\d+: forward draws from `random.random`"),
        (lambda m, x: x * np.random.rand(), "draws from `numpy.random.rand`"),
        (lambda m, x: -x if np.random.default_rng().random() < 1e-9 else x, "draws from `numpy.random.default_rng`"),
        (lambda m, x, draw=random.random: x * (draw() > 0), "changes `.*__defaults__"),
        (lambda m, x: x * (next(m.nested) > 5), "changes `nested`"),
        (lambda m, x: x + torch.from_numpy(m.array).add_(x), "writes to the array `array`"),
        (lambda m, x: x + torch.from_numpy(m.shared), "shares memory with `count`"),
        (lambda m, x: x * float(m.shared), "shares memory with `count`"),
        (caught, r"depends on the data\n +return x / float"),
        (reads_old_gradient, "changes `w.grad`"),
        (lambda m, x: x * time.time(), "something else on each call"),
        (lambda m, x: x * next(m.steps), "changes `steps"),
        (lambda m, x: x * next(m.cycle), "changes `cycle"),
    ],
)
def test_attributes_that_are_refused(forward, message):
    model = model_of(forward, n=0, cost=None, seen=[], first=None, steps=iter(range(99)))
    model.register_buffer("count", torch.tensor(1))
    model.cycle = itertools.islice(itertools.cycle([1, 1, 1, 2]), 4, None)
    model.nested = (lambda: (yield from range(9)))()
    model.w, model.array, model.shared = nn.Parameter(torch.ones(2)), np.ones(2, np.float32), model.count.numpy()
    with pytest.raises(pc.CompileError, match=message):
        Interpreted(model, (torch.ones(2),))
    assert (model.n, model.seen, model.first, model.count.dtype) == (0, [], None, torch.int64)


def test_one_entry_may_not_leave_an_attribute_for_another():
    def forward(m, x):
        if len(x) == 2:
            m.memory = x.sum()
        return x if len(x) == 2 or m.memory is None else x + m.memory

    entries = {"write": ((torch.ones(2),), {}), "read": ((torch.ones(3),), {})}
    with pytest.raises(pc.CompileError, match="changes `memory`"):
        pc.compile(model_of(forward, memory=None), entries=entries)


def test_an_attribute_that_views_a_weight_follows_new_weights():
    model, x = model_of(lambda m, x: m.a(x) @ m.views[0] + m.views[1], a=nn.Linear(3, 3)), torch.randn(2, 3)
    model.views = [model.a.weight.detach().t(), model.a.weight.data[1]]
    new = {name: torch.randn_like(x) for name, x in model.state_dict().items()}
    with pc.load(pc.compile(model, (x,)), weights=new) as run:
        model.load_state_dict(new)
        torch.testing.assert_close(run(x), model(x))


# ---- Constants, masks and strides


def test_a_branch_may_depend_on_constants():
    model = model_of(lambda m, x: x[: int(m.keep.sum())] if torch.arange(4).max() > 2 else -x, keep=torch.ones(2))
    agrees(model, torch.randn(3))
    model = model_of(lambda m, x: x if m.flag.add_(1) > 2 else -x, flag=torch.zeros(()))
    assert "values of `flag`, which calls change" in refusal(model, torch.ones(2))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.vmap(m.a)(x),
        lambda m, x: torch.func.grad(lambda y: m.a(y).sin().sum())(x),
        lambda m, x: torch.func.functional_call(m.a, {"bias": x[0]}, (x,)),
        lambda m, x: torch.tensor([x[0, 0], x[1, 1]]) + copy.deepcopy(x),
    ],
)
def test_transforms_and_copies(forward):
    agrees(model_of(forward, a=nn.Linear(2, 2)), torch.randn(3, 2))


def test_arrays_that_forward_writes():
    def refilled(x):
        array = np.zeros(2, np.float32)
        for value in (1, 2):
            array[:] = value
            x = x + torch.from_numpy(array)
        return x

    agrees(refilled, torch.ones(2))
    model = model_of(lambda m, x: x * m.count.numpy().__iadd__(1).item(), count=torch.zeros(1))
    assert "read-only" in refusal(model, torch.ones(2)) and not model.count


def test_a_transformer_with_a_causal_mask():
    model, x = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval(), torch.randn(2, 5, 8)
    agrees(model, x, x + 1, None, nn.Transformer.generate_square_subsequent_mask(5))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("is_grad_enabled", [False, True])
def test_an_encoder_treats_padding_as_it_does_eagerly(is_grad_enabled):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1, nn.LayerNorm(4)).eval()
    x, padding = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [False, True, True]])
    with torch.set_grad_enabled(is_grad_enabled):
        run = Interpreted(model, (x, None, padding))
        for mask in (padding, padding.flip(1)):
            torch.testing.assert_close(run(x, None, mask), model(x, None, mask))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.binary_cross_entropy(x.sigmoid(), x),
        lambda x: torch.distributions.Normal(0.0, x).log_prob(x),
    ],
)
def test_pytorchs_checks_of_values_are_kept(function):
    run = agrees(function, torch.rand(3))
    with pytest.raises(pc.InputError, match="assertion failed"):
        run(-torch.ones(3))


def test_a_negative_standard_deviation_fails_the_call():
    run = Interpreted(Function(lambda x: torch.normal(x, x)), (torch.ones(3),))
    assert not run(torch.zeros(3)).any()
    with pytest.raises(pc.InputError, match="negative"):
        run(-torch.ones(3))


class Patches(nn.Module):
    def forward(self, x):
        n, c, h, w = x.stride()
        return x.as_strided((2, 3, 2, 2), (n, c, 2 * h, 2 * w)), x.permute(0, 2, 3, 1).view(-1, 3)


def test_an_examples_strides_hold():
    image = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    agrees(Patches(), image)
    run = Interpreted(torch.export.export(Patches(), (image,)), (image.contiguous(),))
    torch.testing.assert_close(run(image), Patches()(image))


# ---- Exported programs


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (lambda x: x * 2 if len(x[0]) == 1 and x.shape[0] % 2 == 0 else x, torch.ones(5, 1), r"inputs with `.*% 2"),
        (lambda x: x * 2 if x.shape[0] > 1 else x, torch.ones(1, 1), "is 1, and the program was exported for 2 or"),
        (torch.neg, torch.ones(4, 1).double(), "float64.*exported for torch.float32"),
        (torch.neg, torch.ones(4, 2), "not exported for these sizes.*equal to 1"),
    ],
)
def test_a_programs_guards_hold(tmp_path, function, example, message):
    program = torch.export.export(Function(function), (torch.ones(4, 1),), dynamic_shapes=[({0: Dim.AUTO},)])
    program.example_inputs = None
    torch.export.save(program, tmp_path / "model.pt2")
    torch.testing.assert_close(Interpreted(tmp_path / "model.pt2", (x := torch.ones(6, 1),))(x), function(x))
    with pytest.raises(pc.CompileError, match=message):
        Interpreted(tmp_path / "model.pt2", (example,))


def test_a_program_that_took_two_inputs_for_one_is_refused(tmp_path):
    torch.export.save(torch.export.export(Function(torch.sub), (torch.ones(2),) * 2), tmp_path / "model.pt2")
    assert "one tensor for both" in refusal(tmp_path / "model.pt2")


def test_a_file_that_cannot_be_loaded_says_why(tmp_path):
    with torch.library._scoped_library("shop", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        program = torch.export.export(Function(torch.ops.shop.twice), (torch.ones(3),))
        torch.export.save(program, tmp_path / "op.pt2")
        torch.export.pt2_archive._package.package_pt2(
            tmp_path / "two.pt2", exported_programs={"a": program, "b": program}
        )
        assert "2 exported programs (a, b)" in refusal(tmp_path / "two.pt2")
    assert "shop.twice" in refusal(tmp_path / "op.pt2")


# ---- Errors and threads


@pytest.mark.filterwarnings("ignore")
def test_errors_have_a_cause_and_a_way_out():
    x = torch.ones(2, 4)
    message = refusal(Function(lambda x: x if x.sum() > 0 else -x), x)
    assert "x.sum() > 0" in message and "torch.where" in message and "u0" not in message
    quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    assert "precision='int8'" in refusal(quantised, x)
    assert "call the model once" in refusal(nn.LazyLinear(4), x)
    assert "does not fit Linear.forward" in refusal(nn.Linear(4, 4), x, x)


def test_compiles_in_several_threads():
    model, x, stderr = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False), torch.ones(2, 4), sys.stderr

    def compile_and_run(_):
        with pc.load(pc.compile(model, (x,))) as run:
            return run(x), model(x)

    with ThreadPoolExecutor(3) as pool:
        for got, expected in pool.map(compile_and_run, range(4)):
            torch.testing.assert_close(got, expected)
    assert sys.stderr is stderr and not logging.root.manager.disable and not torch.compiler.is_compiling()
