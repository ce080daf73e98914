"""Which weights a precision narrows, and to what."""

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.ir.access import StaticView, any_position, view_chain
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.quantized import follow
from placedc.ir.types import dtype_of, shape_of, size_of
from placedc.passes.options import Options
from placedc.plan.block_format import BlockFormat
from placedc.plan.encoding import Encoding, NarrowForm, Precision
from placedc.sizes import Size, divides, surely_less

# The longer block that divides a weight's depth is used. Activations get a scale for as many elements.
BLOCKS = (64, 32)


class Product(NamedTuple):
    """A matmul by a weight."""

    op: placed.MatmulOp
    weight: placed.ParameterOp
    views: list[StaticView]  # from the weight to the matmul
    channel: int  # the weight's dimension that gives the columns

    def has_blocks_along(self, dim: int, block: int) -> bool:
        """Whether blocks along this dimension of the weight are whole, and along the matmul's depth."""
        dims = follow(self.views, dim, block) if divides(block, shape_of(self.weight.result)[dim]) else None
        return dims is not None and dims[-1] == len(shape_of(self.op.rhs)) - 2

    @property
    def is_of_stack(self) -> bool:
        """Whether the weight is several matrices, such as experts, which should not share a channel's scale."""
        shape = shape_of(self.weight.result)
        return len(shape) > 2 and size_of(self.weight.result) != shape[self.channel] * shape_of(self.op.rhs)[-2]


def as_product(op: ir.OpView) -> Product | None:
    if not isinstance(op, placed.MatmulOp) or not size_of(op.rhs):
        return None
    chain, position = view_chain(op.rhs), any_position(op.rhs)
    weight = producer(chain.source)
    if not isinstance(weight, placed.ParameterOp) or not dtypes.is_float(dtype_of(weight.result)):
        return None
    # A slice of the channels has their scales' slice.
    column, moved = position[-1], chain.position(position)
    channels = [dim for dim, index in enumerate(moved) if index.terms == column.terms]
    return Product(op, weight, chain.views, channels[0]) if channels else None


def picks_rows(op: ir.OpView) -> bool:
    return isinstance(op, placed.GatherOp) and op.batch.value == 0 and len(op.indices) == 1


def choose_encodings(ops: Sequence[ir.OpView], options: Options) -> dict[str, Encoding]:
    """A precision may narrow a weight that comes in 16 bits, but blocks stay as they are."""
    given = {
        op.key.value: _as_given(op, options.formats[op.key.value])
        for op in ops
        if isinstance(op, placed.ParameterOp) and op.key.value in options.formats
    }
    chosen = _for_precision(ops, options.precision) if options.precision else {}
    return given | chosen | {key: encoding for key, encoding in given.items() if encoding.format}


def _for_precision(ops: Sequence[ir.OpView], precision: Precision) -> dict[str, Encoding]:
    encodings: dict[str, Encoding] = {}
    products = list(filter(None, map(as_product, ops)))
    tables = _tables(ops) if precision in ("w8a8", "int4") else {}
    heads, routers = _heads(ops, products), set() if precision == "bf16" else _routers(ops)
    for product in (x for x in products if x.op.result not in routers):
        key = product.weight.key.value
        if encoding := _for_product(product, precision, key in heads or key in tables):
            encodings.setdefault(key, encoding)
    for key, table in tables.items():
        if block := next((block for block in BLOCKS if divides(block, shape_of(table)[1])), None):
            # No matmul reads it, so further scales are free. Positions and the like are too few to need 4 bits.
            is_narrow = precision == "int4" and _is_vocabulary(*shape_of(table))
            format_ = _format(precision, block, is_head=False) if is_narrow else BlockFormat(8, block, run=32)
            encodings.setdefault(key, Encoding(precision, 0, dtype_of(table).name, 1, format_))
    return encodings


def _as_given(op: placed.ParameterOp, format_: NarrowForm) -> Encoding:
    rank = len(shape_of(op.result))
    if isinstance(format_, str):
        return Encoding(format_, rank - 2, dtype_of(op.result).name)
    return Encoding("w8a8" if format_.bits == 8 else "int4", rank - 2, dtype_of(op.result).name, rank - 1, format_)


def _for_product(product: Product, precision: Precision, is_head: bool) -> Encoding | None:
    dtype, rank = dtype_of(product.weight.result), len(shape_of(product.weight.result))
    if precision == "bf16":
        return Encoding(precision, product.channel, dtype.name) if dtype.itemsize > 2 else None
    for block in BLOCKS if precision != "int8" else ():
        for dim in range(rank):
            if product.has_blocks_along(dim, block):
                format_ = _format(precision, block, is_head)
                if product.is_of_stack and not format_.run:
                    format_ = format_._replace(run=block, group=32 if format_.group else 0)
                return Encoding(precision, product.channel, dtype.name, dim, format_)
    return Encoding("int8", product.channel, dtype.name)


def _format(precision: Precision, block: int, is_head: bool) -> BlockFormat:
    """On SmolLM2-135M, 4 bits give a KL divergence of 0.195, or 0.24 in groups of 32. A head of 6 bits adds 0.003."""
    if precision == "w8a8":
        return BlockFormat(8, block)
    return BlockFormat(6, block, run=32) if is_head else BlockFormat(4, block, group=16, fits_byte=True)


def _routers(ops: Sequence[ir.OpView]) -> set[ir.Value]:
    """Values that pick experts. Their weights are few, and a small error gives a token another expert."""
    picking: set[ir.Value] = set()
    for op in reversed(ops):
        if isinstance(op, placed.MatmulOp):
            picking.update(filter(None, [op.groups]))
        elif not picking.isdisjoint(op.results):
            picking.update(op.operands)
    return picking


def _tables(ops: Sequence[ir.OpView]) -> dict[str, ir.Value]:
    """Embeddings. Other tables that are looked up, such as a rotary embedding's sines, are not called `weight`."""
    looked_up = (producer(op.operands[0]) for op in ops if picks_rows(op))
    return {
        op.key.value: op.result
        for op in looked_up
        if isinstance(op, placed.ParameterOp) and op.key.value.rpartition(".")[2] == "weight"
        if len(shape_of(op.result)) == 2 and size_of(op.result) and dtypes.is_float(dtype_of(op.result))
    }


def _heads(ops: Sequence[ir.OpView], products: Sequence[Product]) -> set[str]:
    """The weights that give logits. No later matmul evens their errors out."""
    feeding: set[ir.Value] = set()
    for op in reversed(ops):
        if isinstance(op, placed.MatmulOp) or not feeding.isdisjoint(op.results):
            feeding.update(op.operands)
    last = ((x.weight.key.value, shape_of(x.op.rhs)) for x in products if x.op.result not in feeding)
    return {key for key, (*_, depth, columns) in last if _is_vocabulary(columns, depth)}


def _is_vocabulary(words: Size, width: Size) -> bool:
    return surely_less(2 * width, words)
