"""The shared emitter, with the reductions that a team can do together, and the GPU's own rounding to bf16."""

import functools
from collections.abc import Callable, Container, Iterable, Sequence

from mlir import ir
from mlir.dialects import math as functions

from placedc.codegen.elements import register_type
from placedc.codegen.emitter import Emitter, Reduction, lanes_of
from placedc.codegen.register import Register
from placedc.codegen.scalars import any_lane
from placedc.dtypes import BFLOAT16, FLOAT32, DType
from placedc.ir.access import is_static_view, reads, reduced_position
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, unflatten
from placedc.ir.types import dtype_of, shape_of
from placedc.sizes import estimate, product
from placedc.targets.cuda.buffer import memory_type
from placedc.targets.cuda.coalescing import has_aligned_rows, widest_dividing
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.target import WARP
from placedc.targets.cuda.team import Team

# The lowering to NVVM refuses LLVM's intrinsics for these, or a GPU has a quicker way than the CPU's polynomials.
_LIBDEVICE = {
    "abs": functions.absf,
    "ceil": functions.ceil,
    "erf": functions.erf,
    "exp": functions.exp,
    "floor": functions.floor,
    "round": functions.roundeven,
    "sqrt": functions.sqrt,
    "tanh": functions.tanh,
}


class DeviceEmitter(Emitter):
    def __init__(self, frame: Frame, team: Team | None = None) -> None:
        super().__init__(frame.nest, frame.buffers, frame.width)
        self._team = team
        self.computed: dict[ir.Value, Callable[[Position], Register]] = {}  # like `supplied`, but at any position

    def at(self, value: ir.Value, position: Position) -> Register:
        return self.computed[value](position) if value in self.computed else super().at(value, position)

    def preload(self, wanted: Iterable[tuple[ir.Value, Position]], inputs: Container[ir.Value]) -> None:
        """Starts the loads from `inputs` that these elements are sure to need, so that their latencies overlap."""
        pending = list(wanted)
        seen = set(pending)
        while pending:
            value, position = pending.pop()
            if value in inputs:
                self.at(value, position)
            elif is_static_view(op := producer(value)) or isinstance(op, placed.ElementwiseOp):
                more = [x for x in dict.fromkeys(read[:2] for read in reads(op, position)) if x not in seen]
                pending += more
                seen.update(more)

    def settle(self, value: ir.Value, position: Position) -> None:
        """Computes a value now, for all later reads. The caller knows that they are all of this element."""
        register = self.at(value, position)
        self.supplied[value] = lambda: register

    def apply(self, fn: str, operands: Sequence[Register], source: DType, target: DType) -> Register:
        if fn in _LIBDEVICE and operands[0].is_float:
            exact = Register(_LIBDEVICE[fn](operands[0].value))
        elif target == BFLOAT16 and fn not in ("select", "bitcast"):
            exact = super().apply(fn, operands, source, FLOAT32)
        else:
            return super().apply(fn, operands, source, target)
        return exact.resize(memory_type(target)).resize(exact.element)

    def reduce(self, reduction: Reduction, op: placed.ReduceOp, position: Position) -> Register:
        if self._team is None or self._team.size == 1 or not self._team.shares(position):
            return super().reduce(reduction, op, position)
        sizes = [shape_of(op.input)[dim] for dim in op.dims]

        def term(step: Index) -> Register:
            return self.at(op.input, reduced_position(op, position, unflatten(step, sizes)))

        width = widest_dividing(self.width, product(sizes[-1:]))
        is_long_row = list(op.dims) == [len(shape_of(op.input)) - 1] and self._team.size >= WARP
        if width < self.width and is_long_row and has_aligned_rows(op.input, self.width):
            width = self.width
        return self._team.reduce(reduction, product(sizes), term, lanes_of(position), width)

    def concatenated(
        self,
        is_late: Register,
        op: placed.ConcatOp,
        lanes: int,
        late: Callable[[], Register],
        early: Callable[[], Register],
    ) -> Register:
        """A masked vector is loaded lane by lane. In a padded row, only the last vectors need that."""
        either = functools.partial(super().concatenated, is_late, op, lanes, late, early)
        if not is_late.lanes or len(op.inputs) > 2 or estimate(shape_of(op.inputs[0])[op.dim.value]) < WARP * lanes:
            return either()
        return self.nest.either(any_lane(is_late), register_type(dtype_of(op.result)), lanes, either, early)
