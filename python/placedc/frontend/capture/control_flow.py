"""torch.cond, while_loop and scan, as loops."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.frontend.capture.loops import Closure, Loop, Use, scan, with_gradient
from placedc.frontend.tensors import type_text

# Calls one of the user's functions, which then reads each tensor through `use`.
Enter = Callable[[Use, Callable[..., Any], Sequence[Any]], Any]


def cond(enter: Enter, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, bool | int | float):
        return enter(lambda x: x, if_true if predicate else if_false, operands)
    holds, structures = _truth(predicate), []

    def branch(function: Any, is_taken: Tensor) -> list[Tensor]:
        def step(use: Use, *nothing: object) -> tuple[list[Tensor], list[Tensor]]:
            leaves, structure = pytree.tree_flatten(enter(use, function, operands))
            structures.append((structure, [type(x) for x in leaves]))
            return [], [_as_tensor(x) for x in leaves if x is not None]

        return [x[0] for x in scan(step, [], [], is_taken)[1]]

    true, false = branch(if_true, holds), branch(if_false, ~holds)
    (structure, kinds), (other, _) = structures
    if structure != other or [(x.dtype, x.shape) for x in true] != [(x.dtype, x.shape) for x in false]:
        found = " and ".join(f"({', '.join(map(type_text, each))})" for each in (true, false))
        raise CompileError(f"the branches of torch.cond must give tensors of the same shapes and types, not {found}")
    chosen = (torch.where(holds, a, b) for a, b in zip(true, false, strict=True))
    return pytree.tree_unflatten([None if x is type(None) else _as_kind(next(chosen), x) for x in kinds], structure)


def while_loop(enter: Enter, test: Any, body: Any, first: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
    closure, kinds = Closure(), [type(x) for x in first]

    def call(function: Any, state: Sequence[Tensor]) -> Any:
        return enter(closure.use, function, [*map(_as_kind, state, kinds), *others])

    tensors = [_as_tensor(x) for x in first]
    loop = Loop(_truth(call(test, tensors)))
    nexts = [closure.use(_as_tensor(x)) for x in pytree.tree_leaves(call(body, [loop.carry(x) for x in tensors]))]
    if len(nexts) != len(first):
        raise CompileError(f"the body of torch.while_loop takes {len(first)} values, and gives {len(nexts)}")
    ends = loop.end(_truth(call(test, nexts)), nexts)
    return tuple(map(_as_kind, with_gradient(ends, [*tensors, *(x for x, _ in closure.free.values())], _refuse), kinds))


def scan_rows(enter: Enter, combine: Any, first: Sequence[Tensor], xs: Sequence[Tensor], others: Any) -> Any:
    def step(use: Use, state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results.extend(pytree.tree_leaves(enter(use, combine, [*state, *rows, *others])))
        return results[: len(state)], [x for x in results[len(state) :] if x is not None]

    results: list[Any] = []
    last, stacked = scan(step, first, xs)
    return *last, *(None if x is None else stacked.pop(0) for x in results[len(last) :])


CONTROL_FLOW: dict[str, Callable[..., Any]] = {"cond": cond, "while_loop": while_loop, "scan": scan_rows}


def _refuse(gradients: object) -> NoReturn:
    raise CompileError(
        "torch.while_loop has no gradient, since nothing bounds the iterations that it would have to keep. "
        "Use torch's scan, with as many steps as there can be."
    )


def _truth(predicate: Any) -> Tensor:
    if not isinstance(predicate, Tensor):
        return torch.full((), predicate, dtype=torch.bool)
    return predicate.detach().reshape(()).bool()


def _as_tensor(x: Any) -> Tensor:
    if not isinstance(x, Tensor | int | torch.SymInt):
        raise CompileError(f"a loop or a branch can give tensors and integers, and not a {type(x).__name__}")
    return x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.int64)


def _as_kind(x: Tensor, kind: type) -> Any:
    return x if issubclass(kind, Tensor) else x.item()
