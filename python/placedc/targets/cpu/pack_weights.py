"""Give each CPU matmul its right operand in panels as wide as a register tile.

Before:  %w = parameter "w" : tensor<96x64>;  matmul %x, (transpose %w)
After:   %w = parameter "w" {packing = ...} : tensor<2x64x48>;  packed_matmul %x, %w

A weight is stored packed, once, and its other users read it through views that undo the packing. Any other operand
is packed by views, which `fold-constants` moves to load time if it can. Of a dequantised weight, the words are
packed, and the left operand is quantised.
"""

from typing import TYPE_CHECKING

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, device_of, functions
from placedc.ir.quantized import Blocks, blocks_of, format_attribute
from placedc.ir.rewrite import before, clean_up, copy_op, replace, users
from placedc.ir.types import dtype_of, integers, shape_of, tensor_type
from placedc.layout import Shape
from placedc.plan.block_format import BlockFormat
from placedc.plan.packing import Packing
from placedc.sizes import ceil_div, estimate, round_up, static, static_shape, upper
from placedc.targets.cpu.implicit_gemm import quantized_left, with_casts_on_image
from placedc.targets.cpu.integer_matmul import FEW_ROWS
from placedc.targets.cpu.target import CpuTarget
from placedc.targets.cuda.gemm import extents_of

if TYPE_CHECKING:
    from placedc.passes.options import Options

Stored = tuple[str, Shape]  # a weight's key and the shape of a shard


def pack_weights(module: ir.Module, options: "Options") -> None:
    ops = [op for function in functions(module) if device_of(function) == "cpu" for op in body_ops(function)]
    matmuls = [(op, *_stored_right(op, options.cpu)) for op in ops if isinstance(op, placed.MatmulOp)]
    parameters = [op for op in ops if isinstance(op, placed.ParameterOp)]
    packings: dict[Stored, Packing] = {}
    for _, _, found in matmuls:
        if found:
            packings.setdefault(_stored(found[0]), found[1])
    packed = {op: _store_packed(op, packings[_stored(op)]) for op in parameters if _stored(op) in packings}
    for op, blocks, found in matmuls:
        with before(op):
            panels = packed[found[0]] if found and packings[_stored(found[0])] == found[1] else None
            if panels and op.groups is not None:
                groups = shape_of(op.rhs)[0]
                panels = build.reshape(panels, (groups, shape_of(panels)[0] // groups, *shape_of(panels)[1:]))
            if blocks:
                words, format_ = blocks
                _multiply_blocks(op, panels or _pack(words, _panel_width(words, options.cpu)), format_)
            elif found and panels:
                _multiply(op, panels, found[1].interleave > 1)
            elif _is_thin(op):
                replace(op, _as_reduction(op))
            else:
                in_pairs = _suits_pairs(op.rhs, options.cpu)
                _multiply(op, _pack(op.rhs, _panel_width(op.rhs, options.cpu)), in_pairs, rows_apart=in_pairs)
    clean_up(module)


def _stored_right(
    op: placed.MatmulOp, target: CpuTarget
) -> tuple[Blocks | None, tuple[placed.ParameterOp, Packing] | None]:
    with before(op):
        blocks = blocks_of(op.rhs)
    return blocks, _as_packing(blocks.words if blocks else op.rhs, op.groups is not None, target)


def _multiply_blocks(op: placed.MatmulOp, panels: ir.Value, format_: BlockFormat) -> None:
    if upper(extents_of(op)[1]) <= FEW_ROWS:  # scaling a few sums takes fewer instructions than scaling every code
        format_ = format_._replace(fits_byte=False)
    lhs = quantized_left(with_casts_on_image(op.lhs), format_)
    packed = placed.PackedMatmulOp(op.result.type, lhs, panels, groups=op.groups, format=format_attribute(format_))
    replace(op, packed.result)


def _multiply(op: placed.MatmulOp, panels: ir.Value, in_pairs: bool, rows_apart: bool = False) -> None:
    wide = dtypes.accumulator(dtype_of(op.result))
    # The kernel reads each element of the left operand many times, so it is widened once.
    lhs = with_casts_on_image(op.lhs if in_pairs else build.cast(op.lhs, wide))
    # Sums that would be rounded only to be widened again keep their bits.
    readers = [user for user, _ in users(op.result)]
    is_widened = len(readers) == 1 and build.is_cast(readers[0]) and dtype_of(readers[0].result) == wide
    last = readers[0] if is_widened else op
    replace(last, placed.PackedMatmulOp(last.result.type, lhs, panels, groups=op.groups, rows_apart=rows_apart).result)


def _suits_pairs(rhs: ir.Value, target: CpuTarget) -> bool:
    return target.multiplies_pairs and dtype_of(rhs) == dtypes.BFLOAT16 and shape_of(rhs)[-2] % 2 == 0


def _is_thin(op: placed.MatmulOp) -> bool:
    """Whether panels would be mostly padding, or be packed to be read only once."""
    _, rows, _, columns = extents_of(op)
    return op.groups is None and 1 in (rows, columns)


def _as_reduction(op: placed.MatmulOp) -> ir.Value:
    """Products in the shape [batch..., rows..., depth, columns], summed. Fusion never stores them."""
    lhs, rhs, dtype = shape_of(op.lhs), shape_of(op.rhs), dtype_of(op.result)
    shape, depth = (*lhs, rhs[-1]), len(lhs) - 1
    operands = ((op.lhs, range(depth + 1)), (op.rhs, [*range(len(rhs) - 2), depth, depth + 1]))
    factors = (build.broadcast(build.cast(x, dtypes.accumulator(dtype)), shape, dims) for x, dims in operands)
    return build.cast(build.reduce("sum", build.elementwise("mul", *factors), [depth]), dtype)


def _stored(op: placed.ParameterOp) -> Stored:
    return op.key.value, shape_of(op.result)


def _panel_width(rhs: ir.Value, target: CpuTarget) -> int:
    return target.panel_width(estimate(shape_of(rhs)[-1]), dtypes.accumulator(dtype_of(rhs)))


def _as_packing(rhs: ir.Value, is_grouped: bool, target: CpuTarget) -> tuple[placed.ParameterOp, Packing] | None:
    """If `rhs` is a weight that is at most reshaped, transposed, reshaped and widened: the weight, and its packing.

    The matrices of groups lie side by side, so each must be whole panels.
    """

    def through_reshapes(value: ir.Value) -> ir.Value:
        op = producer(value)
        return (
            through_reshapes(op.operands[0]) if op and (isinstance(op, placed.ReshapeOp) or build.widens(op)) else value
        )

    value = through_reshapes(rhs)
    order = tuple(range(len(shape_of(value))))
    if isinstance(op := producer(value), placed.TransposeOp):
        value, order = op.input, tuple(op.order)
    weight = producer(through_reshapes(value))
    if len(shape_of(rhs)) != 2 + is_grouped or shape_of(rhs)[-1] == 1 or not isinstance(weight, placed.ParameterOp):
        return None
    in_pairs = _suits_pairs(rhs, target) and dtype_of(weight.result) == dtypes.BFLOAT16
    columns, shape, width = static(shape_of(rhs)[-1]), static_shape(shape_of(value)), _panel_width(rhs, target)
    if is_grouped:
        lanes = target.lanes(dtypes.accumulator(dtype_of(rhs)))
        if columns % lanes or tuple(shape[dim] for dim in order) != shape_of(rhs):
            return None
        width = next(fewer for fewer in range(width, 0, -lanes) if columns % fewer == 0)
        columns, order = columns * shape[order[0]], (order[1], order[0], order[2])
    return weight, Packing(width, columns, 1 + in_pairs, shape, order)


def _store_packed(op: placed.ParameterOp, packing: Packing) -> ir.Value:
    with before(op):
        stored = copy_op(op, [], [tensor_type(packing.shape, dtype_of(op.result))])
        downcast(stored, placed.ParameterOp).packing = integers(packing.to_integers())
        count, rows, width = packing.shape
        by_rows = build.transpose(build.reshape(stored.result, packing.interleaved), (1, 3, 0, 2))
        matrix = build.slice_(build.reshape(by_rows, (rows, count * width)), 1, range(packing.columns))
        transposed = build.reshape(matrix, packing.transposed)
        unpacked = build.reshape(build.transpose(transposed, packing.inverse_order), shape_of(op.result))
    op.result.replace_all_uses_with(unpacked)
    return stored.result


def _pack(rhs: ir.Value, width: int) -> ir.Value:
    *batch, rows, columns = shape_of(rhs)
    dim = len(batch)
    padded = build.pad(rhs, dim + 1, 0, round_up(columns, width) - columns)
    panels = build.reshape(padded, (*batch, rows, ceil_div(columns, width), width))
    return build.transpose(panels, (*range(dim), dim + 1, dim, dim + 2))
