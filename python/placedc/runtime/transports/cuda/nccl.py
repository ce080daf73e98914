"""Moves pieces between the GPUs of different processes. NCCL only carries bytes: kernels do all the reducing."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from placedc.runtime.transports.cuda.collectives import Collective
from placedc.runtime.transports.cuda.gpu import Gpu
from placedc.runtime.transports.cuda.library import Declarations, Library

NCCL_UNIQUE_ID_BYTES = 128
ncclUint8 = 1
POLL_SECONDS = 0.001


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_uint8 * NCCL_UNIQUE_ID_BYTES),)


DECLARATIONS: Declarations = {
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclAllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
    "ncclBroadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
}

Ranks = tuple[int, ...]
WaitUntil = Callable[[Callable[[], bool]], None]  # raises if the job cannot go on


class Message(NamedTuple):
    address: int
    size: int
    rank: int  # at the other end


class Nccl(Library):
    """This process's communicators: one of `ranks`, which are those that have a GPU, and one for each collective."""

    def __init__(self, gpu: Gpu, ranks: Ranks, rank: int, wait_until: WaitUntil) -> None:
        super().__init__("nccl", DECLARATIONS)
        self.gpu, self._ranks, self.rank, self._wait_until = gpu, ranks, rank, wait_until
        self._stream = gpu.new_stream()  # its own, so that kernels run while pieces travel
        self._communicators: dict[Ranks, int] = {}
        self._has_failed = False

    def invitation(self, ranks: Ranks) -> bytes:
        """What each of these ranks needs in order to join. Only the first has one."""
        if self.rank != ranks[0]:
            return b""
        self.ncclGetUniqueId(ctypes.byref(unique := UniqueId()))
        return bytes(unique)

    def join(self, invitations: Mapping[Ranks, bytes]) -> None:
        """All ranks take them in the same order."""
        for ranks, invitation in invitations.items():
            if self.rank in ranks:
                arguments = len(ranks), UniqueId.from_buffer_copy(invitation), ranks.index(self.rank)
                self._communicators[ranks] = self.watched(functools.partial(self.new, "ncclCommInitRank", *arguments))

    def watched[T](self, work: Callable[[], T]) -> T:
        """NCCL blocks while it connects to a peer, which may be gone. So it gets a thread, and this one keeps watch."""
        result = Future[T]()

        def run() -> None:
            try:
                with self.gpu:
                    value = work()
                result.set_result(value)
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        self.wait_until(lambda: bool(wait([result], POLL_SECONDS).done))
        return result.result()

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """A transfer that has failed never ends, and says so only if it is asked."""

        def is_done_unless_failed() -> bool:
            for communicator in self._communicators.values():
                self.ncclCommGetAsyncError(communicator, ctypes.byref(status := c_int()))
                self.require_success("a transfer by NCCL", status.value)
            return is_done()

        try:
            self._wait_until(is_done_unless_failed)
        except BaseException:
            self._has_failed = True
            raise

    def swap(
        self, sent: Sequence[Message], received: Sequence[Message], collective: Collective | None, event: int
    ) -> None:
        """As one group, so that no order of sends and receives can deadlock.

        It follows the work that the GPU has been given so far, and `event` marks its end.
        """
        driver = self.gpu.driver
        with self.gpu:
            driver.cuEventRecord(event, self.gpu.stream)
            driver.cuStreamWaitEvent(self._stream, event, 0)
            self.ncclGroupStart()
            try:
                if collective is None:
                    self._point_to_point(sent, received)
                elif collective.kind == "all-gather":
                    self._all_gather(sent[0], received[0], collective.ranks)
                else:
                    self._broadcasts([*(x._replace(rank=self.rank) for x in sent[:1]), *received], collective.ranks)
            finally:
                self.ncclGroupEnd()
            driver.cuEventRecord(event, self._stream)

    def close(self) -> None:
        """After a failure, a transfer may be waiting for a peer that is gone."""
        self.gpu.drop_graphs()  # NCCL would wait for those that hold its calls
        is_settled = not self._has_failed and self.gpu.is_idle() and self.gpu.is_idle(self._stream)
        with self.gpu:
            for communicator in self._communicators.values():
                (self.ncclCommDestroy if is_settled else self.ncclCommAbort)(communicator)

    def _point_to_point(self, sent: Iterable[Message], received: Iterable[Message]) -> None:
        for start, messages in ((self.ncclSend, sent), (self.ncclRecv, received)):
            for address, size, peer in messages:
                start(address, size, ncclUint8, self._ranks.index(peer), self._communicators[self._ranks], self._stream)

    def _all_gather(self, own: Message, other: Message, ranks: Ranks) -> None:
        first = other.address - ranks.index(other.rank) * own.size
        self.ncclAllGather(own.address, first, own.size, ncclUint8, self._communicators[ranks], self._stream)

    def _broadcasts(self, pieces: Iterable[Message], ranks: Ranks) -> None:
        for address, size, root in sorted(pieces, key=lambda piece: piece.rank):
            communicator = self._communicators[ranks]
            self.ncclBroadcast(address, address, size, ncclUint8, ranks.index(root), communicator, self._stream)

    def _describe(self, status: int) -> bytes | None:
        return self._function("ncclGetErrorString", (c_int,), c_char_p)(status)
