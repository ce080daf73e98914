"""The model keeps its own tensors while it is traced. Each op that is given one gets a fake in its place."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node

from placedc.errors import CompileError
from placedc.frontend.capture.recorder import Dependence, Recorder, is_real, untraced
from placedc.frontend.tensors import element_of, memory_of, overlap, storage_of


class Held:
    """The tensors that a model holds, and their names."""

    def __init__(self, registered: dict[str, torch.Tensor], unsaved: set[str], others: Mapping[str, torch.Tensor]):
        self.registered = registered  # the parameters and buffers
        self.saved = {name: x for name, x in registered.items() if name not in unsaved}
        self._names = {id(x): name for name, x in reversed([*registered.items(), *others.items()])}
        self._saved_by_storage: dict[int, dict[Hashable, torch.Tensor]] = defaultdict(dict)
        for name, tensor in registered.items():
            _require_plain(tensor, name)
            if name in self.saved:
                self._saved_by_storage[storage_of(tensor)].setdefault(memory_of(tensor), tensor)

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._names.get(id(tensor), "lifted_tensor")

    def is_saved(self, tensor: torch.Tensor) -> bool:
        return memory_of(tensor) in self._saved_by_storage.get(storage_of(tensor), ())

    def require_apart(self, tensor: torch.Tensor) -> None:
        """A tensor that was made from an array has a storage of its own, even where the array views a weight."""
        storage = tensor.untyped_storage()
        if not (storage.resizable() or tensor.is_meta or storage_of(tensor) in self._saved_by_storage):
            self.require_outside_weights(storage.data_ptr())

    def require_outside_weights(self, address: int) -> None:
        for name, weight in self.saved.items():
            storage = weight.untyped_storage()
            if weight.is_cpu and 0 <= address - storage.data_ptr() < storage.nbytes():
                raise CompileError(
                    f"forward uses an array that shares memory with `{name}`, and could not follow new values of it. "
                    "Use the tensor itself, or a copy of the array."
                )

    def owner_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The weight whose values a tensor shows, so that it follows new ones. Most tensors are their own."""
        weights = self._saved_by_storage.get(storage_of(tensor), {})
        if (same := weights.get(memory_of(tensor))) is not None:
            return same
        self.require_apart(tensor)
        with untraced():
            viewed = [weight for weight in weights.values() if overlap(weight, tensor)]
        for weight in viewed:
            start, end = _extent(weight)
            if weight.dtype == tensor.dtype and start <= _extent(tensor)[0] and _extent(tensor)[1] <= end:
                return weight
        if viewed:
            raise CompileError(
                f"`{self.name_of(tensor)}` shares memory with `{self.name_of(viewed[0])}`, but is no view of it alone, "
                "so it could not follow new weights. Compute it from the weights inside forward."
            )
        return tensor


class Base(NamedTuple):
    """A tensor that is a placeholder of the graph."""

    tensor: torch.Tensor
    placeholder: Node
    fake: FunctionalTensor  # which shows every write in place


class Fakes:
    def __init__(
        self, recorder: Recorder, held: Held, needs_gradient: Mapping[int, bool], has_gradient: Container[int]
    ) -> None:
        """The last two have, by the tensors' ids, the `requires_grad` and the `.grad` that an earlier call left."""
        self.are_gradients_read, self._has_gradient = False, has_gradient
        self.old_gradients: dict[int, Any] = {}
        self.bases: dict[Hashable, Base] = {}  # by memory
        self.pairs: dict[int, tuple[torch.Tensor, Any]] = {}  # each real tensor and its fake, by the former's id
        self.asked_for: set[int] = set()
        self._recorder, self._held, self._needs_gradient = recorder, held, needs_gradient
        self._reals: dict[int, torch.Tensor] = {}

    def of(self, tensor: torch.Tensor) -> Any:
        self.asked_for.add(id(tensor))
        if id(tensor) not in self.pairs:
            with torch._C.DisableTorchFunction(), torch.inference_mode(False), temporarily_clear_interpreter_stack():
                self.pair(tensor, self._make(tensor))
        return self.pairs[id(tensor)][1]

    def pair(self, tensor: torch.Tensor, fake: Any) -> None:
        self.pairs[id(tensor)], self._reals[id(fake)] = (tensor, fake), tensor

    def traced(self, x: Any) -> Any:
        """Its fake, unless it belongs to this trace already."""
        return self.of(x) if is_real(x) or id(x) in self.pairs else x

    def node_of(self, x: Any) -> Node:
        return self._recorder.node_of(self.traced(x))

    def leaves(self) -> list[tuple[torch.Tensor, Any]]:
        """The pairs that are leaves of autograd's graph."""
        return [(x, fake) for x, fake in self.pairs.values() if is_real(x) and x.is_leaf and fake.is_leaf]

    def real_of(self, x: Any) -> Any:
        """An op that works in place returns its operand, and `self.weight += 1` must get a Parameter back."""
        return self._reals.get(id(x), x)

    def base_of(self, tensor: torch.Tensor) -> Base:
        owner = self._held.owner_of(tensor)
        if memory_of(owner) not in self.bases:
            dependence = Dependence.DATA if self._held.is_saved(owner) or owner.is_meta else Dependence.ATTRIBUTES
            fake = self._recorder.placeholder(f"held {self._held.name_of(owner)}", owner, dependence)
            self.bases[memory_of(owner)] = Base(owner, self._recorder.node_of(fake), fake)
        return self.bases[memory_of(owner)]

    def _make(self, tensor: torch.Tensor) -> Any:
        _require_plain(tensor, self._held.name_of(tensor))
        if tensor.grad_fn is not None and tensor._base is not None and tensor._base.is_leaf:
            with torch.enable_grad():
                return _view(self.of(tensor._base), tensor._base, tensor)
        base = self.base_of(tensor)
        # Autograd tells tensors apart that share their memory, such as a weight and a frozen alias of it.
        fake = _view(base.fake, base.tensor, tensor).detach()
        fake.requires_grad_(self._needs_gradient.get(id(tensor), tensor.requires_grad))
        if id(tensor) in self._has_gradient:
            fake.grad = self.old_gradients[id(tensor)] = self._recorder.placeholder(
                "old .grad", tensor, Dependence.DATA
            )
        if fake.requires_grad:
            for hook in (tensor._backward_hooks or {}).values():
                fake.register_hook(hook)
            for hook in (tensor._post_accumulate_grad_hooks or {}).values():
                fake.register_post_accumulate_grad_hook(hook)
        return fake


def _view(fake: Any, owner: torch.Tensor, tensor: torch.Tensor) -> Any:
    """What `tensor` is to `owner`, of the latter's fake."""
    if memory_of(tensor) == memory_of(owner):
        return fake
    offset = fake.storage_offset() + tensor.storage_offset() - owner.storage_offset()
    return fake.as_strided(tensor.shape, tensor.stride(), offset)


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.storage_offset()
    return start, start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _require_plain(tensor: torch.Tensor, name: str) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise CompileError(f"`{name}` belongs to a lazy module, and has no shape yet: call the model once first")
    kinds = type(tensor).__mro__[: type(tensor).__mro__.index(torch.Tensor)]
    hooks = (vars(kind).get(hook) for kind in kinds for hook in ("__torch_function__", "__torch_dispatch__"))
    if any(hook not in (None, torch._C._disabled_torch_function_impl) for hook in hooks):
        raise CompileError(
            f"`{name}` is a {type(tensor).__name__}, a kind of tensor with ops of its own. "
            "Give the model plain tensors, and use `precision` or `sbp` to quantise or split them."
        )
    element_of(tensor, name)
