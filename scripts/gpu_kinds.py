"""The kinds of case that are checked on a GPU: how each is compiled, and how its plan is compared with PyTorch.

Every call has inputs of its own, so a call that does nothing cannot pass on what the one before it left behind.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from gpu_models import RandomBlocks
from torch import nn
from torch.utils._pytree import tree_leaves

import placedc as pc
from placedc.plan.block_format import BlockFormat
from placedc.runtime.transports.cuda import machine, schedule

# Of an output's largest value, against the same model and inputs in fp32 or wider.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# Where a call's arguments are: on the host, on the GPU, or still being written by a stream of the caller's own.
ARGUMENTS = ("cpu", "cuda", "stream")


def error_of(got, expected, floor=0.0):
    """Relative to the largest expected value, or to `floor`. Integers, NaNs and infinities must be equal."""
    got = torch.as_tensor(got)
    assert got.shape == expected.shape, f"the shape is {got.shape}, not {expected.shape}"
    if not (expected.is_floating_point() and expected.numel()):
        return 0.0 if got.cpu().equal(expected.cpu()) else float("inf")
    got = got.to(expected)
    is_same = (got == expected) | (got.isnan() & expected.isnan())
    difference = (got - expected).abs().nan_to_num(float("inf"), float("inf")).masked_fill(is_same, 0).max().item()
    return difference / max(expected.nan_to_num(0, 0, 0).abs().max().item(), floor, 1e-300)


def call_with(run, inputs, where):
    """The outputs, and the arguments as the call left them. On a GPU, outputs start as NaN or the largest integer."""
    arguments = [x.to("cpu" if where == "cpu" else "cuda", copy=True) for x in inputs]
    with ExitStack() as stack:
        if where != "cpu":
            torch.use_deterministic_algorithms(True)  # which makes `torch.empty` fill its memory
            stack.callback(torch.use_deterministic_algorithms, False)
        if where == "stream":
            ready, arguments = arguments, [torch.empty_like(x) for x in arguments]
            torch.cuda.synchronize()
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            torch.cuda._sleep(10_000_000)  # cycles, in which a plan that does not wait reads the filling
            for argument, value in zip(arguments, ready, strict=True):
                argument.copy_(value)
        return run(*arguments), arguments


@dataclass(frozen=True)
class Case:
    """Calls of a model, which may keep state and change its inputs.

    `make` gives the model and random inputs. In place of those it may give a function from a call's number to its
    inputs, as a case with run-time sizes does. Call 0 is the compiler's example.
    """

    make: Callable[[], tuple[nn.Module, Any]]
    dtype: torch.dtype = torch.float32
    options: tuple[tuple[str, object], ...] = ()  # of the compiler
    slack: float = 1.0  # times the tolerance, for a model whose rounding errors add up over many layers
    calls: int = 3  # one issues the steps, one captures the graph, and one replays it
    is_large: bool = False  # then it is made on the GPU, and its expected values are too, in fp32

    arguments = ARGUMENTS

    def build(self, device="cpu"):
        """The model, and a function from a call's number to its inputs."""
        torch.manual_seed(0)
        with torch.device(device):
            model, inputs = self.make()

        def draw(call):
            torch.manual_seed(call)
            drawn = inputs(call) if callable(inputs) else self.make()[1]
            return tuple(x.to(device, self.dtype if x.is_floating_point() else x.dtype) for x in drawn)

        return model.eval().to(self.dtype), draw

    def compile(self, gpu=None):
        with ExitStack() as stack:
            if self.is_large:  # a pack has no weights, so they need no values
                stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(_without_values))
            model, draw = self.build()
        return self._compile(model, draw(0), **{"placement": "cuda:0", "gpu": gpu, **dict(self.options)})

    def check(self, plan, where="cpu", built=None, **options):
        """The largest error of any call, as a share of the tolerance. `built` is from `build`."""
        model, draw = built or self.build("cuda" if self.is_large else "cpu")
        reference = copy.deepcopy(model).to(self._wide)
        tolerance = TOLERANCES[torch.bfloat16 if ("precision", "bf16") in self.options else self.dtype]
        with self.load(plan, model, **options) as run:
            return max(self._errors(run, reference, draw, where)) / (tolerance * self.slack)

    def load(self, plan, model, **options):
        return pc.load(plan, weights=model.state_dict(), **options)

    @property
    def _wide(self):
        return torch.float32 if self.is_large else torch.float64

    def _widened(self, inputs):
        return [x.to(self._wide if x.is_floating_point() else x.dtype, copy=True) for x in inputs]

    def _compile(self, model, inputs, **options):
        return pc.compile(model, inputs, **options)

    @torch.no_grad()
    def _errors(self, run, reference, draw, where):
        for call in range(1, self.calls + 1):
            got = call_with(run, inputs := draw(call), where)
            expected = reference(*(inputs := self._widened(inputs))), inputs
            yield from (error_of(*pair) for pair in zip(tree_leaves(got), tree_leaves(expected), strict=True))


@dataclass(frozen=True)
class Rounded(Case):
    """Its weights are stored in blocks, so it is compared with a model that has the same rounded weights."""

    def _errors(self, run, reference, draw, where):
        reference.load_state_dict({name: torch.from_numpy(x) for name, x in run.state_dict().items()})
        return super()._errors(run, reference, draw, where)


@dataclass(frozen=True)
class Given(Rounded):
    """Its weights come in blocks, each in the next of these formats."""

    formats: tuple[BlockFormat, ...] = ()

    def load(self, plan, model, **options):
        return pc.load(plan, weights=self._weights(model), **options)

    def _compile(self, model, inputs, **options):
        return pc.compile(model.to("meta"), inputs, weights=self._weights(model), **options)

    def _weights(self, model):
        pairs, rng = zip(model.named_parameters(), self.formats, strict=True), np.random.default_rng(0)
        return {name: RandomBlocks(format_, tuple(x.shape), rng) for (name, x), format_ in pairs}


@dataclass(frozen=True)
class TwoGpus(Case):
    """Two ranks, whose exchanges must stay inside one graph. A machine with one GPU passes it off as two."""

    @contextmanager
    def load(self, plan, model, **options):
        with (
            mock.patch.object(machine, "Driver", _Doubling),
            mock.patch.object(schedule, "in_segment_graphs", side_effect=AssertionError("the capture was refused")),
            super().load(plan, model, **options) as run,
        ):
            yield run


class _Doubling(machine.Driver):
    def __init__(self):
        super().__init__()
        if self.gpu_count == 1:
            self.gpu_count, get = 2, self.cuDeviceGet
            self.cuDeviceGet, self.cuDeviceCanAccessPeer = lambda result, _: get(result, 0), lambda *_: None


@dataclass(frozen=True)
class Training(Case):
    """Steps of training a model that returns its loss. The losses are compared, and how far each weight has moved."""

    # With the usual epsilon, a step goes by the gradient's sign, which rounding decides where the gradient is near 0.
    optimizer: Callable[..., torch.optim.Optimizer] = partial(torch.optim.AdamW, lr=1e-3, eps=1e-2)  # noqa: RUF009

    def build(self, device="cpu"):
        model, draw = super().build(device)
        return model.train(), draw

    def _compile(self, model, inputs, **options):
        return pc.compile_training(model, inputs, optimizer=self.optimizer(model.parameters()), **options)

    def _errors(self, run, reference, draw, where):
        optimizer, weights = self.optimizer(reference.parameters()), dict(reference.named_parameters())
        before = {name: x.detach().clone() for name, x in weights.items()}
        for call in range(1, self.calls + 1):
            got, _ = call_with(run, inputs := draw(call), where)
            (loss := reference(*self._widened(inputs))).backward()
            if limit := dict(self.options).get("clip_grad_norm"):
                nn.utils.clip_grad_norm_(reference.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
            yield error_of(got, loss.detach())
        after, moved = run.state_dict(), {name: x.detach() - before[name] for name, x in weights.items()}
        floor = max(x.abs().max().item() for x in moved.values()) / 10  # some gradients are zero but for rounding
        for name, expected in moved.items():
            yield error_of(torch.from_numpy(after[name]).to(expected) - before[name], expected, floor)


@dataclass(frozen=True)
class Decoding(Case):
    """A causal language model from transformers. Its input is a text, whose last `calls` tokens are fed one by one."""

    arguments = ("cpu",)

    def load(self, plan, model, **options):
        return pc.load_generator(plan, weights=model.state_dict(), **options)

    def _compile(self, model, inputs, **options):
        import tokenizers
        import transformers

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"unknown": 0, "word": 1}, "unknown"))
        return pc.compile_generator(model, transformers.PreTrainedTokenizerFast(tokenizer_object=words), **options)

    @torch.no_grad()
    def _errors(self, run, reference, draw, where):
        for (text,) in (draw(1), draw(2)):  # the second finds the cache full of the first
            expected = reference(text, use_cache=False).logits[0]
            for length in range(text.shape[1] - self.calls, text.shape[1] + 1):
                yield error_of(run.logits(text[0, :length].tolist()), expected[length - 1])


def _without_values(module, name, parameter):
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
