"""Turns each of GGUF's types of block into a `BlockFormat` that holds the same numbers. Nothing is rounded."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from placedc.plan.block_format import BlockFormat, FieldName

Numbers = dict[FieldName, np.ndarray]  # each [blocks, numbers of that kind in a block]


class _Kind(NamedTuple):
    format: BlockFormat
    parse: Callable[[np.ndarray], Numbers]  # of [blocks, bytes]


def format_of(kind: GGMLQuantizationType, depth: int) -> BlockFormat:
    """A lone f16 scale would be padded to a word, so two such blocks become one where the rows allow it."""
    format_ = KINDS[kind].format
    return format_._replace(block=64) if format_.block == 32 and depth % 64 == 0 else format_


def to_words(kind: GGMLQuantizationType, rows: np.ndarray) -> np.ndarray:
    """Of a tensor's [rows, bytes]."""
    weights, size = GGML_QUANT_SIZES[kind]
    numbers = KINDS[kind].parse(rows.reshape(-1, size))
    format_ = format_of(kind, rows.shape[1] // size * weights)
    return format_.pack({name: x.reshape(len(rows), -1) for name, x in numbers.items()})


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view("<f2")


def _planes(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds that many codes in its lowest bits, the next ones in the bits above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(packed), -1)


def _q8_0(blocks: np.ndarray) -> Numbers:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:] ^ 0x80}


def _short_block(blocks: np.ndarray, bits: int, has_offset: bool) -> Numbers:
    """Q4_0, Q4_1, Q5_0 and Q5_1: a scale, an offset that is added, 32 fifth bits, and 32 nibbles."""
    numbers: Numbers = {"scales": _half(blocks, 0), "codes": _planes(blocks[:, -16:], 4, 16)}
    if bits == 5:
        numbers["codes"] |= _planes(blocks[:, -20:-16], 1, 1) << 4
    if has_offset:
        numbers["minimum_scales"] = -_half(blocks, 2)
    return numbers


def _long_block(blocks: np.ndarray, bits: int) -> Numbers:
    """Q4_K and Q5_K: two scales, 12 bytes of sub-scales and minimums, 256 fifth bits, and 256 nibbles."""
    codes = _planes(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4
    subscales, minimums = quants.Q4_K.get_scale_min(blocks[:, 4:16])
    scales: Numbers = {"scales": _half(blocks, 0), "minimum_scales": _half(blocks, 2)}
    return scales | {"subscales": subscales, "minimums": minimums, "codes": codes}


def _q6_k(blocks: np.ndarray) -> Numbers:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return {"scales": _half(blocks, 208), "subscales": blocks[:, 192:208].view(np.int8), "codes": codes}


def _short_kind(bits: int, has_offset: bool) -> _Kind:
    format_ = BlockFormat(bits, 32, 32, has_minimums=has_offset)
    return _Kind(format_, functools.partial(_short_block, bits=bits, has_offset=has_offset))


def _long_kind(bits: int) -> _Kind:
    return _Kind(BlockFormat(bits, 256, 256, 32, True), functools.partial(_long_block, bits=bits))


# llama-quantize mixes Q4_1, Q5_0 and Q5_1 into files that are named after the others.
KINDS = {
    GGMLQuantizationType.Q8_0: _Kind(BlockFormat(8, 32, 32), _q8_0),
    GGMLQuantizationType.Q4_0: _short_kind(4, has_offset=False),
    GGMLQuantizationType.Q4_1: _short_kind(4, has_offset=True),
    GGMLQuantizationType.Q5_0: _short_kind(5, has_offset=False),
    GGMLQuantizationType.Q5_1: _short_kind(5, has_offset=True),
    GGMLQuantizationType.Q4_K: _long_kind(4),
    GGMLQuantizationType.Q5_K: _long_kind(5),
    GGMLQuantizationType.Q6_K: _Kind(BlockFormat(6, 256, 256, 16), _q6_k),
}
