"""The programs that are checked and timed on a GPU. Weights and inputs come from a seed, so a pack needs to hold none.

The test suite runs KERNELS on the stand-in device too.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Of an output's largest value, against the same model and inputs in fp32 or wider.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}


class Case(NamedTuple):
    make: Callable[[], tuple[nn.Module, tuple[torch.Tensor, ...]]]
    dtype: torch.dtype = torch.float32
    options: tuple[tuple[str, object], ...] = ()
    slack: float = 1.0  # times the tolerance, for a model whose rounding errors add up over many layers

    def build(self):
        torch.manual_seed(0)
        model, inputs = self.make()
        return model.eval().to(self.dtype), tuple(x.to(self.dtype) if x.is_floating_point() else x for x in inputs)


class Function(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def rows():
    def run(x, y, odd, long, norm):
        shifted = x.flatten()[3:803].view(8, 100)  # its memory starts at an odd element
        return (
            *(F.gelu(x) * y + 1, norm(x + y), x.softmax(-1), odd.log_softmax(-1), long.softmax(-1)),
            *(x.sum(0), x.amax(-1), odd.mean(0), long.abs().sum(), x.mT + 1, shifted, shifted.tanh()),
            *(torch.cat([odd, odd.flip(1)], 1), F.pad(x, (1, 3)), odd.sin() / odd.abs().sqrt().add(1)),
        )

    inputs = torch.randn(37, 768), torch.randn(37, 768), torch.randn(19, 131), torch.randn(2, 20000)
    return Function(run, norm=nn.LayerNorm(768)), inputs


def matmuls():
    def run(x, residual, a, b, linear, odd):
        few = x[0, :3]
        return (
            *(linear(x), F.gelu(linear(x * 2), approximate="tanh"), F.gelu(linear(x * 3)), linear(-x) + residual),
            *(odd(x), a @ b, a.mT @ a, a[:, 1:, 1:] @ b[:, 1:], linear(few).relu(), few @ residual[0].T, x @ few[0]),
            linear(few) @ linear.weight,
        )

    inputs = torch.randn(2, 9, 64), torch.randn(2, 9, 64), torch.randn(3, 10, 24), torch.randn(3, 24, 17)
    return Function(run, linear=nn.Linear(64, 64), odd=nn.Linear(64, 31)), inputs


def attention():
    def run(q, k, v, bias, wide, odd):
        attend, is_open = partial(F.scaled_dot_product_attention, enable_gqa=True), bias > 0
        return (
            *(attend(q, k, v, is_causal=True), attend(q[:, :, :1], k, v, is_open[:1]), attend(q, k, v, bias)),
            *(attend(wide, wide, wide), attend(odd, odd, odd, is_open[:9, :9] & is_open[:9, :1])),
        )

    q, k, v = torch.randn(1, 2, 70, 64), torch.randn(1, 1, 70, 64), torch.randn(1, 1, 70, 64)
    return Function(run), (q, k, v, torch.randn(70, 70), torch.randn(1, 1, 20, 128) / 2, torch.randn(2, 1, 9, 21))


def ordered():
    def run(x, ids, table):
        return (
            *(x.cumsum(-1), *x.sort(stable=True), *x[:, :5].sort(stable=True, descending=True), x.argmax(-1)),
            *(table(ids), table.weight.index_add(0, ids, table(ids)), ids.cumsum(0), ids[:, None] @ ids[None]),
        )

    return Function(run, table=nn.Embedding(50, 40)), (torch.randn(3, 1500), torch.randint(50, (77,)))


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers), (torch.randn(2, 3, 16, 16),)


def encoder():
    return nn.TransformerEncoderLayer(64, 4, 96, 0.0, batch_first=True), (torch.randn(3, 10, 64),)


def language_model(name, batch, length=128):
    import transformers

    if name == "gpt2":
        model, field = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), "logits"
    else:
        small = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        config = transformers.BertConfig(**(small if name == "minilm" else {}))
        model, field = transformers.BertModel(config, add_pooling_layer=False), "last_hidden_state"
    return Function(lambda ids, model: model(ids)[field], model=model), (torch.randint(30000, (batch, length)),)


def streaming(function, count):
    """Its inputs are 2 GiB each. They have no values until they are on the GPU."""
    return Function(function), tuple(torch.empty(1 << 18, 4096, dtype=torch.bfloat16) for _ in range(count))


SPLIT = {"linear1.weight": "S(0)", "linear2.weight": "S(1)", "*.in_proj_weight": "S(0)"}
KERNELS = {
    **{
        f"{make.__name__}-{name}": Case(make, dtype)
        for make in (rows, matmuls, attention, ordered, convolutions)
        for name, dtype in FLOATS.items()
    },
    "matmuls-fp64": Case(matmuls, torch.float64),
    "tensor-parallel": Case(encoder, options=(("placement", "cuda:0,1"), ("sbp", SPLIT))),
    "data-parallel": Case(encoder, options=(("placement", "cuda:0,1"), ("sbp", {"src": "S(0)"}))),
}
MODELS = {
    "minilm-1x128-fp32": Case(partial(language_model, "minilm", 1)),
    **{
        f"{name}-{batch}x128-bf16": Case(partial(language_model, name, batch), torch.bfloat16, slack=2)
        for name, batch in (("bert", 1), ("bert", 32), ("gpt2", 1))
    },
}
STREAMING = {
    "add": Case(partial(streaming, torch.add, 2), torch.bfloat16),
    "softmax": Case(partial(streaming, partial(torch.softmax, dim=-1), 1), torch.bfloat16),
    "residual-layer-norm": Case(partial(streaming, lambda x, y: F.layer_norm(x + y, [4096]), 2), torch.bfloat16),
}
