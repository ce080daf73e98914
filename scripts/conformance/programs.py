"""Many samples as one model, so that they cost one compile; and that model's results, from PyTorch or from a plan."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mlir import ir
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import placedc as pc
from conformance.samples import Sample
from placedc.arrays import torch_to_numpy
from placedc.driver.arguments import pass_options
from placedc.frontend.capture.models import Example, capture
from placedc.frontend.interpreted import Interpreted, call_sizes
from placedc.frontend.stages import StageClaims
from placedc.frontend.tensors import from_numpy
from placedc.ir.dialect import new_context
from placedc.ir.functions import argument_ports, functions, result_ports
from placedc.ir.interpreter import interpret
from placedc.ir.training import Settings
from placedc.training.step import Recipe, import_step
from varying_sizes import poison

PLACEMENT = "cpu:0,1,2"
# A step is read back as a gradient. At this rate, the rounding of the weight that it is added to hardly shows.
LEARNING_RATE = 2.0**10

Inputs = list[list[torch.Tensor]]
State = dict[str, np.ndarray]
Program = Callable[[Sequence[Sample]], list[Any]]  # takes samples like those that it was compiled for


class Call(nn.Module):
    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.callee = copy.deepcopy(sample.callee) if isinstance(sample.callee, nn.Module) else sample.callee
        self.arguments = sample.arguments

    def forward(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self.arguments(tensors)
        return self.callee(*args, **kwargs)


class Inference(nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.calls = nn.ModuleList(map(Call, samples))

    def forward(self, inputs: Inputs) -> list[Any]:
        return [call(tensors) for call, tensors in zip(self.calls, inputs, strict=True)]


class Term(nn.Module):
    """The product of a call's results with cotangents of no pattern.

    A parameter of zeros is added to each input that has a gradient. It has the same gradient, and unlike an input
    that is infinite or NaN, it shows a step. Smaller inputs take a corner of it.
    """

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self.call = Call(sample)
        floats = [i for i, x in enumerate(sample.tensors) if x.is_floating_point()]
        trained = [i for i in floats if _has_gradient(sample, i)]
        self.offsets = nn.ParameterDict({str(i): torch.zeros_like(sample.copies()[i]) for i in trained})

    def forward(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        tensors = [x + _corner(self.offsets[str(i)], x) if str(i) in self.offsets else x for i, x in enumerate(tensors)]
        return sum((x * _cotangent(x, i)).sum() for i, x in enumerate(_floats(self.call(tensors))))

    def kept(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The buffers of a module, such as its running statistics."""
        return self.call.named_buffers("call")


def _corner(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x[tuple(map(slice, like.shape))]


def _cotangent(like: torch.Tensor, seed: int) -> torch.Tensor:
    positions = torch.arange(like.numel()).reshape(like.shape) + seed
    return ((positions * (positions + 7919) % 251 - 125.5) / 64).to(like.dtype)


def _floats(results: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def _has_gradient(sample: Sample, position: int) -> bool:
    """PyTorch has none for some inputs, such as running statistics and class weights."""
    tensors = sample.copies()
    leaf = tensors[position].requires_grad_()
    tensors[position] = leaf.clone()
    try:
        results = [x.sum() for x in _floats(Call(sample)(tensors)) if x.requires_grad]
        return bool(results) and torch.autograd.grad(results, leaf, allow_unused=True)[0] is not None
    except (RuntimeError, ValueError):
        return False


class Training(nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.terms = nn.ModuleList(map(Term, samples))

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return sum(term(tensors) for term, tensors in zip(self.terms, inputs, strict=True))


def eager_results(sample: Sample) -> Any:
    with torch.no_grad():
        return Call(sample)(sample.copies())


def eager_gradients(sample: Sample, largest: Sample | None = None) -> dict[str, torch.Tensor]:
    """By parameter, and beside them the module's buffers as the call leaves them. Empty if nothing has a gradient."""
    term = Term(largest or sample)
    loss = term(sample.copies())
    if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
        return {}
    loss.backward()
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in term.named_parameters()}
    return {name: x.to_dense() for name, x in gradients.items()} | dict(term.kept())


def _split_inputs(samples: Sequence[Sample]) -> dict[str, Any]:
    return {f"inputs.{i}.0": pc.split(sample.dim) for i, sample in enumerate(samples) if sample.dim is not None}


def dynamic_shapes(largest: Sequence[Sample]) -> dict[str, Any]:
    """Each size that varies is bounded by what it is in these samples."""
    specs = [[{} for _ in sample.tensors] for sample in largest]
    for number, sample in enumerate(largest):
        for position, dim, size in sample.varying:
            specs[number][position][dim] = Dim(f"n{number}_{size}", min=1, max=sample.tensors[position].shape[dim])
    return {"inputs": specs}


def _inputs(samples: Sequence[Sample]) -> Inputs:
    return [sample.copies() for sample in samples]


def compile_results(examples: Sequence[Sample], largest: Sequence[Sample], interpret: bool) -> Program:
    model, args, varying = Inference(examples), (_inputs(examples),), dynamic_shapes(largest)
    if interpret:
        interpreted = Interpreted(model, args, None, varying)
        return lambda samples: interpreted(_inputs(samples))
    plan = pc.compile(model, args, dynamic_shapes=varying, placement=PLACEMENT, sbp=_split_inputs(examples))

    def results(samples: Sequence[Sample]) -> list[Any]:
        with pc.load(plan, threads=3) as run:
            poison(run)
            return run(_inputs(samples))

    return results


def compile_gradients(examples: Sequence[Sample], largest: Sequence[Sample], interpret: bool) -> Program:
    """For each sample, what one step of SGD shows its gradients to be, and its buffers after that step."""
    model, args, varying = Training(largest), (_inputs(examples),), dynamic_shapes(largest)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    if interpret:
        step = _interpreted_step(model, Example(args, {}, varying), optimizer)
    else:
        options = {"dynamic_shapes": varying, "placement": PLACEMENT, "sbp": _split_inputs(examples)}
        step = functools.partial(_step, pc.compile_training(model, args, optimizer=optimizer, **options))

    def gradients(samples: Sequence[Sample]) -> list[dict[str, torch.Tensor]]:
        state = step(_inputs(samples))

        def after(name: str, old: torch.Tensor) -> torch.Tensor:
            new = from_numpy(state[name]) if name in state else old.detach()
            return (old.detach() - new) / LEARNING_RATE if isinstance(old, nn.Parameter) else new

        return [
            {name: after(f"terms.{i}.{name}", x) for name, x in (*term.named_parameters(), *term.kept())}
            for i, term in enumerate(model.terms)
        ]

    return gradients


def _step(plan: pc.Plan, inputs: Inputs) -> State:
    with pc.load(plan, threads=3) as run:
        poison(run)
        run(inputs)
        return run.state_dict()


def _interpreted_step(model: nn.Module, example: Example, optimizer: Any) -> Callable[[Inputs], State]:
    recipe = Recipe(optimizer, Settings("1f1b"), 0, None)
    with new_context(), ir.Location.unknown():
        options = pass_options(None, "native", None, 1, None, None)
        captured = capture(model, {"main": example}, list(model.parameters()))
        imported = import_step(captured, {}, StageClaims(), recipe, options)

    def step(inputs: Inputs) -> State:
        (function,) = functions(imported.module)
        values = {key: np.array(weight.value) for key, weight in imported.weights.items()}
        values |= {f"inputs.{i}.{j}": torch_to_numpy(x) for i, given in enumerate(inputs) for j, x in enumerate(given)}
        arguments = [values[port.name] for port in argument_ports(function)]
        results = interpret(function, arguments, values, call_sizes(function, arguments))
        return dict(zip((port.name for port in result_ports(function)), results, strict=True))

    return step
