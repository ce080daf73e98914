"""The tables that lib/Runtime/mailbox.h declares."""

import ctypes
from ctypes import POINTER, c_int64, c_void_p

from mpi4py import MPI

from placedc.runtime.native import Operand


class Transport(ctypes.Structure):
    _fields_ = (
        ("send", c_void_p),
        ("receive", c_void_p),
        ("test", c_void_p),
        ("byte", c_void_p),
        ("communicator", c_void_p),
        ("tag", c_int64),
    )

    @staticmethod
    def of(comm: MPI.Intracomm, tag: int) -> "Transport":
        # A look-up in mpi4py's extension goes on into the library that it was linked with.
        library = ctypes.CDLL(MPI.__file__)
        functions = (ctypes.cast(library[name], c_void_p) for name in ("MPI_Isend", "MPI_Irecv", "MPI_Test"))
        return Transport(*functions, MPI.BYTE.handle, comm.handle, tag)


class Message(ctypes.Structure):
    _fields_ = (("place", Operand), ("size", c_int64), ("peer", c_int64), ("is_sent", c_int64), ("request", c_void_p))


class Transfer(ctypes.Structure):
    _fields_ = (("start_end", c_int64), ("awaited", POINTER(c_int64)), ("awaited_count", c_int64))


class Mailbox(ctypes.Structure):
    _fields_ = (
        ("transport", POINTER(Transport)),
        ("messages", POINTER(Message)),
        ("transfers", POINTER(Transfer)),
        ("started", c_int64),
        ("oldest", c_int64),
        ("waiting_since", c_int64),
        ("peer", c_int64),
        ("error", c_int64),
    )
