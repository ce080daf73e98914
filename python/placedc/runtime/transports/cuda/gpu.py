"""One GPU: its primary context, which PyTorch shares, the stream of its kernels, and all that a runner made on it."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from placedc.arrays import address_of
from placedc.errors import PlanError
from placedc.formatting import size_text
from placedc.runtime.buffers import Buffer, Memory
from placedc.runtime.transports.cuda import driver as cuda
from placedc.runtime.transports.cuda.driver import Driver
from placedc.runtime.transports.cuda.library import CudaError

_OVERLAP = ctypes.pointer(cuda.LaunchAttribute(cuda.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


class DeviceBuffer(Buffer):
    def __init__(self, gpu: "Gpu", address: int) -> None:
        self.gpu, self.pointer = gpu, ctypes.c_void_p(address)

    def hold(self, array: np.ndarray) -> None:
        self.gpu.upload(self.address, array)
        self.gpu.synchronize()


class Gpu(Memory):
    """Its context is current inside `with gpu`. The caller's own is restored afterwards."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self._device = driver.new("cuDeviceGet", ordinal, kind=ctypes.c_int)
        major, minor = (
            driver.new("cuDeviceGetAttribute", attribute, self._device, kind=ctypes.c_int)
            for attribute in (
                cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.architecture = 10 * major + minor
        self.context = driver.new("cuDevicePrimaryCtxRetain", self._device)
        self._made, self._graphs = ExitStack(), list[int]()
        self.stream, self._event = self.new_stream(), self.new_event()

    def __enter__(self) -> None:
        contexts = self.driver.entered.contexts
        if contexts[-1] != self.context:
            self.driver.cuCtxPushCurrent_v2(self.context)
        contexts.append(self.context)

    def __exit__(self, *exception: object) -> None:
        contexts = self.driver.entered.contexts
        if contexts.pop() != contexts[-1]:
            self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))

    def at_close(self, release: Callable[..., None], handle: int) -> int:
        self._made.callback(release, handle)
        return handle

    def close(self) -> None:
        try:
            with self, self._made:
                self.drop_graphs()
        finally:
            self.driver.cuDevicePrimaryCtxRelease_v2(self._device)

    def new_stream(self) -> int:
        return self._own("cuStreamCreate", "cuStreamDestroy_v2", cuda.CU_STREAM_NON_BLOCKING)

    def new_event(self) -> int:
        return self._own("cuEventCreate", "cuEventDestroy_v2", cuda.CU_EVENT_DISABLE_TIMING)

    def allocate(self, size: int) -> DeviceBuffer:
        try:
            return DeviceBuffer(self, self._own("cuMemAlloc_v2", "cuMemFree_v2", max(size, 1), kind=ctypes.c_uint64))
        except CudaError as error:
            if error.status != cuda.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            raise PlanError(f"GPU {self.ordinal} has too little free memory for a further {size_text(size)}") from None

    def constant(self, array: np.ndarray) -> DeviceBuffer:
        (buffer := self.allocate(array.nbytes)).hold(array)
        return buffer

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Host memory that any GPU can copy to and from on its own. It is gone after `close`."""
        address = self._own("cuMemHostAlloc", "cuMemFreeHost", max(size, 1), cuda.CU_MEMHOSTALLOC_PORTABLE)
        return np.asarray((ctypes.c_uint8 * max(size, 1)).from_address(address))[:size]

    def load_module(self, image: bytes) -> int:
        return self._own("cuModuleLoadData", "cuModuleUnload", image)  # ctypes ends it with the zero that PTX needs

    def resident_blocks(self, function: int, threads: int, shared: int) -> int:
        """How many blocks of a kernel the GPU holds at once."""
        ask = functools.partial(self.driver.new, kind=ctypes.c_int)
        each = ask("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared)
        return max(each, 1) * ask("cuDeviceGetAttribute", cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, self._device)

    def launch(
        self, function: int, blocks: int, threads: int, shared: int, overlaps: bool, addresses: Sequence[int]
    ) -> None:
        """The context must be current. A kernel that `overlaps` may start early, and itself waits for the last."""
        values = (ctypes.c_uint64 * len(addresses))(*addresses)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(addresses))(*range(first, first + ctypes.sizeof(values), 8))
        config = cuda.LaunchConfig(blocks, 1, 1, threads, 1, 1, shared, self.stream, _OVERLAP, overlaps)
        self.driver.cuLaunchKernelEx(ctypes.byref(config), function, pointers, None)

    def upload(self, address: int, array: np.ndarray) -> None:
        self._copy(self.driver.cuMemcpyHtoDAsync_v2, address, address_of(array), array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        self._copy(self.driver.cuMemcpyDtoHAsync_v2, address_of(array), address, array.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        """Either address may be on another GPU. The driver's own call for that case cannot be captured."""
        self._copy(self.driver.cuMemcpyDtoDAsync_v2, target, source, size)

    def follow(self, other: "Gpu", stream: int | None = None) -> None:
        """Later work here waits for all that has been issued there: by the runner, or else on `stream`."""
        with other:
            self.driver.cuEventRecord(other._event, other.stream if stream is None else stream)
        self.wait_for(other._event)

    def wait_for(self, event: int) -> None:
        with self:
            self.driver.cuStreamWaitEvent(self.stream, event, 0)

    def connect(self, other: "Gpu") -> None:
        """Lets copies go straight to a peer, where the hardware can. Otherwise the driver takes them by the host."""
        if self.driver.new("cuDeviceCanAccessPeer", self._device, other._device, kind=ctypes.c_int):
            self._attempt(
                cuda.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, self.driver.cuCtxEnablePeerAccess, other.context, 0
            )

    def is_idle(self, stream: int | None = None) -> bool:
        stream = self.stream if stream is None else stream
        return self._attempt(cuda.CUDA_ERROR_NOT_READY, self.driver.cuStreamQuery, stream)

    def synchronize(self) -> None:
        with self:
            self.driver.cuStreamSynchronize(self.stream)

    def capture(self, issue: Callable[[], None]) -> int:
        """A graph of the work that `issue` gives the stream, none of which runs."""
        graph = ctypes.c_void_p()
        with self, ExitStack() as cleanup:
            cleanup.callback(lambda: graph and self.driver.cuGraphDestroy(graph))
            # In the stricter modes, the garbage collector could spoil a capture by freeing another runner's memory.
            self.driver.cuStreamBeginCapture_v2(self.stream, cuda.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                issue()
            except BaseException:
                with suppress(CudaError):
                    self.driver.cuStreamEndCapture(self.stream, ctypes.byref(graph))
                raise
            self.driver.cuStreamEndCapture(self.stream, ctypes.byref(graph))
            self._graphs.append(self.driver.new("cuGraphInstantiateWithFlags", graph, 0))
            return self._graphs[-1]

    def replay(self, graph: int) -> None:
        with self:
            self.driver.cuGraphLaunch(graph, self.stream)

    def drop_graphs(self) -> None:
        with self:
            while self._graphs:
                self.driver.cuGraphExecDestroy(self._graphs.pop())

    def _own(self, make: str, release: str, *arguments: object, kind: type = ctypes.c_void_p) -> int:
        with self:
            return self.at_close(getattr(self.driver, release), self.driver.new(make, *arguments, kind=kind))

    def _copy(self, function: Callable[..., None], target: int, source: int, size: int) -> None:
        if size:
            with self:
                function(target, source, size, self.stream)

    def _attempt(self, harmless: int, function: Callable[..., None], *arguments: object) -> bool:
        """Whether the call succeeded. Only one status may say that it did not."""
        try:
            with self:
                function(*arguments)
        except CudaError as error:
            if error.status != harmless:
                raise
            return False
        return True
