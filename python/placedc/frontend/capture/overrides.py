"""What is different in PyTorch while a model is traced. Other threads find it as it was, wherever that can be done."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._export.utils import _compiling_state_context
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.export._trace import _ignore_backend_decomps
from torch.utils import _pytree as pytree

import placedc.frontend.stand_ins  # noqa: F401 (adds to STAND_INS)
from placedc.frontend.capture.decompositions import whole_composites
from placedc.frontend.capture.recorder import Recorder, untraced
from placedc.frontend.capture.user_code import UserCode
from placedc.frontend.differentiable import STAND_INS
from placedc.frontend.recurrent import RECURRENT

_AUTOGRAD_KEYS = (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA)


class GeneratorModel:
    """Takes the place of torch's default generator. Going back to a saved state repeats the draws since then."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_reseeded = False
        self._recorder, self._real, self._thread = recorder, torch.default_generator, threading.get_ident()
        self._saved: dict[int, tuple[torch.Tensor, int]] = {}

    def __getattr__(self, name: str) -> Any:
        is_modelled = threading.get_ident() == self._thread and name in ("get_state", "set_state", "manual_seed")
        return getattr(self, f"_{name}") if is_modelled else getattr(self._real, name)

    def _get_state(self) -> torch.Tensor:
        with untraced():
            state = self._real.get_state()
        self._saved[id(state)] = state, self._recorder.draws
        return state

    def _set_state(self, state: torch.Tensor) -> None:
        if id(state) in self._saved:
            self._recorder.draws = self._saved[id(state)][1]
        else:
            self.is_reseeded = True

    def _manual_seed(self, seed: int) -> torch.Generator:
        self.is_reseeded = True
        return self._real


@contextlib.contextmanager
def overridden(user_code: UserCode, generator: GeneratorModel) -> Iterator[None]:
    function = torch.autograd.function._SingleLevelFunction

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        inherited = super(function, kind).apply
        return user_code.apply(inherited, *args, **kwargs) if is_tracing() else inherited(*args, **kwargs)

    def is_tracing(thread: int = threading.get_ident()) -> bool:
        return threading.get_ident() == thread

    def replaced(owner: object, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        return patch.object(owner, name, lambda *a, **k: (replacement if is_tracing() else original)(*a, **k))

    contexts: list[Any] = [
        # Libraries look at this, and take the paths that do not read data.
        _compiling_state_context(),
        _ignore_backend_decomps(),
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
        patch.object(function, "apply", classmethod(apply), create=True),
        patch.object(torch.random, "default_generator", generator),
        # To find out whether a mask is causal, it reads it. Applying the mask gives the same result.
        replaced(torch.nn.modules.transformer, "_detect_is_causal_mask", _trust_the_hint),
        *(replaced(FunctionalTensor, x, getattr(torch.Tensor, x)) for x in ("__bool__", "tolist", "cuda")),
        *(_autograd_kernel(op) for op in {*whole_composites(), *STAND_INS, *RECURRENT}),
    ]
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        stack.callback(torch.clear_autocast_cache)
        yield


def _trust_the_hint(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return is_causal is True


@contextlib.contextmanager
def _autograd_kernel(op: OpOverload) -> Iterator[None]:
    """Python's dispatcher looks these up. It is on only in threads that trace."""
    before = dict(op.py_kernels)
    is_running = threading.local()

    def kernel(key: Any, *args: Any, **kwargs: Any) -> Any:
        if op in RECURRENT:
            return RECURRENT[op](*args, **kwargs)
        tensors = (x for x in pytree.arg_tree_leaves(*args, **kwargs) if isinstance(x, torch.Tensor))
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not is_differentiated and (op in whole_composites() or not op._can_decompose()):
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args, **kwargs)
        if is_differentiated and op in STAND_INS and not getattr(is_running, "value", False):
            with patch.object(is_running, "value", True, create=True):  # a stand-in may fall back on its op
                return STAND_INS[op](*args, **kwargs)
        if key in before:
            return before[key](*args, **kwargs)
        if op._can_decompose():
            return op.decompose(*args, **kwargs)
        # Formulas are registered for all devices at once. Under `key` is only a fallback, which has no gradient.
        return op._op_dk(torch._C.DispatchKey.Autograd, *args, **kwargs)

    op.py_kernels.update({key: functools.partial(kernel, key) for key in _AUTOGRAD_KEYS})
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()
