"""The gradients of common layers, as imported and run in the reference interpreter."""

import numpy as np
import pytest
import torch
import transformers
from mlir import ir
from torch import nn
from torch.nn import functional

from placedc.driver.arguments import pass_options
from placedc.frontend.capture.models import capture
from placedc.frontend.stages import StageClaims
from placedc.ir.dialect import new_context
from placedc.ir.functions import argument_ports, functions, result_ports
from placedc.ir.interpreter import interpret
from placedc.ir.training import Settings
from placedc.training.step import Recipe, import_step
from training_models import Loss


def written_through_a_view(y):
    y = y * 2
    y[:, 1].mul_(y[:, 0].clone())
    return y.relu_()


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes))


# Each is applied to a trained tensor of shape [2, 4, 6].
FUNCTIONS = {
    "activations": lambda y: functional.silu(y) + functional.leaky_relu(y) * functional.softplus(y) + y.sigmoid(),
    "extremes": lambda y: y.amax(-1) * y.max(-1).values + y.topk(2).values.sum(-1) + y.sort().values[..., 1],
    "norms": lambda y: functional.group_norm(y, 2) * functional.rms_norm(y, [6]) + functional.normalize(y),
    "indexing": lambda y: y[:, [0, 0, 3], ::2].cumsum(1) + y.gather(1, torch.ones(2, 3, 3, dtype=torch.int64)),
    "products": lambda y: torch.einsum("bij,bkj->bik", y, y) @ y[:1] + (y[0, 0] @ y[0].T @ y)[:, None],
    "losses": lambda y: functional.binary_cross_entropy_with_logits(y, y.flip(0).sigmoid()) + y.softmax(1).var(),
    "padding": lambda y: functional.pad(functional.pad(y, (2, 1), "reflect"), (1, 2, 0, 1), value=1.0),
    "resampling": lambda y: functional.interpolate(y[None], scale_factor=(1.1, 2.0), mode="bilinear"),
    "mutation": written_through_a_view,
    "constant": lambda y: y**0,
}
MODULES = {
    "encoder": lambda: (nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), lambda m, y: m(y)),
    "gru": lambda: (nn.GRU(6, 3), lambda m, y: m(y)[0]),
    "frozen_statistics": lambda: (nn.BatchNorm1d(4).eval(), lambda m, y: m(y)),
    "llama": lambda: (llama(), lambda m, y: m(ids := y[0].argsort(), labels=ids, use_cache=False).loss),
}


def assert_gradients(model):
    """One step of SGD at a rate of 1 subtracts the gradient."""
    x = torch.randn(2, 4, 6)
    recipe = Recipe(torch.optim.SGD(model.parameters(), 1.0), Settings("1f1b"), 0, None)
    with new_context(), ir.Location.unknown():
        options = pass_options(None, "native", None, 1, None, None)
        imported = import_step(
            capture(model, {"main": ((x,), {})}, list(model.parameters())), {}, StageClaims(), recipe, options
        )
    (function,) = functions(imported.module)
    values = {key: np.array(weight.value) for key, weight in imported.weights.items()} | {"x": x.numpy()}
    results = interpret(function, [values[port.name] for port in argument_ports(function)], values)
    new = dict(zip((port.name for port in result_ports(function)), results, strict=True))
    model(x).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    got = {name: torch.as_tensor(values[name] - new[name]) for name in new if name != "output"}
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    assert_gradients(Loss(lambda m, x: FUNCTIONS[name](m.weight).sin().sum() * x.mean(), weight=torch.randn(2, 4, 6)))


@pytest.mark.parametrize("name", MODULES)
def test_module(name):
    module, call = MODULES[name]()
    assert_gradients(Loss(lambda m, x: call(m.module, x * m.weight).sin().sum(), module=module, weight=torch.randn(6)))
