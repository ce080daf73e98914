"""The CUDA driver's functions, over host memory. Fresh memory is all ones, which is NaN in every float type."""

import bisect
import ctypes
import itertools
import threading

import numpy as np

from placedc.runtime.transports.cuda.driver import LaunchConfig
from standin import kernels, ptx
from standin.streams import Capture, Failure, Stream, require

IMAGE_MARK = b"STANDIN "
HOST = "pinned host memory"
OUT_OF_MEMORY, NO_DEVICE, NOT_READY, ALREADY_ENABLED, CAPTURE_UNSUPPORTED = 2, 100, 600, 704, 900


def put(pointer, value, kind=ctypes.c_uint64):
    kind.from_address(pointer).value = value


class Driver:
    def __init__(self, gpus, architecture, memory):
        self.gpus, self.architecture, self.memory = gpus, architecture, memory
        self.objects, self.blocks, self.images = {}, {}, []  # by handle; by address, (array, GPU or HOST); as loaded
        self.retained, self.functions, self._peers = [0] * gpus, {}, set()
        self.default_streams = [Stream(gpu) for gpu in range(gpus)]
        self.shared_limits = {}  # by function
        self.refuses = set()  # any of "cubins", "graphs", and "peer copies" in a graph
        self.copied = 0  # bytes, by all copies that have run
        self.traffic = []  # of each launch that ran as PTX
        self.overlapping_launches = 0
        self._starts, self._numbers, self._thread = [], itertools.count(1 << 12), threading.local()

    @property
    def gpu(self):
        require(getattr(self._thread, "contexts", None), "no context is current")
        return self._thread.contexts[-1] - 1

    def make(self, pointer, value):
        self.objects[handle := next(self._numbers)] = value
        if pointer:
            put(pointer, handle)
        return handle

    def destroy(self, handle):
        del self.objects[handle]

    def stream(self, handle):
        """The null handle stands for the context's default stream."""
        stream = self.objects[handle] if handle else self.default_streams[self.gpu]
        require(stream.gpu == self.gpu, "the stream belongs to another context")
        return stream

    def allocate(self, size, where):
        require(size, "an allocation is empty")
        if where != HOST and size + sum(x.size for x, place in self.blocks.values() if place == where) > self.memory:
            raise Failure("out of memory", OUT_OF_MEMORY)
        raw = np.full(size + 256, 0xFF, np.uint8)
        array = raw[-raw.ctypes.data % 256 :][:size]
        self.blocks[array.ctypes.data] = array, where
        bisect.insort(self._starts, array.ctypes.data)
        return array.ctypes.data

    def free(self, address):
        self.blocks.pop(address)[0][:] = 0xFF
        self._starts.remove(address)

    def place_of(self, address, size):
        """None for memory that the driver did not allocate."""
        start = self._starts[bisect.bisect(self._starts, address) - 1] if self._starts else None
        array, where = self.blocks.get(start, ((), None))
        return where if start is not None and start <= address and address + size <= start + len(array) else None

    def require_on(self, gpu, address, size):
        require(not size or self.place_of(address, size) == gpu, f"{size} bytes are out of bounds on GPU {gpu}")

    def cuInit(self, flags):
        if not self.gpus:
            raise Failure("no CUDA-capable device is detected", NO_DEVICE)

    def cuDriverGetVersion(self, version):
        put(version, 13000, ctypes.c_int)

    def cuDeviceGetCount(self, count):
        put(count, self.gpus, ctypes.c_int)

    def cuDeviceGet(self, device, ordinal):
        require(0 <= ordinal < self.gpus, "there is no such GPU")
        put(device, ordinal, ctypes.c_int)

    def cuDeviceGetAttribute(self, value, attribute, device):
        put(value, {16: 3, 75: self.architecture // 10, 76: self.architecture % 10}[attribute], ctypes.c_int)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared):
        """So few that the blocks of a small test take turns."""
        require(shared <= self.shared_limits.get(function, 0), "more shared memory than the function was allowed")
        put(blocks, 1, ctypes.c_int)

    def cuDeviceCanAccessPeer(self, answer, device, peer):
        put(answer, device != peer, ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        self.retained[device] += 1
        put(context, device + 1)

    def cuDevicePrimaryCtxRelease_v2(self, device):
        self.retained[device] -= 1

    def cuCtxPushCurrent_v2(self, context):
        require(self.retained[context - 1], "the context has been released")
        vars(self._thread).setdefault("contexts", []).append(context)

    def cuCtxPopCurrent_v2(self, context):
        put(context, self._thread.contexts.pop())

    def cuCtxEnablePeerAccess(self, peer, flags):
        if (self.gpu, peer) in self._peers:
            raise Failure("peer access is already enabled", ALREADY_ENABLED)
        self._peers.add((self.gpu, peer))

    def cuModuleLoadData(self, module, image):
        text = ctypes.string_at(image)
        require(text.startswith((IMAGE_MARK, b"//")), "the plan was compiled without the stand-in")
        self.images.append(ctypes.string_at(image + len(text) + 1, 64))
        require("cubins" not in self.refuses or self.images[-1][:4] != b"\x7fELF", "the cubin is invalid")
        code = text.removeprefix(IMAGE_MARK).decode()
        loaded = (
            kernels.load_module(code, self.architecture) if text.startswith(IMAGE_MARK) else ptx.load_module(code, self)
        )
        self.make(module, (self.gpu, loaded))

    def cuModuleGetFunction(self, function, module, name):
        gpu, loaded = self.objects[module]
        put(function, id(kernel := loaded[ctypes.string_at(name).decode()]) + gpu)
        self.functions[id(kernel) + gpu] = gpu, kernel

    def cuMemAlloc_v2(self, address, size):
        put(address, self.allocate(size, self.gpu))

    def cuMemHostAlloc(self, address, size, flags):
        require(self.gpu >= 0 and flags == 1, "pinned memory must be portable")
        put(address, self.allocate(size, HOST))

    def cuMemcpyHtoDAsync_v2(self, target, source, size, handle):
        stream = self.stream(handle)
        if self.place_of(source, size) == HOST:
            self._copy(stream, (target, stream.gpu), (source, HOST), size)
        else:  # pageable memory is read before the call returns
            require(not stream.capture, "a graph copies from pageable memory")
            self.require_on(stream.gpu, target, size)
            staged = ctypes.string_at(source, size)
            stream.add(lambda: ctypes.memmove(target, staged, size))

    def cuMemcpyDtoHAsync_v2(self, target, source, size, handle):
        stream, where = self.stream(handle), self.place_of(target, size)
        require(where == HOST or (where is None and not stream.capture), "the target is not usable host memory")
        self._copy(stream, (target, where), (source, stream.gpu), size)

    def cuMemcpyDtoDAsync_v2(self, target, source, size, handle):
        stream, ends = self.stream(handle), [(address, self.place_of(address, size)) for address in (target, source)]
        require(all(where in range(self.gpus) for _, where in ends), f"{size} bytes are out of bounds on every GPU")
        self._copy(stream, *ends, size)
        if stream.capture and ends[0][1] != ends[1][1] and "peer copies" in self.refuses:
            raise Failure("operation not permitted when stream is capturing", CAPTURE_UNSUPPORTED)

    def _copy(self, stream, target, source, size):
        def work():
            for address, where in (target, source):
                self.require_on(where, address, size)
            require(abs(target[0] - source[0]) >= size, "a copy overlaps itself")
            ctypes.memmove(target[0], source[0], size)
            self.copied += size

        stream.add(work)

    def cuStreamCreate(self, stream, flags):
        self.make(stream, Stream(self.gpu))

    def cuStreamSynchronize(self, handle):
        self.stream(handle).mark()()

    def cuStreamQuery(self, handle):
        """The work is done by the time of the next question."""
        was_busy = bool(self.stream(handle).pending)
        self.cuStreamSynchronize(handle)
        if was_busy:
            raise Failure("device not ready", NOT_READY)

    def cuEventCreate(self, event, flags):
        self.make(event, [self.gpu, None])

    def cuEventRecord(self, event, handle):
        require(self.objects[event][0] == self.gpu, "the event belongs to another context")
        self.objects[event][1] = self.stream(handle).record()

    def cuStreamWaitEvent(self, handle, event, flags):
        self.stream(handle).wait(self.objects[event][1])

    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == 8 and self.functions[function][1].static_bytes + value <= 99 << 10, "a bad attribute")
        self.shared_limits[function] = value

    def cuLaunchKernelEx(self, address, function, parameters, extra):
        config = LaunchConfig.from_address(address)
        blocks, grid_y, grid_z, threads, y, z, shared, handle, _, count = (
            getattr(config, x) for x, _ in config._fields_
        )
        (gpu, kernel), stream = self.functions[function], self.stream(handle)
        require(not count or (self.architecture >= 90 and config.attrs[0].id == 6), "a bad launch attribute")
        self.overlapping_launches += count
        require(gpu == stream.gpu and (grid_y, grid_z, y, z, extra) == (1, 1, 1, 1, None), "a bad launch")
        require(shared <= self.shared_limits.get(function, 0), "more shared memory than the function was allowed")
        require(blocks and threads % 32 == 0 and 0 < threads <= kernel.max_threads <= 1024, "a bad grid")
        pointers = (ctypes.c_void_p * len(kernel.sizes)).from_address(parameters)
        addresses = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]

        def work():
            for address, size in zip(addresses, kernel.sizes, strict=True):
                self.require_on(gpu, address, size)
            fault = kernel.run(blocks, threads, shared, addresses)
            require(not fault, f"in {kernel.name}, {fault}")

        stream.add(work)

    def cuStreamBeginCapture_v2(self, handle, mode):
        require("graphs" not in self.refuses, "the capture is refused")
        Capture(self.stream(handle))

    def cuStreamEndCapture(self, handle, graph):
        (capture := self.stream(handle).capture).end(self.stream(handle))
        self.make(graph, capture)

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self.make(executable, self.objects[graph])

    def cuGraphLaunch(self, executable, handle):
        self.objects[executable].launch(self.stream(handle))

    cuMemFree_v2 = cuMemFreeHost = free
    cuModuleUnload = cuStreamDestroy_v2 = cuEventDestroy_v2 = cuGraphDestroy = cuGraphExecDestroy = destroy
