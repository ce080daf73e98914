"""Between ranks that are processes, each piece is a non-blocking message. The tables are lib/Runtime/mailbox.h's.

Two ranks start their messages in the same order, so one tag serves all. A release has nothing to do, because MPI copies
the pieces.
"""

import ctypes
from collections.abc import Mapping, Sequence

from mpi4py import MPI

from placedc.arrays import reserve
from placedc.layout import Worker
from placedc.native import c_array, words
from placedc.plan.program import Await, Command, Receive, Release
from placedc.runtime.buffers import Binding, Buffer
from placedc.runtime.schedule import COMPLETE, START, Operand, Step, operand
from placedc.runtime.transports.mpi.group import SCHEDULE_TAG, message_spans
from placedc.sizes import Size, evaluate, parse_size, upper


class Functions(ctypes.Structure):
    """What the executor calls, and where it says whom it waits for. So nothing of ours is linked with an MPI."""

    _fields_ = words("send", "receive", "test", "byte", "communicator", "tag", "waiting_since", "peer", "error")

    @staticmethod
    def of(comm: MPI.Intracomm) -> "Functions":
        library = ctypes.CDLL(MPI.__file__)  # a look-up in mpi4py's extension goes on into its MPI library
        found = (ctypes.cast(library[name], ctypes.c_void_p).value for name in ("MPI_Isend", "MPI_Irecv", "MPI_Test"))
        return Functions(*found, MPI.BYTE.handle, comm.handle, SCHEDULE_TAG)


class Message(ctypes.Structure):
    _fields_ = (("place", Operand), *words("size", "peer", "is_sent", "request"))


class MpiTransport:
    def __init__(self, bindings: Sequence[Binding], functions: Functions, workers: Sequence[Worker]) -> None:
        self._functions, self._workers = functions, workers
        self._messages: list[Message] = []
        self._numbers: dict[tuple[str, int], range] = {}  # of the messages, by side and exchange
        self._varying: list[tuple[int, Size, range]] = []  # a message, the bytes of its piece, and its part of them
        for binding in bindings:
            binding.buffers["inbox"] = [Buffer(reserve(binding.program.inbox))]

    def steps(self, binding: Binding, command: Command) -> list[Step]:
        if isinstance(command, Release):
            return []
        if isinstance(command, Await):
            numbers = self._numbers[command.side, command.exchange]
            return [Step(COMPLETE, number=numbers.start, count=len(numbers))]
        first = len(self._messages)
        for piece in command.pieces:
            (buffer, offset), peer = binding.locate(piece.place), self._workers[piece.peers[binding.position]].rank
            if isinstance(command, Receive):
                binding.received.append((buffer, offset))
            for span in message_spans(piece.size):
                if piece.extent and command.side == "send":  # a receive takes a shorter message as it is
                    self._varying.append((len(self._messages), parse_size(piece.extent), span))
                self._messages.append(
                    Message(operand(buffer, offset + span.start), len(span), peer, command.side == "send")
                )
        numbers = self._numbers[command.side, command.exchange] = range(first, len(self._messages))
        return [Step(START, number=first, count=len(numbers))]

    def mailbox(self) -> tuple[int, int]:
        self._table = c_array(Message, self._messages)
        return ctypes.addressof(self._functions), ctypes.addressof(self._table)

    def resize(self, sizes: Mapping[str, int]) -> None:
        live = {extent: upper(evaluate(extent, sizes)) for extent in {extent for _, extent, _ in self._varying}}
        for number, extent, span in self._varying:
            self._table[number].size = len(span[: max(live[extent] - span.start, 0)])
