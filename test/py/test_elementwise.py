"""Every scalar function on every dtype that has it, through compiled code, at the edges of the type."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import placedc as pc
from placed_models import Model

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
INF, NAN = float("inf"), float("nan")

_MATH = "exp expm1 log log1p sqrt erf erfc tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh"
APPROXIMATE = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in _MATH.split()},
    "pow": torch.pow,
    "atan2": torch.atan2,
}
ANY_TYPE = {
    **{name: getattr(torch, name) for name in ("add", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    "max": torch.maximum,
    "min": torch.minimum,
    "select": lambda a, b: torch.where(a > b, b, a),
}
NUMBERS = {"sub": torch.sub, "neg": lambda a, b: -a, "abs": lambda a, b: a.abs()}
ON_FLOATS = {
    **{name: lambda a, b, name=name: getattr(torch, name)(a) for name in ("floor", "ceil", "round", "trunc")},
    "div": torch.div,
    "rem": torch.fmod,
}
BITS = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}
ON_INTEGERS = {
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    # PyTorch raises on a divisor of 0, and traps on the least integer over -1.
    "div": lambda a, b: a.div(torch.where((b == 0) | (b == -1), 3, b), rounding_mode="trunc"),
    "rem": lambda a, b: a.fmod(torch.where((b == 0) | (b == -1), 3, b)),
}


def edges(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True, True])
    if dtype.is_floating_point:
        largest, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny
        sizes = [0.0, least, 1e-3, 0.5, 1.0, 1.5, 2.5, 3.0, 10.3, 200.0, largest, INF]
        return torch.tensor([*sizes, *(-size for size in sizes), NAN], dtype=dtype)
    limits = torch.iinfo(dtype)
    small = [0, 1, 2, 7, limits.bits - 1, limits.bits, 100, -1, -2, -7]
    return torch.tensor([limits.min, limits.max, limits.max - 1, *(n for n in small if n >= limits.min)], dtype=dtype)


def compiled(functions, device, *inputs):
    model = Model(lambda _, *x: {name: fn(*x) for name, fn in functions.items()})
    with pc.load(pc.compile(model, inputs, placement=f"{device}:0")) as run:
        return run(*inputs)


def assert_same(got, expected, name, rtol=0.0, atol=0.0):
    torch.testing.assert_close(got, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{name}: {text}")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_on_every_pair_of_edge_values(device, dtype):
    a, b = torch.cartesian_prod(edges(dtype), edges(dtype)).T.contiguous()
    extra = {**NUMBERS, **ON_FLOATS, **APPROXIMATE} if dtype in FLOATS else {**NUMBERS, **BITS, **ON_INTEGERS}
    functions = {**ANY_TYPE, **(BITS if dtype == torch.bool else extra)}
    for name, got in compiled(functions, device, a, b).items():
        if dtype not in FLOATS:
            assert_same(got, functions[name](a, b), name)
            continue
        # NumPy's is C's. PyTorch's own gives NaN where the quotient overflows.
        with np.errstate(invalid="ignore"):
            exact = torch.from_numpy(np.fmod(a.double().numpy(), b.double().numpy()))
        expected = (exact if name == "rem" else functions[name](a.double(), b.double())).to(got.dtype)
        limits, is_approximate = torch.finfo(dtype), name in APPROXIMATE
        ulps = is_approximate * (8 if dtype.itemsize > 2 else 1)
        assert_same(got, expected, name, ulps * limits.eps, is_approximate * 2 * limits.tiny)
        if name in ("neg", "abs", "mul", "floor", "ceil", "round", "trunc"):
            assert got.signbit()[got == 0].equal(expected.signbit()[got == 0]), name


def test_every_cast(device):
    """A float that an integer type cannot hold has no defined result."""

    def cast(x, target):
        return (x.nan_to_num(0).clamp(0 if target == torch.uint8 else -100, 100) if is_lossy(x, target) else x).to(
            target
        )

    def is_lossy(x, target):
        return x.is_floating_point() and target in INTEGERS

    inputs = [edges(dtype) for dtype in DTYPES]
    functions = {
        f"{DTYPES[n]} to {target}": lambda *x, n=n, target=target: cast(x[n], target)
        for n, target in itertools.product(range(len(DTYPES)), DTYPES)
    }
    for name, got in compiled(functions, device, *inputs).items():
        assert_same(got, functions[name](*inputs), name)


def test_rounding_to_16_bits_and_bitcasts(device):
    """Every upper half of an f32, with lower halves at and around the ties of bf16 and f16."""
    bits = (torch.arange(2**16)[:, None] << 16 | torch.tensor([0, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001])).int()
    functions = {
        "bf16": lambda x: x.view(torch.float32).bfloat16(),
        "f16": lambda x: x.view(torch.float32).half(),
        "and back": lambda x: x.view(torch.float32).view(torch.int32),
    }
    for name, got in compiled(functions, device, bits).items():
        assert_same(got, functions[name](bits), name)


def test_exp_erf_and_tanh_are_accurate_everywhere(device):
    """A million values, evenly spread over the bits of an f32."""
    x = torch.arange(0, 2**32, 4099).int().view(torch.float32)
    functions = {"exp": torch.exp, "erf": torch.erf, "tanh": torch.tanh}
    results = compiled(functions, device, x)
    for name, got in results.items():
        assert_same(got, functions[name](x.double()).float(), name, rtol=1e-6, atol=2e-38)
    assert all(results[name][x.abs() > 10].abs().eq(1).all() for name in ("erf", "tanh"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_reduced_moved_and_indexed_over_ranks(device, dtype):
    def forward(_, x, i):
        moved = pc.to_global(x, sbp="S1")
        return x.sum(0, dtype=dtype), x.amax(0), x.amin(), x[i], moved.index_put([i[:1]], x[:1]), *x.sort(stable=True)

    inputs = (torch.arange(95).reshape(5, 19) * 7 % 11 - 3).to(dtype), torch.tensor([4, 0, 2])
    with pc.load(pc.compile(Model(forward), inputs, placement=f"{device}:0,1", sbp={"x_0": "S0"})) as run:
        assert_same(run(*inputs), forward(None, *inputs), str(dtype))


def test_no_function_of_the_dialect_is_left_out():
    definitions = (Path(__file__).parents[2] / "dialects/placed/ComputeOps.td").read_text()
    lists = re.findall(r'= Placed_Functions<"\w+", \[(.*?)\]>', definitions, re.DOTALL)
    tested = {*APPROXIMATE, *ANY_TYPE, *NUMBERS, *ON_FLOATS, *BITS, *ON_INTEGERS, "cast", "bitcast"}
    # Only the random ops give `random`, and they have tests of their own.
    assert {"select", *re.findall(r"\w+", " ".join(lists))} - tested == {"random"}
