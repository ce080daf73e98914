"""Stands between the model's code and each torch function that it calls."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._ops import HigherOrderOperator
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree

from placedc.errors import CompileError
from placedc.frontend.capture.control_flow import CONTROL_FLOW
from placedc.frontend.capture.copies import copying_function
from placedc.frontend.capture.failures import is_from_tracing
from placedc.frontend.capture.fakes import Fakes
from placedc.frontend.capture.global_tensors import GlobalConstants
from placedc.frontend.capture.guards import guard_squeeze
from placedc.frontend.capture.loops import Use
from placedc.frontend.capture.origins import next_autograd_number
from placedc.frontend.capture.recorder import Dependence, Recorder, untraced
from placedc.frontend.capture.size_functions import TAKING_SIZES
from placedc.frontend.tensors import type_text
from placedc.layout.global_tensor import GlobalTensor

# These give Python a tensor's values. The first two can do without them, by giving symbols.
_READS = dict.fromkeys([Tensor.item, Tensor.tolist], Dependence.NOTHING) | {
    getattr(Tensor, name): Dependence.ATTRIBUTES
    for name in ("__bool__", "__int__", "__float__", "__index__", "__format__", "__array__", "numpy")
}
_CONTROL_FLOW = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention")
_CONSTRUCTORS = (torch.tensor, torch.as_tensor)
_SQUEEZES = (torch.squeeze, Tensor.squeeze, Tensor.squeeze_, torch.ops.aten.squeeze, torch.ops.aten.squeeze_)
_LOOKED_INTO = ("torch.nn.functional", "torch.autograd")


class UserCode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, fakes: Fakes, constants: GlobalConstants) -> None:
        super().__init__()
        self.recorder, self._fakes, self._constants = recorder, fakes, constants
        self._use: Use = lambda x: x  # what the loops that the model is in read in place of a tensor
        self._indexing = _NonStrictTorchFunctionHandler()  # which knows how to index by a number from data

    def __torch_function__(self, fn: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recorder.origins.begin(fn, args)
        failures, earlier = self.recorder.failures, len(self.recorder.failures)
        try:
            args, kwargs = self._faked((args, kwargs or {}))
            # All that inference mode changes for a caller is that no gradient is recorded.
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False), torch.set_grad_enabled(False):
                    result = self._call(fn, types, args, kwargs)
            else:
                result = self._call(fn, types, args, kwargs)
        except Exception as error:
            failures += [error] * is_from_tracing(error)
            raise
        del failures[earlier:]  # PyTorch has found a way round these
        return self._fakes.real_of(result)

    def apply(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the `apply` of an autograd.Function, which torch function modes do not see."""
        self.recorder.origins.begin(apply)
        args, kwargs = self._faked((args, kwargs))
        number = next_autograd_number()
        results = apply(*args, **kwargs)
        self.recorder.origins.begin(apply)
        self.recorder.origins.claim(range(number, min(number + 1, next_autograd_number())))
        return results

    def _faked(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self._use(self._fakes.traced(x))
        if isinstance(x, GlobalTensor):  # one that forward has made, or that could not be replaced where it is held
            return self._faked(self._constants.stand_in(x))
        if type(x) in (tuple, list):
            return type(x)(map(self._faked, x))
        if type(x) is dict:
            return {key: self._faked(value) for key, value in x.items()}
        if isinstance(x, slice):
            return slice(*self._faked((x.start, x.stop, x.step)))
        if isinstance(x, torch.ScriptObject) and "profiler" not in x._type().qualified_name():
            raise CompileError(
                f"this op takes a {x._type().name()}, an opaque object of the kind that torch.ao.quantization packs "
                "weights into, and a plan can hold only tensors. Compile the model in floating point, with "
                "precision='int8' if you like."
            )
        return pytree.tree_map_only(Tensor, self._faked, x) if isinstance(x, tuple | list) else x

    def _call(self, fn: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if fn in _READS and isinstance(args[0], FunctionalTensor):
            return self._read(fn, *args, **kwargs)
        if fn == Tensor.grad.__get__ and not self.recorder.origins.is_backward:
            self._fakes.are_gradients_read = True
        if fn is torch._is_all_true:  # torch.distributions asserts it
            return args[0].all()
        if fn == Tensor.data.__set__:
            return _set_data(*args)
        if isinstance(fn, HigherOrderOperator) and fn.name() in _CONTROL_FLOW:
            return self._control_flow(fn, *args)
        # Placements choose the GPU. Without an index, PyTorch would ask a driver that this machine need not have.
        if fn is Tensor.cuda:
            return args[0].to("cuda:0")
        if fn is Tensor.to:
            args, kwargs = pytree.tree_map_only((str, torch.device), _device, (args, kwargs))
        if getattr(fn, "overloadpacket", fn) in _SQUEEZES:
            guard_squeeze(*args, **kwargs)
        if name := copying_function(fn, args, kwargs):
            result = fn(*args, **kwargs)
            self.recorder.copies.add(name, args[0] if args else kwargs.get("input"), result)
            return result
        if fn in TAKING_SIZES and any(isinstance(x, torch.SymInt) for x in (*args, *kwargs.values())):
            return TAKING_SIZES[fn](*args, **kwargs)
        if fn is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if fn in _CONSTRUCTORS and isinstance(args[0], list | tuple) and pytree.tree_any(torch.is_tensor, args[0]):
            return torch._refs.tensor(*args, **kwargs)
        if fn is Tensor.backward or (inspect.isfunction(fn) and fn.__module__ in _LOOKED_INTO):
            with self:
                return redispatch_function(fn, types, args, kwargs)
        fn, args, kwargs = self._indexing._override(fn, args, kwargs)
        return fn(*args, **kwargs)

    def _read(self, fn: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        if (value := self.recorder.known_value(x, _READS[fn])) is not None:
            with untraced():
                result = fn(value, *args, **kwargs)
            if isinstance(result, np.ndarray):  # a write to it would not be seen
                result.flags.writeable = False
            return result
        if fn is Tensor.tolist:
            return _listed(x)
        if fn is Tensor.__format__ and args[0]:
            raise CompileError("this formats a value that depends on the data, and a plan prints nothing. Return it")
        if fn in (Tensor.numpy, Tensor.__array__):
            raise CompileError("NumPy cannot be given a tensor that depends on the data: use torch's ops instead")
        return fn(x, *args, **kwargs)

    def _control_flow(self, op: HigherOrderOperator, *args: Any) -> Any:
        if op.name() not in CONTROL_FLOW:
            raise CompileError(f"torch.{op.name()} is not supported, though torch.cond, while_loop and scan are")
        return CONTROL_FLOW[op.name()](self._enter, *args)

    def _enter(self, use: Use, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        outer = self._use
        self._use = lambda x: use(outer(x))
        try:
            with self:
                results = function(*args)
            return self._faked(results)
        finally:
            self._use = outer


def _device(device: Any) -> Any:
    return {"cuda": "cuda:0", "meta": "cpu"}.get(str(device), device)


def _listed(x: Any) -> Any:
    return [_listed(row) for row in x.unbind()] if x.ndim else x.item()


def _set_data(x: Any, value: Any) -> None:
    """`x` keeps its place in autograd's graph, and takes other memory."""
    if (x.shape, x.dtype, x.device) != (value.shape, value.dtype, value.device):
        raise CompileError(
            f"`.data =` turns a tensor of {type_text(x)} into one of {type_text(value)}, and a plan's tensors keep "
            "their type. Create it with the type that it will have."
        )
    value = value.detach()
    x.elem = (value if value.stride() == x.stride() else torch.empty_like(x).copy_(value)).elem
