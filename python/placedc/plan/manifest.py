"""Everything in a plan but its code and the values of its weights."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import Struct, field

from placedc import dtypes
from placedc.dtypes import DType
from placedc.layout import Layout, Shape, Worker, as_sbp, placement, sbp_text
from placedc.layout.layout import Runs
from placedc.layout.limits import Count
from placedc.plan.encoding import Encoding
from placedc.plan.layout_file import LayoutFile
from placedc.plan.overview import Overview
from placedc.plan.packing import Packing
from placedc.plan.program import CpuKernel, CudaKernel, Program, Role, Send, Usage
from placedc.sizes import Symbol, evaluate, extent_texts, maximum, parse_size, symbols_in, upper


class PlacedTensor(Struct, frozen=True, dict=True, omit_defaults=True):
    name: str
    shape: tuple[int, ...]  # the largest
    dtype_name: str
    placement: str
    sbp: str
    extents: tuple[str, ...] = ()  # if the shape varies, the text of each of its sizes

    @staticmethod
    def of(name: str, shape: Shape, dtype: DType, layout: Layout) -> "PlacedTensor":
        extents = extent_texts(*shape)
        return PlacedTensor(
            name, tuple(map(upper, shape)), dtype.name, str(layout.placement), sbp_text(layout.sbp), extents
        )

    @cached_property
    def sizes(self) -> Shape:
        return tuple(map(parse_size, self.extents)) or self.shape

    @property
    def symbols(self) -> list[Symbol]:
        return symbols_in(self.sizes)

    def sized(self, values: Mapping[str, int]) -> "PlacedTensor":
        """In a call that has these values for its symbols."""
        shape = tuple(maximum(evaluate(size, values), 0) for size in self.sizes)
        return PlacedTensor.of(self.name, shape, self.dtype, self.layout.at(values))

    @property
    def dtype(self) -> DType:
        return dtypes.named(self.dtype_name)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def layout(self) -> Layout:
        return Layout(placement(self.placement), as_sbp(self.sbp))

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The largest."""
        return tuple(map(upper, self.layout.local_shape(self.sizes, rank)))

    def contents(self, rank: int) -> tuple[tuple[Runs, ...], str | None]:
        """The positions that a rank holds, and how it combines with those before it if it is a later partial term."""
        return self.layout.runs(self.shape, rank), self.layout.combiner if any(self.layout.term(rank)) else None

    def local_bytes(self, rank: int) -> int:
        """The room for a rank's shard. Ranks share kernels, so where sizes vary each has room for the largest."""
        if not self.extents:
            return math.prod(self.local_shape(rank)) * self.dtype.itemsize
        largest = self.layout.local_shape(self.sizes, self.layout.placement.ranks[0])
        # A bound on a product can be looser than the product of the bounds, and the compiler goes by the former.
        return max(upper(math.prod(largest)), math.prod(map(upper, largest))) * self.dtype.itemsize


class Shard(Struct, frozen=True):
    """A stored part of the weight `tensor.name`: what `rank` holds, and every rank that holds the same."""

    tensor: PlacedTensor
    rank: int
    packing: Packing | None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.packing.shape if self.packing else self.tensor.local_shape(self.rank)

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.stored_shape) * self.tensor.dtype.itemsize


class Stage(NamedTuple):
    """A placement on which something is computed from the inputs."""

    placement: str
    first_module: str
    last_module: str


class ReadSize(Struct, tag=True):
    """The runtime takes a symbol's value from a variable, for the pieces of later blocks."""

    symbol: str
    variable: str


class Loop(Struct, tag=True):
    """While the variable `predicate` is true, these blocks and loops run in turn."""

    predicate: str
    body: "list[int | Loop | ReadSize]"


Control = int | Loop | ReadSize


class Entry(Struct):
    name: str
    signature: dict[str, Any]  # see Signature
    arguments: list[tuple[Role, PlacedTensor]]
    results: list[tuple[Role, PlacedTensor]]
    programs: list[Program]
    stages: list[Stage] = []
    microbatches: int = 1
    overview: Overview | None = None
    conditions: list[str] = []  # on the sizes of a call, beyond their bounds: "<extent> >= 0", or with == or !=
    control: list[Control] = []  # if it has several blocks, their order
    variables: list[PlacedTensor] = []  # which pass from block to block, whose programs see them as states

    @property
    def blocks(self) -> dict[int, list[Program]]:
        numbers = sorted({program.block for program in self.programs})
        return {number: [program for program in self.programs if program.block == number] for number in numbers}

    @property
    def symbols(self) -> list[Symbol]:
        """Those that the shapes of a call's inputs give values to."""
        return symbols_in(size for _, tensor in self.arguments for size in tensor.sizes)

    @property
    def has_data_sizes(self) -> bool:
        """Whether the size of a result, or of a piece that is sent, comes from data."""
        sends = (step for program in self.programs for step in program.steps if isinstance(step, Send))
        sizes = [parse_size(piece.extent) for step in sends for piece in step.pieces if piece.extent]
        return bool({*symbols_in([*sizes, *(x for _, tensor in self.results for x in tensor.sizes)])} - {*self.symbols})


class Boxing(Struct, frozen=True):
    """A change of layout that moves data."""

    kind: str  # all-reduce, all-gather, reduce-scatter, all-to-all, or transfer between placements
    bytes: Count  # moved between ranks in each call
    source: str  # file:line
    entry: str
    module: str
    tensor: str
    before: str
    after: str
    reason: str = ""
    extents: tuple[str, ...] = ()  # of the bytes and then the tensor's sizes, if they vary


class CpuCode(Struct):
    architecture: str
    features: list[str]
    kernels: list[CpuKernel]


class CudaCode(Struct):
    """Each module has an image for each architecture, and then one in PTX."""

    architectures: list[int]  # 90 for sm_90
    modules: Count
    kernels: list[CudaKernel]
    usage: list[Usage] = []  # of each kernel, for reports

    @property
    def images(self) -> int:
        return self.modules * (len(self.architectures) + 1)


class Manifest(Struct, dict=True):
    worker_names: list[str]
    cpu: CpuCode | None  # None if no worker is a cpu
    entries: list[Entry]
    # By key, a weight's names in the module's state_dict: several if it is tied, none if it is the plan's own.
    weights: dict[str, list[str]]
    shards: list[Shard]  # in the order in which the workers use them
    boxings: list[Boxing]
    encodings: dict[str, Encoding]  # by key, of the weights that are stored narrower than the model has them
    cuda: CudaCode | None = None
    layout: LayoutFile = field(default_factory=LayoutFile)
    attachments: dict[str, str] = {}  # for whoever calls the plan, such as a tokenizer

    @cached_property
    def workers(self) -> list[Worker]:
        return [placement(name).workers[0] for name in self.worker_names]

    @property
    def programs(self) -> list[Program]:
        """Those of all entries, and their inits."""
        return [part for entry in self.entries for program in entry.programs for part in program.parts]

    def device_of(self, program: Program) -> str:
        return self.workers[program.workers[0]].device

    @cached_property
    def states(self) -> dict[str, PlacedTensor]:
        return {tensor.name: tensor for entry in self.entries for role, tensor in entry.arguments if role == "state"}

    @cached_property
    def fixed_weights(self) -> dict[str, PlacedTensor]:
        """By key, the tensors of the module's state_dict that no call changes."""
        tensors = (shard.tensor for shard in self.shards)
        return {x.name: x for x in tensors if self.weights[x.name] and x.name not in self.states}

    @cached_property
    def shards_of(self) -> dict[str, list[int]]:
        """By key, the positions in `shards` of a weight's parts."""
        numbers: dict[str, list[int]] = {}
        for number, shard in enumerate(self.shards):
            numbers.setdefault(shard.tensor.name, []).append(number)
        return numbers

    def model_shape(self, key: str) -> tuple[int, ...]:
        """Of a weight as the model has it, however it is stored."""
        shape = self.shards[self.shards_of[key][0]].tensor.shape
        return self.encodings[key].model_shape(shape) if key in self.encodings else shape

    @cached_property
    def zeroed(self) -> set[str]:
        """The states that start as zeros, which are not stored."""
        return self.states.keys() - self.shards_of.keys()
