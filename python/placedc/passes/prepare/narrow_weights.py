"""Store the weights of matmuls in fewer bits, if the user asked for that precision or gave them so.

Before:  matmul %x, (parameter "w" : f32)
After:   cast (matmul (cast %x), (parameter "w" : bf16))                                         for bf16
         mul (matmul %x, (cast (parameter "w" : i8))), (broadcast (parameter "w:scale"))         for int8
         mul (matmul %x, (dequantize (parameter "w" : i32))), (broadcast (parameter "w:scale"))  for w8a8 and int4

Everything else is computed in the model's own types. A lookup in such a weight widens only the rows that it picks.
`pack-weights` rounds the other operand of a matmul by dequantised blocks, and multiplies the integers.
"""

import math
from typing import cast

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import ViewChain, any_position, view_chain
from placedc.ir.attributes import ENCODINGS
from placedc.ir.build import asked_sbp, defining_op
from placedc.ir.dialect import placed
from placedc.ir.downcast import downcast
from placedc.ir.functions import body_ops, functions
from placedc.ir.quantized import dequantize, format_attribute, format_from
from placedc.ir.rewrite import before, copy_op, drop_dead_ops, replace, users
from placedc.ir.stages import copy_stage
from placedc.ir.types import (
    dtype_of,
    entries_from,
    integer,
    integer_from,
    items_from,
    shape_of,
    string_from,
    tensor_type,
    to_attribute,
)
from placedc.layout import Sbp, Split
from placedc.passes.options import Options
from placedc.passes.prepare.choose_encodings import Product, as_product, choose_encodings, picks_rows
from placedc.plan.encoding import Encoding, Precision, scale_key
from placedc.sizes import span, static, static_shape


def narrow_weights(module: ir.Module, options: Options) -> None:
    if options.precision is None and not options.formats:
        return
    ops = [op for function in functions(module) for op in body_ops(function)]
    encodings = choose_encodings(ops, options)
    weights = [op for op in ops if isinstance(op, placed.ParameterOp) and op.key.value in encodings]
    narrow = {op: _Narrow(op, encodings[op.key.value]) for op in weights}
    for product in list(filter(None, map(as_product, ops))):
        if product.weight in narrow:
            narrow[product.weight].multiply(product)
    for weight in narrow.values():
        weight.widen_other_uses()
    for function in functions(module):
        drop_dead_ops(function)
    module.operation.attributes[ENCODINGS] = ir.DictAttr.get({key: _to_attribute(x) for key, x in encodings.items()})


def encodings_of(module: ir.Module) -> dict[str, Encoding]:
    if ENCODINGS not in module.operation.attributes:
        return {}
    return {key: _from_attribute(x) for key, x in entries_from(module.operation.attributes[ENCODINGS]).items()}


def _from_attribute(attribute: ir.Attribute) -> Encoding:
    precision, channel, dtype_name, *blocks = items_from(attribute)
    encoding = Encoding(cast(Precision, string_from(precision)), integer_from(channel), string_from(dtype_name))
    if not blocks:
        return encoding
    depth, format_ = blocks
    return encoding._replace(depth=integer_from(depth), format=format_from(downcast(format_, ir.DenseI64ArrayAttr)))


def _to_attribute(encoding: Encoding) -> ir.Attribute:
    precision, channel, dtype_name, depth, format_ = encoding
    blocks = [integer(depth), format_attribute(format_)] if format_ else []
    return ir.ArrayAttr.get([ir.StringAttr.get(precision), integer(channel), ir.StringAttr.get(dtype_name), *blocks])


class _Narrow:
    """The stored form of one parameter op."""

    def __init__(self, op: placed.ParameterOp, encoding: Encoding) -> None:
        self.op, self.encoding, self.channel, self.dtype = op, encoding, encoding.channel, dtype_of(op.result)
        self.scale, shape = None, static_shape(shape_of(op.result))
        with before(op):
            stored = copy_op(op, [], [tensor_type(encoding.stored_shape(shape), encoding.stored_dtype)])
            if sbp := asked_sbp(op):
                downcast(stored, placed.ParameterOp).sbp = to_attribute(self._in_words(sbp))
            self.stored = stored.result
            if encoding.has_channel_scales:
                self.scale = build.parameter(scale_key(op.key.value), [shape[self.channel]], dtypes.FLOAT32)

    def _in_words(self, axes: tuple[Sbp, ...]) -> tuple[Sbp, ...]:
        """A split of the blocks gives each rank whole ones. `refine-splits` sees to that if it is a plain S(d)."""
        format_, depth = self.encoding.format, self.encoding.depth
        splits = [sbp for sbp in axes if isinstance(sbp, Split) and sbp.dim == depth]
        if not format_ or (splits == [Split(depth)] and shape_of(self.op.result)[depth] != format_.block):
            return axes
        blocks = static(shape_of(self.op.result)[depth]) // format_.block

        def in_words(split: Split) -> Split:
            unit = math.lcm(static(split.unit), format_.block) // format_.block
            return Split(depth, math.gcd(static(split.outer), blocks // unit) or 1, unit * format_.words)

        return tuple(in_words(sbp) if isinstance(sbp, Split) and sbp in splits else sbp for sbp in axes)

    def _unscaled(self) -> ir.Value:
        """Each use has a `dequantize` of its own, so that the words are what moves if their layouts differ."""
        encoding = self.encoding
        return dequantize(self.stored, encoding.depth, encoding.format) if encoding.format else self.stored

    def multiply(self, product: Product) -> None:
        if self.scale is not None and product.channel != self.channel:
            return
        with before(product.op):
            rhs = ViewChain(self.op.result, product.views).applied_to(self._unscaled())
            # Sums of unscaled steps would overflow f16.
            dtype = dtypes.BFLOAT16 if dtype_of(rhs) == dtypes.BFLOAT16 else dtypes.FLOAT32
            result = build.matmul(build.cast(product.op.lhs, dtype), build.cast(rhs, dtype), product.op.groups)
            copy_stage(product.op, defining_op(result))
            replace(product.op, self._widened(result, self._scales_for(product), [len(shape_of(result)) - 1]))

    def _scales_for(self, product: Product) -> ir.Value | None:
        """The matmul may have only some of the channels, as one for the queries has of a fused weight."""
        if self.scale is None:
            return None
        rhs = product.op.rhs
        first = view_chain(rhs).position(any_position(rhs))[self.channel].constant
        return build.slice_(self.scale, 0, span(first, first + shape_of(rhs)[-1]))

    def widen_other_uses(self) -> None:
        for op, position in users(self.op.result):
            if isinstance(op, placed.GatherOp) and position == self.channel == 0 and picks_rows(op):
                with before(op):
                    rows = build.gather(self._unscaled(), list(op.indices))
                    scales = None if self.scale is None else build.gather(self.scale, list(op.indices))
                    for picked in filter(None, (rows, scales)):
                        copy_stage(op, defining_op(picked))
                    replace(op, self._widened(rows, scales, list(range(len(shape_of(op.indices[0]))))))
        with before(self.op):
            replace(self.op, self._widened(self._unscaled(), self.scale, [self.channel]))

    def _widened(self, x: ir.Value, scale: ir.Value | None, dims: list[int]) -> ir.Value:
        if scale is not None:
            x = build.elementwise("mul", build.cast(x, dtypes.FLOAT32), build.broadcast(scale, shape_of(x), dims))
        return build.cast(x, self.dtype)
