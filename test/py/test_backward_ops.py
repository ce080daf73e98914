"""Gradients that have a lowering or a stand-in of their own, on inputs that OpInfo's samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F

from training_models import Loss, check_training

INDEX, OFFSETS = torch.tensor([0, 3, 3, 1, 0, 2, 3, 3]), torch.tensor([0, 3, 3, 7])  # one bag is empty


def grid_samples(y):
    """The points are pixels' centres, the border, and beyond it."""
    grid = y[:, :, :4].reshape(2, 2, 4, 2) * 0.5
    modes = [("bilinear", "border", True), ("bilinear", "reflection", False), ("bicubic", "zeros", False)]
    return [F.grid_sample(y.view(2, 1, 4, 6), grid, *mode) for mode in modes]


def bags(y):
    table, weights = y[0], y[1, :, :2].flatten()
    return [
        F.embedding_bag(INDEX, table, OFFSETS, mode="max", padding_idx=1),
        F.embedding_bag(INDEX, table, OFFSETS, mode="mean", padding_idx=0, scale_grad_by_freq=True),
        F.embedding_bag(INDEX, table, OFFSETS, mode="sum", per_sample_weights=weights, padding_idx=2),
    ]


# Each is applied to a trained [2, 4, 6] of whole numbers, so that it has ties, zeros and kinks.
FUNCTIONS = {
    "grid_sample": grid_samples,
    "embedding_bag": bags,
    "distances": lambda y: [*(torch.cdist(y, y[0], p) for p in (0.5, 1, 2, 3, math.inf)), F.pdist(y[0], 1.5)],
    "others": lambda y: [
        F.pad(y, (2, -1, 1, 3), "replicate"),
        F.pad(y[:, :1], (0, 1, 2, 2), "replicate"),
        y.masked_scatter(torch.arange(6) % 2 == 0, y * 2),
        torch._weight_norm(y + 0.5, y[:1, :, :1], 1),
        F.interpolate(y[None], (3, 9), mode="bicubic", antialias=True),
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_under_a_split(name):
    def loss(model, x):
        return sum((result * 0.1 + 1).sin().sum() for result in FUNCTIONS[name](x + model.offset))

    batch = (torch.randint(-3, 4, (2, 4, 6)).float(),)
    model = Loss(loss, offset=torch.zeros(2, 4, 6))
    check_training(
        model, [batch], lambda m: torch.optim.SGD(m.parameters(), 10), placement="cpu:0,1", sbp={"x": "S(0)"}
    )
