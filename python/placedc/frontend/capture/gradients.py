"""Runs autograd's own backward pass over a traced forward pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from placedc.errors import CompileError
from placedc.frontend.capture.fakes import Fakes, Held

_LOSS = "a model to train must return its loss: one floating-point scalar, or a dict that has it under 'loss'"


def loss_in(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, torch.Tensor):
        raise CompileError(f"{_LOSS}, not a {type(output).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise CompileError(f"{_LOSS}, not a {loss.dtype} tensor of shape {list(loss.shape)}")
    return loss


def backward(loss: torch.Tensor) -> None:
    if loss.requires_grad:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            loss.backward()


def gradients_of(parameters: Sequence[torch.Tensor], fakes: Fakes, held: Held) -> dict[int, torch.Tensor]:
    """By position, of the parameters that have one."""
    for tensor, fake in fakes.pairs.values():
        if tensor.grad_fn is not None and fake.is_leaf and fake.grad is not None:
            raise CompileError(
                f"`{held.name_of(tensor)}` was computed from parameters before this call, and has a gradient. "
                "Compute it inside forward, or detach it."
            )
    used = {n: fakes.pairs[id(x)][1] for n, x in enumerate(parameters) if id(x) in fakes.pairs}
    return {position: fake.grad for position, fake in used.items() if fake.grad is not None}


def refuse_accumulator_hooks(parameters: Sequence[torch.Tensor], held: Held) -> None:
    """Such a hook is tied to the real parameter's node in autograd's graph, so a fake cannot be given it."""
    for parameter in (x for x in parameters if x.requires_grad and not x.is_inference()):
        accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        for register in (accumulator.register_prehook, accumulator.register_hook):
            with register(lambda *_: None) as handle:
                if len(handle.hooks_dict_ref()) > 1:
                    raise CompileError(
                        f"`{held.name_of(parameter)}` has a hook on its AccumulateGrad node, which a plan cannot run. "
                        "Use the parameter's own register_hook."
                    )
