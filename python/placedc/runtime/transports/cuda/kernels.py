"""A plan's CUDA kernels, loaded on one GPU."""

import functools

from placedc.compiled import Plan
from placedc.errors import PlanError
from placedc.plan.program import OVERLAP_ARCHITECTURE, Gemm, Launch
from placedc.runtime.transports.cuda.blas import Blas, Kernel, product_or_fallback
from placedc.runtime.transports.cuda.driver import CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.library import CudaError

PTX_ARCHITECTURE = 80
OVERLAP_DRIVER = 12030  # the first that captures overlapping launches in a graph


class Kernels:
    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        code = plan.manifest.cuda
        assert code is not None
        self._gpu, self._code = gpu, code
        launches = (kernel.fallback if isinstance(kernel, Gemm) else kernel for kernel in code.kernels)
        used = {launch.module for launch in launches if launch and launch.blocks}
        # The driver compiles the PTX, which comes last, in place of a cubin that it cannot load.
        for image in dict.fromkeys([_image_for(gpu, code.architectures), len(code.architectures)]):
            own = plan.images[image :: len(code.architectures) + 1]
            try:
                self._modules = {number: gpu.load_module(own[number]) for number in used}
                break
            except CudaError as error:
                refusal = error
        else:
            raise PlanError(f"cannot load the plan's code on GPU {gpu.ordinal}: {refusal}")
        architecture = [*code.architectures, PTX_ARCHITECTURE][image]
        self._may_overlap = architecture >= OVERLAP_ARCHITECTURE and gpu.driver.version >= OVERLAP_DRIVER
        self._ready: dict[int, Kernel] = {}

    def __getitem__(self, number: int) -> Kernel:
        if number not in self._ready:
            with self._gpu:
                self._ready[number] = self._prepare(number)
        return self._ready[number]

    @functools.cached_property
    def _blas(self) -> Blas:
        return Blas(self._gpu)

    def _prepare(self, number: int) -> Kernel:
        kernel = self._code.kernels[number]
        if isinstance(kernel, Launch):
            return self._launcher(kernel)
        return product_or_fallback(self._blas, kernel, self._launcher(kernel.fallback) if kernel.fallback else None)

    def _launcher(self, kernel: Launch) -> Kernel:
        gpu = self._gpu
        if not kernel.blocks:  # its result is empty
            return lambda addresses: None
        function = gpu.driver.new("cuModuleGetFunction", self._modules[kernel.module], kernel.symbol.encode())
        if kernel.shared:
            gpu.driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared)
        blocks = kernel.blocks
        if kernel.is_persistent:
            blocks = min(blocks, gpu.resident_blocks(function, kernel.threads, kernel.shared))
        overlaps = kernel.overlaps and self._may_overlap
        return functools.partial(gpu.launch, function, blocks, kernel.threads, kernel.shared, overlaps)


def _image_for(gpu: Gpu, architectures: list[int]) -> int:
    """A cubin runs on its own GPU and later ones of the same major version. For others, the driver compiles PTX."""
    if gpu.architecture < PTX_ARCHITECTURE:
        raise PlanError(
            f"the plan needs sm_{PTX_ARCHITECTURE} or later, and GPU {gpu.ordinal} is sm_{gpu.architecture}"
        )
    fitting = [x for x in architectures if x // 10 == gpu.architecture // 10 and x <= gpu.architecture]
    return architectures.index(max(fitting)) if fitting else len(architectures)
