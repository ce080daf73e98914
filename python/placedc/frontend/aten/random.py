"""Random ops. Each turns the counter-based bits of `RandomStream` into its distribution."""

import math

import ml_dtypes

from placedc import dtypes
from placedc.dtypes import DType
from placedc.frontend.aten.reductions import first_extreme
from placedc.frontend.aten.sorting import insertion_points
from placedc.frontend.aten.table import Call, Unsupported, aten, lowers
from placedc.frontend.value import Operand, Value, apply, as_value, full, positions, where
from placedc.layout import Shape


def _uniform(call: Call, shape: Shape, dtype: DType) -> Value:
    """In [0, 1), with only as many bits as `dtype` holds, so that rounding to it never gives 1."""
    digits = ml_dtypes.finfo(dtype).nmant + 1
    return (call.random.bits(shape) & (2**digits - 1)).cast(dtypes.accumulator(dtype)) * 2.0**-digits


def _unit(call: Call) -> Value:
    return _uniform(call, call.shape, dtypes.FLOAT64 if call.dtype == dtypes.FLOAT64 else dtypes.FLOAT32)


def _exponential(call: Call, shape: Shape) -> Value:
    # Half a step keeps the logarithm away from both 0 and infinity.
    steps = (call.random.bits(shape) & (2**52 - 1)).cast(dtypes.FLOAT64)
    return -apply("log", (steps + 0.5) * 2.0**-52)


@lowers(aten.rand, aten.rand_like)
def rand(call: Call, *_: object) -> Value:
    return _uniform(call, call.shape, call.dtype)


@lowers(aten.uniform)
def uniform(call: Call, x: Value, low: float, high: float) -> Value:
    result = (rand(call) * (high - low) + low).cast(call.dtype)
    return where(result.eq(high), low, result)


@lowers(aten.randn, aten.randn_like)
def randn(call: Call, *_: object) -> Value:
    """The Box-Muller transform."""
    return apply("sqrt", apply("log", 1 - _unit(call)) * -2) * apply("cos", _unit(call) * math.tau)


@lowers(aten.normal)
def normal(call: Call, mean: Operand, deviation: Operand, size: object = None) -> Value:
    if isinstance(deviation, Value):
        call.check(deviation >= 0, "a standard deviation is negative")
    standard = randn(call)
    return standard * as_value(deviation, standard.dtype) + as_value(mean, standard.dtype)


@lowers(aten.normal_functional)
def normal_like(call: Call, x: Value, mean: float, deviation: float) -> Value:
    return normal(call, mean, deviation)


@lowers(aten.exponential)
def exponential(call: Call, x: Value, rate: float) -> Value:
    return _exponential(call, call.shape) / rate


@lowers(aten.geometric)
def geometric(call: Call, x: Value, probability: float) -> Value:
    return apply("ceil", _exponential(call, call.shape) / -math.log1p(-probability))


def _integers(call: Call, low: int, high: int) -> Value:
    if low >= high:
        raise Unsupported(f"the range from {low} to {high} is empty")
    if high - low >= 2**63:
        raise Unsupported("a range of 2**63 or more integers")
    return (call.random.bits(call.shape) & (2**63 - 1)) % (high - low) + low


@lowers(aten.randint.default, aten.randint.low)
def randint(call: Call, *arguments: int) -> Value:
    *limits, _ = arguments
    return _integers(call, *[0, *limits][-2:])


@lowers(aten.randint_like.default, aten.randint_like.low_dtype, getattr(aten.random, "from"), aten.random.to)
def randint_like(call: Call, x: Value, *limits: int) -> Value:
    if None in limits:
        raise Unsupported("a range without an end")
    return _integers(call, *[0, *limits][-2:])


@lowers(aten.randperm)
def randperm(call: Call, size: int) -> Value:
    return call.random.bits(call.shape).argsort()


@lowers(aten.bernoulli)
def bernoulli(call: Call, x: Value, probability: Operand | None = None) -> Value:
    unit = _unit(call)
    chance = as_value(x if probability is None else probability, unit.dtype)
    if not isinstance(probability, float):
        call.check((chance >= 0) & (chance <= 1), "a probability is outside [0, 1]")
    return unit < chance


def dropped_out(call: Call, x: Value, probability: float) -> tuple[Value, Value]:
    """The result of dropout, and which elements it kept."""
    x, kept = x.wide(), _uniform(call, x.shape, dtypes.FLOAT32) >= probability
    return x * (kept.cast(x.dtype) * (1 / (1 - probability) if probability < 1 else 0)), kept


@lowers(aten.native_dropout)
def dropout(call: Call, x: Value, probability: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, full(x.shape, True, dtypes.BOOL)
    return dropped_out(call, x, probability)


@lowers(aten.multinomial)
def multinomial(call: Call, weights: Value, samples: int, replacement: bool) -> Value:
    weights = weights.cast(dtypes.FLOAT64)
    call.check((weights >= 0) & (weights < math.inf), "a probability is negative, infinite or NaN")
    largest = weights.reduce("max", [-1])
    call.check(largest > 0, "the probabilities sum to 0")
    if replacement and samples > 1:
        # Each class has a stretch of a line, as long as its weight, and a sample is a point on that line.
        ends = (weights / largest.spread(weights, [-1])).scan("sum")
        points = _uniform(call, call.shape, dtypes.FLOAT64) * ends.slice(-1, -1, None)
        return insertion_points(ends, points, right=True)
    # Each class arrives after an exponential time with its weight as the rate; the samples are the first to arrive.
    times = _exponential(call, weights.shape) / weights
    if samples == 1:
        return first_extreme("min", times, [-1], positions(times.shape, -1))[1]
    return times.argsort().slice(-1, 0, samples)
