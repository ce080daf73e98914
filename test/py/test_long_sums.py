"""Sums of many terms keep their accuracy, and Winograd's sums make no NaN of their own."""

import math

import torch
from torch import nn

import placedc as pc
from compare import Function, check


def test_16_bit_scatters_add_in_fp32(device):
    def totals(x, index):
        zeros, each = x.new_zeros(2, 4), index[:, None].expand_as(x)
        return (
            zeros.scatter_add(0, each, x),
            zeros.index_add(0, index, x, alpha=2) / 2,
            zeros.index_put([index], x, accumulate=True),
            zeros.scatter_reduce(0, each, x, "sum", include_self=False),
            zeros.scatter_reduce(0, each, x, "mean", include_self=False) * 4096,
            torch.ops.aten.embedding_dense_backward(x, index, 2, -1, False),
        )

    model = Function(lambda x, index: [*totals(x.bfloat16(), index), *totals(x.half(), index)])
    inputs = torch.ones(8192, 4), torch.arange(8192) % 2
    with pc.load(pc.compile(model, inputs, placement=f"{device}:0,1", sbp={"inputs*": pc.split(0)})) as run:
        assert [total.unique().tolist() for total in run(*inputs)] == [[4096]] * 12


def test_microbatches_add_in_fp32(device):
    """In bf16, 256 + 1 is 256."""
    x = torch.tensor([16.0] + [1] * 8)[:, None].repeat(1, 8).bfloat16()
    check(lambda x: (x.T @ x, (x * x).sum(0)), [x], tolerance=0, microbatches=9, placement=f"{device}:0")


def test_a_very_deep_matmul_has_the_error_of_a_shallow_one():
    x = torch.rand(2, 10**6)
    model = Function(lambda x: (x @ x.T, x @ x[0]))
    with pc.load(pc.compile(model, (x,))) as run:
        for got, true in zip(run(x), model(x.double()), strict=True):
            torch.testing.assert_close(got.double(), true, rtol=5e-7, atol=0)


def test_winograd_gives_the_infinities_of_the_plain_sum():
    model = nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.LeakyReLU())
    plain = torch.randn(2, 48, 11, 12)
    infinite, huge = plain.clone(), plain.clone()
    infinite[0, 3, 5, 5], infinite[0, 1, 0, 11], infinite[1, 7, 10, 2] = math.inf, -math.inf, math.nan
    huge[0, 0, 4, 4:8:2] = torch.tensor([3e38, -3e38])
    with torch.no_grad():
        model[0].weight[5, 0, 0, 0] = math.inf
        with pc.load(pc.compile(model, (plain,))) as run:
            for x in (plain, infinite, huge):
                torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4, equal_nan=True)
