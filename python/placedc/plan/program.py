"""What one class of workers does in one call: a fixed list of steps over fixed memory."""

from typing import Literal, NamedTuple

from msgspec import Struct

Role = Literal["input", "state", "output"]
Space = Literal["arena", "argument", "result", "parameter", "folded", "table", "received"]


class Place(NamedTuple):
    """`offset` bytes into buffer `number` of a space. There is one arena; the other spaces are lists in Program."""

    space: Space
    number: int
    offset: int


class CpuKernel(NamedTuple):
    symbol: str
    tasks: int
    threads: int  # the most that are worth using
    scratch: int  # bytes for each thread


class Run(Struct, tag=True, array_like=True):
    kernel: int
    operands: list[Place]  # the inputs, then the result


class Sent(NamedTuple):
    place: Place
    size: int
    targets: list[int]  # for each worker of the class


class Received(NamedTuple):
    size: int
    sources: list[int]  # for each worker of the class


class Exchange(Struct, tag=True, array_like=True):
    """Received pieces are numbered through the whole program. See `placed.exchange` and `plan-memory`."""

    id: int
    sent: list[Sent]
    received: list[Received]
    reclaims: list[int]


class Check(Struct, tag=True, array_like=True):
    condition: Place  # of one byte
    message: str


Step = Run | Exchange | Check


class Slot(NamedTuple):
    """An argument or a result."""

    role: Role
    name: str
    size: int


class Program(Struct):
    workers: list[int]  # positions in the manifest's list
    arena: int
    arguments: list[Slot]
    results: list[Slot]
    parameters: list[list[int]]  # for each worker of the class, a position in the manifest's shards
    tables: list[list[int]]  # for each worker of the class, an i64
    steps: list[Step]
    init: "Program | None" = None  # runs at load; its results are the `folded` buffers
