"""What one class of workers does in one call: a fixed list of steps over fixed memory."""

from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from placedc.layout.limits import Count

Role = Literal["input", "state", "output"]
Side = Literal["send", "receive"]
Space = Literal["arena", "argument", "result", "parameter", "folded", "table", "size", "received", "inbox"]


class Place(NamedTuple):
    """`offset` bytes into buffer `number` of a space. There is one arena, one table of sizes and one inbox."""

    space: Space
    number: int
    offset: int


class KernelCost(NamedTuple):
    """The least that a kernel has to do."""

    flops: int  # of matmuls and attention, as their equivalent in f32
    sizes: list[int]  # the bytes that it touches of each operand
    extents: tuple[str, ...] = ()  # of the flops and then the sizes, if they vary; those are then for the largest call


class CpuKernel(NamedTuple):
    symbol: str
    tasks: int
    threads: int  # the most that are worth using
    scratch: Count  # bytes for each thread
    cost: KernelCost


class Launch(Struct, tag=True, array_like=True):
    """A generated CUDA kernel."""

    module: int
    symbol: str
    blocks: int
    threads: int  # in each block
    shared: int = 0  # bytes of dynamic shared memory for each block
    overlaps: bool = False  # from OVERLAP_ARCHITECTURE on, its cubin may start before the kernel before it has ended
    is_persistent: bool = False  # fewer blocks do the same work, so no more are launched than the GPU holds at once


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
    fallback: Launch | None = None  # runs in its place if the library refuses


class Usage(NamedTuple):
    """What a CUDA kernel takes. Of the figures from ptxas, each is the largest over the plan's architectures."""

    moved: int  # bytes of global memory, at the least
    registers: int = 0  # of each thread; 0 for a library's kernel
    spilled: int = 0  # bytes of each thread that did not fit in its registers


CudaKernel = Launch | Gemm
OVERLAP_ARCHITECTURE = 90  # the first with programmatic dependent launch
GEMM_WORKSPACE = 32 << 20  # bytes on each GPU: what NVIDIA recommends for Hopper


class Run(Struct, tag=True, array_like=True):
    kernel: int  # among those of the worker's device type
    operands: list[Place]  # the inputs, then the results
    source: str  # file:line
    module: str


class Piece(NamedTuple):
    place: Place
    size: Count
    peers: list[int]  # the worker at the other end, for each worker of the class
    extent: str = ""  # if its bytes vary; `size` is then their bound


class Send(Struct, tag=True, array_like=True):
    """This and the next three are the commands, as the `placed` ops of the same names define them."""

    exchange: int
    pieces: list[Piece]
    side: ClassVar[Side] = "send"


class Receive(Struct, tag=True, array_like=True):
    """Its pieces are the next buffers of the space `received`."""

    exchange: int
    pieces: list[Piece]
    side: ClassVar[Side] = "receive"


class Await(Struct, tag=True, array_like=True):
    exchange: int
    side: Side


class Release(Struct, tag=True, array_like=True):
    exchange: int


class Check(Struct, tag=True, array_like=True):
    condition: Place  # of one byte
    message: str


Command = Send | Receive | Await | Release
Step = Run | Check | Command


def places_of(step: Run | Check) -> list[Place]:
    return step.operands if isinstance(step, Run) else [step.condition]


class Slot(NamedTuple):
    """An argument or a result."""

    role: Role
    name: str
    size: Count


class Program(Struct):
    workers: list[int]  # positions in the manifest's list
    arena: Count
    arguments: list[Slot]
    results: list[Slot]
    parameters: list[list[int]]  # for each worker of the class, a position in the manifest's shards
    tables: list[list[int]]  # for each worker of the class, an i64
    steps: list[Step]
    init: "Program | None" = None  # runs at load; its results are the `folded` buffers
    sizes: list[str] = []  # the symbols whose values each call puts in the table of sizes, as i64
    stacks: dict[int, list[int]] = {}  # of an init: the results that are just these parameters, one after another
    block: int = 0  # of an entry that has loops

    @property
    def parts(self) -> "list[Program]":
        """Itself and its init."""
        return [self, self.init] if self.init else [self]

    @property
    def inbox(self) -> int:
        """The bytes in which its pieces arrive, if its workers are processes."""
        pieces = (piece for step in self.steps if isinstance(step, Receive) for piece in step.pieces)
        return max((x.place.offset + x.size for x in pieces if x.place.space == "inbox"), default=0)

    @property
    def has_checks(self) -> bool:
        return any(isinstance(step, Check) for step in self.steps)
