"""The steps of an online softmax, and for attention with few queries, its operands' sizes and its mask."""

import math

from mlir import ir
from mlir.dialects import llvm
from mlir.dialects import math as functions

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.masks import bias_at
from placedc.codegen.register import Register
from placedc.codegen.scalars import lane_of
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position, flatten
from placedc.ir.kernels import stored_op
from placedc.ir.types import dtype_of, shape_of
from placedc.targets.cuda.buffer import from_lanes
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame


class Attention:
    def __init__(self, frame: Frame) -> None:
        self.frame, self.nest, self.emitter = frame, frame.nest, DeviceEmitter(frame)
        self.at = self.emitter.at
        self.op = op = stored_op(frame.kernel, placed.AttentionOp)
        self.batches, self.queries, self.heads, self.depth = shape_of(op.query)
        _, self.keys, self.groups, self.width = shape_of(op.value)
        self.dtype = dtypes.accumulator(dtype_of(op.result))

    def number(self, value: float, lanes: int = 0) -> Register:
        return elements.number(value, self.dtype, lanes)

    def group_of(self, head: Index) -> Index:
        return head // (self.heads // self.groups)

    def bias(self, batch: Index, head: Index, query: Index, key: Index, exists: Register) -> Register:
        """What is added to a score: minus infinity where the query may not look, or there is no such key."""
        return exists.select(bias_at(self.emitter, self.op, (batch, head, query, key)), -math.inf)

    def store(self, position: Position, weighted: Register, total: Register, is_wanted: Register) -> None:
        """A query that may look nowhere has no weight at all, and gives zeros."""
        scale = total.compare("eq", 0).select(0, self.number(1) / total)
        with self.nest.only_if(is_wanted):
            self.frame.result[flatten(position, shape_of(self.op.result))] = weighted * scale


def weight(score: Register, peak: Register) -> Register:
    """exp(score - peak), which is 0 while both are minus infinity. The GPU has an instruction for powers of 2."""
    shift = peak.compare("eq", -math.inf).select(0, peak)
    return power_of_2((score - shift) * math.log2(math.e))


def power_of_2(x: Register) -> Register:
    """In f32 it is one instruction, which gives zero for what would be subnormal."""
    if not isinstance(x.element, ir.F32Type):
        return Register(functions.exp2(x.value))
    if x.lanes:
        return from_lanes([power_of_2(lane_of(x, lane)) for lane in range(x.lanes)])
    return Register(llvm.CallIntrinsicOp(x.element, "llvm.nvvm.ex2.approx.ftz", [x.value], [], []).operation.result)
