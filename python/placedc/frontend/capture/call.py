"""Traces one call of a model: forwards, and for training backwards too."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.frontend.capture import dataflow, gradients, state
from placedc.frontend.capture.dataflow import DRAW, LABEL
from placedc.frontend.capture.fakes import Base, Fakes, Held
from placedc.frontend.capture.global_tensors import GlobalConstants
from placedc.frontend.capture.origins import Origins
from placedc.frontend.capture.overrides import overridden
from placedc.frontend.capture.randomness import GeneratorModel
from placedc.frontend.capture.recorder import Dependence, Recorder, is_real, untraced
from placedc.frontend.capture.size_functions import size_functions
from placedc.frontend.capture.size_text import sizes_as_text
from placedc.frontend.capture.snapshot import Snapshot, differences
from placedc.frontend.capture.structure import is_traced
from placedc.frontend.capture.user_code import UserCode
from placedc.frontend.dynamic_shapes import Varying
from placedc.frontend.frames import node_location
from placedc.frontend.tensors import element_of, from_numpy, memory_of
from placedc.ir.source import SourceError
from placedc.layout import Layout
from placedc.plan.signature import Signature


@dataclass(frozen=True)
class Job:
    """What to call, and with what."""

    model: object
    forward: Callable[[Origins, tuple[Any, ...], dict[str, Any]], Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: Signature  # without its output
    held: Held
    parameters: Sequence[torch.Tensor] | None  # to differentiate for
    varying: Varying
    constants: GlobalConstants
    layouts: Mapping[str, Layout]  # of the inputs whose examples have one


@dataclass
class Leftovers:
    """What a call leaves in the model's Python objects for the next one."""

    traced: dict[int, tuple[torch.Tensor, Node]] = field(default_factory=dict)  # by id
    fixed: dict[Node, torch.Tensor] = field(default_factory=dict)  # the placeholders that no call changes
    requires_grad: dict[int, bool] = field(default_factory=dict)  # by id, where it is not the real tensor's
    has_gradient: set[int] = field(default_factory=set)  # the ids of the tensors with a `.grad` that forward may read


class Call:
    """The graph returns the outputs, the `writes` by their placeholders' names, and the `gradients`."""

    def __init__(self, job: Job, before: Snapshot, leftovers: Leftovers) -> None:
        self.job, self.origins = job, Origins(job.model)
        self._recorder = Recorder(self.origins, self._below_autograd, self._real_value)
        self.symbols = self._recorder.symbols
        self._fakes = Fakes(self._recorder, job.held, leftovers.requires_grad, leftovers.has_gradient)
        self.assumed: dict[Hashable, torch.Tensor] = {}  # the tensors whose values tracing has relied on, by memory
        self.writes: dict[Node, Node] = {}
        self.gradients: dict[int, Node] = {}  # by position in `job.parameters`
        user_code, generator = UserCode(self._recorder, self._fakes, job.constants), GeneratorModel(self._recorder)
        examples, structure = pytree.tree_flatten((job.args, job.kwargs))
        examples = [from_numpy(x) if isinstance(x, np.ndarray) else x for x in examples]
        on_cpu = torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext()
        is_grad_enabled = job.parameters is None and torch.is_grad_enabled()
        learning = () if job.parameters is None else (*job.parameters, *job.held.registered.values())
        redirection = gradients.redirected(learning, self._fakes, job.held)
        with on_cpu, torch.inference_mode(False), torch.set_grad_enabled(job.parameters is not None):
            symbolic_builtins = size_functions() if job.varying else nullcontext()
            with (
                redirection,
                symbolic_builtins,
                sizes_as_text(),
                overridden(user_code, generator, is_grad_enabled),
                self._recorder.recording(),
            ):
                self._inherit(leftovers)
                inputs = self._inputs(examples)
                with user_code:
                    output = self._run(*pytree.tree_unflatten(inputs, structure))
                self._read_results(output, inputs)
            with untraced():
                self.after = Snapshot(job.model)
            with self._recorder.recording():
                self._read_state(before)
        outputs = [x for x in self.output_leaves if isinstance(x, Node)]
        self.graph = self._recorder.finish((outputs, {x.name: new for x, new in self.writes.items()}, self.gradients))
        self._require_fresh_draws(generator)

    @property
    def bases(self) -> Mapping[Hashable, Base]:
        return self._fakes.bases

    def changing(self) -> set[Hashable]:
        """The memory of each tensor that this call, or the optimizer after it, changes."""
        written = {memory for memory, base in self.bases.items() if base.placeholder in self.writes}
        return written | self._trained()

    def _trained(self) -> set[Hashable]:
        return {memory_of(x) for position, x in enumerate(self.job.parameters or ()) if position in self.gradients}

    def _inputs(self, examples: list[Any]) -> list[Any]:
        names, inputs = iter(self.job.signature.input_names), []
        self.inputs: list[Node] = []
        for position, x in enumerate(examples):
            if isinstance(x, torch.Tensor):
                element_of(x, name := next(names))
                fake = self._recorder.placeholder(f"input {name}", x, Dependence.DATA, self.job.varying.get(position))
                self.inputs.append(self._recorder.node_of(fake))
                x = fake.requires_grad_(x.requires_grad and x.is_leaf)
            inputs.append(x)
        return inputs

    def _inherit(self, leftovers: Leftovers) -> None:
        """A tensor that an earlier call left is computed again if it would be the same now. Others are unknown."""
        for tensor, node in leftovers.traced.values():
            if dataflow.follows_from(node, leftovers.fixed):
                fake = dataflow.evaluate(
                    node, lambda placeholder: self._fakes.base_of(leftovers.fixed[placeholder]).fake
                )
            else:
                fake = self._recorder.placeholder("left by an earlier call", tensor, Dependence.DATA)
            self._fakes.pair(tensor, fake.detach().requires_grad_(tensor.requires_grad))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = self.job.forward(self.origins, args, kwargs)
        self._reads_gradients = self._fakes.are_gradients_read
        if self.job.parameters is not None:
            output = gradients.loss_in(output)
            # Writes through views are applied when a value is next needed, which must not be left to the gradient.
            for x in (output, *(base.fake for base in self.bases.values())):
                self._fakes.node_of(x)
            for x in self.job.parameters:  # the loop's zero_grad may come as late as this
                if id(x) in self._fakes.old_gradients:
                    self._fakes.of(x).grad = None
            self.origins.begin_backward()
            gradients.backward(output)
        if self._recorder.failures:  # the model caught one, and took a path that an eager call would not
            raise self._recorder.failures[0]
        return output

    def _read_results(self, output: Any, inputs: list[Any]) -> None:
        leaves, self.output_structure = pytree.tree_flatten(output)
        self.output_leaves = [self._fakes.node_of(x) if is_traced(x) else x for x in leaves]
        for placeholder, fake in zip(self.inputs, filter(is_traced, inputs), strict=True):
            self._write(placeholder, fake, placeholder.meta[LABEL].removeprefix("input "))
        if self.job.parameters is not None:
            found = gradients.gradients_of(self.job.parameters, self._fakes, self.job.held)
            self.gradients = {position: self._fakes.node_of(x) for position, x in found.items()}

    def _read_state(self, before: Snapshot) -> None:
        values = state.next_values(self._fakes, self.job.held, before, self.after)
        for memory, value in values.items():
            self._write(self.bases[memory].placeholder, value, self.job.held.name_of(self.bases[memory].tensor))
        state.require_constant_arrays(self._recorder.lifted, self._fakes, self.job.held, before)
        state.require_unshared(values, self._trained(), self._fakes, self.job.held)
        self.changed = differences(before.values, self.after.values)
        left = (x for x in self.after.tensors().values() if not is_real(x))
        self._traced = {id(x): (x, self._fakes.node_of(x)) for x in left}

    def _write(self, placeholder: Node, value: Any, name: str) -> None:
        if value.shape != (old := placeholder.meta["val"]).shape:
            raise state.type_change(name, old, value)
        if (node := self._fakes.node_of(value)) is not placeholder:
            self.writes[placeholder] = node

    def leftovers(self, changing: set[Hashable]) -> Leftovers:
        fixed = {base.placeholder: base.tensor for memory, base in self.bases.items() if memory not in changing}
        flags = {id(x): fake.requires_grad for x, fake in self._fakes.leaves()}
        return Leftovers(self._traced, fixed, flags, {id(x) for x in self._with_gradient()})

    def has_read(self, leftover: object) -> bool:
        """Whether an op was given this tensor, which an earlier call left behind."""
        return id(leftover) in self._fakes.asked_for

    def toggled(self) -> list[str]:
        """What the call left different in autograd's view of the model's tensors, if that can matter."""
        kept = [f"{self.job.held.name_of(x)}.grad" for x in self._with_gradient()]
        if self.job.parameters is None:
            return kept
        pairs = self._fakes.leaves()
        for x, fake in pairs:
            if len(fake._backward_hooks or ()) > len(x._backward_hooks or ()):
                raise CompileError(
                    f"each call of forward adds a hook to `{self.job.held.name_of(x)}`. Register it once, beforehand."
                )
        return kept + [self.job.held.name_of(x) for x, fake in pairs if x.requires_grad != fake.requires_grad]

    def _with_gradient(self) -> list[torch.Tensor]:
        leaves = self._fakes.leaves() if self._reads_gradients else ()
        return [x for x, fake in leaves if x.grad is not None or fake.grad is not None]

    def fingerprint(self) -> tuple[Any, dict[str, Any]]:
        """Of the results, and of all that the model holds afterwards."""
        prints = dataflow.fingerprints(self.graph)
        outputs = [prints[x] if isinstance(x, Node) else repr(x) for x in self.output_leaves]
        writes = {x.meta[LABEL]: prints[new] for x, new in self.writes.items()}
        checks = {prints[x] for x in self.graph.nodes if x.op == "call_function" and dataflow.has_effect(x)}
        results = outputs, self.output_structure, writes, {n: prints[x] for n, x in self.gradients.items()}, checks
        values = self.after.values.items()
        return results, {name: prints[self._traced[id(x)][1]] if id(x) in self._traced else x for name, x in values}

    def _require_fresh_draws(self, generator: GeneratorModel) -> None:
        draws = [node for node in self.graph.nodes if DRAW in node.meta]
        if draws and (generator.is_reseeded or self._recorder.draws <= max(x.meta[DRAW] for x in draws)):
            raise SourceError(
                node_location(draws[0]),
                "forward draws random values and also sets the state of torch's generator, so its calls repeat them",
                "Seed the plan with pc.load(seed=...), or keep the values in a buffer.",
            )

    def _below_autograd(self, tensor: torch.Tensor) -> Any:
        if tensor.requires_grad and torch.is_grad_enabled() and not self.origins.is_backward:
            raise CompileError(
                f"`{self.job.held.name_of(tensor)}` is passed straight to TorchScript or to compiled code, where its "
                "gradient cannot be followed. Call the Python function instead."
            )
        return self._fakes.of(tensor)

    def _real_value(self, placeholder: Node) -> torch.Tensor:
        memory, base = next(item for item in self.bases.items() if item[1].placeholder is placeholder)
        return self.assumed.setdefault(memory, base.tensor)
