"""What one class of workers does in one call: a fixed list of steps over fixed memory."""

from typing import Literal, NamedTuple

from msgspec import Struct

from placedc.layout.limits import Size

Role = Literal["input", "state", "output"]
Space = Literal["arena", "argument", "result", "parameter", "folded", "table", "received"]


class Place(NamedTuple):
    """`offset` bytes into buffer `number` of a space. There is one arena; the other spaces are lists in Program."""

    space: Space
    number: int
    offset: int


class Demand(NamedTuple):
    """The least that a kernel has to do."""

    flops: int  # of matmuls and attention, as their equivalent in f32
    sizes: list[int]  # the bytes that it touches of each operand


class CpuKernel(NamedTuple):
    symbol: str
    tasks: int
    threads: int  # the most that are worth using
    scratch: Size  # bytes for each thread
    demand: Demand


class Launch(Struct, tag=True, array_like=True):
    """A generated CUDA kernel."""

    module: int
    symbol: str
    blocks: int
    threads: int  # in each block


class Matrix(NamedTuple):
    """A batch of matrices in one of a kernel's operands. Strides count elements."""

    operand: int
    offset: int  # in bytes
    alignment: int  # of its first element, in bytes
    batch_stride: int
    row_stride: int
    column_stride: int


class Gemm(Struct, tag=True, array_like=True):
    """A CUDA kernel that cuBLASLt runs: lhs x rhs + bias + addend, and then perhaps the tanh form of GELU."""

    dtype_name: str  # of lhs and rhs
    result_dtype_name: str
    batches: int
    rows: int
    depth: int
    columns: int
    lhs: Matrix
    rhs: Matrix
    bias: Matrix | None
    addend: Matrix | None
    has_gelu: bool


CudaKernel = Launch | Gemm
GEMM_WORKSPACE = 32 << 20  # bytes on each GPU: what NVIDIA recommends for Hopper


class Run(Struct, tag=True, array_like=True):
    kernel: int  # among those of the worker's device type
    operands: list[Place]  # the inputs, then the result
    source: str  # file:line
    module: str


class Sent(NamedTuple):
    place: Place
    size: int
    targets: list[int]  # for each worker of the class


class Received(NamedTuple):
    size: Size
    sources: list[int]  # for each worker of the class
    place: Place | None = None  # in a plan with a GPU, where it is copied to


class Exchange(Struct, tag=True, array_like=True):
    """Received pieces are numbered through the whole program. See `placed.exchange` and `plan-memory`."""

    id: int
    sent: list[Sent]
    received: list[Received]
    reclaims: list[int]
    needed_at: int  # the step before which the pieces must have arrived


class Check(Struct, tag=True, array_like=True):
    condition: Place  # of one byte
    message: str


Step = Run | Exchange | Check


def places_of(step: Run | Check) -> list[Place]:
    return step.operands if isinstance(step, Run) else [step.condition]


class Slot(NamedTuple):
    """An argument or a result."""

    role: Role
    name: str
    size: Size


class Program(Struct):
    workers: list[int]  # positions in the manifest's list
    arena: Size
    arguments: list[Slot]
    results: list[Slot]
    parameters: list[list[int]]  # for each worker of the class, a position in the manifest's shards
    tables: list[list[int]]  # for each worker of the class, an i64
    steps: list[Step]
    init: "Program | None" = None  # runs at load; its results are the `folded` buffers
