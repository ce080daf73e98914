"""NVIDIA's C libraries through ctypes. Every call's status is checked."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from placedc.errors import PlanError, RankError

Declarations = Mapping[str, Sequence[Any]]  # by symbol, the types of its parameters


class CudaError(RankError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def open_library(name: str) -> Any:
    """The driver comes with the GPU. For the others, a copy that the process has already loaded comes first."""
    if name == "cuda":
        try:
            return ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise PlanError(
                f"running on cuda needs an NVIDIA GPU, and its driver for CUDA 12 or later ({error})"
            ) from None
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        wheels = f"cuda-pathfinder nvidia-{'nccl' if name == 'nccl' else 'cublas'}-cu12"
        raise PlanError(f"running on cuda needs NVIDIA's library {name}: pip install {wheels} ({error})") from None


class Library:
    """Has each declared function as an attribute. They all return a status, which is 0 for success."""

    def __init__(self, name: str, declarations: Declarations) -> None:
        self._loaded = open_library(name)
        for symbol, parameters in declarations.items():
            setattr(self, symbol, self._checked(symbol, self._function(symbol, parameters)))

    def __getattr__(self, symbol: str) -> Callable[..., None]:
        raise AttributeError(f"{symbol} is not declared")

    def new(self, symbol: str, *arguments: object, kind: Any = ctypes.c_void_p) -> int:
        """Calls a function whose first parameter points to its result."""
        result = kind()
        getattr(self, symbol)(ctypes.byref(result), *arguments)
        return result.value

    def require_success(self, subject: str, status: int) -> None:
        if status:
            reason = (self._describe(status) or b"unknown error").decode()
            raise CudaError(f"{subject} failed: {reason} (status {status})", status)

    def _describe(self, status: int) -> bytes | None:
        raise NotImplementedError

    def _function(self, symbol: str, parameters: Sequence[Any], result: Any = ctypes.c_int) -> Any:
        function = self._loaded[symbol]
        function.argtypes, function.restype = parameters, result
        return function

    def _checked(self, symbol: str, function: Callable[..., int]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            if status := function(*arguments):
                self.require_success(symbol, status)

        return call
