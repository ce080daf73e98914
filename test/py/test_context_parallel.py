"""Attention over a sequence that is split across ranks."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from compare import check
from training_models import check_training


class Attention(nn.Module):
    def __init__(self, heads, groups):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, 8 * count) for count in (heads, groups, groups))
        self.out = nn.Linear(8 * heads, 16)

    def forward(self, x):
        q, k, v = (part(x).unflatten(-1, (-1, 8)).transpose(1, 2) for part in (self.query, self.key, self.value))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        y = self.out(y.transpose(1, 2).flatten(2))
        return y.square().mean() if self.training else y


@pytest.mark.parametrize(("heads", "groups", "gathers"), [(4, 2, False), (1, 1, True)])
def test_heads_are_exchanged_where_there_are_enough(device, heads, groups, gathers):
    model = Attention(heads, groups).eval()
    plan = check(model, [torch.randn(1, 256, 16)], placement=f"{device}:0,1", sbp={"x": "S(1)"})
    assert {x.kind for x in plan.boxings} == {"all-to-all", *["all-gather"] * gathers}


@pytest.mark.parametrize(("heads", "length"), [(3, 50), pytest.param(1, 384, marks=pytest.mark.long)])
def test_training_follows_eager(heads, length):
    batches = [(torch.randn(2, length, 16),) for _ in range(3)]
    plan = check_training(Attention(heads, heads), batches, placement="cpu:0,1,2", sbp={"x": "S(1)"})
    assert ("all-gather" in {x.kind for x in plan.boxings}) == (heads == 1)
