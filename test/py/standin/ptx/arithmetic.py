"""The instructions that compute in one thread, as the PTX manual defines them. Approximate ones are exact here."""

import operator
from functools import partial

import numpy as np

from standin.ptx.syntax import TYPES, Register
from standin.ptx.threads import handles, is_float

_CARRY = Register("carry", "", np.dtype("u1"))
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ORDERS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_PLAIN = {
    **_LOGIC,
    **{"not": operator.invert, "neg": operator.neg, "abs": np.abs, "copysign": lambda a, b: np.copysign(b, a)},
    **{"rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "tanh": np.tanh, "rem": np.fmod},
    **{"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "popc": np.bitwise_count},
}


def computes(*opcodes, **types):
    """For a function of the instruction and its sources."""

    def register(function):
        handles(*opcodes)(partial(_compute, function, **types))
        return function

    return register


def _compute(function, threads, instruction, counts=0, result=None):
    """The last `counts` sources are u32, whatever the instruction's type."""
    target, *sources = instruction.operands
    types = [instruction.type] * (len(sources) - counts) + ["u32"] * counts
    values = [_flushed(instruction, threads.read(x, type_), type_) for x, type_ in zip(sources, types, strict=True)]
    _finish(threads, instruction, target, function(instruction, *values), result or instruction.type)


def _flushed(instruction, value, type_):
    if "ftz" in instruction and type_ == "f32":
        return np.where(np.abs(value) < np.finfo(np.float32).tiny, value * 0, value)
    return value


def _finish(threads, instruction, target, value, type_):
    """Rounds a float as the instruction says."""
    if is_float(type_):
        if "sat" in instruction:
            value = np.nan_to_num(value).clip(0, 1)
        if "relu" in instruction:
            value = np.maximum(value, 0)
        value = _flushed(instruction, value, type_)
        if mode := instruction.one_of(("rz", "rm", "rp")):
            near = value.astype(TYPES[type_])
            is_past = {"rz": np.abs(near) > np.abs(value), "rm": near > value, "rp": near < value}[mode]
            back = np.array({"rz": 0, "rm": -np.inf, "rp": np.inf}[mode], near.dtype)
            value = np.where(is_past, np.nextafter(near, back), near)
    threads.write(target, value, type_)


def _width(value):
    return 8 * value.dtype.itemsize


def _unbounded(value):
    """As Python's integers, for the few results that need more than 64 bits."""
    return value.astype(object)


def _wrapped(value, dtype):
    return (value & 2**64 - 1).astype(np.uint64).astype(dtype)


for _opcode, _function in _PLAIN.items():
    computes(_opcode)(lambda instruction, *values, function=_function: function(*values))


@computes("fma")
def fused_multiply_add(instruction, a, b, c):
    if instruction.type != "f64":
        return a * b + c
    # Products of halves are exact, which libdevice's reductions of arguments count on.
    a_high, b_high = ((x.view(np.int64) & -(1 << 27)).view(np.float64).astype(np.longdouble) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    total = a_high * b_high + c + (a_high * b_low + a_low * b_high) + a_low * b_low
    return np.where(np.isfinite(total), total, a * b + c)


def _of_floats(instruction, a, b, *addend):
    if addend:
        return fused_multiply_add(instruction, a, b, *addend)
    return getattr(operator, instruction.opcode)(a, b)


@handles("add", "addc", "sub", "subc", "mul", "mad", "madc")
def multiply_add(threads, instruction):
    (target, *sources), type_, opcode = instruction.operands, instruction.type, instruction.opcode
    if is_float(type_):
        return _compute(_of_floats, threads, instruction)
    a, b = (threads.read(x, type_) for x in sources[:2])
    if "wide" in instruction:
        type_ = f"{type_[0]}{2 * _width(a)}"
    if opcode.startswith("m"):
        if "hi" in instruction and _width(a) == 64:
            a = _wrapped(_unbounded(a) * _unbounded(b) >> 64, a.dtype)
        elif "hi" in instruction:
            a = (a.astype(f"{a.dtype.kind}8") * b >> _width(a)).astype(a.dtype)
        else:
            a = a.astype(TYPES[type_]) * b
        b = threads.read(sources[2], type_) if sources[2:] else 0
    combine = operator.sub if opcode.startswith("sub") else operator.add
    carry = threads.read(_CARRY, "u8") if opcode.endswith("c") else 0
    if "cc" in instruction:
        x, y = (_unbounded(x) % 2 ** _width(x) for x in (a, b))
        threads.write(_CARRY, combine(x, y + np.asarray(carry, object)) >> _width(a) != 0, "u8")
    return threads.write(target, combine(combine(a, b), np.asarray(carry, a.dtype)), type_)


@computes("div")
def divide(instruction, a, b):
    return a / b if is_float(instruction.type) else (a - np.fmod(a, b)) // b


@computes("min", "max")
def extreme(instruction, a, b):
    if instruction.opcode == "min":
        return np.where(a == b, np.where(np.signbit(a), a, b), (np.minimum if "NaN" in instruction else np.fmin)(a, b))
    return np.where(a == b, np.where(np.signbit(a), b, a), (np.maximum if "NaN" in instruction else np.fmax)(a, b))


@computes("shl", "shr", counts=1)
def shift(instruction, value, count):
    """NumPy too lets a count of the whole width shift everything out."""
    count = np.minimum(count, _width(value)).astype(value.dtype)
    return value << count if instruction.opcode == "shl" else value >> count


@computes("shf")
def funnel_shift(instruction, low, high, count):
    both, count = high.astype(np.uint64) << 32 | low, np.minimum(count, 32) if "clamp" in instruction else count & 31
    return both << count >> 32 if "l" in instruction else both >> count


@computes("bfe", counts=2)
def extract_bits(instruction, value, start, length):
    start, length = ((x & 255).astype(np.int64) for x in (start, length))
    above = (_width(value) - start - length).clip(0, _width(value))
    field = value << above.astype(value.dtype) >> (above + start).clip(0, _width(value)).astype(value.dtype)
    return np.where(length > 0, field, 0)


@computes("bfi", counts=2)
def insert_bits(instruction, field, value, start, length):
    start, length = ((x & 255).astype(value.dtype) for x in (start, length))
    mask = ~(~np.zeros_like(value) << length) << start
    return value & ~mask | field << start & mask


@computes("clz", result="u32")
def count_leading_zeros(instruction, value):
    return [_width(value) - x.bit_length() for x in value.tolist()]


@computes("prmt")
def permute_bytes(instruction, low, high, choice):
    assert len(instruction.modifiers) == 1
    picks = choice[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(np.stack([low, high], 1).view(np.int8), picks & 7, 1)
    return np.where(picks & 8, chosen >> 7, chosen).view(np.uint32)


@computes("lop3")
def look_up_bits(instruction, a, b, c, table):
    terms = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) * (table >> n & 1) for n in range(8))
    return sum(terms)


@handles("selp")
def select(threads, instruction):
    (target, a, b, choice), type_ = instruction.operands, f"b{8 * TYPES[instruction.type].itemsize}"
    threads.write(target, np.where(threads.bits(choice, "pred"), threads.bits(a, type_), threads.bits(b, type_)), type_)


@computes("testp", result="pred")
def test_float(instruction, value):
    return {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}[instruction.modifiers[0]](value)


@handles("setp", "set")
def compare(threads, instruction):
    (target, *sources), type_, name = instruction.operands, instruction.type, instruction.modifiers[0]
    a, b = (_flushed(instruction, threads.read(x, type_), type_) for x in sources[:2])
    is_unordered = (a != a) | (b != b)
    if name in ("nan", "num"):
        holds = is_unordered == (name == "nan")
    else:
        holds = np.where(is_unordered, name.endswith("u"), _ORDERS[name[:2]](a, b))
    answers = list(holds.T) if holds.ndim == 2 else [holds, ~holds]
    if logic := instruction.one_of(_LOGIC):
        answers = [_LOGIC[logic](x, threads.bits(sources[2], "pred")) for x in answers]
    if instruction.opcode == "set":
        truth = 1 if is_float(instruction.types[0]) else -1
        threads.write(target, (answers[0] if holds.ndim == 1 else holds) * truth, instruction.types[0])
    else:
        for register, answer in zip(target if isinstance(target, list) else [target], answers, strict=False):
            threads.write(register, answer, "pred")


@handles("cvt")
def convert(threads, instruction):
    (target, *sources), (to, source_type) = instruction.operands, instruction.types
    value = np.stack([threads.read(x, source_type) for x in reversed(sources)], 1)
    value = _flushed(instruction, value, source_type)
    if mode := instruction.one_of(_TO_INTEGER):
        value = _TO_INTEGER[mode](value)
    if is_float(to):
        value = value.astype(np.longdouble) if source_type in ("s64", "u64") and to in ("f32", "f64") else value * 1.0
    elif is_float(source_type) or "sat" in instruction:
        limits, is_nan = np.iinfo(TYPES[to]), value != value
        value = np.nan_to_num(value.astype(np.longdouble)).clip(limits.min, limits.max).astype(TYPES[to])
        if "64" in to or source_type == "f64":  # the manual's result for a NaN
            value = np.where(is_nan, np.array(1 << _width(value) - 1, np.uint64).astype(value.dtype), value)
    _finish(threads, instruction, target, value, to)
