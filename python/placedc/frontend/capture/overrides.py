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
from placedc.frontend.capture import transformer
from placedc.frontend.capture.decompositions import whole_composites
from placedc.frontend.capture.guards import sizes_as_ints
from placedc.frontend.capture.randomness import GeneratorModel, refused_draws
from placedc.frontend.capture.user_code import UserCode
from placedc.frontend.differentiable import STAND_INS
from placedc.frontend.experts import experts_replacements, grouped_mm
from placedc.frontend.recurrent import RECURRENT

_AUTOGRAD_KEYS = (torch._C.DispatchKey.AutogradCPU, torch._C.DispatchKey.AutogradCUDA)
_ALWAYS_REPLACED = {**RECURRENT, torch.ops.aten._grouped_mm.default: grouped_mm}


@contextlib.contextmanager
def overridden(user_code: UserCode, generator: GeneratorModel, is_grad_enabled: bool) -> Iterator[None]:
    """`is_grad_enabled` is how an eager call would begin. Inference is traced without gradients all the same."""
    function, encoder = torch.autograd.Function, torch.nn.TransformerEncoder
    regions: list[object] = []  # the `no_grad` blocks that the model is in

    def enter_region(region: object, enter: Any = torch.no_grad.__enter__) -> None:
        regions.append(region)
        enter(region)

    def leave_region(region: object, *error: object, leave: Any = torch.no_grad.__exit__) -> None:
        regions.pop()
        leave(region, *error)

    def wants_gradients() -> bool:
        return torch.is_grad_enabled() or (is_grad_enabled and not regions and not torch.is_inference_mode_enabled())

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        inherited = vars(torch._C._FunctionBase)["apply"].__get__(None, kind)
        return user_code.apply(inherited, *args, **kwargs) if is_tracing() else inherited(*args, **kwargs)

    def is_tracing(thread: int = threading.get_ident()) -> bool:
        return threading.get_ident() == thread

    def replaced(owner: object, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)

        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if is_tracing() else original)(*args, **kwargs)

        return patch.object(owner, name, either)

    contexts: list[Any] = [
        # Libraries look at this, and take the paths that do not read data.
        _compiling_state_context(),
        _ignore_backend_decomps(),
        torch.compiler.set_stance("force_eager"),
        torch.autograd.set_multithreading_enabled(False),
        sizes_as_ints(),
        patch.object(function, "apply", classmethod(apply)),
        patch.object(torch.random, "default_generator", generator),
        *(replaced(*draw) for draw in refused_draws(user_code.recorder)),
        *(replaced(*each) for each in experts_replacements()),
        replaced(torch.nn.modules.transformer, "_detect_is_causal_mask", transformer.trust_the_hint),
        replaced(encoder, "forward", functools.partial(transformer.encoder_forward, encoder.forward, wants_gradients)),
        replaced(torch.no_grad, "__enter__", enter_region),
        replaced(torch.no_grad, "__exit__", leave_region),
        *(replaced(FunctionalTensor, x, getattr(torch.Tensor, x)) for x in ("__bool__", "tolist", "cuda")),
        *(_autograd_kernel(op) for op in {*whole_composites(), *STAND_INS, *_ALWAYS_REPLACED}),
    ]
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        stack.callback(torch.clear_autocast_cache)
        yield


@contextlib.contextmanager
def _autograd_kernel(op: OpOverload) -> Iterator[None]:
    """Python's dispatcher looks these up. It is on only in threads that trace."""
    before = dict(op.py_kernels)
    is_running = threading.local()

    def kernel(key: Any, *args: Any, **kwargs: Any) -> Any:
        if op in _ALWAYS_REPLACED:
            return _ALWAYS_REPLACED[op](*args, **kwargs)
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
