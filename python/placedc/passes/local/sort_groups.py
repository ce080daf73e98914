"""Sort the rows of a grouped matmul into blocks that each belong to one group.

Before:  %y = matmul %x : [rows, k], %w : [groups, k, n] by (%groups)
After:   set_size "blocks" = ...;  %sorted = gather %x [%rows_of_blocks] : [blocks, height, k]
         %y = gather (matmul %sorted, %w by (%group_of_block)) [%place_of_row]

A group takes as many blocks as its rows fill, so no row is dropped, a group without rows is not read, and equal shares
of the blocks are equal shares of the work. The rows of another rank's groups are in no block.
"""

from functools import cache
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, functions
from placedc.ir.masks import zeros_unless
from placedc.ir.rewrite import before, clean_up, replace
from placedc.ir.symbols import BLOCK_COUNT
from placedc.ir.types import dtype_of, shape_of, size_of, tensor_type
from placedc.passes.options import Options
from placedc.sizes import Extent, Size, ceil_div, estimate, product, static, symbol, upper

# A group wastes half a block on average. Below the least height, a block only waits for its weights anyway.
HEIGHTS, BLOCKS_PER_GROUP = (16, 32, 64, 128), 3


class Blocks(NamedTuple):
    groups: ir.Value  # [blocks]
    rows: ir.Value  # [blocks, height], and -1 where a block is not full
    places: ir.Value  # [rows]: where each is among all the blocks' rows, or -1


def sort_groups(module: ir.Module, options: Options) -> None:
    for function in functions(module):
        sorter = _Sorter()
        for op in body_ops(function):
            if isinstance(op, placed.GroupedOuterOp):
                with before(op):
                    replace(op, sorter.outer(op))
            elif isinstance(op, placed.MatmulOp) and op.group_count is not None:
                with before(op):
                    replace(op, sorter.matmul(op, op.group_count.value))
    clean_up(module)


class _Sorter:
    def __init__(self) -> None:
        self._blocks, self._symbols = cache(self._sorted), 0

    def matmul(self, op: placed.MatmulOp, all_groups: int) -> ir.Value:
        assert op.groups is not None
        count, depth, columns = shape_of(op.rhs)
        rows, width = size_of(op.groups), product(shape_of(op.lhs)[len(shape_of(op.groups)) : -1])
        lhs, height = build.reshape(op.lhs, (rows, width, depth)), _height(rows, all_groups)

        def multiply(blocks: ir.Value, groups: ir.Value) -> ir.Value:
            type_ = tensor_type((*shape_of(blocks)[:-1], columns), dtype_of(op.result))
            return placed.MatmulOp(type_, blocks, op.rhs, groups=groups).result

        if height == 1 and count == all_groups:  # each row is a block as it stands
            groups = build.reshape(op.groups, [rows])
            inside = _apply("min", _apply("max", groups, 0), count - 1)
            result = _only(_apply("eq", inside, groups), multiply(lhs, inside))
        else:
            blocks = self._blocks(op.groups, static(count), height)
            products = multiply(build.gather(lhs, [blocks.rows]), blocks.groups)
            result = build.gather(build.reshape(products, (size_of(blocks.rows), width, columns)), [blocks.places])
        return build.reshape(result, shape_of(op.result))

    def outer(self, op: placed.GroupedOuterOp) -> ir.Value:
        """Each block's product is stored, so the blocks are high enough that most groups need only one."""
        rows, shape = size_of(op.groups), shape_of(op.result)
        height = HEIGHTS[0] * ceil_div(5 * rows + 1, 4 * HEIGHTS[0] * op.group_count.value)
        blocks = self._blocks(op.groups, static(shape[0]), height, op.group_count.value)
        lhs, rhs = (build.gather(build.reshape(x, (rows, shape_of(x)[-1])), [blocks.rows]) for x in (op.lhs, op.rhs))
        wide = dtypes.accumulator(dtype_of(lhs))
        type_ = tensor_type((*shape_of(blocks.groups), *shape[1:]), wide)
        terms = placed.MatmulOp(type_, build.transpose(lhs, (0, 2, 1)), rhs).result
        return build.cast(build.scatter("sum", build.full(shape, 0, wide), [blocks.groups], terms), dtype_of(op.result))

    def _sorted(self, groups: ir.Value, count: int, height: Size, most_full: int | None = None) -> Blocks:
        """`most_full` bounds the number of full blocks."""
        rows = size_of(groups)
        groups = build.reshape(groups, [rows])
        order = build.sort(build.elementwise("select", _apply("ge", groups, 0), groups, _filled(groups, count)))
        loads = build.scatter("sum", build.full([count], 0, dtypes.INT64), [groups], _filled(groups, 1))
        needed = _apply("div", _apply("add", loads, height - 1), height)
        row_ends, block_ends = build.scan("sum", loads), build.scan("sum", needed)

        most = (upper(rows) // static(height) if most_full is None else most_full) + count
        total = downcast(symbol(f"{BLOCK_COUNT}{self._symbols}", 0, min(most, upper(rows))), Extent)
        self._symbols += 1
        build.set_size(total, build.reduce("sum", needed, [0]))

        pairs, numbers = (total, count), build.iota(total)
        is_past = _apply("ge", build.broadcast(numbers, pairs, [0]), build.broadcast(block_ends, pairs, [1]))
        owners = build.reduce("sum", build.cast(is_past, dtypes.INT64), [1])
        # A group's first block starts at its first row.
        shifts = _apply("sub", _apply("sub", row_ends, loads), _apply("mul", _apply("sub", block_ends, needed), height))
        shift, end = (build.broadcast(build.gather(x, [owners]), (total, height), [0]) for x in (shifts, row_ends))
        places = build.reshape(build.iota(total * height), (total, height))
        ranks = _apply("add", places, shift)
        picked = build.elementwise("select", _apply("lt", ranks, end), build.gather(order, [ranks]), _filled(ranks, -1))
        return Blocks(owners, picked, build.scatter("set", _filled(groups, -1), [picked], places))


def _height(rows: Size, groups: int) -> int:
    load = estimate(rows) / groups
    return 1 if load <= 1 else min(HEIGHTS, key=lambda height: abs(height * BLOCKS_PER_GROUP - load))


def _filled(like: ir.Value, number: Size) -> ir.Value:
    return build.full(shape_of(like), number, dtypes.INT64)


def _apply(fn: str, x: ir.Value, y: ir.Value | Size) -> ir.Value:
    return build.elementwise(fn, x, y if isinstance(y, ir.Value) else _filled(x, y))


def _only(rows: ir.Value, x: ir.Value) -> ir.Value:
    return zeros_unless(build.broadcast(rows, shape_of(x), [0]), x)
