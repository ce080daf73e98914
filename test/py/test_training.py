"""Training steps follow eager PyTorch: gradients, optimizers, and what is refused."""

import platform

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import placedc as pc
from training_models import Loss, adamw, assert_same_state, check_training, sgd, train_eagerly

PAIR = "cpu:0,1"


def rows(steps=3, shape=(5, 4)):
    return [(torch.randn(shape),) for _ in range(steps)]


def regression(**members):
    return Loss(lambda m, x: m.layer(x).tanh().square().mean(), layer=nn.Linear(4, 3), **members)


def test_gradients_of_expand_and_stack(device):
    def loss(m, x):
        expanded = m.split.expand(3, -1, -1) * x + m.whole.expand(3, 5, 4) * x.square()
        return expanded.sin().sum() + (torch.stack([m.a, m.b]) * torch.stack([m.b, x[:4]])).cos().sum()

    shapes = {"split": (1, 5, 4), "whole": (5, 1), "a": (4, 4), "b": (4, 4)}
    model = Loss(loss, **{name: torch.randn(shape) for name, shape in shapes.items()})
    check_training(model, rows(), placement=f"{device}:0,1", sbp={"split": "S1", "whole": "B", "[ab]": "S1"})


@pytest.mark.parametrize("sbp", [{"*.weight": "S0"}, {"x": "S0"}], ids=["rows", "batch"])
def test_embedding_with_padding_and_repeats(sbp):
    tables = {"plain": nn.Embedding(7, 3, padding_idx=1), "scaled": nn.Embedding(7, 3, scale_grad_by_freq=True)}
    model = Loss(lambda m, x: (m.plain(x) + m.scaled(x)).sin().sum(), **tables)
    check_training(model, [(torch.tensor([[1, 1, 6], [0, 6, 6], [3, 1, 4]]),)] * 3, placement=PAIR, sbp=sbp)


def test_unused_frozen_and_stopped_parameters():
    def loss(m, x):
        with torch.no_grad():
            target = m.teacher(x)
        return (m.layer(m.frozen(x)) * m.detached.detach() - target).square().mean()

    layers = {"teacher": nn.Linear(4, 3), "frozen": nn.Linear(4, 4).requires_grad_(False), "layer": nn.Linear(4, 3)}
    model = Loss(loss, unused=torch.randn(3), detached=torch.randn(3), **layers)
    check_training(model, rows(), lambda m: torch.optim.AdamW(m.parameters(), 0.01, weight_decay=0.5))


@pytest.mark.parametrize(
    ("kind", "groups"),
    [
        (
            torch.optim.SGD,
            [{}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}],
        ),
        (torch.optim.Adam, [{"weight_decay": 0.1}, {"amsgrad": True, "betas": (0.0, 0.5)}, {"maximize": True}]),
        (torch.optim.AdamW, [{"weight_decay": 0.3}, {"eps": 0.1}, {"lr": 0.002}]),
    ],
)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_optimizer_groups_state_and_learning_rates(kind, groups, steps_before):
    # Rows of 64 are updated in place, and those of 80 through a copy.
    weights = {"a": torch.randn(4, 64), "b": torch.randn(4, 80), "c": torch.randn(())}
    model = Loss(lambda m, x: (x @ m.a).sin().mean() + (x @ m.b * m.c).cos().mean(), **weights)
    optimizer = kind([{"params": [x], **group} for x, group in zip(model.parameters(), groups, strict=True)], lr=0.02)
    batches = rows(8)
    if steps_before:
        train_eagerly(model, optimizer, batches[:steps_before])
    with pc.load(pc.compile_training(model, batches[0], optimizer=optimizer)) as run:
        for rates in (None, 0.05, [0.01, 0.0, 0.03]):
            if rates is not None:
                run.set_learning_rate(rates)
                for group, rate in zip(optimizer.param_groups, np.broadcast_to(rates, 3), strict=True):
                    group["lr"] = float(rate)
            losses = torch.stack([run(*batch) for batch in batches])
            torch.testing.assert_close(losses, train_eagerly(model, optimizer, batches), rtol=1e-4, atol=1e-4)
        assert_same_state(run.state_dict(), model, 1e-4)
        for bad in (-1, float("nan"), [0.1], "0.1"):
            with pytest.raises(pc.InputError, match="a learning rate is a number"):
                run.set_learning_rate(bad)


def test_a_checkpoints_learning_rates_follow_their_parameters(tmp_path):
    model, batches = regression(), rows(2)

    def optimizer(*groups):
        return torch.optim.Adam([{"params": [model.get_parameter(f"layer.{x}") for x in group]} for group in groups])

    def loaded(*groups):
        return pc.load(pc.compile_training(model, batches[0], optimizer=optimizer(*groups)))

    with loaded(["weight"], ["bias"]) as first, loaded(["bias"], ["weight"]) as swapped:
        first.set_learning_rate([0.5, 0.001])
        first.save_state(tmp_path)
        swapped.load_state(tmp_path)
        assert [first(*batch) for batch in batches] == [swapped(*batch) for batch in batches]
    with loaded(["weight", "bias"]) as merged, pytest.raises(pc.PlanError, match=r"0\.5 for layer\.weight and 0\.001"):
        merged.load_state(tmp_path)


def test_convolutions_and_pools():
    def loss(m, x):
        y = functional.avg_pool2d(m.strided(x), 3, 2, 1, ceil_mode=True, count_include_pad=False)
        y = functional.adaptive_avg_pool2d(m.transposed(m.depthwise(y)), (3, 4))
        return m.line(functional.adaptive_max_pool2d(y, 2).flatten(2)).sin().sum()

    model = Loss(
        loss,
        strided=nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(3, 0), dilation=(2, 1), groups=2),
        depthwise=nn.Conv2d(6, 6, 3, padding=1, groups=6),
        transposed=nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        line=nn.Conv1d(4, 2, 2),
    )
    check_training(model, rows(2, (3, 4, 10, 13)))


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "dtype", "options"),
    [
        (70, 83, 20, torch.float32, {}),
        (3, 2, 5, torch.float64, {"cpu": "x86-64-v2"} if platform.machine() == "x86_64" else {}),
        (6, 5, 4, torch.float32, {"placement": "cpu:0,1", "sbp": {"query": "S(2)"}}),
    ],
)
def test_the_gradient_of_attention(queries, keys, depth, dtype, options):
    """Causal, and with a float mask in which the first query sees nothing. A split sequence is fused too."""

    def loss(m, x):
        causal = functional.scaled_dot_product_attention(m.query, m.key, m.value, is_causal=True)
        return functional.scaled_dot_product_attention(causal, m.value, m.key, x, scale=0.7).sin().sum()

    shapes = {"query": (2, 3, queries, depth), "key": (2, 1, keys, depth), "value": (2, 3, keys, depth)}
    model = Loss(loss, **{name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()})
    mask = torch.randn(queries, keys, dtype=dtype).index_fill(0, torch.tensor(0), -torch.inf)
    plan = check_training(model, [(mask,)], **options)
    assert any(kernel.symbol.startswith("attention_gradient") for kernel in plan.manifest.cpu.kernels)


def test_attention_with_groups_and_masks():
    def loss(m, x):
        sees = torch.arange(5)[:, None] > torch.arange(5)  # the first query sees nothing
        grouped = functional.scaled_dot_product_attention(x * m.query, m.key, m.value, sees, enable_gqa=True)
        return functional.scaled_dot_product_attention(grouped, x, x * m.query, m.bias, scale=0.7).sin().sum()

    shapes = {"query": (3,), "key": (2, 2, 5, 3), "value": (2, 2, 5, 3), "bias": (4, 5, 5)}
    model = Loss(loss, **{name: torch.randn(shape) for name, shape in shapes.items()})
    check_training(model, rows(2, (2, 4, 5, 3)))


def test_cross_entropy_options():
    def loss(m, x):
        scores, labels = m.layer(x), torch.tensor([0, 2, 1, 1, 2])
        weighted = functional.cross_entropy(scores, labels, torch.arange(1.0, 4), ignore_index=1, label_smoothing=0.1)
        each = functional.cross_entropy(scores, labels, ignore_index=0, reduction="none")
        return weighted + (each * x[:, 0]).sum() + functional.cross_entropy(scores, labels, reduction="sum")

    check_training(Loss(loss, layer=nn.Linear(4, 3)), rows(), placement=PAIR, sbp={"layer.weight": "S0"})


def test_gradients_of_to_global_and_local_map():
    def loss(m, x):
        hidden = pc.to_global(m.first(x).tanh(), "cpu:1,2", "S0")
        scores = pc.local_map(lambda h, w: (h @ w.T).sin(), "cpu:1,2", ["B", "S0"], "S1")(hidden, m.classes)
        total = pc.local_map(lambda part: part.square().sum(), "cpu:1,2", "S0", "P")(scores)
        return total + pc.local_map(torch.cos, "cpu:1,2", "B", "B")(hidden).sum()

    check_training(Loss(loss, first=nn.Linear(4, 3), classes=torch.randn(5, 3)), rows())


def test_a_bad_label_changes_nothing():
    model = Loss(lambda m, x: functional.cross_entropy(m.table(x), x + 1), table=nn.Embedding(4, 4))
    good = (torch.tensor([0, 2, 1]),)
    with pc.load(pc.compile_training(model, good, optimizer=adamw(model))) as run:
        run(*good)
        with pytest.raises(pc.InputError, match="out of range"):
            run(torch.tensor([0, 3, 1]))
        run(*good)
        train_eagerly(model, adamw(model), [good] * 2)
        assert_same_state(run.state_dict(), model, 1e-5)


def test_entries_share_one_optimizer():
    model, batches = regression(), [*rows(1), *rows(1, (2, 4))] * 2
    entries = {"five": (batches[0], {}), "two": (batches[1], {})}
    with pc.load(pc.compile_training(model, entries=entries, optimizer=adamw(model))) as run:
        losses = torch.stack([run(*batch) for batch in batches])
        torch.testing.assert_close(losses, train_eagerly(model, adamw(model), batches))
        model.load_state_dict({name: torch.as_tensor(x) for name, x in run.state_dict().items()})


def test_bf16_keeps_updates_that_bf16_weights_would_lose():
    model, (batch,) = regression(), rows(1)
    start, optimizer = model.layer.weight.detach().clone(), torch.optim.SGD(model.parameters(), 1e-4)
    with pc.load(pc.compile_training(model, batch, optimizer=optimizer, precision="bf16")) as run:
        loss, change = run(*batch), torch.as_tensor(run.state_dict()["layer.weight"]) - start
    (expected,) = train_eagerly(model, optimizer, [batch])
    assert 1e-6 < abs(loss - expected) < 1e-2
    torch.testing.assert_close(change, model.layer.weight.detach() - start, rtol=0.03, atol=3e-7)


def test_bf16_gradients_are_products_of_rounded_factors():
    """Even depths use the CPU's products of pairs, if it has them. One depth is too long for one block."""
    model = Loss(lambda m, x: (x @ m.weight * x[:, :70]).sum(), weight=torch.randn(1702, 70))
    x, rounded = torch.randn(38, 1702), lambda x: x.detach().bfloat16().float()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with pc.load(pc.compile_training(model, (x,), optimizer=optimizer, precision="bf16")) as run:
        loss, gradient = run(x), model.weight.detach() - torch.as_tensor(run.state_dict()["weight"])
    # The sums may be rounded to bf16 too.
    torch.testing.assert_close(gradient, rounded(x).T @ rounded(x[:, :70]), rtol=2**-8, atol=1e-4)
    torch.testing.assert_close(loss, (rounded(x) @ rounded(model.weight) * x[:, :70]).sum(), rtol=0, atol=10)


def of_layer(function):
    return lambda: Loss(lambda m, x: function(m.layer(x)), layer=nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (regression, {"optimizer": lambda m: torch.optim.RMSprop(m.parameters())}, "not RMSprop"),
        (regression, {"optimizer": lambda m: sgd(regression())}, "that the model lacks"),
        (regression, {"optimizer": lambda m: torch.optim.SGD(m.parameters(), differentiable=True)}, "differentiable"),
        (regression, {"schedule": "zigzag"}, "`schedule` must be one of"),
        (regression, {"schedule": "interleaved", "stages": ["cpu:0", "cpu:1"]}, "several stages on each placement"),
        (regression, {"cpu": ["native", "x86-64-v3"]}, "`cpu` is one name"),
        (regression, {"dump_ir": 3}, "path of a folder"),
        (regression, {"zero": 4}, "`zero` must be"),
        (regression, {"zero": 1, "placement": PAIR}, "no input is split"),
        (regression, {"clip_grad_norm": 0}, "`clip_grad_norm` must be"),
        (regression, {"precision": "int8"}, "`precision` for training"),
        (of_layer(lambda y: y), {}, r"must return its loss.*\[5, 4\]"),
        (of_layer(lambda y: y.detach().sum()), {}, "depends on none"),
        (of_layer(lambda y: functional.batch_norm(y, None, None, training=True).sum()), {"microbatches": 2}, "=1"),
    ],
)
def test_refusals(model, options, message):
    model = model()
    with pytest.raises(pc.CompileError, match=message):
        pc.compile_training(model, rows()[0], **{**options, "optimizer": options.get("optimizer", sgd)(model)})
