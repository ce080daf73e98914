"""The CPU's generators with sizes that vary, on both sides of every vector, tile and block."""

import ctypes
import functools
import mmap

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import placedc as pc
from compare import Function, assert_matches


def fenced(x):
    """A copy that ends where unreadable memory starts."""
    pages = -(-x.nbytes // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), dtype=torch.uint8)
    end = pages * mmap.PAGESIZE
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + end), mmap.PAGESIZE, 0)
    return memory[end - x.nbytes : end].view(x.dtype).view(x.shape).copy_(x)


def check(model, shapes, bounds, calls, tolerance=1e-5, dtype=torch.float32, **options):
    """A name in `shapes` is a size with these `bounds`. Each call has a value for each, and the first is the example.

    Before each call, one at the bounds leaves NaN wherever the plan has memory.
    """
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    dims = {name: Dim(name, min=low, max=high) for name, (low, high) in bounds.items()}

    def inputs(sizes):
        named = dict(zip(bounds, sizes, strict=True))
        return tuple(torch.randn([named.get(size, size) for size in shape]).to(dtype) for shape in shapes)

    varying = tuple({dim: dims[size] for dim, size in enumerate(shape) if size in dims} for shape in shapes)
    varying = (varying,) if isinstance(model, Function) else varying
    plan = pc.compile(model, inputs(calls[0]), dynamic_shapes=varying, **options)
    poison = [x.fill_(torch.nan) for x in inputs([high for _, high in bounds.values()])]
    with pc.load(plan, threads=3) as run, torch.no_grad():
        for sizes in calls:
            given = inputs(sizes)
            run(*poison)
            assert_matches(run(*map(fenced, given)), model(*given), tolerance)


def test_rows_and_reductions():
    def rows(x):
        joined = torch.cat([x, x[:, 1:] * 2, x.flip(1)], 1)
        return x.softmax(1), x[1:].sum(0), x.sum(), x.tanh(), x.T * 2, joined, x.cumsum(1), x.sort().values

    calls = [(5, 77), (1, 1), (1, 4200), (17, 15), (16, 64), (33, 513), (40, 4200)]
    check(rows, [("m", "n")], {"m": (1, 40), "n": (1, 4200)}, calls)


def test_selection():
    def pick(x, y):
        places = (y[:, 0].nan_to_num().abs() * 999).long() % x.shape[0]
        return x.T.topk(3).values, x[places], x[:, 0][places], x.index_add(0, places, y)

    check(pick, [("n", 20), ("m", 20)], {"n": (3, 300), "m": (1, 50)}, [(9, 7), (3, 1), (67, 1), (299, 49)])


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("bf16", 2e-2)])
def test_a_weight_times_any_number_of_rows(precision, tolerance):
    layer = torch.nn.Sequential(torch.nn.Linear(1600, 70), torch.nn.GELU())
    calls = [(rows,) for rows in (9, *range(1, 9), 160, 161, 289, 400)]
    check(layer, [("m", 1600)], {"m": (1, 400)}, calls, tolerance, precision=precision)


def test_products_of_which_every_size_varies():
    bounds = {"b": (1, 3), "m": (1, 170), "k": (1, 1700), "n": (1, 130)}
    calls = [(2, 7, 5, 9), (1, 1, 1, 1), (1, 1, 2, 1), (3, 170, 770, 64), (1, 5, 1700, 129), (2, 13, 769, 81)]
    check(lambda a, b: a[..., 1:] @ b[:, 1:], [("b", "m", "k"), ("b", "k", "n")], bounds, calls)


def test_convolutions_and_pooling():
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(3, 48, 5, 2, 2), torch.nn.MaxPool2d(3, 2, 1), torch.nn.Conv2d(48, 64, 3, padding=1)
    )
    calls = [(2, 21, 30), (1, 16, 15), (1, 64, 17), (3, 61, 64)]
    check(layers, [("b", 3, "h", "w")], {"b": (1, 3), "h": (16, 64), "w": (15, 64)}, calls)


def test_attention_of_any_number_of_queries_and_keys():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask > -1, enable_gqa=True)

    shapes = [("b", 2, "t", 24), ("b", 1, "s", 24), ("b", 1, "s", 16), ("b", 1, 1, "s")]
    calls = [(2, 9, 21), (1, 1, 7), (2, 3, 131), (1, 4, 128), (2, 131, 257), (1, 140, 300)]
    check(attend, shapes, {"b": (1, 2), "t": (1, 140), "s": (1, 300)}, calls)


def test_attention_in_pairs_of_bf16():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask > -1, enable_gqa=True)

    shapes = [(1, 6, "t", 32), (1, 2, "s", 32), (1, 2, "s", 24), (1, 6, 1, "s")]
    calls = [(9, 21), (1, 1), (1, 200), (3, 131), (4, 128), (131, 257)]
    check(attend, shapes, {"t": (1, 140), "s": (1, 300)}, calls, 1e-2, torch.bfloat16)


def test_attention_with_heads_of_any_size():
    bounds = {"t": (1, 12), "d": (1, 40), "e": (1, 70)}
    shapes = [(1, 2, "t", "d"), (1, 2, 9, "d"), (1, 2, 9, "e")]
    attend = functools.partial(F.scaled_dot_product_attention, scale=0.3)
    check(attend, shapes, bounds, [(5, 7, 3), (1, 33, 65), (12, 16, 70), (4, 1, 1)])


def test_a_long_sum_of_any_length_stays_accurate():
    check(lambda x: (x.abs() + 1).sum(0), [("n", 16)], {"n": (1, 300_000)}, [(513,), (299_993,)], 1e-6)
