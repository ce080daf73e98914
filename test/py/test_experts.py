"""Mixtures of experts and grouped matmuls, against eager PyTorch."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import placedc as pc
from compare import check
from placedc.plan.footprint import footprints
from training_models import check_training

SIZES = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 32, "num_experts_per_tok": 2, "initializer_range": 0.1}
CONFIGS = {
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=5, output_router_logits=True),
    "qwen3": lambda: transformers.Qwen3MoeConfig(
        **SIZES, num_experts=7, moe_intermediate_size=20, output_router_logits=True
    ),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **SIZES, num_local_experts=4, head_dim=16, sliding_window=8, output_router_logits=True
    ),
    "deepseek": lambda: transformers.DeepseekV3Config(
        **SIZES,
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 16, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    ),
}
EXPERTS = {"*.experts.*": "S(0)"}


class Model(nn.Module):
    def __init__(self, name, field):
        super().__init__()
        self.model, self.field = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()), field

    def forward(self, ids):
        return self.model(ids, labels=ids)[self.field]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def ranks(device, count):
    return f"{device}:{','.join(map(str, range(count)))}"


@pytest.mark.parametrize(
    ("name", "count", "sbp"),
    [
        ("gpt-oss", 2, EXPERTS | {"ids": "S(0)"}),
        long("mixtral", 1, {}),
        long("qwen3", 2, EXPERTS),
        long("deepseek", 2, EXPERTS),
    ],
)
@torch.no_grad()
def test_logits_match_transformers(device, name, count, sbp):
    model, sizes = Model(name, "logits").eval(), [{1: Dim("length", min=2, max=40)}]
    plan = pc.compile(model, (torch.ones(3, 9).long(),), dynamic_shapes=sizes, placement=ranks(device, count), sbp=sbp)
    with pc.load(plan) as run:
        # Equal tokens go to the same experts.
        for ids in (torch.randint(50, (3, 37)), torch.full((3, 40), 7), torch.randint(50, (3, 2))):
            torch.testing.assert_close(run(ids), model(ids), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        ("mixtral", 2, {"sbp": EXPERTS | {"ids": "S(0)"}}),
        long("mixtral", 1, {}),
        long("gpt-oss", 3, {"sbp": EXPERTS | {"ids": "S(0)"}}),
        long("qwen3", 2, {"sbp": {"ids": "S(0)"}, "zero": 3}),
        long("deepseek", 2, {"sbp": EXPERTS, "microbatches": 2}),
    ],
)
def test_training_follows_transformers(name, count, options):
    batches = [(torch.full((4, 9), 7),), *((torch.randint(50, (4, 9)),) for _ in range(19))]
    check_training(Model(name, "loss").train(), batches, slowly, placement=ranks("cpu", count), **options)


def slowly(model):
    return torch.optim.SGD(model.parameters(), 0.02)


class Experts(nn.Module):
    def __init__(self, count, width, inner):
        super().__init__()
        config = transformers.MixtralConfig(hidden_size=width, intermediate_size=inner, num_local_experts=count)
        self.experts = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
        for weight in self.parameters():
            nn.init.normal_(weight, std=width**-0.5)

    def forward(self, x, picks, shares):
        return x + self.experts(x, picks, shares)


def routing(tokens, count, width):
    shares, picks = torch.rand(tokens, count).topk(3)
    return torch.randn(tokens, width), picks, shares


def test_only_tokens_travel():
    sbp = {"experts.*": "S(0)", "x": "S(0)", "picks": "S(0)", "shares": "S(0)"}
    model, inputs = Experts(4, 64, 256), routing(100, 4, 64)
    plan = pc.compile(model, inputs, placement="cpu:0,1", sbp=sbp)
    assert sum(x.bytes for x in plan.boxings) == sum(x.nbytes for x in inputs) + inputs[0].nbytes


@pytest.mark.parametrize(
    ("precision", "error", "tokens"),
    [("bf16", 0.01, 1), ("int4", 0.2, 50), long("int8", 0.02, 50), long("w8a8", 0.03, 1)],
)
@torch.no_grad()
def test_experts_take_a_precision(device, precision, error, tokens):
    model, inputs = Experts(4, 64, 64), routing(tokens, 4, 64)
    plan = pc.compile(model, inputs, precision=precision, placement=f"{device}:0")
    (memory,) = footprints(plan.manifest).values()
    assert memory.weights + memory.folded <= 0.51 * sum(x.nbytes for x in model.parameters())
    with pc.load(plan) as run:
        expected = model(*inputs) - inputs[0]
        assert (run(*inputs) - inputs[0] - expected).norm() < error * expected.norm()


def test_a_router_is_not_rounded():
    plan = pc.compile(Model("mixtral", "logits").eval(), (torch.randint(50, (1, 3)),), precision="int4")
    in_mixture = {key.rpartition("mlp.")[2] for key in plan.manifest.encodings if "mlp." in key}
    assert in_mixture == {"experts.gate_up_proj", "experts.down_proj"}


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 8, 12))

    def forward(self, x, ends):
        y = F.grouped_mm(x, self.weight, offs=ends)
        return y, F.grouped_mm(self.weight.mT, x.T, offs=ends), F.grouped_mm(x.T, y, offs=ends)


@torch.no_grad()
def test_each_form_of_grouped_mm(device):
    model, x = Grouped(), torch.randn(40, 8)
    x[4, 0] = torch.nan  # which must stay in its own row and group
    plan = pc.compile(model, (x, torch.tensor([4, 8, 40]).int()), placement=ranks(device, 2), sbp={"weight": "S(0)"})
    with pc.load(plan) as run:
        for ends in torch.tensor([[4, 8, 40], [0, 0, 40], [36, 40, 40]]).int():
            torch.testing.assert_close(run(x, ends), model(x, ends), equal_nan=True, rtol=1e-4, atol=1e-4)


class Tail(Grouped):
    def forward(self, x, ends):
        return torch.where(torch.arange(10)[:, None] < ends[-1], F.grouped_mm(x, self.weight, offs=ends), 0) + 1


def test_rows_past_the_last_group_keep_what_is_computed_for_them():
    check(Tail(), [torch.randn(10, 8), torch.tensor([2, 3, 7]).int()], placement="cpu:0,1", sbp={"weight": "S(0)"})
