"""Where PyTorch is exact, so is a plan: floor, long and == would turn one ulp into a unit."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import placedc as pc
from compare import Function, assert_matches


def run(calls, **options):
    """For each (function, *inputs): what one plan of them all gives, and what PyTorch does."""
    inputs = [list(call[1:]) for call in calls]
    model = Function(lambda inputs: [call[0](*tensors) for call, tensors in zip(calls, inputs, strict=True)])
    with pc.load(pc.compile(model, (inputs,), **options)) as runner:
        return list(zip(runner(inputs), model(inputs), strict=True))


def assert_equal(pairs):
    for number, (got, expected) in enumerate(pairs):
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=f"call {number}: {{}}".format)


def test_powers_logarithms_and_lengths(device):
    calls = []
    for dtype, twos, tens in ((torch.float32, (-149, 128), (-37, 39)), (torch.float64, (-1074, 1024), (-307, 309))):

        def tensor(values, dtype=dtype):
            return torch.tensor(list(values), dtype=dtype)

        special = [0, -1, math.inf, math.nan]
        angles = tensor(range(1, 33, 2)) * (math.pi / 2)
        calls += [
            (torch.log2, tensor([2.0**n for n in range(*twos)] + special)),
            (lambda x: x.log2().floor(), tensor(2.0**n + step for n in range(2, 20) for step in (-1, 1))),
            (torch.log10, tensor([float(f"1e{n}") for n in range(*tens)] + special)),
            (torch.exp2, tensor(range(*twos))),
            (lambda x: 10**x, tensor(range(11))),
            (lambda x: x**-3, tensor([2.0**45, 2.0**-9])),
            (torch.hypot, tensor([5, 20, 0, 3 * 2.0**100]), tensor([12, 21, 0, 2.0**102])),
            (lambda x: (x.sin(), (x + math.pi / 2).cos()), angles),
            (lambda x, dtype=dtype: torch.linspace(0, 10, 101, dtype=dtype).floor(), angles),
        ]
    calls += [
        (lambda x, limits=limits: torch.linspace(*limits, dtype=torch.long), angles)
        for limits in [(0, 999, 28), (0.5, 9.5, 19), (0, 2**26 + 1, 4), (3, 9, 1)]
    ]
    assert_equal(run(calls, placement=f"{device}:0"))


def test_the_moments_of_a_constant(device):
    def moments(x):
        normalized = F.layer_norm(x, x.shape[1:], eps=1e-12), F.group_norm(x, 1, eps=1e-12), F.instance_norm(x)
        trained = F.batch_norm(x, None, None, training=True, eps=1e-12)
        return x.mean(-1) - x[..., 0], x.mean() - x[0, 0, 0], x.std(-1), x.var(), *normalized, trained

    calls = [
        (moments, torch.full((2, 3, 42), 100.1)),
        (lambda x: (x.mean() - 0.1, x.std()), torch.full((1, 1, 42), 0.1, dtype=torch.float64)),
        (lambda x: (x.sum() / 41 - 1,), torch.tensor([[[-58.0, 99]]])),
    ]
    sbp = {"inputs*": pc.split(2)}
    for results, _ in run(calls, placement=f"{device}:0,1", sbp=sbp):
        assert [result.abs().max().item() for result in results] == [0] * len(results)


def test_the_mean_of_values_that_are_not_finite():
    x = torch.tensor([[1, math.inf], [-math.inf, math.inf], [math.nan, 1], [-math.inf, -math.inf]])
    assert_equal(run([(lambda x: (x.mean(1), x[:0].mean(0)), x.to(dtype)) for dtype in (torch.float32, torch.float64)]))


def test_exp_reaches_the_smallest_denormal(device):
    x = torch.cat([torch.linspace(-110, -80, 601), torch.tensor([-math.inf, -1e30, -176, 0, 88.7, 89, math.nan])])
    logs = (lambda x: (x.softmax(0).log(), F.logsigmoid(-x))), torch.tensor([0.0, -90])
    (got, _), (got_logs, expected_logs) = run([(torch.exp, x), logs], placement=f"{device}:0")
    torch.testing.assert_close(got, x.double().exp().float(), rtol=1e-6, atol=2.0**-149, equal_nan=True)
    assert got[x > -103.9].all()
    torch.testing.assert_close(got_logs, expected_logs, rtol=1e-5, atol=0)


def numbered(shape, dtype=torch.float32):
    return torch.arange(math.prod(shape), dtype=dtype).view(shape)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing(mode):
    def resize(memory_format=torch.contiguous_format, **options):
        return lambda x: F.interpolate(x.contiguous(memory_format=memory_format), mode=mode, **options)

    shapes = [(1, 1, 9), (1, 1, 9, 7), (1, 1, 7, 130), (1, 1, 2, 9, 7)]
    calls = [(resize(scale_factor=scale), numbered(shape)) for shape, scale in itertools.product(shapes, (1.1, 2.1))]
    calls += [
        (resize(torch.channels_last, scale_factor=1.1), numbered((1, 4, 7, 130))),
        (resize(size=(41, 82)), numbered((1, 1, 2, 14))),
        (resize(size=(141, 82)), numbered((1, 1, 6, 14), torch.float64)),
    ]
    assert_equal(run(calls))


class Resized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.image = torch.nn.Parameter(numbered((1, 2, 9, 7)))

    def forward(self, scale):
        images = [F.interpolate(self.image, scale_factor=1.1), F.interpolate(self.image, 13, mode="nearest-exact")]
        return sum((image * scale).square().sum() for image in images)


def test_the_gradient_of_nearest_resizing():
    model, scale = Resized(), torch.ones(())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pc.load(pc.compile_training(model, (scale,), optimizer=optimizer)) as runner:
        runner(scale)
        model(scale).backward()
        optimizer.step()
        assert_equal([(torch.as_tensor(runner.state_dict()["image"]), model.image.detach())])


def test_a_bf16_grid_picks_the_points_that_pytorch_does():
    image, grid = torch.randn(1, 2, 37, 50).bfloat16(), (torch.rand(1, 6, 6, 2) * 3 - 1.5).bfloat16()
    calls = [
        (lambda x, grid, options=options: F.grid_sample(x, grid, *options), image, grid)
        for options in [("bilinear", "reflection", False), ("nearest", "border", True), ("bicubic", "zeros", False)]
    ]
    for got, expected in run(calls):
        assert_matches(got, expected, 2e-2)
