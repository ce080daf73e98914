"""Every signature of every SBP rule, in NumPy: the op on the shards must give the shards of the result."""

import itertools

import numpy as np
import pytest
from mlir import ir

from placed_models import joined, lopsided_shards
from placedc import dtypes
from placedc.dtypes import BOOL, FLOAT64, INT64
from placedc.ir import build
from placedc.ir.dialect import new_context, placed
from placedc.ir.factors import Choice, Linear, layouts_of
from placedc.ir.interpreter import evaluate
from placedc.ir.quantized import dequantize
from placedc.ir.rules import factors_of, rule
from placedc.ir.types import dtype_of, shape_of
from placedc.layout import Layout, Partial, placement
from placedc.plan.block_format import BlockFormat

UNARY = "neg abs exp tanh floor sqrt"
BINARY = "add sub mul div rem max min pow lt eq"
RESHAPES = [
    ((7, 5), (35,)),
    ((24,), (2, 3, 4)),
    ((6, 4), (4, 6)),
    ((2, 1, 12), (4, 6, 1)),
    ((3, 2, 5), (2, 3, 5)),
    ((4, 3, 2, 6), (4, 2, 3, 2, 3)),
    ((1, 1), ()),
    ((0, 3), (3, 0)),
]


def x(*shape, dtype=FLOAT64):
    return build.parameter("x", shape, dtype)


def ids(*shape):
    return build.parameter("ids", shape, INT64)


def scaled(fn, number, dtype=FLOAT64):
    constant = build.full((4, 3), number, dtype)
    return [build.elementwise(fn, *pair) for pair in itertools.permutations([x(4, 3, dtype=dtype), constant])]


def attention(heads, groups, *terms):
    return build.attention(x(2, 3, heads, 2), x(2, 4, groups, 2), x(2, 4, groups, 4), terms, 0.01).result


# For each op class, a function that builds examples of it.
EXAMPLES = {
    placed.ConstantOp: lambda: [build.constant(2, FLOAT64)],
    placed.IotaOp: lambda: [build.iota(5)],
    placed.ElementwiseOp: lambda: [
        *(build.elementwise(fn, x(4, 3)) for fn in UNARY.split()),
        *(build.elementwise(fn, x(4, 3), x(4, 3)) for fn in BINARY.split()),
        *(build.elementwise(fn, x(5, dtype=BOOL), x(5, dtype=BOOL)) for fn in ("add", "mul", "xor")),
        *(y for fn in ("add", "mul", "div", "max") for number in (-2, 0, np.inf) for y in scaled(fn, number)),
        *(y for fn in ("mul", "div", "shl") for y in scaled(fn, 3, INT64)),
        *(build.cast(x(4, 3), dtype) for dtype in (BOOL, dtypes.INT8)),
        build.elementwise("select", x(5, dtype=BOOL), x(5), x(5)),
    ],
    placed.ReduceOp: lambda: [
        build.reduce(combiner, x(2, 4, 3, dtype=dtype), dims)
        for combiner in build.COMBINERS
        for dims, dtype in (([1], FLOAT64), ([0, 2], INT64), ([0, 1, 2], BOOL))
    ],
    placed.CarryOp: lambda: [placed.CarryOp(x(4, 3).type, x(4, 3), "0", 1).result],
    placed.CarryNextOp: lambda: [placed.CarryNextOp(x(dtype=BOOL).type, x(4, 3), x(dtype=BOOL), "0", 1).result],
    placed.CarriedOp: lambda: [placed.CarriedOp(x(4, 3).type, x(4, 3), x(dtype=BOOL), "0", 1).result],
    placed.ScanOp: lambda: [build.scan(combiner, x(4, 5)) for combiner in build.COMBINERS],
    placed.SortOp: lambda: [build.sort(x(2, 3, 5), descending) for descending in (False, True)],
    placed.MatmulOp: lambda: [
        build.matmul(x(5, 4), x(4, 3)),
        build.matmul(x(2, 3, 4, 5), x(2, 5, 6)),
        build.matmul(x(4, 3, 2, 5), x(6, 5, 2), ids(4, 3)),
    ],
    placed.GroupedOuterOp: lambda: [build.grouped_outer(x(4, 3, 5), x(4, 3, 2), ids(4, 3), x(6, 5, 2))],
    placed.MaskedSumOp: lambda: [
        build.masked_sum(x(2, 3, 4, dtype=BOOL), x(2, 4, 5), build.constant(enabled, BOOL)) for enabled in (False, True)
    ],
    placed.AttentionOp: lambda: [
        attention(3, 3),
        attention(4, 2, x(2, 1, 1, 4)),
        attention(4, 2, x(1, 4, 3, 1)),
        attention(12, 3, x(2, 12, 3, 4)),
        attention(4, 1, x(2, 4, 3, 4, dtype=BOOL)),
    ],
    placed.AttentionGradientOp: lambda: [
        build.attention_gradient(of, x(2, 3, 4, 3), x(2, 3, 4, 2), x(2, 5, 4, 2), x(2, 5, 4, 3), terms, 0.01).result
        for of, terms in {"query": [x(1, 4, 1, 5)], "key": [x(2, 4, 3, 5, dtype=BOOL)], "value": []}.items()
    ],
    placed.GatherOp: lambda: [
        build.gather(x(6, 4), [ids(3, 5)]),
        build.gather(x(2, 5, 6, 3), [ids(2, 7), ids(2, 7)], 1),
        build.gather(x(2, dtype=BOOL), [ids(9)]),
    ],
    placed.ScatterOp: lambda: [
        *(build.scatter(combiner, x(6, 4), [ids(9)], x(9, 4)) for combiner in (*build.COMBINERS, "set")),
        build.scatter("sum", x(2, 5, 6, 3), [ids(2, 7), ids(2, 7)], x(2, 7, 3), 1),
        build.scatter("sum", build.full((2, 5, 3), 0, FLOAT64), [ids(2, 7)], x(2, 7, 3), 1),
    ],
    placed.ToGlobalOp: lambda: [placed.ToGlobalOp(x(4, 3).type, x(4, 3)).result],
    placed.BarrierOp: lambda: [placed.BarrierOp(x(4, 3).type, x(4, 3), 0).result],
    placed.PinOp: lambda: [placed.PinOp(x(4, 3).type, x(4, 3)).result],
    placed.TransposeOp: lambda: [build.transpose(x(2, 3, 4), (2, 0, 1))],
    placed.BroadcastOp: lambda: [build.broadcast(x(4, 3), (4, 5, 3), (0, 2))],
    placed.WindowsOp: lambda: [build.windows(x(4, 9, 2), 1, 3, stride=2, dilation=2)],
    placed.SliceOp: lambda: [
        build.slice_(x(3, 12), 1, picked)
        for picked in (range(4, 8), range(5, 6), range(1, 5), range(5), range(0, 12, 2), range(11, -1, -1), range(0))
    ],
    placed.DequantizeOp: lambda: [dequantize(x(3, 32, dtype=dtypes.INT32), 1, BlockFormat(4, 32))],
    placed.ConcatOp: lambda: [build.concat([x(3, 4)] * 3, 1), build.concat([x(3, 4), x(2, 4)], 0)],
    placed.ReshapeOp: lambda: [build.reshape(x(*before), after) for before, after in RESHAPES],
}
# These have no rule: a weight's layout is given, the others state theirs, and the rest come after `partition`.
WITHOUT_RULE = (
    "parameter boxing to_local from_local per_worker dynamic_slice exchange folded packed_matmul kernel yield alias"
    " relabel quantize repair_product attention_statistics send receive await release"
)


@pytest.fixture(autouse=True)
def context():
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            yield


def value_of(operand, rng):
    op, shape, dtype = build.producer(operand), shape_of(operand), dtype_of(operand)
    if not isinstance(op, placed.ParameterOp):
        return evaluate(op, [value_of(other, rng) for other in op.operands], shape)
    low, high = (0, 2) if dtype == BOOL else (-1, 7) if op.key.value == "ids" else (-9, 10)
    return rng.integers(low, high, shape).astype(dtype)


def all_signatures(factors):
    """Also with an outer and a unit within each factor."""
    plain = factors.signatures()
    return plain + [
        factors.splitting(Choice(factor, outer, unit))
        for factor in filter(None, (signature.factor for signature in plain))
        for outer, unit in ((1, 2), (2, 1), (2, 2))
        if factor.size % (outer * unit) == 0 and (outer == 1 or not factor.contiguous)
    ]


def on_shards(op, shards, layouts, rank):
    """The op on one rank, adjusted as `partition` adjusts it."""
    shape = layouts[-1].local_shape(shape_of(op.result), rank)
    if isinstance(op, placed.GatherOp | placed.ScatterOp):
        held, first = layouts[0].runs(shape_of(op.input), rank)[op.batch.value :], len(shards) - len(op.indices)
        shards[first:] = [i - (runs[0].start if runs else 0) for i, runs in zip(shards[first:], held, strict=False)]
    if getattr(op, "groups", None) is not None:
        table = len(shards) - 1 if isinstance(op, placed.GroupedOuterOp) else 1
        runs = layouts[table].runs(shape_of(op.operands[table]), rank)[0]
        shards[2] = shards[2] - (runs[0].start if runs else 0)
    if isinstance(op, placed.SliceOp) and (block := shape_of(op.result)[op.dim.value]) != shape[op.dim.value]:
        return shards[0].take(
            np.arange(shape[op.dim.value]) + op.start.value // block * shape[op.dim.value], op.dim.value
        )
    return evaluate(op, shards, shape)


def check_signatures(op, mesh, signatures):
    rng, layouts = np.random.default_rng(0), layouts_of(mesh, signatures)
    wholes = [value_of(operand, rng) for operand in op.operands]
    operands = [lopsided_shards(whole, layout, rng) for whole, layout in zip(wholes, layouts, strict=False)]
    results = {rank: on_shards(op, [shards[rank] for shards in operands], layouts, rank) for rank in mesh.ranks}
    expected = evaluate(op, wholes, shape_of(op.result))
    got = joined(results, layouts[-1], shape_of(op.result))
    np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-12, err_msg=f"{op} with {signatures}")


def is_layout(layout: Layout, value):
    return layout.fits(shape_of(value)) and len({sbp for sbp in layout.sbp if isinstance(sbp, Partial)}) < 2


@pytest.mark.parametrize("kind", EXAMPLES, ids=lambda kind: kind.OPERATION_NAME)
def test_every_signature_on_one_axis(kind):
    for op in map(build.producer, EXAMPLES[kind]()):
        assert isinstance(op, kind) and op.verify()
        for signature, ranks in itertools.product(all_signatures(factors_of(op)), (2, 3, 5)):
            check_signatures(op, placement("cpu", range(ranks)), [signature])


@pytest.mark.parametrize("kind", EXAMPLES, ids=lambda kind: kind.OPERATION_NAME)
def test_every_compatible_pair_of_signatures(kind):
    mesh = placement("cpu:0,1/2,3")
    for op in map(build.producer, EXAMPLES[kind]()):
        factors = factors_of(op)
        for pair in itertools.product(all_signatures(factors), repeat=2):
            if factors.compatible(*pair) and all(map(is_layout, layouts_of(mesh, pair), [*op.operands, op.result])):
                check_signatures(op, mesh, pair)


@pytest.mark.parametrize("fn", ["max", "mul"])
def test_a_wrong_signature_is_caught(fn):
    op = build.producer(build.elementwise(fn, x(4, 3), x(4, 3)))
    with pytest.raises(AssertionError):
        check_signatures(op, placement("cpu:0,1"), [factors_of(op).passing(Linear("sum", (0, 1)))])


def test_a_check_sees_every_element_and_no_partial():
    op = placed.CheckOp(x(4, 3, dtype=BOOL), "message")
    assert [repr(signature.operands) for signature in factors_of(op).signatures()] == ["(B,)", "(S(0),)", "(S(1),)"]


def test_no_op_lacks_a_rule_or_an_example():
    ops = {kind for kind in vars(placed).values() if isinstance(kind, type) and issubclass(kind, ir.OpView)}
    assert {kind.OPERATION_NAME.removeprefix("placed.") for kind in ops - rule.classes()} == set(WITHOUT_RULE.split())
    assert rule.classes() == {*EXAMPLES, placed.CheckOp, placed.SizeOp, placed.SetSizeOp}  # scalars have no splits
