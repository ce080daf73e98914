"""Rounds weights to codes. Each scale is the one, of a few, that leaves the least squared error."""

from collections.abc import Iterable, Iterator

import numpy as np

from placedc.plan.block_format import BlockFormat, FieldName

Numbers = dict[FieldName, np.ndarray]

# Where a run's largest weight may go, in steps past the lowest code. Beyond 0 it is clipped, for the sake of the rest.
_REACHES = (0, -0.5, 0.5, -1)
# How far from a whole number of steps a weight that was rounded before may be, and further if it was then held in bf16.
_OFF_GRID, _BF16_ERROR = 1e-3, 2**-8


def can_round(format_: BlockFormat) -> bool:
    """The others come only from files."""
    return not format_.has_minimums and format_.fits_byte == bool(format_.group)


def largest_weight(format_: BlockFormat) -> float:
    """That can be rounded without overflowing an f16 scale."""
    return float(np.finfo(np.float16).max) * (format_.zero - 1) if format_.run else np.inf


def round_channels(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows as int8, and a scale for each. With so many steps, clipping the largest weight would gain nothing."""
    scales = np.abs(weights).max(1, keepdims=True, initial=0) / np.float32(127)
    return np.rint(weights / _divisor(scales)).clip(-127, 127).astype(np.int8), scales[:, 0]


def round_blocks(weights: np.ndarray, format_: BlockFormat) -> tuple[Numbers, np.ndarray | None]:
    """The fields of rows of f32, and each row's scale if the format has none of its own."""
    span = format_.group or format_.run
    if not span:
        steps, scales = round_channels(weights)
        return {"codes": steps.view(np.uint8) ^ np.uint8(format_.zero)}, scales
    # With a group in each column, NumPy's inner loops are long.
    groups = np.ascontiguousarray(weights.reshape(-1, span).T)
    peaks = _peaks(groups, 0)
    if not format_.group:
        candidates = ((peaks / -(format_.zero + reach)).astype(np.float16) for reach in _REACHES)
        scales = _best(groups, candidates, format_.zero)
        return {"codes": _codes(groups, scales, format_.zero, weights.shape), "scales": scales}, None
    # A run's largest weight takes the lowest code and the highest sub-scale, so rounding again finds the same scale.
    runs = peaks.reshape(-1, (format_.run or weights.shape[1]) // span)
    tops = _peaks(runs, 1)
    scales = (tops / -128).astype(np.float16 if format_.run else np.float32)
    units = _divisor(scales).repeat(runs.shape[1])
    groups /= units
    subscales = _best(groups, _subscales(peaks / units, format_.zero), format_.zero)
    # Weights that were rounded before, as a checkpoint's are, must stay as they are. For them every sub-scale is tried.
    most, firsts = 128 // format_.zero, groups[:, :: runs.shape[1]]
    is_on_grid = np.abs(firsts - np.rint(firsts)) < _OFF_GRID + np.abs(firsts) * _BF16_ERROR
    if (again := is_on_grid.all(0).repeat(runs.shape[1])).any():
        every = (np.full(again.sum(), subscale, np.float32) for subscale in range(1 - most, most + 1) if subscale)
        subscales[again] = _best(np.compress(again, groups, 1), every, format_.zero)
    subscales[peaks == tops.repeat(runs.shape[1])] = most
    numbers: Numbers = {"codes": _codes(groups, subscales, format_.zero, weights.shape), "subscales": subscales}
    return (numbers | {"scales": scales}, None) if format_.run else (numbers, scales)


def _subscales(peaks: np.ndarray, zero: int) -> Iterator[np.ndarray]:
    """Those that put a group's largest weight near the lowest code, or near the highest."""
    most = 128 // zero
    for code, offsets in ((-zero, (0, 1, -1)), (zero - 1, (0, 1))):
        exact = peaks / code
        for offset in offsets:
            yield np.copysign(np.maximum(np.rint(np.abs(exact)) + offset, 1), exact).clip(1 - most, most)


def _best(groups: np.ndarray, candidates: Iterable[np.ndarray], zero: int) -> np.ndarray:
    scales, errors = [], []
    exact, rounded = np.empty_like(groups), np.empty_like(groups)
    for scale in candidates:
        np.multiply(groups, 1 / _divisor(scale), out=exact)
        exact -= np.rint(exact, out=rounded).clip(-zero, zero - 1, out=rounded)
        scales.append(scale)
        errors.append(np.einsum("ij,ij->j", exact, exact) * np.square(_divisor(scale)))
    return np.choose(np.argmin(errors, 0), scales)


def _codes(groups: np.ndarray, scales: np.ndarray, zero: int, shape: tuple[int, ...]) -> np.ndarray:
    codes = np.rint(groups / _divisor(scales)).clip(-zero, zero - 1) + zero
    return codes.astype(np.uint8).T.reshape(shape)


def _peaks(x: np.ndarray, axis: int) -> np.ndarray:
    """The elements that are furthest from zero."""
    low, high = x.min(axis), x.max(axis)
    return np.where(high > -low, high, low)


def _divisor(scales: np.ndarray) -> np.ndarray:
    return np.where(scales == 0, 1, scales).astype(np.float32)
