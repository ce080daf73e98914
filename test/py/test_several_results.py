"""Kernels that store more than one value."""

import pytest
import torch
import torch.nn.functional as F

from compare import Function, assert_matches
from placed_models import Model, check
from placedc.frontend.interpreted import Interpreted
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops
from placedc.passes.local.fuse import fuse
from placedc.passes.local.merge_kernels import merge_kernels
from placedc.plan.program import Run
from training_models import Loss, check_training


def kernels_of(plan):
    return sum(isinstance(step, Run) for step in plan.manifest.entries[0].programs[0].steps)


def residual_norm(x, y):
    total = x + y
    return total, F.layer_norm(total, total.shape[-1:])


def test_a_sum_that_is_stored_and_normalised(device):
    # One row and many, each with a part of a vector at its end.
    inputs = [torch.randn(rows, 75) for rows in (1, 1, 37, 37)]
    model = Function(lambda *xs: [*residual_norm(*xs[:2]), *residual_norm(*xs[2:])])
    plan = check(model, *inputs, placement=f"{device}:0", gpu="sm_90")
    assert kernels_of(plan) == (1 if device == "cuda" else 2)  # on a GPU, the two share a launch


def test_states_that_are_computed_from_each_other_are_updated_in_place(device):
    def forward(self, x):
        a, b = self.a.clone(), self.b.clone()
        self.a.copy_(b * x)
        self.b.copy_((a + self.a.flatten().view(3, 25)).tanh())
        return (x > a) & (self.b > 0)

    model = Model(forward, a=torch.randn(3, 25), b=torch.randn(3, 25))
    assert kernels_of(check(model, torch.randn(3, 25), calls=3, placement=f"{device}:0", gpu="sm_90")) == 1


def test_the_interpreter_runs_merged_kernels():
    inputs = torch.randn(3, 5), torch.randn(3, 5)
    run = Interpreted(Function(residual_norm), inputs)
    with run.function.context:
        for step in (fuse, merge_kernels):
            step(run.imported.module, None)
    assert [len(op.results) for op in body_ops(run.function) if isinstance(op, placed.KernelOp)] == [2]
    assert_matches(run(*inputs), residual_norm(*inputs))


@pytest.mark.parametrize("depth", [0, 3])
def test_attention_with_only_some_gradients(depth):
    def loss(self, x):
        return (
            F.scaled_dot_product_attention(x[..., :depth] * self.q, x[..., :depth], x * self.v, scale=1).square().sum()
        )

    check_training(Loss(loss, q=torch.randn(1), v=torch.randn(4)), [(torch.randn(1, 2, 5, 4),)])
