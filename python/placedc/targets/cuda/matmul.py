"""The matmul for few rows, which runs at the speed of memory, and for the types that cuBLASLt lacks.

A team takes one column of the right operand, or one vector of columns if those lie side by side. It reads them once
for a few rows, and any epilogue follows in the same kernel.
"""

import math
from functools import partial

from placedc.codegen.emitter import Reduction
from placedc.codegen.register import Register
from placedc.ir.build import is_cast, producer
from placedc.ir.dialect import placed
from placedc.ir.index import Index, unflatten
from placedc.ir.kernels import find_op
from placedc.ir.types import dtype_of, shape_of
from placedc.targets.cuda.emitter import DeviceEmitter
from placedc.targets.cuda.frame import Frame
from placedc.targets.cuda.gemm import FEW_ROWS, extents_of, strided
from placedc.targets.cuda.rows import store
from placedc.targets.cuda.team import Team, interleaving, team_size


def generate_matmul(frame: Frame) -> None:
    op = find_op(frame.kernel, placed.MatmulOp)
    batches, rows, depth, columns = extents_of(op)
    source = producer(op.rhs)
    right = strided(source.inputs[0] if is_cast(source) else op.rhs, (batches, depth, columns))
    is_across = right is not None and right.strides[2] == 1
    width, step = (math.gcd(columns, frame.width), 1) if is_across else (1, math.gcd(depth, frame.width))
    height = max(count for count in range(1, FEW_ROWS + 1) if rows % count == 0)
    grid = batches, rows // height, columns // width
    tasks = math.prod(grid)
    team = Team(frame, tasks, *(interleaving(tasks, depth) if is_across else (team_size(tasks, depth // step), 1)))
    batch, band, vector = unflatten(team.task, grid)
    column, reduction = vector * width + team.lanes(width), Reduction(frame.nest, "sum", dtype_of(op.result))
    emitter = DeviceEmitter(frame)

    def product(row: Index, k: Index) -> Register:
        lhs = emitter.at(op.lhs, unflatten(row * depth + k, shape_of(op.lhs)))
        rhs = emitter.at(op.rhs, unflatten((batch * depth + k) * columns + column, shape_of(op.rhs)))
        return emitter.apply("mul", [lhs, rhs], reduction.dtype, reduction.dtype)

    for line in range(height):
        row = batch * rows + band * height + line
        total = team.reduce(reduction, depth, partial(product, row), column.lanes, step)
        emitter.supplied[op.result] = partial(emitter.apply, "cast", [total], reduction.dtype, dtype_of(op.result))
        store(frame, emitter, row * columns + column, team.leads)
