"""A stand-in for a machine with NVIDIA GPUs, on which the real runtime runs the real kernels. See docs/cuda.md."""

import ctypes
from collections import Counter, defaultdict

from placedc.runtime.transports.cuda import device_arrays, library
from placedc.runtime.transports.cuda.blas import DECLARATIONS as BLAS_FUNCTIONS
from placedc.runtime.transports.cuda.driver import DECLARATIONS as DRIVER_FUNCTIONS
from placedc.runtime.transports.cuda.nccl import DECLARATIONS as NCCL_FUNCTIONS
from placedc.targets.cuda import backend, target
from standin.arrays import Arrays
from standin.blas import Blas
from standin.driver import IMAGE_MARK, Driver
from standin.nccl import Nccl
from standin.streams import MISUSE

_compile_module = backend.compile_module


class StandIn:
    """`edit` can change each module's LLVM IR, to plant a fault in it."""

    runs_ptx = False  # and not the LLVM IR: if so, `driver.traffic` has each launch's bytes, but races go unseen
    assembles = True  # the PTX and the cubins, which take longer to make than most tests take to run

    def __init__(self, gpus=2, architecture=90, memory=4 << 30, edit=lambda llvm_ir: llvm_ir):
        self.driver, self.calls, self.edit = Driver(gpus, architecture, memory), Counter(), edit
        self.arrays, self._problem = Arrays(self.driver), ctypes.create_string_buffer(1024)
        self.blas, self.nccl = Blas(self.driver), Nccl(self.driver)
        self._libraries = {
            "cuda": self._exported(self.driver, DRIVER_FUNCTIONS),
            "cublasLt": self._exported(self.blas, BLAS_FUNCTIONS),
            "nccl": self._exported(self.nccl, NCCL_FUNCTIONS),
        }

    def install(self, patch=setattr):
        """From here on, plans carry their LLVM IR and load on the stand-in. One architecture keeps compiles short."""
        patch(target, "ARCHITECTURES", ("sm_90",))
        patch(backend, "compile_module", self._compile)
        patch(library, "open_library", self._libraries.__getitem__)
        patch(device_arrays, "_current_stream", lambda ordinal: 0)
        return self

    def _compile(self, llvm_ir, gpus):
        edited = self.edit(llvm_ir)
        if self.assembles or self.runs_ptx:
            compiled = _compile_module(llvm_ir, gpus)
        else:
            count = len(gpus.architectures)
            compiled = backend.CompiledModule([b""] * (count + 1), [defaultdict(lambda: (0, 0))] * count)
        prefix = (compiled.images[-1] if self.runs_ptx and edited == llvm_ir else IMAGE_MARK + edited.encode()) + b"\0"
        return compiled._replace(images=[prefix + image for image in compiled.images])

    def _exported(self, implementation, declarations):
        """As C functions, so that every argument goes through ctypes as it would to the real library."""
        problem = ctypes.addressof(self._problem)
        describe = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(lambda status: problem)
        exported = {
            "cublasLtGetStatusString": describe,
            "ncclGetErrorString": describe,
            "cuGetErrorString": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))(
                lambda status, text: text.__setitem__(0, problem) or 0
            ),
        }
        for symbol, parameters in declarations.items():
            plain = [ctypes.c_void_p if hasattr(x, "contents") or x is ctypes.c_char_p else x for x in parameters]
            exported[symbol] = ctypes.CFUNCTYPE(ctypes.c_int, *plain)(self._guarded(implementation, symbol))
        return exported

    def _guarded(self, implementation, symbol):
        def call(*arguments):
            self.calls[symbol] += 1
            try:
                getattr(implementation, symbol)(*arguments)
            except BaseException as error:
                self._problem.value = f"{error!r}".encode()[:1000]
                return getattr(error, "status", MISUSE)
            return 0

        return call
