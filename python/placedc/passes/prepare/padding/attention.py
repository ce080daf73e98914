"""Attention over packed tokens: one long sequence, in which each token sees only those of its own row."""

from collections.abc import Sequence

from mlir import ir

from placedc import dtypes
from placedc.ir import build
from placedc.ir.dialect import placed
from placedc.ir.masks import Masked, evaluate_mask, mask_shape
from placedc.ir.rewrite import copy_op
from placedc.ir.types import dtype_of, shape_of, tensor_type
from placedc.passes.prepare.padding.tokens import Tokens


def suits_packing(op: Masked) -> bool:
    """A term for each pair of a query and a key would grow with the square of all the tokens."""
    return all(1 in shape_of(term)[2:] for term in op.terms)


def packed_attention(op: Masked, tensors: Sequence[ir.Value], tokens: Tokens) -> ir.Value:
    """Of the op's own tensors, packed."""
    packing, (batch, _, length, _) = tokens.packing, mask_shape(op)

    def packed(term: ir.Value) -> ir.Value:
        dim = 2 if shape_of(term)[2] != 1 else 3
        if shape_of(term)[0] == shape_of(term)[dim] == 1:
            return term
        whole = build.expand(term, build.resized(build.resized(shape_of(term), 0, batch), dim, length))
        return as_row(Tokens.at(packing, 0, dim).pack(whole), dim)

    def as_row(x: ir.Value, dim: int) -> ir.Value:
        return build.reshape(x, build.resized((1, shape_of(x)[1], 1, 1), dim, packing.count))

    rows = [as_row(build.reshape(packing.coordinates[0], (1, 1, packing.count)), dim) for dim in (2, 3)]
    terms = [*map(packed, op.terms), *rows]
    tensors = [build.reshape(x, (1, packing.count, *shape_of(x)[2:])) for x in tensors]
    query, key, value = tensors[-3:]
    new: Masked
    if isinstance(op, placed.AttentionGradientOp):
        new = build.attention_gradient(op.of.value, tensors[0], query, key, value, terms, op.scale.value)
    else:
        new = build.attention(query, key, value, terms, op.scale.value)
    block = ir.Block.create_at_start(new.mask, [tensor_type((), dtype_of(term)) for term in terms])
    with ir.InsertionPoint(block):
        *elements, query_row, key_row = block.arguments
        mask = evaluate_mask(op, list[ir.Value](elements), lambda step, operands: copy_op(step, operands).result)
        closed = build.constant(0 if dtype_of(mask) == dtypes.BOOL else float("-inf"), dtype_of(mask))
        placed.YieldOp([build.elementwise("select", build.elementwise("eq", query_row, key_row), mask, closed)])
    return build.reshape(new.result, tokens.packed_shape(shape_of(op.result)))
