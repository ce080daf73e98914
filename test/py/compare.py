"""Compiling a function of tensors, and comparing a plan's results with eager PyTorch's."""

import torch
from torch.utils import _pytree as pytree

import placedc as pc
from placedc.plan.consistency import inconsistency


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_matches(got, expected, tolerance=1e-4):
    """Within `tolerance` of each output's largest value. Integers must be equal."""
    got, expected = pytree.tree_leaves(got), pytree.tree_leaves(expected)
    assert len(got) == len(expected) > 0
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        largest = (
            theirs.double().nan_to_num(0, 0, 0).abs().max().item()
            if theirs.numel() and theirs.is_floating_point()
            else 0
        )
        torch.testing.assert_close(
            torch.as_tensor(ours),
            theirs,
            rtol=0,
            atol=tolerance * largest,
            equal_nan=True,
            msg=f"output {number}: {{}}".format,
        )


def check(model, inputs, tolerance=1e-4, threads=(None,), **options):
    """Compiles, runs and compares. Gives the plan."""
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    plan = pc.compile(model, tuple(inputs), **options)
    assert inconsistency(plan.manifest) is None
    with torch.no_grad():
        expected = model(*inputs)
    for count in threads:
        with pc.load(plan, threads=count) as run:
            assert_matches(run(*inputs), expected, tolerance)
    return plan
