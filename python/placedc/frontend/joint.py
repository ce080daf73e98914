"""Traces a program and its gradient, as PyTorch's autograd computes it, into one functional graph."""

import bisect
import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.frontend.differentiable import STAND_INS
from placedc.frontend.export import Model, exported, guarded
from placedc.frontend.tracing import decompositions, merge_tied

_INHERITED = ("stack_trace", "nn_module_stack", "custom")
_LOSS = "a model to train must return its loss: one floating-point scalar, or a dict that has it under 'loss'"


class Origin(NamedTuple):
    node: Node  # of the exported program
    is_backward: bool


@dataclass(frozen=True)
class Joint:
    """Its placeholders have the names of the program's. It returns the loss, the `written`, then the `gradients`."""

    graph: torch.fx.Graph
    origins: dict[Node, Origin]
    written: list[str]  # the placeholders that the model writes to
    gradients: list[str]  # those that the loss depends on


def export_for_training(model: Model, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ExportedProgram:
    """As the model is written: with its mutations, and with its `detach` and `no_grad`."""
    if isinstance(model, torch.nn.Module):
        _refuse_hooks(model)
    with guarded(type(model).__name__), torch.enable_grad(), _NoHiddenGradients():
        program = exported(model, args, kwargs)
    merge_tied(program)
    return program


def _refuse_hooks(model: torch.nn.Module) -> None:
    hooks = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    for name, owner in (*model.named_modules(), *model.named_parameters()):
        if any(getattr(owner, kind, None) for kind in hooks):
            raise CompileError(f"`{name or type(model).__name__}` has a backward hook, which a plan cannot run")


class _NoHiddenGradients(TorchFunctionMode):
    """Export keeps no code that runs only backwards. Left unnoticed, it would make the gradients wrong."""

    def __torch_function__(self, fn: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is torch.Tensor.register_hook:
            raise CompileError("Tensor.register_hook is not supported in training")
        # `Function.apply` need not be on the stack, but unlike `no_grad` it also turns off forward gradients.
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            raise CompileError(f"the torch.autograd.Function {_running_function()} is not supported in training")
        return fn(*args, **(kwargs or {}))


def _running_function() -> str:
    classes = torch.autograd.Function.__subclasses__()
    names = {getattr(inspect.unwrap(each.forward), "__code__", None): each.__name__ for each in classes}
    stack = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((names[code] for code in stack if code in names), "that runs here")


def trace_joint(program: ExportedProgram, trained: Collection[str]) -> Joint:
    """`trained` names the placeholders to differentiate for."""
    placeholders = program.graph.find_nodes(op="placeholder")
    examples = {node.name: node.meta.get("val") for node in placeholders}
    tensors = {name: x for name, x in examples.items() if isinstance(x, torch.Tensor)}
    wanted, recorder = [name for name in tensors if name in trained], _Recorder(program.graph_module)

    def step(*inputs: torch.Tensor) -> list[torch.Tensor | None]:
        given = dict(zip(tensors, inputs, strict=True))
        leaves = {name: given[name].detach().requires_grad_() for name in wanted}
        outputs = recorder.run(*{**examples, **given, **leaves}.values())
        loss = _loss_in(pytree.tree_unflatten(outputs, program.call_spec.out_spec))
        recorder.begin(Origin(program.graph.output_node(), True))
        return [loss, *inputs, *torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)]

    with guarded("the gradient", "autograd"), torch.enable_grad(), enable_python_dispatcher():
        with detect_fake_mode(list(tensors.values())):
            inputs = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors.values()
            ]
        with torch.autograd.set_multithreading_enabled(False):
            graph = make_fx(dispatch_functionalize(step), decompositions(), tracing_mode="fake")(*inputs).graph
    origins = recorder.origins(graph)

    loss, *results = pytree.tree_leaves(graph.output_node().args[0], is_leaf=lambda x: x is None)
    arguments = graph.find_nodes(op="placeholder")
    written = {name: new for name, old, new in zip(tensors, arguments, results, strict=False) if new is not old}
    gradients = {name: x for name, x in zip(wanted, results[len(tensors) :], strict=True) if x is not None}
    graph.output_node().args = ([loss, *written.values(), *gradients.values()],)
    for node, name in zip(arguments, tensors, strict=True):
        node.name = f"input {name}"  # no other node can have a name with a space
    return Joint(graph, origins, list(written), list(gradients))


def _loss_in(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, torch.Tensor):
        raise CompileError(f"{_LOSS}, not a {type(output).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise CompileError(f"{_LOSS}, not a {loss.dtype} tensor of shape {list(loss.shape)}")
    if not loss.requires_grad:
        raise CompileError("the loss depends on none of the optimizer's parameters")
    return loss


class _Recorder(torch.fx.Interpreter):
    """Runs a graph under a trace, and notes which of its nodes each traced node comes from, forwards or backwards."""

    def __init__(self, module: torch.fx.GraphModule, outer: "_Recorder | None" = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.starts: list[tuple[int, Origin]] = outer.starts if outer else []
        self._hooked: set[object] = outer._hooked if outer else set()

    def begin(self, origin: Origin) -> None:
        self.starts.append((len(get_proxy_mode().tracer.graph.nodes), origin))

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        self.begin(Origin(node, False))
        result = super().run_node(node)
        pending = [x.grad_fn for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
        while pending:
            if (function := pending.pop()) is not None and function not in self._hooked:
                self._hooked.add(function)
                function.register_prehook(lambda _: self.begin(Origin(node, True)))
                pending += (earlier for earlier, _ in function.next_functions)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            with torch.set_grad_enabled(args[0]):
                return _Recorder(args[1], self).run(*args[2:])
        return STAND_INS.get(target, target)(*args, **kwargs)

    def origins(self, graph: torch.fx.Graph) -> dict[Node, Origin]:
        """Also gives each traced node the source line and the module of its origin."""
        origins = {}
        for position, node in enumerate(graph.nodes):
            if node.op == "call_function":
                latest = max(bisect.bisect_right(self.starts, position, key=lambda start: start[0]) - 1, 0)
                origins[node] = origin = self.starts[latest][1]
                node.meta.update({name: origin.node.meta.get(name) for name in _INHERITED})
        return origins
