"""Models on the meta device: `init`, and the constants that no state_dict has."""

import math

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import placedc as pc
from placedc.frontend.recipes.initial import initial_recipes, real_constants
from placedc.plan import lazy_array
from placedc.plan.lazy_array import read_whole
from placedc.plan.recipe import Inputs, Made
from placedc.plan.weights import shards_covering
from text_models import SMALL

X = torch.randn(4, 6)


def made(init, shape, seed=0):
    layer = nn.ParameterDict({"w": torch.empty(shape, device="meta")})
    return Made(initial_recipes(layer, lambda module: init(module["w"]))["w"], Inputs(seed=seed))


def in_parts(w):
    for number, part in enumerate(w.chunk(3)):
        nn.init.constant_(part, number)
    w.t()[1::2].mul_(torch.arange(6.0, device=w.device))
    w.view(4, 3, 4)[1, :, 2] = 7
    w.data[-1].copy_(w.new_tensor([0.5]).expand(8).log()).clamp_(min=-0.5)


def by_new_data(w):
    w.data = torch.cat([torch.ones(2, 8), torch.linspace(0, 1, 32).view(8, 4).t()]).to(w.dtype)
    w += w.flip(0).cumsum(1)


@pytest.mark.parametrize("init", [in_parts, by_new_data, nn.init.eye_, lambda w: w.fill_(0.9).erfinv_()])
def test_any_box_is_what_pytorch_writes_there(init):
    expected, lazy = torch.empty(6, 8), made(init, (6, 8))
    init(expected)
    for box in [np.s_[0:6, 0:8], np.s_[1:5, 3:4], np.s_[5:6, 1:7], np.s_[1:3, 2:8]]:
        np.testing.assert_allclose(lazy[box], expected[box], rtol=1e-6)


@pytest.mark.parametrize(
    "init",
    [
        lambda w: nn.init.normal_(w, 1, 3),
        lambda w: nn.init.kaiming_uniform_(w, a=math.sqrt(5)),
        lambda w: nn.init.trunc_normal_(w, 0.5, 2, -1, 9),
        lambda w: w.copy_(torch.exp(torch.rand(w.shape) * 2 - torch.randn(w.shape) / 4)),
        lambda w: w.copy_(torch.zeros(w.shape).normal_().masked_fill(torch.rand_like(w) < 0.5, 9)),
    ],
)
def test_draws_have_pytorchs_distribution(init):
    torch.manual_seed(0)
    init(expected := torch.empty(200, 200))
    values = read_whole(made(init, (200, 200)))
    points = np.quantile(expected, np.linspace(0.002, 0.998, 50))
    below = [(np.asarray(x).reshape(-1, 1) < points).mean(0) for x in (values, expected)]
    np.testing.assert_allclose(*below, atol=0.014)  # Kolmogorov and Smirnov's bound at the level 0.001
    assert abs(np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1]) < 0.02


class Net(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(6, 70), nn.Linear(70, 70)
        self.register_buffer("decay", base ** -torch.arange(70.0), persistent=False)
        self.shift = torch.tensor([0.5])

    def forward(self, x):
        return (self.b(self.a(x).tanh()) * self.decay + self.shift).square().mean()


def reset(model):
    model.a.reset_parameters()
    model.b.reset_parameters()


def meta_net():
    with torch.device("meta"):
        return Net(1.1)


def test_one_seed_gives_the_same_weights_under_every_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_array, "SLAB_ELEMENTS", 500)
    model, real = meta_net(), Net(1.1)
    pc.compile(model, X, init=reset).save(tmp_path / "plan")
    splits = {"a.weight": "S(0)", "b.weight": "S(1)"}
    optimizer = torch.optim.Adam(model.parameters())
    step = pc.compile_training(model, X, optimizer=optimizer, init=reset, placement="cpu:0,1,2", sbp=splits)
    (own,) = shards_covering(step.manifest, step.manifest.states["b.weight"], rank=1)
    assert step.manifest.shards[own].stored_shape == (70, 23)
    assert all(x.is_meta for x in (*model.parameters(), model.decay, model.shift))
    with pc.load(tmp_path / "plan", seed=1) as one, pc.load(step, seed=1) as three, pc.load(step, seed=2) as other:
        np.testing.assert_equal(three.state_dict(), weights := one.state_dict())
        assert not np.isin(other.state_dict()["a.bias"], weights["a.bias"]).any()
        real.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
        np.testing.assert_allclose([one(X), three(X)], real(X).item(), rtol=1e-5)
        three.reset_state()
        np.testing.assert_equal(three.state_dict(), weights)
        other.load_state_dict(weights)
        other(X)
        other.reset_state()
        np.testing.assert_equal(other.state_dict(), weights)


def test_a_constant_that_cannot_be_made_again_is_asked_for():
    model, real = meta_net(), Net(1.1)
    model.decay *= 2
    real.decay *= 2
    plan = pc.compile(model, X)
    with pytest.raises(pc.PlanError, match="the weights lack decay"):
        pc.load(plan, weights=real.state_dict())
    with pc.load(plan, weights=real.state_dict() | dict(real.named_buffers())) as run:
        np.testing.assert_allclose(run(X), real(X).item(), rtol=1e-5)


class Doubling(nn.Module):
    def __init__(self, rates):
        super().__init__()
        self.rates = [2 * rate for rate in rates]
        self.table = torch.tensor(self.rates)


def test_a_constructor_is_not_run_again_on_an_argument_that_it_changed():
    with torch.device("meta"):
        model = Doubling([1.0, 2.0])
    with real_constants(model, {}):
        assert model.table.is_meta


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda m: (m.bias.zero_(), m.weight[1:].normal_()), "does not fill all of weight"),
        (lambda m: (m.bias.zero_(), nn.init.orthogonal_(m.weight)), "fills weight by way of aten.linalg_qr"),
        (lambda m: m.bias.fill_(m.weight.normal_().std().item()), "takes a number from a tensor"),
        (lambda m: m.bias.fill_(torch.zeros(2).uniform_().tolist()[0]), "takes a number from a tensor"),
        (lambda m: m.absent, "raised AttributeError"),
        ("xavier", "must be a function"),
    ],
)
def test_an_init_that_does_not_give_every_value_is_refused(init, message):
    with pytest.raises(pc.CompileError, match=message):
        pc.compile(nn.Linear(6, 2, device="meta"), X, init=init)


def test_a_model_from_transformers_has_its_own_initialisation(tmp_path):
    config, ids = transformers.GemmaConfig(**SMALL), torch.arange(5)[None]
    with torch.device("meta"):
        model = transformers.GemmaForCausalLM(config).eval()
    real = transformers.GemmaForCausalLM(config).eval()
    (plan := pc.compile(model, ids)).save(tmp_path / "plan", weights=False)
    with pytest.raises(pc.PlanError, match="has no values for its weights"):
        pc.load(tmp_path / "plan")
    with pytest.warns(UserWarning, match="its weights are random"), pc.load(plan) as run:
        weights = {name: torch.from_numpy(x) for name, x in run.state_dict().items()}
        for name, x in real.state_dict().items():
            assert torch.equal(weights[name] == 0, x == 0) and abs(weights[name].std() - x.std()) < 0.1
        real.load_state_dict(weights)
        torch.testing.assert_close(run(ids)["logits"], real(ids).logits)


def test_transformers_initialises_neither_trained_weights_nor_edited_constants():
    config = transformers.LlamaConfig(**SMALL)
    model = nn.ModuleList([transformers.LlamaModel(config), nn.Linear(2, 2, device="meta")])
    assert set(initial_recipes(model, lambda m: m[1].reset_parameters())) == {"1.weight", "1.bias"}
    with torch.device("meta"):
        model = transformers.LlamaModel(config)
    for is_edited in (False, False, True):
        if is_edited:
            model.rotary_emb.inv_freq /= 4
        with real_constants(model, initial_recipes(model, None)):
            assert model.rotary_emb.inv_freq.is_meta == is_edited


def test_an_init_that_ties_weights_is_refused():
    with pytest.raises(pc.CompileError, match=r"ties or unties `b\.bias`"):
        pc.compile(meta_net(), X, init=lambda m: setattr(m.b, "bias", m.a.bias))


@pytest.mark.long
def test_gpus_make_save_and_resume_their_own_shards(standin, tmp_path):
    model = meta_net()
    options = {"optimizer": torch.optim.SGD(model.parameters(), lr=0.5), "init": reset}
    on_gpus = pc.compile_training(model, X, placement="cuda:0,1", sbp={"a.weight": "S(0)"}, gpu="sm_90", **options)
    with pc.load(on_gpus, seed=1) as run, pc.load(on_gpus, seed=2) as resumed:
        first = run(X)
        run.save_state(tmp_path)
        resumed.load_state(tmp_path)
        assert resumed(X) == run(X) < first
