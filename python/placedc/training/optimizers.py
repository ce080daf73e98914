"""The update rules of `torch.optim`'s SGD, Adam and AdamW, as ops."""

import math
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from placedc.errors import CompileError
from placedc.frontend.tensors import memory_of
from placedc.frontend.value import Value, apply, where

STEP = "step"  # the one slot that is a scalar
Slots = dict[str, Value]  # a parameter's optimizer state, under PyTorch's names
Group = Mapping[str, Any]


def _sgd_slots(group: Group) -> list[str]:
    # Only dampening makes the first step differ from one that starts from a buffer of zeros.
    return ["momentum_buffer", *[STEP] * bool(group["dampening"])] if group["momentum"] else []


def _sgd(group: Group, weight: Value, gradient: Value, rate: Value, slots: Slots) -> Value:
    if group["weight_decay"]:
        gradient += weight * float(group["weight_decay"])
    if momentum := group["momentum"]:
        buffer = slots["momentum_buffer"] * momentum + gradient * (1 - group["dampening"])
        slots["momentum_buffer"] = buffer = where(slots[STEP].eq(1), gradient, buffer) if STEP in slots else buffer
        gradient = gradient + buffer * momentum if group["nesterov"] else buffer
    return weight - gradient * rate


def _adam_slots(group: Group) -> list[str]:
    return [STEP, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]


def _adam(group: Group, weight: Value, gradient: Value, rate: Value, slots: Slots) -> Value:
    first, second = map(float, group["betas"])
    if group["weight_decay"] and group["decoupled_weight_decay"]:
        weight *= 1 - rate * group["weight_decay"]
    elif group["weight_decay"]:
        gradient += weight * group["weight_decay"]
    slots["exp_avg"] += (gradient - slots["exp_avg"]) * (1 - first)
    slots["exp_avg_sq"] = square = slots["exp_avg_sq"] * second + gradient * gradient * (1 - second)
    if group["amsgrad"]:
        slots["max_exp_avg_sq"] = square = slots["max_exp_avg_sq"].max(square)

    def correction(beta: float) -> Value:
        """1 - beta ** step, without the cancellation."""
        return -apply("expm1", slots[STEP].cast(weight.dtype) * (math.log(beta) if beta else -math.inf))

    deviation = apply("sqrt", square) * (1 / apply("sqrt", correction(second))) + group["eps"]
    return weight - slots["exp_avg"] / deviation * (rate / correction(first))


@dataclass(frozen=True)
class _Rule:
    slots: Callable[[Group], list[str]]
    update: Callable[[Group, Value, Value, Value, Slots], Value]


_RULES = {
    torch.optim.SGD: _Rule(_sgd_slots, _sgd),
    torch.optim.Adam: _Rule(_adam_slots, _adam),
    torch.optim.AdamW: _Rule(_adam_slots, _adam),
}


@dataclass(frozen=True)
class Trained:
    """A parameter, and how the optimizer treats it."""

    key: str
    rule: _Rule
    group: Group
    group_number: int
    slots: dict[str, torch.Tensor]  # as they are before the first step

    def update(self, weight: Value, gradient: Value, rates: Value, slots: Slots) -> tuple[Value, Slots]:
        """The next weight and slots. `rates` has a learning rate for each group."""
        wide = weight.wide()
        new = {name: x + 1 if name == STEP else x.wide() for name, x in slots.items()}
        gradient = -gradient.wide() if self.group["maximize"] else gradient.wide()
        rate = rates.select(0, self.group_number).cast(wide.dtype)
        result = self.rule.update(self.group, wide, gradient, rate, new)
        return result.cast(weight.dtype), {name: x.cast(slots[name].dtype) for name, x in new.items()}


def require_supported(optimizer: Any) -> None:
    if type(optimizer) not in _RULES:
        raise CompileError(f"the optimizer must be torch.optim's SGD, Adam or AdamW, not {type(optimizer).__name__}")
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise CompileError("the optimizer's setting differentiable=True is not supported")
    registry = sys.modules["torch.optim.optimizer"]
    global_hooks = registry._global_optimizer_pre_hooks or registry._global_optimizer_post_hooks
    if global_hooks or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise CompileError("the optimizer has a step hook, which a plan cannot run")
    # A scheduler wraps `step` too, but only to note that it was called.
    if (step := vars(optimizer).get("step")) is not None:
        file = getattr(getattr(step, "__code__", None), "co_filename", None)
        if file != torch.optim.lr_scheduler.__file__ or step.__wrapped__ is not type(optimizer).step:
            raise CompileError("the optimizer's `step` has been replaced, and a plan runs only the original")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_parameters(
    optimizer: torch.optim.Optimizer, positions: Collection[int], tensors: Mapping[str, torch.Tensor]
) -> dict[int, Trained]:
    """Those at these positions in `parameters_of(optimizer)`. `tensors` are the model's, by key."""
    rule, keys = _RULES[type(optimizer)], {memory_of(tensor): key for key, tensor in tensors.items()}
    members = ((number, group, x) for number, group in enumerate(optimizer.param_groups) for x in group["params"])
    trained, seen = {}, set()
    for position, (number, group, parameter) in enumerate(members):
        key = keys.get(memory_of(parameter))
        if key is None and (parameter.requires_grad or position in positions):
            shape = list(parameter.shape)
            raise CompileError(f"the optimizer's group {number} has a tensor of shape {shape} that the model lacks")
        if key is not None and position in positions:
            if key in seen:
                raise CompileError(
                    f"the optimizer updates the memory of `{key}` twice. List each parameter once, and tie weights "
                    "with `b.weight = a.weight`, not through `.data`"
                )
            seen.add(key)
            state = optimizer.state.get(parameter, {})
            slots = {name: _first_value(name, parameter, state) for name in rule.slots(group)}
            trained[position] = Trained(key, rule, group, number, slots)
    if not trained:
        raise CompileError("the loss depends on none of the optimizer's parameters")
    return trained


def _first_value(slot: str, parameter: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
    if slot == STEP:
        return torch.tensor(int(state.get(STEP, state.get("momentum_buffer") is not None)), device="cpu")
    if state.get(slot) is None:
        return torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)
    return state[slot]
