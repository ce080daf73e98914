"""Runs code that fills tensors, and keeps a recipe for each in place of its values.

What is small and needs neither a seed nor a checkpoint is computed by PyTorch itself, and enters as a constant.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from placedc.arrays import torch_to_numpy
from placedc.errors import CompileError
from placedc.frontend.recipes import build
from placedc.frontend.recipes.ops import FACTORIES, RECIPES, Result
from placedc.frontend.recipes.views import Step, is_view, steps_of, write_through
from placedc.frontend.tensors import element_of, from_numpy, memory_of, storage_of
from placedc.plan.lazy_array import read_whole
from placedc.plan.recipe import Constant, Inputs, Made, Random, Recipe, Saved

SMALL = 1 << 16  # elements


class Tracer(TorchDispatchMode):
    def __init__(self, protected: Iterable[torch.Tensor] = ()) -> None:
        """Writes to the `protected` tensors go into their recipes, and leave their memory as it is."""
        super().__init__()
        self._protected, self._draws = set(map(storage_of, protected)), itertools.count()
        self._contents: dict[int, tuple[torch.Tensor, Recipe]] = {}  # by storage: the tensor that is no view
        self._views: dict[Hashable, tuple[torch.Tensor, list[Step]]] = {}  # by memory: that tensor, and the way from it

    @contextmanager
    def tracing(self) -> Iterator[None]:
        by_inverse = mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
        on_cpu = torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext()
        with by_inverse, on_cpu, torch.inference_mode(False), torch.no_grad(), _AsIfReal(self), self:
            yield

    def is_written(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._contents

    def read(self, tensor: torch.Tensor) -> Recipe:
        if not self._is_lazy(tensor):
            element_of(tensor, "a constant")
            return Constant.of(torch_to_numpy(tensor))
        root, steps = self._route(tensor)
        return functools.reduce(lambda x, step: step.read(x), steps, self._root_recipe(root))

    def value(self, tensor: torch.Tensor) -> torch.Tensor:
        """For Python to read."""
        with _disable_current_modes():
            if not self._is_lazy(tensor):
                return tensor
            if not is_constant(recipe := self.read(tensor)):
                raise CompileError(
                    "it takes a number from a tensor whose values are not known until the plan is loaded"
                )
            return value_of(recipe, tensor)

    def write(self, tensor: torch.Tensor, recipe: Recipe) -> torch.Tensor:
        root, steps = self._route(tensor)
        self._contents[storage_of(root)] = root, write_through(steps, self._root_recipe(root), recipe)
        return tensor

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if is_view(op):
                return self._view(op, args, kwargs or {})
            return self._compute(op, args, kwargs or {})

    def _view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        results, base = op(*args, **kwargs), args[0]
        root, steps = self._views.setdefault(memory_of(base), (base, []))
        for view in pytree.tree_leaves(results):
            self._views.setdefault(memory_of(view), (root, steps + steps_of(op, args, view)))
        return results

    def _compute(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name, is_random = op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags
        if op is torch.ops.aten._local_scalar_dense.default:
            return self.value(args[0]).item()
        target = kwargs.get("out", args[0]) if op._schema.is_mutable else None
        is_held = target is not None and not self._protected.isdisjoint(map(storage_of, pytree.tree_leaves(target)))
        lazy = [x for x in pytree.arg_tree_leaves(*args, **kwargs) if isinstance(x, torch.Tensor) and self._is_lazy(x)]
        if not (lazy or is_random or is_held or name in FACTORIES):
            return op(*args, **_on("cpu", kwargs))
        if "out" not in kwargs and (rule := RECIPES.get(name) or RECIPES.get(name.removesuffix("_"))):
            result = target if target is not None else _shape_only(op, args, kwargs)
            is_known = not is_random and (name in FACTORIES or all(is_constant(self.read(x)) for x in lazy))
            if not (target is None and is_known and result.numel() <= SMALL):
                operands, options = pytree.tree_map_only(torch.Tensor, self.read, (args, kwargs))
                described = Result(tuple(result.shape), element_of(result, name), self._draws)
                if (recipe := rule(described, *operands, **options)) is not None:
                    return self.write(result, recipe)
        if torch.Tag.inplace_view in op.tags:
            if is_held:
                raise CompileError(f"{op} changes the shape of one of the model's tensors")
            blamed = next(filter(None, build.gaps(self.read(args[0]))), str(op))
            self._contents[storage_of(args[0])] = op(*args, **kwargs), build.unset(args[0].shape, blamed)
            self._views.pop(memory_of(args[0]), None)
            return target
        is_constant_op = name in FACTORIES or all(x is kwargs.get("out") or is_constant(self.read(x)) for x in lazy)
        if is_constant_op and not is_random:
            return self._evaluate(op, args, kwargs, target)
        results = target if target is not None else _shape_only(op, args, kwargs)
        return pytree.tree_map_only(torch.Tensor, lambda x: self.write(x, build.unset(x.shape, str(op))), results)

    def _evaluate(self, op: OpOverload, args: Any, kwargs: dict[str, Any], target: Any) -> Any:
        """By PyTorch, on whole tensors."""

        def real(x: torch.Tensor) -> torch.Tensor:
            if x is kwargs.get("out"):
                return torch.empty_like(x, device="cpu")
            if op.overloadpacket.__name__ in FACTORIES:  # it reads only the type
                return torch.zeros((), dtype=x.dtype).expand(x.shape)
            return value_of(self.read(x), x)

        operands, options = pytree.tree_map_only(torch.Tensor, real, (args, kwargs))
        results = op(*operands, **_on("cpu", options))
        if target is None:
            return results
        changed = options.get("out", operands[0])
        pytree.tree_map(lambda x, value: self.write(x, self.read(value)), target, changed)
        return None if results is None else target

    def _is_lazy(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or self.is_written(tensor)

    def _route(self, tensor: torch.Tensor) -> tuple[torch.Tensor, list[Step]]:
        return self._views.get(memory_of(tensor), (tensor, []))

    def _root_recipe(self, root: torch.Tensor) -> Recipe:
        if not self.is_written(root):
            return build.unset(root.shape) if root.is_meta else Constant.of(torch_to_numpy(root))
        first, recipe = self._contents[storage_of(root)]
        if memory_of(first) != memory_of(root):
            raise CompileError("two different tensors of the model share their memory")
        return recipe


def is_constant(recipe: Recipe) -> bool:
    return not math.prod(recipe.shape) or not any(itertools.chain(recipe.leaves(Saved), recipe.leaves(Random)))


def value_of(recipe: Recipe, like: torch.Tensor) -> torch.Tensor:
    """Of a constant recipe."""
    return from_numpy(np.asarray(read_whole(Made(recipe, Inputs())), element_of(like, "a constant")))


class _AsIfReal(TorchFunctionMode):
    """Catches what never reaches the dispatcher."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.is_meta.__get__:
            return False  # or some of torch.nn.init would quietly do nothing
        if function == torch.Tensor.data.__set__:
            args[0].data.copy_(args[1])
            return None
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            args = self._tracer.value(args[0]), *args[1:]
        if function == torch.Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, **(kwargs or {})}
        is_from_data = function in (torch.tensor, torch.as_tensor, torch.asarray)
        return function(*args, **(_on("cpu", kwargs or {}) if is_from_data else kwargs or {}))


def _on(device: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs


def _shape_only(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    takes_device = any(argument.name == "device" for argument in op._schema.arguments)
    return op(*args, **(kwargs | {"device": torch.device("meta")} if takes_device else kwargs))


def _truncated_normal(x: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None) -> Any:
    """By the inverse of the distribution function. PyTorch draws again until no value is out of bounds."""
    scale = std * math.sqrt(2)
    with torch.no_grad():
        unit = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        unit.uniform_(math.erf((a - mean) / scale), math.erf((b - mean) / scale), generator=generator)
        return x.copy_(unit.erfinv_().mul_(scale).add_(mean).clamp_(a, b))
