"""Records loops, whose bodies are traced once, and gives a scan its gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from placedc.errors import CompileError
from placedc.frontend import loop_ops
from placedc.frontend.capture.dataflow import DRAW
from placedc.frontend.capture.origins import next_autograd_number
from placedc.frontend.capture.recorder import current_recorder
from placedc.frontend.tensors import type_text

Use = Callable[[Tensor], Tensor]  # gives what a body must read in place of a tensor from outside it
Step = Callable[[Use, list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Loop:
    """All that is recorded between its making and `end` is its body."""

    def __init__(self, proceeds: Tensor, is_branch: bool = False) -> None:
        self.recorder, self.is_branch = current_recorder(), is_branch
        self.name = self.recorder.open_loop()
        self.slots: list[Tensor] = []
        self.proceeds = self.carry(proceeds)

    def carry(self, first: Tensor) -> Tensor:
        # Tracing would run the op for real on a tensor whose value it knows, as it does that of `torch.tensor(0)`.
        unknown = torch.empty(first.shape, dtype=first.dtype, device=first.device).copy_(first.detach())
        self.slots.append(loop_ops.carry(unknown, self.name, len(self.slots)))
        return self.slots[-1]

    def nodes(self) -> list[Node]:
        """Of the body so far."""
        nodes = [self.recorder.node_of(self.proceeds)]
        while nodes[-1].next.op != "root":
            nodes.append(nodes[-1].next)
        return nodes[1:]

    def end(self, proceeds: Tensor, nexts: Sequence[Tensor]) -> list[Tensor]:
        """The last value of each slot but the predicate's."""
        for old, new in zip(self.slots[1:], nexts, strict=True):
            if old.dtype != new.dtype or old.shape != new.shape:
                raise CompileError(f"a loop carries a tensor of {type_text(old)}, and makes it {type_text(new)}")
        if not self.is_branch and any(DRAW in node.meta for node in self.nodes()):
            raise CompileError("random values cannot be drawn inside a loop: draw them before it, for all iterations")
        self.recorder.close_loop()
        return loop_ops.end_loop(self.slots, [x.detach() for x in (proceeds, *nexts)], self.is_branch)[1:]


class Closure:
    """Cuts autograd's graph where a body reads tensors from outside, so that it has a graph of its own."""

    def __init__(self) -> None:
        self.is_differentiated, self._first = torch.is_grad_enabled(), next_autograd_number()
        self.free: dict[int, tuple[Tensor, Tensor]] = {}  # by id: each such tensor, and the leaf that stands for it
        self._leaves: dict[int, Tensor] = {}

    def leaf(self, x: Tensor, requires_grad: bool) -> Tensor:
        leaf = x.detach().requires_grad_(requires_grad and self.is_differentiated and x.is_floating_point())
        self._leaves[id(leaf)] = leaf
        return leaf

    def use(self, x: Tensor) -> Tensor:
        is_inside = id(x) in self._leaves or (x.grad_fn is not None and x.grad_fn._sequence_nr() >= self._first)
        if is_inside or not (self.is_differentiated and x.requires_grad):
            return x
        if id(x) not in self.free:
            self.free[id(x)] = x, self.leaf(x, True)
        return self.free[id(x)][1]


def scan(
    step: Step, first: Sequence[Tensor], xs: Sequence[Tensor], condition: Tensor | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """The last state, and the stacked outputs, of a step for each row of `xs`.

    With a `condition` there is one step, which is taken only if that holds. Otherwise its outputs are zeros.
    """
    return _Scan(first, xs, condition).forward(step)


class _Scan:
    def __init__(self, first: Sequence[Tensor], xs: Sequence[Tensor], condition: Tensor | None) -> None:
        self.first, self.xs, self.is_branch = first, xs, condition is not None
        self.length = 1 if self.is_branch else xs[0].shape[0]
        self.count = torch.full((), self.length, dtype=torch.int64) if condition is None else condition.long()

    def forward(self, step: Step) -> tuple[list[Tensor], list[Tensor]]:
        loop, time = self._counting()
        closure, carried = Closure(), [loop.carry(x) for x in self.first]
        state = [closure.leaf(x, True) for x in carried]
        rows = [closure.leaf(loop_ops.row(x.detach(), time), x.requires_grad) for x in self.xs]
        new_state, outputs = ([closure.use(x) for x in each] for each in step(closure.use, state, rows))
        inputs = [*self.first, *self.xs, *(x for x, _ in closure.free.values())]
        has_gradient = closure.is_differentiated and any(x.requires_grad for x in inputs)
        self._loop, self._body = loop, loop.nodes()
        self._sources, self._results = [*state, *rows, *(x for _, x in closure.free.values())], [*new_state, *outputs]
        stacked = [self._stacked(loop, time, x) for x in (*outputs, *(carried if has_gradient else ()))]
        _, *ends = loop.end(time + 1 < self.count, [time + 1, *new_state, *stacked])
        results, self._history = ends[: len(self._results)], ends[len(self._results) :]
        if has_gradient:
            results = with_gradient(results, inputs, self._backward)
        return results[: len(state)], results[len(state) :]

    def _backward(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """Goes through the steps from the last. Each computes its values again, from the state that it started with."""
        states, sources = len(self.first), self._sources
        loop, steps = self._counting()
        time = self.count - 1 - steps
        started_with = [loop.proceeds, time, *(loop_ops.row(x, time) for x in self._history)]
        copies = self._copy_body(loop, started_with)
        mark = len(loop.nodes())
        incoming = [*map(loop.carry, gradients[:states]), *(loop_ops.row(x, time) for x in gradients[states:])]
        found = _gradients(self._results, incoming, sources)
        for node in loop.nodes()[mark:]:
            node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))

        nexts = [
            torch.zeros_like(x) if each is None else each for x, each in zip(incoming[:states], found, strict=False)
        ]
        others = {position: x for position, x in enumerate(found) if position >= states and x is not None}
        for position, x in others.items():
            is_row = position < states + len(self.xs)
            wide = torch.promote_types(x.dtype, torch.float32)
            nexts.append(self._stacked(loop, time, x) if is_row else loop.carry(x.new_zeros(x.shape, dtype=wide)) + x)
        _, *ends = loop.end(steps + 1 < self.count, [steps + 1, *nexts])
        totals = dict(zip([*range(states), *others], ends, strict=True))
        return [totals[n].to(x.dtype) if n in totals else None for n, x in enumerate(sources)]

    def _counting(self) -> tuple[Loop, Tensor]:
        start = torch.zeros((), dtype=torch.int64)
        loop = Loop(start < self.count, self.is_branch)
        return loop, loop.carry(start)

    def _stacked(self, loop: Loop, time: Tensor, x: Tensor) -> Tensor:
        """The next value of a new slot that collects `x`."""
        zeros = torch.zeros((self.length, *x.shape), dtype=x.dtype, device=x.device)
        return loop_ops.with_row(loop.carry(zeros), time, x.detach())

    def _copy_body(self, loop: Loop, slots: Sequence[Tensor]) -> dict[Node, Node]:
        """Records the forward body again in another loop, with these values for its slots."""
        recorder, old = loop.recorder, self._loop
        copies = {recorder.node_of(a): recorder.node_of(b) for a, b in zip(old.slots, slots, strict=False)}
        for node in (x for x in self._body if x not in copies):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            if node.target is torch.ops.placedc.carry.default:  # of a loop inside
                args = (args[0], loop.name + args[1].removeprefix(old.name), args[2])
            copies[node] = recorder.record_again(node, args, kwargs)
        return copies


def _gradients(results: Sequence[Tensor], incoming: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor | None]:
    pairs = [(x, gradient) for x, gradient in zip(results, incoming, strict=True) if x.requires_grad]
    wanted = [x for x in sources if x.requires_grad]
    if not pairs:
        return [None] * len(sources)
    outputs, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, seeds, retain_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in sources]


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Any, results: Callable[[], Sequence[Tensor]], *inputs: Tensor) -> Any:
        ctx.backward_of_loop = backward
        return tuple(x.clone() for x in results())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise CompileError("a loop, a branch or a recurrent layer cannot be differentiated twice")
        return None, None, *ctx.backward_of_loop(gradients)


def with_gradient(
    results: Sequence[Tensor], inputs: Sequence[Tensor], backward: Callable[[Sequence[Tensor]], Any]
) -> list[Tensor]:
    return list(_WithGradient.apply(backward, functools.partial(list, results), *inputs))
