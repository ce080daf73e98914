"""Runs autograd's own backward pass over a traced forward pass."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from placedc.errors import CompileError
from placedc.frontend.capture.fakes import Fakes, Held
from placedc.frontend.capture.recorder import is_real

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


@contextlib.contextmanager
def redirected(tensors: Iterable[torch.Tensor], fakes: Fakes, held: Held) -> Iterator[None]:
    """Hands a gradient that reaches one of these real tensors on to its fake.

    The `apply` of an autograd.Function that was looked up before tracing is C++, and ties its node to the real tensor.
    """

    def redirect(tensor: torch.Tensor, gradients: tuple[Any]) -> tuple[None] | None:
        if gradients[0] is None or is_real(gradients[0]):
            return None
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise CompileError(
                f"`{held.name_of(tensor)}` has a hook, and is passed to an `apply` that was looked up before this "
                "call. Write `TheFunction.apply(...)` in forward."
            )
        if (fake := fakes.of(tensor)).requires_grad:
            fake.backward(gradients[0])
        return (None,)

    leaves = {id(x): x for x in tensors if x.requires_grad and x.is_leaf and not x.is_inference()}
    accumulators = [(x, torch.autograd.graph.get_gradient_edge(x).node) for x in leaves.values()]
    with contextlib.ExitStack() as stack:
        for tensor, accumulator in accumulators:
            stack.enter_context(accumulator.register_prehook(functools.partial(redirect, tensor)))
        yield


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
