"""Compute a 3x3 convolution on a CPU with 16 multiplications for each 2x2 outputs, in place of 36.

Before:  matmul (patches of %image : 9C), %weight
After:   %m = matmul (sums within 4x4 tiles of %image : 16 x C), (sums of %weight : 16 x C x K)
         repair_product (sums of %m) from (patches of %image), %weight

This is Winograd's F(2x2, 3x3). Its only factors are 1 and 1/2, so it is about as accurate as the plain sum, and each
output still depends on its own window alone. The weights' sums are folded at load. Its differences make NaN of
an infinity, and its sums can overflow, so an output that is not finite is computed again as the plain sum.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import is_static_view, is_view
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, device_of, functions
from placedc.ir.memory import MAX_GROWTH
from placedc.ir.rewrite import before, clean_up, copy_op, replace
from placedc.ir.types import dtype_of, shape_of, tensor_type
from placedc.sizes import estimate, span

if TYPE_CHECKING:
    from placedc.passes.options import Options

# With fewer channels the sums cost more than the products that they save.
MIN_CHANNELS = 48
# With fewer tiles the kernel waits for its weights, of which there are now 16/9 as many.
MIN_TILES = 32


class Convolution(NamedTuple):
    image: ir.Value  # [batch, height, width, channels], padded
    weight: ir.Value  # [9 x channels, outputs]


def winograd(module: ir.Module, options: "Options") -> None:
    for function in functions(module):
        for op in body_ops(function) if device_of(function) == "cpu" else ():
            if isinstance(op, placed.MatmulOp) and (found := _as_convolution(op)) and _pays(found, options):
                with before(op):
                    quick = build.reshape(_convolve(found), shape_of(op.result))
                    replace(op, placed.RepairProductOp(quick.type, quick, op.lhs, op.rhs, _padding(op.lhs)).result)
    clean_up(module)


def _as_convolution(op: placed.MatmulOp) -> Convolution | None:
    flat = producer(op.lhs)
    patches = producer(flat.input) if isinstance(flat, placed.ReshapeOp) else None
    if not isinstance(patches, placed.TransposeOp) or list(patches.order) != [0, 1, 3, 2, 4, 5]:
        return None
    image = patches.input
    for dim in (3, 1):
        windows = producer(image)
        if not isinstance(windows, placed.WindowsOp):
            return None
        if (windows.dim.value, shape_of(image)[dim + 1], windows.stride.value, windows.dilation.value) != (
            dim,
            3,
            1,
            1,
        ):
            return None
        image = windows.input
    return Convolution(image, op.rhs) if shape_of(op.rhs)[:-1] == (9 * shape_of(image)[-1],) else None


def _pays(found: Convolution, options: "Options") -> bool:
    (batch, height, width, channels), outputs = (
        map(estimate, shape_of(found.image)),
        estimate(shape_of(found.weight)[-1]),
    )
    source = producer(found.weight)
    while is_static_view(source):
        source = producer(source.input)
    if not isinstance(source, placed.ParameterOp) or dtype_of(found.image) != dtypes.FLOAT32:
        return False
    tiles, pixels = batch * ((height - 1) // 2) * ((width - 1) // 2), batch * (height - 2) * (width - 2)
    if min(channels, outputs) < MIN_CHANNELS or tiles < MIN_TILES or pixels < 3 * tiles:
        return False
    panel = options.cpu.panel_width(outputs, dtypes.FLOAT32)
    return 16 * math.ceil(outputs / panel) * panel <= MAX_GROWTH * 9 * outputs


def _padding(x: ir.Value) -> ir.Value:
    """Where a view shows the zeros around an image. PyTorch does not multiply those by an infinite weight."""
    op, shape = producer(x), shape_of(x)
    if op is not None and is_view(op):
        return copy_op(op, [_padding(operand) for operand in op.operands], [tensor_type(shape, dtypes.BOOL)]).result
    return build.full(shape, isinstance(op, placed.ConstantOp) and build.constant_value(op) == 0, dtypes.BOOL)


def _convolve(found: Convolution) -> ir.Value:
    (batch, height, width, channels), outputs = shape_of(found.image), shape_of(found.weight)[-1]
    rows, columns = (height - 1) // 2, (width - 1) // 2
    image = build.pad(build.pad(found.image, 1, 0, 2 * rows + 2 - height), 2, 0, 2 * columns + 2 - width)
    tiles = build.transpose(build.windows(build.windows(image, 1, 4, 2), 3, 4, 2), (0, 1, 3, 2, 4, 5))
    weight = build.reshape(found.weight, (3, 3, channels, outputs))
    for axis in (0, 1):
        tiles, weight = _spread_image(tiles, 3 + axis), _spread_weight(weight, axis)
    lhs = build.transpose(build.reshape(tiles, (batch * rows * columns, 16, channels)), (1, 0, 2))
    products = build.matmul(lhs, build.reshape(weight, (16, channels, outputs)))
    sums = build.transpose(build.reshape(products, (4, 4, batch, rows, columns, outputs)), (2, 3, 0, 4, 1, 5))
    result = build.reshape(_collect(_collect(sums, 2), 4), (batch, 2 * rows, 2 * columns, outputs))
    return build.slice_(build.slice_(result, 1, span(0, height - 2)), 2, span(0, width - 2))


# Along one axis, of inputs d, taps g and products m, with s = (1, -1):
#   m[0:2] = (d[0:2] - d[2:4]) * s g[0::2]      m[2:4] = (d[2] + s d[1]) * (g[0] + g[2] + s g[1]) / 2
#   y = m[0:2] + m[2] + s m[3]
# Written in pairs, it makes a quarter of the code that sixteen separate cases would.


def _spread_image(d: ir.Value, dim: int) -> ir.Value:
    outer = build.elementwise("sub", build.slice_(d, dim, range(2)), build.slice_(d, dim, range(2, 4)))
    return build.concat([outer, _add(_twice(d, dim, 2), _signed(_twice(d, dim, 1), dim))], dim)


def _spread_weight(g: ir.Value, dim: int) -> ir.Value:
    total = _add(_add(_twice(g, dim, 0), _twice(g, dim, 2)), _signed(_twice(g, dim, 1), dim))
    inner = build.elementwise("mul", total, build.full(shape_of(total), 0.5, dtype_of(g)))
    return build.concat([_signed(build.slice_(g, dim, range(0, 3, 2)), dim), inner], dim)


def _collect(m: ir.Value, dim: int) -> ir.Value:
    return _add(build.slice_(m, dim, range(2)), _add(_twice(m, dim, 2), _signed(_twice(m, dim, 3), dim)))


def _add(a: ir.Value, b: ir.Value) -> ir.Value:
    return build.elementwise("add", a, b)


def _twice(x: ir.Value, dim: int, position: int) -> ir.Value:
    return build.expand(build.slice_(x, dim, range(position, position + 1)), build.resized(shape_of(x), dim, 2))


def _signed(pair: ir.Value, dim: int) -> ir.Value:
    counted, one = build.cast(build.iota(2), dtype_of(pair)), build.full([2], 1, dtype_of(pair))
    signs = build.elementwise("sub", one, _add(counted, counted))
    return build.elementwise("mul", pair, build.broadcast(signs, shape_of(pair), [dim]))
