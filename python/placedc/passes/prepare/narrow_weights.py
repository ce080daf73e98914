"""Store the weights of matmuls as bf16 or int8, if the user asked for that precision.

Before:  matmul %x, (parameter "w" : f32)
After:   cast (matmul (cast %x), (parameter "w" : bf16))                                   for bf16
         mul (matmul %x, (cast (parameter "w" : i8))), (broadcast (parameter "w:scale"))   for int8

Everything else is computed in the model's own types. A lookup in such a weight widens only the rows that it picks.
"""

from typing import NamedTuple, cast

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.access import is_static_view, view
from placedc.ir.attributes import ENCODINGS
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, functions
from placedc.ir.index import Index, Position, Variable
from placedc.ir.rewrite import before, copy_op, drop_dead_ops, replace, users
from placedc.ir.stages import copy_stage
from placedc.ir.types import (
    dtype_of,
    entries_from,
    integer,
    integer_from,
    items_from,
    shape_of,
    size_of,
    string_from,
    tensor_type,
)
from placedc.passes.options import Options
from placedc.plan.encoding import Encoding, Precision, scale_key, stored_dtype


class Product(NamedTuple):
    """A matmul by a weight."""

    op: placed.MatmulOp
    weight: placed.ParameterOp
    views: list[ir.OpView]  # from the weight to the matmul
    channel: int  # the weight's dimension that gives the columns


def narrow_weights(module: ir.Module, options: Options) -> None:
    if options.precision is None:
        return
    ops = [op for function in functions(module) for op in body_ops(function)]
    candidates = (_as_product(op) for op in ops if isinstance(op, placed.MatmulOp))
    products = [x for x in candidates if x and _is_wider(dtype_of(x.weight.result), options.precision)]
    encodings: dict[str, Encoding] = {}
    for product in products:
        encoding = Encoding(options.precision, product.channel, dtype_of(product.weight.result).name)
        encodings.setdefault(product.weight.key.value, encoding)
    weights = [op for op in ops if isinstance(op, placed.ParameterOp) and op.key.value in encodings]
    narrow = {op: _Narrow(op, encodings[op.key.value]) for op in weights}
    for product in products:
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
    precision, channel, dtype_name = items_from(attribute)
    return Encoding(cast(Precision, string_from(precision)), integer_from(channel), string_from(dtype_name))


def _to_attribute(encoding: Encoding) -> ir.Attribute:
    precision, channel, dtype_name = encoding
    return ir.ArrayAttr.get([ir.StringAttr.get(precision), integer(channel), ir.StringAttr.get(dtype_name)])


def _is_wider(dtype: dtypes.DType, precision: Precision) -> bool:
    return dtypes.is_float(dtype) and dtype.itemsize > stored_dtype(precision).itemsize


def _picks_rows(op: placed.GatherOp) -> bool:
    return op.batch.value == 0 and len(op.indices) == 1


def _as_product(op: placed.MatmulOp) -> Product | None:
    if not size_of(op.rhs):
        return None
    position: Position = tuple(Index.of(Variable(size)) for size in shape_of(op.rhs))
    source, views, column = producer(op.rhs), list[ir.OpView](), position[-1]
    while is_static_view(source):
        position = view[source](source, position)
        views.insert(0, source)
        source = producer(source.input)
    if not isinstance(source, placed.ParameterOp):
        return None
    pairs = list(zip(position, shape_of(source.result), strict=True))
    channel = column, shape_of(op.rhs)[-1]
    return Product(op, source, views, pairs.index(channel)) if channel in pairs else None


class _Narrow:
    """The stored form of one parameter op."""

    def __init__(self, op: placed.ParameterOp, encoding: Encoding) -> None:
        self.op, self.channel, self.dtype = op, encoding.channel, dtype_of(op.result)
        self.scale = None
        with before(op):
            self.stored = copy_op(op, [], [tensor_type(shape_of(op.result), encoding.stored_dtype)]).result
            if encoding.precision == "int8":
                self.scale = build.parameter(
                    scale_key(op.key.value), [shape_of(op.result)[self.channel]], dtypes.FLOAT32
                )

    def multiply(self, product: Product) -> None:
        if self.scale is not None and product.channel != self.channel:
            return
        with before(product.op):
            rhs = self.stored
            for op in product.views:
                rhs = copy_op(op, [rhs], [tensor_type(shape_of(op.result), dtype_of(rhs))]).result
            # Sums of unscaled int8 steps would overflow f16.
            dtype = dtypes.BFLOAT16 if self.scale is None else dtypes.FLOAT32
            result = build.matmul(build.cast(product.op.lhs, dtype), build.cast(rhs, dtype))
            copy_stage(product.op, defining_op(result))
            replace(product.op, self._widened(result, self.scale, [len(shape_of(result)) - 1]))

    def widen_other_uses(self) -> None:
        for op, position in users(self.op.result):
            if isinstance(op, placed.GatherOp) and position == self.channel == 0 and _picks_rows(op):
                with before(op):
                    rows = build.gather(self.stored, list(op.indices))
                    scales = None if self.scale is None else build.gather(self.scale, list(op.indices))
                    for picked in filter(None, (rows, scales)):
                        copy_stage(op, defining_op(picked))
                    replace(op, self._widened(rows, scales, list(range(len(shape_of(op.indices[0]))))))
        with before(self.op):
            replace(self.op, self._widened(self.stored, self.scale, [self.channel]))

    def _widened(self, x: ir.Value, scale: ir.Value | None, dims: list[int]) -> ir.Value:
        if scale is not None:
            x = build.elementwise("mul", build.cast(x, dtypes.FLOAT32), build.broadcast(scale, shape_of(x), dims))
        return build.cast(x, self.dtype)
