"""Emits an attention's mask, and the range of keys that it can leave open."""

import math
from typing import NamedTuple

from mlir import ir

from placedc import dtypes
from placedc.codegen import elements
from placedc.codegen.emitter import Emitter
from placedc.codegen.register import Register, long
from placedc.ir.build import constant_value
from placedc.ir.dialect import placed
from placedc.ir.index import Index, Position
from placedc.ir.masks import BAND, Masked, MaskStep, evaluate_mask
from placedc.ir.types import dtype_of, shape_of


class KeyRange(NamedTuple):
    start: Register
    stop: Register


def widened(span: KeyRange, is_needed: Register, first: Register, count: int) -> KeyRange:
    """To take in `count` keys from `first` on, if they are needed. They come after all that it has."""
    return KeyRange(is_needed.select(span.start.at_most(first), span.start), is_needed.select(first + count, span.stop))


def bias_at(emitter: Emitter, op: Masked, position: Position) -> Register:
    """What is added to the score at (batch, head, query, key): minus infinity where the query may not look."""
    dtype = dtypes.accumulator(dtype_of(op.query))
    if not len(op.terms):
        return elements.number(0, dtype)

    def apply(step: MaskStep, operands: list[Register]) -> Register:
        if isinstance(step, placed.ConstantOp):
            return elements.number(constant_value(step), dtype_of(step.result))
        return emitter.apply(step.fn.value, operands, dtype_of(step.operands[-1]), dtype_of(step.result))

    mask = evaluate_mask(op, [_broadcast_at(emitter, term, position) for term in op.terms], apply)
    if mask.is_float:
        return mask.resize(elements.register_type(dtype))
    return mask.select(elements.number(0, dtype), -math.inf)


def is_open(bias: Register) -> Register:
    return bias.compare("ne", -math.inf)


def masked_score(dot: Register, bias: Register) -> Register:
    """Adding alone would let a NaN through the mask."""
    return is_open(bias).select(dot + bias, bias)


def key_range(emitter: Emitter, op: Masked, batch: Index, head: Index, query: Index) -> KeyRange:
    """Outside it, all keys are masked for the whole band of queries that `query` is in."""
    if op.key_ranges is None:
        return KeyRange(long(0), emitter.nest.compute(shape_of(op.key)[1]))
    start, stop = (_broadcast_at(emitter, op.key_ranges, (batch, head, query // BAND, Index(end))) for end in (0, 1))
    return KeyRange(start, stop)


def unmasked_range(emitter: Emitter, op: Masked, batch: Index, head: Index, query: Index) -> KeyRange:
    """Inside it, the mask changes no score of the band of queries that `query` is in."""
    if op.key_ranges is None or shape_of(op.key_ranges)[3] < 4:
        return KeyRange(long(0), emitter.nest.compute(0 if len(op.terms) else shape_of(op.key)[1]))
    start, stop = (_broadcast_at(emitter, op.key_ranges, (batch, head, query // BAND, Index(end))) for end in (2, 3))
    return KeyRange(start, stop)


def _broadcast_at(emitter: Emitter, value: ir.Value, position: Position) -> Register:
    pairs = zip(position, shape_of(value), strict=True)
    return emitter.at(value, tuple(Index() if size == 1 else index for index, size in pairs))
