"""Lowerings against eager PyTorch, where OpInfo's float32 samples do not reach: other dtypes, edges, checks, form."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compare import Function
from placedc.errors import InputError
from placedc.frontend.interpreted import Interpreted
from placedc.ir.functions import body_ops

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def imported(fn, *args):
    return Interpreted(fn if isinstance(fn, nn.Module) else Function(fn), args)


def agrees(fn, *args, calls=1):
    """Compares results, and what becomes of the arguments."""
    run, eager_args = imported(fn, *args), copy.deepcopy(args)
    for _ in range(calls):
        with torch.no_grad():
            torch.testing.assert_close(run(*args), fn(*eager_args), equal_nan=True)
        torch.testing.assert_close(args, eager_args, equal_nan=True)
    return run


def ops_of(run):
    return [op.name.removeprefix("placed.") for op in body_ops(run.function)]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic(dtype):
    def fn(a, b):
        return {
            "sums": (a + b, a - b, a * b, a + 200, a * 2.5, -a, a.abs(), a.sign(), 3 - a, torch.add(a, b, alpha=3)),
            "quotients": (a / b, a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // 3),
            "powers": (a**3, a**0, a ** b.abs(), 2 ** b.abs(), a**0.5),
            "bits": (a & b, a | 5, a ^ b, ~a, a << 2, a >> b.abs(), a.logical_not(), a.logical_xor(b)),
            "order": (a < b, a == 2.5, a.clamp(1, 9), a.clamp(max=2.5), a.max(), a.argmin(), *a.sort(stable=True)),
            "totals": (a.sum(), a.prod(), a.cumsum(0), a.any(), a.all(), a.sum(dtype=torch.float32), a.sin()),
        }

    agrees(fn, torch.tensor([-7, 7, 0, 100, -100, 6, 1]).to(dtype), torch.tensor([2, -2, 3, 7, -3, 3, -1]).to(dtype))


def test_booleans():
    agrees(
        lambda a, b: (a + b, a * b, a & b, ~a, a < b, a.max(), a.sum(), a.cumsum(0), a * 2.0, a.sort(stable=True)[1]),
        torch.tensor([True, True, False, False]),
        torch.tensor([True, False, True, False]),
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_composite_ops_round_once(dtype):
    def fn(x, w):
        return {
            "rows": (x.softmax(-1), x.log_softmax(0), F.layer_norm(x, [300], w, w), F.rms_norm(x, [300], w)),
            "totals": (x.sum(1), x.mean(), x.var(1), x.cumsum(1), x @ w),
            "points": (F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.sigmoid(), x * 0.1, x / w, x > 0.1),
        }

    agrees(fn, randn(3, 300).to(dtype), randn(300).to(dtype))


def test_every_cast():
    dtypes = [*FLOATS, *INTEGERS, torch.bool]
    x = torch.tensor([0.0, 0.6, 1.5, 100.25])
    agrees(lambda x: [x.to(a).to(b) for a in dtypes for b in dtypes] + [x.view(torch.int32)], x)


def test_infinities_and_nans():
    def fn(x):
        rows = (*x.max(1), *x.min(1), x.argmax(1), x.amax(1), *x.sort(stable=True), *x.cummax(1), x.median(1)[0])
        points = (x.relu(), x.sigmoid(), x.clamp(-1, 1), x.sign(), x.signbit(), x // 2, x % 3, x.fmax(-x.flip(0)))
        return *rows, *points, x.softmax(1), x.logsumexp(1), x.logcumsumexp(1), F.max_pool1d(x, 2)

    nan, inf = math.nan, math.inf
    agrees(fn, torch.tensor([[1, nan, 3, nan], [-inf, -inf, -inf, -inf], [2, inf, inf, -0.0], [-200, 200, 5, 5]]))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_scalars_and_empty_tensors(shape):
    def fn(x):
        return x.sum(), x.mean(), x.prod(), x.softmax(-1), x.cumsum(0), *x.sort(), x.flip(0), x.flatten(), x.any(0)

    agrees(fn, randn(*shape))


def test_slice_assignment():
    def fn(x, v):
        x[0, :3] = v
        x[1, 1::2] *= 2
        x[-1] = 7
        x.t()[4].add_(1)
        x.diagonal().neg_()
        x[x > 1.5] = 0
        return x[1:, ::2]

    agrees(fn, randn(4, 5), randn(3), calls=2)


def test_advanced_indexing():
    def fn(x, i, j, mask):
        put, added, masked = x.clone(), x.clone(), x.clone()
        put[i, :, j] = x[0, :, 0]
        added.index_put_((i, i), x[0, 0], accumulate=True)
        masked[:, mask] = x[:, :2] * 2
        return x[i], x[:, i, j], x[i, :, j], x[..., j], x[i[:, None], j], x[i[0]], put, added, masked

    agrees(fn, randn(3, 4, 5), torch.tensor([2, -3, 1]), torch.tensor([-1, 0, 2]).int(), torch.tensor([0, 1, 0, 1]) > 0)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda x, i: F.embedding(i, x), 2, [3, -1]),
        (lambda x, i: x[i], -3, [3, -4]),
        (lambda x, i: x.index_select(1, i), 3, [4, -1]),
        (lambda x, i: x.gather(1, i[None]), 3, [4, -1]),
        (lambda x, i: x.scatter(0, i[None], 1.0), 2, [3, -1]),
        (lambda x, i: x.index_copy(0, i, x[:1]), 2, [3, -1]),
        (lambda x, i: x.index_put((i,), x[0]), -3, [3, -4]),
        (lambda x, i: F.cross_entropy(x[:1], i), -100, [4, -1]),
        (lambda x, i: F.one_hot(i, 3), 2, [3, -1]),
        (lambda x, i: x[i.item()], -2, [3, -4]),
        (lambda x, i: x.long() // i, -2, [0]),
        (lambda x, i: x.long() % i, 2, [0]),
    ],
)
def test_what_eager_rejects_fails_a_check(fn, good, bad):
    x = randn(3, 4)
    run = agrees(fn, x, torch.tensor([good]))
    for index in bad:
        with pytest.raises((IndexError, RuntimeError)):
            fn(x, torch.tensor([index]))
        with pytest.raises(InputError, match=r"test_frontend_ops.py:\d+: .*(range|zero|assertion)"):
            run(x, torch.tensor([index]))


def test_the_programs_own_assertions_are_kept():
    def fn(x, n):
        torch._assert_async((x > 0).all(), "x must be positive")
        torch._check(n.item() * 2 < 10)
        return x + n.item()

    run = agrees(fn, torch.ones(2), torch.tensor(4))
    with pytest.raises(InputError, match="x must be positive"):
        run(torch.zeros(2), torch.tensor(4))
    with pytest.raises(InputError, match="assertion failed"):
        run(torch.ones(2), torch.tensor(5))


def test_a_slice_may_start_where_the_data_says():
    def fn(x, i):
        start = i.item()
        torch._check(start >= 0)
        torch._check(start <= 2)
        x.narrow(1, start, 2).mul_(2)
        x[start] += 1
        return x.narrow(1, start, 2) + 1

    run = agrees(fn, randn(3, 4), torch.tensor(1))
    with pytest.raises(InputError):
        run(randn(3, 4), torch.tensor(3))


def test_indices_known_to_be_in_range_are_not_checked():
    run = agrees(lambda x, i: (x[torch.arange(2) + 1], x[i.clamp(0, 2)], i // 2), randn(3, 4), torch.tensor([-5, 9]))
    assert "check" not in ops_of(run)
    assert "check" in ops_of(imported(lambda x: x[torch.arange(2) + 2], randn(3, 4)))


@pytest.mark.parametrize(
    ("query", "key", "mask", "options"),
    [
        ((2, 4, 3, 8), (2, 4, 5, 8), None, {"is_causal": True}),
        ((2, 6, 3, 8), (2, 2, 5, 8), (3, 5), {"enable_gqa": True, "scale": 0.3}),
        ((2, 4, 3, 8), (1, 1, 5, 8), (2, 1, 1, 5), {}),
        ((3, 8), (5, 8), (3, 5), {}),
        ((2, 3, 2, 3, 8), (2, 3, 2, 5, 8), (3, 1, 3, 5), {}),
    ],
)
@pytest.mark.parametrize("is_boolean", [False, True])
def test_attention_stays_one_op(query, key, mask, options, is_boolean):
    masks = [] if mask is None else [randn(*mask) > 0.5 if is_boolean else randn(*mask)]
    run = agrees(
        lambda *xs: F.scaled_dot_product_attention(*xs, **options), randn(*query), randn(*key), -randn(*key), *masks
    )
    assert ops_of(run).count("attention") == 1


def test_key_heads_repeated_by_hand_are_shared():
    def fn(query, key):
        repeated = key[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8)
        return F.scaled_dot_product_attention(query, repeated, repeated)

    assert set(ops_of(agrees(fn, randn(1, 6, 3, 8), randn(1, 2, 5, 8)))) == {"transpose", "attention"}


def test_linear_keeps_its_leading_dimensions():
    assert "reshape" not in ops_of(agrees(nn.Linear(4, 5), randn(2, 3, 4)))


def test_pointwise_convolution_is_a_plain_matmul():
    ops = ops_of(agrees(nn.Conv2d(4, 6, 1, stride=2, bias=False), randn(2, 4, 5, 5)))
    assert set(ops) == {"parameter", "transpose", "slice", "reshape", "matmul"}


def test_depthwise_convolution_is_a_reduction():
    ops = ops_of(agrees(nn.Conv2d(4, 8, 3, padding=1, groups=4), randn(2, 4, 5, 5)))
    assert "reduce" in ops and "matmul" not in ops


@pytest.mark.parametrize(
    "write", [lambda c, i, x: c.index_copy_(2, i, x), lambda c, i, x: c.__setitem__((..., i, slice(None)), x)]
)
def test_a_cache_write_is_one_scatter(write):
    run = agrees(lambda *args: (write(*args), None)[1], randn(1, 2, 6, 4), torch.tensor([4, 1]), randn(1, 2, 2, 4))
    moves = [op for op in ops_of(run) if op not in ("constant", "broadcast", "elementwise", "check")]
    assert sorted(moves) == ["scatter", "transpose", "transpose", "transpose"]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.BatchNorm2d(3), (4, 3, 2, 2)),
        (lambda: nn.InstanceNorm1d(3, track_running_stats=True), (4, 3, 5)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), (2, 3, 8)),
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), (3, 2, 3)),
        (lambda: nn.GRU(3, 4), (3, 2, 3)),
        (lambda: nn.Upsample(scale_factor=2), (1, 2, 3, 3)),
        (lambda: nn.Upsample(scale_factor=(1.7, 0.6), mode="bilinear"), (1, 2, 5, 7)),
        (lambda: nn.Upsample((4, 1, 9), mode="trilinear", align_corners=True), (1, 2, 3, 3, 4)),
    ],
)
def test_stock_layers(make, shape):
    torch.manual_seed(0)
    layer = make()
    run = agrees(layer, randn(*shape), calls=2)
    for name, tensor in layer.state_dict().items():
        torch.testing.assert_close(torch.from_numpy(run.weights[name]), tensor)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: torch.rand(x.shape), 0.5, 12**-0.5),
        (lambda x: torch.rand_like(x, dtype=torch.bfloat16), 0.5, 12**-0.5),
        (lambda x: x.clone().uniform_(2, 4), 3, 3**-0.5),
        (lambda x: torch.randn(x.shape, dtype=torch.float64), 0, 1),
        (lambda x: torch.normal(x, 3.0), 1, 3),
        (lambda x: x.clone().normal_(2, 0.5), 2, 0.5),
        (lambda x: x.clone().exponential_(2), 0.5, 0.5),
        (lambda x: x.int().geometric_(0.5), 2, 2**0.5),
        (lambda x: torch.randint(-2, 3, x.shape, dtype=torch.int8), 0, 2**0.5),
        (lambda x: torch.randint_like(x, 5), 2, 2**0.5),
        (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
        (lambda x: x.clone().bernoulli_(0.2), 0.2, 0.4),
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: torch.multinomial(torch.tensor([4.0, 1, 0]), len(x), replacement=True), 0.2, 0.4),
        (lambda x: F.scaled_dot_product_attention(*[x[:, None, None, None]] * 3, dropout_p=0.2), 1, 0.5),
    ],
)
def test_random_ops_have_their_distribution(draw, mean, deviation):
    x = torch.ones(40_000)
    run = imported(lambda x: (draw(x), draw(x)), x)
    (first, second), (again, _) = run(x), run(x)
    assert first.dtype == draw(x).dtype
    assert not torch.equal(first, second) and not torch.equal(first, again)
    assert first.double().mean().item() == pytest.approx(mean, abs=0.03 * deviation)
    assert first.double().std().item() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_randperm_is_a_permutation(dtype):
    result = imported(lambda: torch.randperm(50, dtype=dtype))()
    assert result.dtype == dtype and sorted(result.tolist()) == list(range(50)) != result.tolist()


def test_rand_never_rounds_up_to_one():
    assert imported(lambda: torch.rand(10_000, dtype=torch.bfloat16))().max() < 1
