"""The functions and constants of cuda.h that the runtime uses, under the names that the driver exports."""

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from placedc.errors import PlanError
from placedc.runtime.transports.cuda.library import CudaError, Declarations, Library

CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_EVENT_DISABLE_TIMING = 2
CU_MEMHOSTALLOC_PORTABLE = 1
CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704

_Handle, _Address = c_void_p, c_uint64


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((f"{kind}Dim{axis}", c_uint) for kind in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        ("hStream", _Handle),
        ("attrs", POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )


DECLARATIONS: Declarations = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(_Handle), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (POINTER(_Handle),),
    "cuCtxEnablePeerAccess": (_Handle, c_uint),
    "cuModuleLoadData": (POINTER(_Handle), c_void_p),
    "cuModuleUnload": (_Handle,),
    "cuModuleGetFunction": (POINTER(_Handle), _Handle, c_char_p),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (POINTER(c_int), _Handle, c_int, c_size_t),
    "cuFuncSetAttribute": (_Handle, c_int, c_int),
    "cuMemAlloc_v2": (POINTER(_Address), c_size_t),
    "cuMemFree_v2": (_Address,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemcpyHtoDAsync_v2": (_Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuStreamCreate": (POINTER(_Handle), c_uint),
    "cuStreamDestroy_v2": (_Handle,),
    "cuStreamSynchronize": (_Handle,),
    "cuStreamQuery": (_Handle,),
    "cuStreamWaitEvent": (_Handle, _Handle, c_uint),
    "cuEventCreate": (POINTER(_Handle), c_uint),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventDestroy_v2": (_Handle,),
    "cuLaunchKernelEx": (POINTER(LaunchConfig), _Handle, POINTER(c_void_p), POINTER(c_void_p)),
    "cuStreamBeginCapture_v2": (_Handle, c_int),
    "cuStreamEndCapture": (_Handle, POINTER(_Handle)),
    "cuGraphInstantiateWithFlags": (POINTER(_Handle), _Handle, c_uint64),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphDestroy": (_Handle,),
    "cuGraphExecDestroy": (_Handle,),
}


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int | None] = [None]  # those that the runtime has made current, the latest last


class Driver(Library):
    def __init__(self) -> None:
        super().__init__("cuda", DECLARATIONS)
        self.entered = _Entered()
        try:
            self.cuInit(0)
        except CudaError as error:
            raise PlanError(f"running on cuda needs an NVIDIA GPU, and none can be used: {error}") from None
        self.version = self.new("cuDriverGetVersion", kind=c_int)  # 12030 for CUDA 12.3
        self.gpu_count = self.new("cuDeviceGetCount", kind=c_int)
        if not self.gpu_count:
            raise PlanError("running on cuda needs an NVIDIA GPU, and this machine has none")

    def _describe(self, status: int) -> bytes | None:
        text = c_char_p()
        self._function("cuGetErrorString", (c_int, POINTER(c_char_p)))(status, ctypes.byref(text))
        return text.value
