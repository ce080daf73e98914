"""Moves pieces between the GPUs of different processes. NCCL only carries bytes: kernels do all the reducing."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.library import Declarations, Library

NCCL_UNIQUE_ID_BYTES = 128
ncclUint8 = 1


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_uint8 * NCCL_UNIQUE_ID_BYTES),)


DECLARATIONS: Declarations = {
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
}

Message = tuple[int, int, int]  # an address, a size, and the rank at the other end


class Nccl(Library):
    """This process's part in a communicator of `ranks`, which are those that have a GPU."""

    def __init__(self, gpu: Gpu, ranks: Sequence[int], rank: int) -> None:
        super().__init__("nccl", DECLARATIONS)
        self._gpu, self._ranks, self._rank = gpu, list(ranks), rank
        self._stream = gpu.new_stream()  # its own, so that kernels run while pieces travel
        self._communicator: int | None = None

    def invitation(self) -> bytes:
        """What every process needs in order to join. Only the first has one."""
        if self._rank != self._ranks[0]:
            return b""
        self.ncclGetUniqueId(ctypes.byref(unique := UniqueId()))
        return bytes(unique)

    def join(self, invitation: bytes) -> None:
        """Returns once all have joined."""
        unique, position = UniqueId.from_buffer_copy(invitation), self._ranks.index(self._rank)
        with self._gpu:
            self._communicator = self.new("ncclCommInitRank", len(self._ranks), unique, position)

    def swap(self, sent: Iterable[Message], received: Iterable[Message], event: int) -> None:
        """As one group, so that no order of sends and receives can deadlock.

        It follows the work that the GPU has been given so far, and `event` marks its end.
        """
        driver = self._gpu.driver
        with self._gpu:
            driver.cuEventRecord(event, self._gpu.stream)
            driver.cuStreamWaitEvent(self._stream, event, 0)
            self.ncclGroupStart()
            try:
                for start, messages in ((self.ncclSend, sent), (self.ncclRecv, received)):
                    for address, size, peer in messages:
                        start(address, size, ncclUint8, self._ranks.index(peer), self._communicator, self._stream)
            finally:
                self.ncclGroupEnd()
            driver.cuEventRecord(event, self._stream)

    def close(self) -> None:
        """After a failure, a transfer may be waiting for a peer that is gone."""
        if self._communicator is not None:
            with self._gpu:
                (self.ncclCommDestroy if self._gpu.is_idle(self._stream) else self.ncclCommAbort)(self._communicator)

    def _describe(self, status: int) -> bytes | None:
        return self._function("ncclGetErrorString", (c_int,), c_char_p)(status)
