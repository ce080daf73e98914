"""Masks that follow from positions: their values, their memory, and the keys that they spare."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import placedc as pc
from compare import Function, assert_matches, check
from placed_models import Model
from placedc.frontend.interpreted import Interpreted
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops, set_class, terminator
from placedc.ir.interpreter import interpret
from placedc.ir.masks import BAND
from placedc.ir.types import size_of
from placedc.passes.local.bound_keys import KEY_BLOCK, bound_keys
from training_models import Loss, check_training, sgd

attend = F.scaled_dot_product_attention


def distances(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def additive(allowed):
    return torch.zeros(allowed.shape).masked_fill(~allowed, -math.inf)


def ones(n):
    return torch.ones(n, n, dtype=torch.bool)


def written_in_place(n, padding):
    mask = torch.full((n, n), -math.inf).triu(1).expand(len(padding), 1, n, n).clone()
    mask[..., : n - 3] = mask[..., : n - 3].masked_fill(~padding[:, None, None, : n - 3], -math.inf)
    return mask


def by_document(n, padding):
    document = (~padding).cumsum(1)
    return (document[:, None, :, None] == document[:, None, None]) & ones(n).tril()


# Each takes the length, and [batch, keys] with False for padding.
MASKS = {
    "window": lambda n, padding: (distances(n) >= 0) & (distances(n) < 40),
    "both ways": lambda n, padding: additive(distances(n).abs() <= 20),
    "band": lambda n, padding: ~(ones(n).triu(1) | ones(n).tril(-70)).T,
    "padded": lambda n, padding: torch.full((n, n), -math.inf).triu(1) + additive(padding)[:, None, None],
    "sinks": lambda n, padding: ones(n).tril() & ((distances(n) < 9) | (torch.arange(n) < 2)),
    "alibi": lambda n, padding: additive(ones(n).tril()) - distances(n) * torch.tensor([0.5, 0.1])[:, None, None] / 8,
    "prefix": lambda n, padding: torch.cat([torch.ones(n, 5), torch.ones(n, n - 5).tril(-5)], 1).bool(),
    "chunks": lambda n, padding: (
        (torch.arange(n)[:, None] // 50 == torch.arange(n) // 50).repeat(4, 1, 1).view(2, 2, n, n)
    ),
    "wraps around": lambda n, padding: (torch.arange(n).char()[:, None] - torch.arange(n).char()) > 90,
    "in place": written_in_place,
    "documents": by_document,
}
LONG = 16_000


def padding_of(n):
    padding = torch.ones(2, n, dtype=torch.bool)
    padding[0, :70] = padding[1, n // 2] = padding[1, 2 * n // 3 :] = False
    return padding


def under(*names):
    return lambda q, k, v, padding: [attend(q, k, v, MASKS[name](q.shape[2], padding)) for name in names]


def largest_value(model, *inputs):
    imported = Interpreted(model, inputs)
    return max(size_of(x) for op in body_ops(imported.function) for x in op.results)


def key_ranges(masks, padding, dynamic_shapes=None):
    """For each mask, what `bound_keys` finds for a GPU."""
    q = torch.zeros(2, 2, padding.shape[1], 1)
    # Each has a scale of its own, so that equal masks stay apart.
    model = Function(lambda q, p: [attend(q, q, q, mask(q.shape[2], p), scale=n) for n, mask in enumerate(masks)])
    imported = Interpreted(model, (q, padding), dynamic_shapes=dynamic_shapes)
    with imported.function.context:
        set_class(imported.function, "cuda", [0])
        bound_keys(imported.imported.module, None)
    attentions = [op for op in body_ops(imported.function) if isinstance(op, placed.AttentionOp)]
    for number, op in zip(range(len(masks)), attentions, strict=True):
        terminator(imported.function).operands[number] = op.key_ranges
    return interpret(imported.function, [q.numpy(), padding.numpy()], imported.weights, {"n": padding.shape[1]})


def compare_ranges(ranges, mask):
    """Checks both ranges. Gives the most keys by which the first is too wide at either end."""
    n = mask.shape[-1]
    is_open = (mask != -math.inf if mask.is_floating_point() else mask).expand(2, 2, n, n).numpy()
    is_unmasked = (mask == 0 if mask.is_floating_point() else mask).expand(2, 2, n, n)
    ranges, excess = np.broadcast_to(ranges, (2, 2, math.ceil(n / BAND), 4)), 0
    for batch, head, band in np.ndindex(ranges.shape[:3]):
        keys = np.flatnonzero(is_open[batch, head, band * BAND : (band + 1) * BAND].any(0))
        start, stop, *unmasked = ranges[batch, head, band]
        assert is_unmasked[batch, head, band * BAND : (band + 1) * BAND, slice(*unmasked)].all()
        if len(keys):
            assert start <= keys[0] and keys[-1] < stop
            excess = max(excess, keys[0] - start, stop - 1 - keys[-1])
    return excess


def test_the_formula_of_each_mask_gives_its_values():
    inputs = *torch.randn(3, 2, 2, 140, 4), padding_of(140)
    assert_matches(Interpreted(Function(under(*MASKS)), inputs)(*inputs), under(*MASKS)(*inputs))


def test_no_mask_is_a_value_of_the_program():
    assert largest_value(Function(under(*MASKS)), *torch.zeros(3, 2, 2, LONG, 4), padding_of(LONG)) <= 16 * LONG


@pytest.mark.parametrize("family", ["Gemma3Text", "Bert"])
def test_nor_are_the_masks_of_transformers(family):
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 4,
    }
    config = getattr(transformers, f"{family}Config")(
        vocab_size=9, num_hidden_layers=2, max_position_embeddings=LONG, sliding_window=50, use_cache=False, **sizes
    )
    model = Function(getattr(transformers, f"{family}Model")(config).eval())
    assert largest_value(model, torch.zeros(2, LONG, dtype=torch.int64), padding_of(LONG).long()) <= 16 * LONG


def test_key_ranges_are_tight():
    masks, padding = [MASKS[name] for name in MASKS if name != "wraps around"], padding_of(500)
    for mask, ranges in zip(masks, key_ranges(masks, padding), strict=True):
        assert compare_ranges(ranges, mask(500, padding)) < KEY_BLOCK


@pytest.mark.parametrize(("n", "block"), [(200, 64), (500, 128)])
def test_blocks_of_keys_follow_the_length_and_not_its_bound(monkeypatch, n, block):
    monkeypatch.setattr("placedc.passes.local.bound_keys.MAX_KEY_BLOCKS", 4)
    length = torch.export.Dim("n", max=100_000)
    (ranges,) = key_ranges([lambda n, padding: distances(n) >= 0], padding_of(n), [({2: length}, {1: length})])
    assert compare_ranges(ranges, distances(n) >= 0) < block
    assert ranges[0, 0, 2, 2:].tolist() == [0, 128]


def random_mask(seed, n, padding):
    """Of positions in types that overflow and round, and of infinities that meet."""
    choose = random.Random(seed).choice
    dtype = choose([torch.int8, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float32])
    scale = choose([1, -3, 2**55] if dtype == torch.int64 else [1, 300, math.inf] if dtype.is_floating_point else [1])
    keys = torch.arange(n).to(dtype)
    x = choose([torch.sub, torch.add, torch.mul, torch.maximum])((keys[:, None] - 64) * scale, keys * scale)
    x = choose([torch.abs, torch.neg, torch.Tensor.float, lambda x: x / (keys - 100), lambda x: x.where(keys < 99, 7)])(
        x
    )
    allowed = choose([torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne])(x, choose([0, 7, 63, 64, 120]))
    allowed = choose([torch.logical_and, torch.logical_or, torch.logical_xor])(allowed, padding[:, None, None])
    return choose([lambda: allowed, lambda: ~allowed, lambda: additive(allowed) + x.float()])()


def test_key_ranges_leave_out_no_open_key(pytestconfig):
    masks = [lambda *given, seed=seed: random_mask(seed, *given) for seed in range(20 * pytestconfig.getoption("fuzz"))]
    for mask, ranges in zip(masks, key_ranges(masks, padding := padding_of(280)), strict=True):
        compare_ranges(ranges, mask(280, padding))


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, {"sbp": {"inputs_0": "S2", "inputs_3": "S0"}}), (torch.bfloat16, {"sbp": {"inputs_0": "S1"}})],
)
def test_kernels_within_key_ranges(device, dtype, layout):
    def model(q, k, v, padding):
        return attend(q, k, v, MASKS["window"](q.shape[2], padding) & padding[:, None, None])

    inputs = *torch.randn(3, 2, 2, 270, 8).to(dtype), padding_of(270)
    check(model, inputs, 2e-2 if dtype == torch.bfloat16 else 1e-5, placement=f"{device}:0,1", gpu="sm_90", **layout)


def windowed_loss(self, x):
    q, k, v = self.weight * x
    return attend(q, k, v[..., :5], MASKS["band"](x.shape[3], None).T).square().sum()


def test_training_within_key_ranges(device):
    model, layout = Loss(windowed_loss, weight=torch.randn(3, 1, 2, 1, 8) / 4), {"sbp": {"x": "S3"}}
    check_training(model, [(torch.randn(3, 1, 2, 202, 8),)] * 2, placement=f"{device}:0,1", gpu="sm_90", **layout)


def test_a_training_step_takes_linear_memory():
    model = Loss(windowed_loss, weight=torch.ones(3, 1, 2, 1, 8))
    plan = pc.compile_training(model, (torch.zeros(3, 1, 2, LONG, 8),), optimizer=sgd(model))
    assert max(plan.peak_bytes.values()) < 2000 * LONG


def test_an_fp32_mask_is_not_rounded_to_the_type_of_the_queries(device):
    def loss(self, x):
        return attend(*(self.weight * x), distances(9) * 0.5 - 1e5).float().square().sum()

    model = Loss(loss, weight=torch.ones(3, 1, 2, 1, 8).half())
    check_training(model, [(torch.randn(3, 1, 2, 9, 8).half(),)], tolerance=2e-2, placement=f"{device}:0", gpu="sm_90")


def poisoned(x, keys):
    x = x.clone()
    x[:, :, keys] = torch.tensor([math.nan, math.inf, -math.inf, 1]).repeat(x.shape[3] // 4).to(x.dtype)
    return x


@pytest.mark.parametrize(
    ("queries", "dtype", "split"),
    [(2, torch.float32, "B"), (20, torch.bfloat16, "B"), (2, torch.float32, "S2"), (20, torch.float32, "S2")],
    ids=str,
)
def test_a_masked_key_has_no_effect(device, queries, dtype, split):
    def forward(self, q, k, v):
        # After a `copy_`, attention would read the inputs, and not the split cache.
        self.keys.index_copy_(2, torch.arange(40), k)
        self.values.index_copy_(2, torch.arange(40), v)
        at = torch.arange(31 - queries, 31)[:, None]
        return attend(q, self.keys, self.values, additive((torch.arange(40) <= at) & (torch.arange(40) != 5)))

    depth = 32 if dtype == torch.bfloat16 else 8  # enough to be multiplied in pairs
    q, (k, v) = torch.randn(1, 1, queries, depth).to(dtype), torch.randn(2, 1, 1, 40, depth).to(dtype)
    model = Model(forward, keys=torch.zeros_like(k), values=torch.zeros_like(v))
    placement = f"{device}:0" if split == "B" else f"{device}:0,1"
    with pc.load(
        pc.compile(model, (q, k, v), placement=placement, gpu="sm_90", sbp={"keys": split, "values": split})
    ) as run:
        clean = run(q, k, v).clone()
        assert torch.equal(run(q, poisoned(k, [5, 31, 39]), poisoned(v, [5, 31, 39])), clean)
        # Nor on a query that sees another value that is not finite.
        infinite = v.clone()
        infinite[:, :, 0, 3] = math.inf
        expected = run(q, k, infinite).clone()
        assert expected[..., 3].isposinf().all()
        assert torch.equal(run(q, k, poisoned(infinite, [5, 31, 39])), expected)
        # Only the last query sees key 30.
        for given in ((poisoned(k, 30), v), (k, poisoned(v, 30))):
            result = run(q, *given)
            assert torch.equal(result[:, :, :-1], clean[:, :, :-1])
            last = attend(q[:, :, -1:], *(x[:, :, :31] for x in given))
            torch.testing.assert_close(
                result[:, :, -1:].nan_to_num(7, 8, 9).clamp(6), last.nan_to_num(7, 8, 9).clamp(6)
            )


def test_a_masked_key_has_no_effect_on_gradients(device):
    def loss(self, x):
        return attend(self.q, x[0] + self.k, x[1] + self.v, torch.arange(9)[None] != 4).square().sum()

    model = Loss(loss, **dict(zip("qkv", torch.randn(3, 1, 1, 9, 8), strict=True)))
    batch, states = torch.randn(2, 1, 1, 9, 8), []
    plan = pc.compile_training(model, (batch,), optimizer=sgd(model), placement=f"{device}:0", gpu="sm_90")
    for given in (batch, torch.stack([poisoned(x, 4) for x in batch])):
        with pc.load(plan) as run:
            run(given)
            states.append({name: torch.as_tensor(x).clone() for name, x in run.state_dict().items()})
    torch.testing.assert_close(*states, rtol=0, atol=0)
