"""Gradients that have a lowering or a stand-in of their own, on inputs that OpInfo's samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from conformance.programs import compile_gradients, eager_gradients
from conformance.samples import Sample
from torch import nn

import placedc as pc
from compare import assert_matches
from training_models import Loss, sgd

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


def writes(y):
    one, many, filled = y.clone(), y.clone(), y.clone()
    one[y[..., 0] > 0] = y[0, 0]
    many[:, y[0, :, 0].argsort(stable=True) < 2] = y[1, :2] * 2
    return one, many, filled.index_fill_(1, INDEX, y[0, 0, 0]), y.masked_scatter(y > 0, y * 2)


def margins(y):
    labels = torch.tensor([[3, 0, -1, 1, 0, 0]]).expand(4, 6)
    return F.multi_margin_loss(y[0], INDEX[:4], reduction="none"), F.multilabel_margin_loss(y[1], labels)


def pools(y):
    """Windows that overlap, leave gaps, hang over the end, and leave the end out."""
    return [
        F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(y[None], 2, (1, 3), 1, (2, 1)),
        F.avg_pool2d(y, (3, 2), (2, 3), 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool3d(y[None], (2, 3, 4), (1, 1, 3)),
    ]


# Each is applied to a trained [2, 4, 6] of whole numbers, so that it has ties, zeros and kinks.
FUNCTIONS = {
    "grid_sample": grid_samples,
    "embedding_bag": bags,
    "pooling": pools,
    "distances": lambda y: [*(torch.cdist(y, y[0], p) for p in (0.5, 1, 2, 3, math.inf)), F.pdist(y[0], 1.5)],
    "writes": writes,
    "others": lambda y: [
        *margins(y),
        (y * 0.5).cumprod(-1),
        F.pad(y, (2, -1, 1, 3), "replicate"),
        F.pad(y[:, :1], (0, 1, 2, 2), "replicate"),
        torch._weight_norm(y + 0.5, y[:1, :, :1], 1),
        F.interpolate(y[None], (3, 9), mode="bicubic", antialias=True),
        torch.ops.aten.upsample_linear1d(y, [7], False),
    ],
}


def assert_gradients(callee, *args):
    """In the reference interpreter. `scripts/opinfo.py` compiles the same ops, whole and split."""
    sample = Sample.of(callee, *args)
    assert_matches(compile_gradients([sample], [sample], interpret=True)([sample]), eager_gradients(sample))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ties_zeros_and_kinks(name):
    assert_gradients(FUNCTIONS[name], torch.randint(-3, 4, (2, 4, 6)).float())


def test_sparse_gradients():
    assert_gradients(nn.Embedding(5, 2, sparse=True), INDEX)
    assert_gradients(nn.EmbeddingBag(5, 2, sparse=True), INDEX, OFFSETS)


def test_the_gradient_of_a_running_product_does_not_grow_with_its_length():
    def ops(length):
        model = Loss(lambda m, x: (x * m.weight).cumprod(0).sum(), weight=torch.ones(length))
        return len(pc.compile_training(model, (torch.ones(length),), optimizer=sgd(model)).explain().splitlines())

    assert ops(16) == ops(4)
