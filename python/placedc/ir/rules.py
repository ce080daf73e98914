"""One SBP rule per op. Inference and boxing read these, and name no op themselves."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir

from placedc import dtypes
from placedc.ir.build import constant_value, producer, widens
from placedc.ir.dialect import placed
from placedc.ir.factors import Dim, Dims, Factor, Factors, Linear, each, exact_choice, split_of, whole
from placedc.ir.masks import Masked, mask_shape
from placedc.ir.quantized import format_from
from placedc.ir.table import OpTable
from placedc.ir.types import dtype_of, shape_of, size_from, size_of
from placedc.layout import Broadcast, Sbp, Shape, Split
from placedc.sizes import Size, divides, estimate, gcd

rule: OpTable[Callable[[Any], Factors]] = OpTable()

PARTIALS = ("sum", "max", "min")
UNSPLITTABLE: Dim = ()


def factors_of(op: ir.OpView) -> Factors:
    return rule[op](op)


def before_broadcast(op: placed.BroadcastOp, sbp: Sbp) -> Sbp:
    """The SBP of a broadcast's operand that gives its result `sbp`."""
    if not isinstance(sbp, Split):
        return sbp
    factors = factors_of(op)
    choice = exact_choice(factors.result, sbp)
    return (choice and split_of(factors.operands[0], choice)) or Broadcast()


def _passes_partials(count: int = 1) -> tuple[Linear, ...]:
    return tuple(Linear(combiner, tuple(range(count))) for combiner in PARTIALS)


def _unsplit(name: str, size: Size) -> Dim:
    """A dimension that cannot be split, and whose size is known from another."""
    return (whole(name, size),)


def _with_dim(dims: Dims, dim: int, *new: Dim) -> Dims:
    return (*dims[:dim], *new, *dims[dim + 1 :])


@rule(placed.ConstantOp, placed.IotaOp, placed.SizeOp)
def generated(op: ir.OpView) -> Factors:
    """Each rank slices what it needs, and the slice folds into its consumer."""
    return Factors((), (UNSPLITTABLE,) * len(shape_of(op.result)))


@rule(placed.ElementwiseOp)
def elementwise(op: placed.ElementwiseOp) -> Factors:
    dims, fn = each("d", shape_of(op.result)), op.fn.value
    scalars = [constant_in(operand) for operand in op.inputs]
    linear = []
    if fn in ("add", "sub", "neg"):
        linear = [tuple(range(len(op.inputs)))]
    elif fn == "mul":  # a run-time factor could be infinite, and a rank's zero would then give NaN
        linear = [(1 - i,) for i, scalar in enumerate(scalars) if math.isfinite(scalar)]
    elif fn == "div" and dtypes.is_float(dtype_of(op.result)) and abs(math.frexp(scalars[1])[0]) == 0.5:
        linear = [(0,)]  # only a power of two rounds no term: 14/41 + 14/41 + 13/41 is not 1
    return Factors((dims,) * len(op.inputs), dims, tuple(Linear("sum", operands) for operands in linear))


def constant_in(value: ir.Value) -> float:
    """The one number that fills `value`, or NaN if there is none."""
    op = producer(value)
    if isinstance(op, placed.BroadcastOp | placed.BoxingOp):
        return constant_in(op.input)
    if op is not None and widens(op):
        return constant_in(op.inputs[0])
    if not isinstance(op, placed.ConstantOp):
        return math.nan
    with np.errstate(over="ignore"):
        return float(np.array(constant_value(op)).astype(dtype_of(value)))


@rule(placed.CheckOp)
def check(op: placed.CheckOp) -> Factors:
    return Factors((each("d", shape_of(op.condition)),), ())


@rule(placed.SetSizeOp)
def set_size(op: placed.SetSizeOp) -> Factors:
    return Factors(((),), ())


@rule(placed.ReduceOp)
def reduce(op: placed.ReduceOp) -> Factors:
    shape, combiner, reduced = shape_of(op.input), op.combiner.value, list(op.dims)
    kept, summed = each("d", shape), each("r", shape, combiner)
    if combiner not in PARTIALS:
        summed = (UNSPLITTABLE,) * len(shape)
    operand = tuple((summed if dim in reduced else kept)[dim] for dim in range(len(shape)))
    result = tuple(kept[dim] for dim in range(len(shape)) if dim not in reduced)
    return Factors((operand,), result, (Linear(combiner, (0,)),) if combiner in PARTIALS else ())


@rule(placed.ScanOp, placed.SortOp)
def along_last_dimension(op: placed.ScanOp | placed.SortOp) -> Factors:
    dims = (*each("d", shape_of(op.input)[:-1]), _unsplit("s", shape_of(op.input)[-1]))
    return Factors((dims,), dims)


@rule(placed.MatmulOp)
def matmul(op: placed.MatmulOp) -> Factors:
    lhs, rhs = shape_of(op.lhs), shape_of(op.rhs)
    batch = each("b", rhs[:-2] if op.groups is None else shape_of(op.groups))
    m, k, n = each("m", lhs[len(batch) : -1]), each("k", lhs[-1:], "sum"), each("n", rhs[-1:])
    if op.groups is None:
        return Factors((batch + m + k, batch + k + n), batch + m + n)
    return Factors((batch + m + k, _experts(rhs[0], "sum") + k + n, batch), batch + m + n)


@rule(placed.GroupedOuterOp)
def grouped_outer(op: placed.GroupedOuterOp) -> Factors:
    count, *matrix = shape_of(op.result)
    rows, (k, n) = each("r", shape_of(op.groups), "sum"), each("d", matrix)
    result = (*_experts(count, None), k, n)
    return Factors(((*rows, k), (*rows, n), rows, result), result)


def _experts(count: Size, combiner: str | None) -> Dims:
    """As in a gather, a rank gives zeros for the rows of the experts that it lacks."""
    return ((Factor("e", count, combiner, contiguous=True, stays=True),),)


@rule(placed.DequantizeOp)
def dequantize(op: placed.DequantizeOp) -> Factors:
    """A rank has whole blocks."""
    dims, dim, format_ = each("d", shape_of(op.result)), op.dim.value, format_from(op.format)
    blocks = Factor("blocks", shape_of(op.result)[dim] // format_.block)
    words, weights = whole("words", format_.words), whole("weights", format_.block)
    return Factors((_with_dim(dims, dim, (blocks, words)),), _with_dim(dims, dim, (blocks, weights)))


@rule(placed.MaskedSumOp)
def masked_sum(op: placed.MaskedSumOp) -> Factors:
    *batch, m, n = each("d", shape_of(op.result))
    (k,) = each("k", shape_of(op.mask)[-1:], "sum")
    return Factors(((*batch, m, k), (*batch, k, n), ()), (*batch, m, n))


@rule(placed.AttentionOp)
def attention(op: placed.AttentionOp) -> Factors:
    batch, queries, heads, depth = shape_of(op.query)
    _, keys, groups, width = shape_of(op.value)
    b, t, g, r, e = each("d", (batch, queries, groups, heads // (groups or 1), width))
    s, d = _unsplit("s", keys), _unsplit("k", depth)
    operands = (b, t, g + r, d), (b, s, g, d), (b, s, g, e), *_mask_terms(op, (b, g + r, t, s))
    return Factors(operands, (b, t, g + r, *([e] if op.splits is None else [UNSPLITTABLE] * 2)))


@rule(placed.AttentionGradientOp)
def attention_gradient(op: placed.AttentionGradientOp) -> Factors:
    """Every query adds to the gradients of the keys and of the values."""
    batch, queries, heads, _ = shape_of(op.query)
    b, h = each("d", (batch, heads))
    (t,) = each("t", [queries], None if op.of.value == "query" else "sum")
    s, d = _unsplit("s", shape_of(op.key)[1]), UNSPLITTABLE
    saved = [(b, t, h, d)] * len(op.saved)
    operands = (b, t, h, d), (b, t, h, d), (b, s, h, d), (b, s, h, d), *saved, *_mask_terms(op, (b, h, t, s))
    return Factors(operands, (b, t if op.of.value == "query" else s, h, d))


def _mask_terms(op: Masked, dims: Dims) -> list[Dims]:
    """A term has no factors along the dimensions that it is repeated in."""
    return [
        tuple(
            UNSPLITTABLE if size == 1 != full else dim
            for dim, size, full in zip(dims, shape, mask_shape(op), strict=True)
        )
        for shape in map(shape_of, op.terms)
    ]


def _indexed(op: placed.GatherOp | placed.ScatterOp, combiner: str | None) -> tuple[Dims, Dims, Dims, Dims]:
    """The batch, looked-up, picking and remaining dimensions of a gather or a scatter."""
    shape, start = shape_of(op.input), op.batch.value
    stop = start + len(op.indices)
    looked_up = each("v", shape[start:stop], combiner, contiguous=True)
    return each("b", shape[:start]), looked_up, each("i", shape_of(op.indices[0])[start:]), each("r", shape[stop:])


@rule(placed.GatherOp)
def gather(op: placed.GatherOp) -> Factors:
    """A rank that lacks the row gives zeros, so splitting a looked-up dimension leaves a partial sum."""
    batch, looked_up, picks, rest = _indexed(op, "sum")
    return Factors((batch + looked_up + rest, *[batch + picks] * len(op.indices)), batch + picks + rest)


@rule(placed.ScatterOp)
def scatter(op: placed.ScatterOp) -> Factors:
    """A rank that lacks the row drops the update. Updates that are added to zeros can be added in parts."""
    batch, looked_up, picks, rest = _indexed(op, None)
    is_sum = op.combiner.value == "sum" and constant_in(op.input) == 0
    picks = tuple((pick._replace(combiner="sum") if is_sum else whole(pick.name, pick.size),) for (pick,) in picks)
    target = batch + looked_up + rest
    return Factors((target, batch + picks + rest, *[batch + picks] * len(op.indices)), target)


@rule(placed.ToGlobalOp, placed.BarrierOp, placed.PinOp)
def identity(op: ir.OpView) -> Factors:
    dims = each("d", shape_of(op.result))
    return Factors((dims,), dims, _passes_partials())


@rule(placed.CarryOp, placed.CarriedOp)
def carry(op: placed.CarryOp | placed.CarriedOp) -> Factors:
    dims = each("d", shape_of(op.result))
    return Factors((dims, ())[: len(op.operands)], dims)


@rule(placed.CarryNextOp)
def carry_next(op: placed.CarryNextOp) -> Factors:
    """`outline-loops` boxes the value to the layout of its slot."""
    return Factors((each("d", shape_of(op.input)), ()), ())


@rule(placed.TransposeOp)
def transpose(op: placed.TransposeOp) -> Factors:
    dims = each("d", shape_of(op.input))
    return Factors((dims,), tuple(dims[dim] for dim in op.order), _passes_partials())


@rule(placed.BroadcastOp)
def broadcast(op: placed.BroadcastOp) -> Factors:
    """Partials stop here, as they do at `windows`: they are cheaper to combine before they grow."""
    dims = each("d", shape_of(op.result))
    return Factors((tuple(dims[dim] for dim in op.dims),), dims)


@rule(placed.WindowsOp)
def windows(op: placed.WindowsOp) -> Factors:
    dims, dim = each("d", shape_of(op.input)), op.dim.value
    return Factors((_with_dim(dims, dim, UNSPLITTABLE),), _with_dim(dims, dim, UNSPLITTABLE, UNSPLITTABLE))


@rule(placed.SliceOp)
def slice_(op: placed.SliceOp) -> Factors:
    """One of several equal blocks, such as the Q of a fused QKV, can be split if all the blocks are split alike."""
    dims, dim = each("d", shape_of(op.result)), op.dim.value
    size, block = shape_of(op.input)[dim], shape_of(op.result)[dim]
    if op.step.value == 1 and block and divides(block, size) and divides(block, size_from(op.start)):
        return Factors((_with_dim(dims, dim, (whole("blocks", size // block), *dims[dim])),), dims, _passes_partials())
    dims = _with_dim(dims, dim, UNSPLITTABLE)
    return Factors((dims,), dims, _passes_partials())


@rule(placed.ConcatOp)
def concat(op: placed.ConcatOp) -> Factors:
    dims, dim, count = each("d", shape_of(op.inputs[0])), op.dim.value, len(op.inputs)
    if len({shape_of(part) for part in op.inputs}) == 1:
        result = _with_dim(dims, dim, (whole("blocks", count), *dims[dim]))
    else:
        result = _with_dim(dims, dim, _unsplit("joined", sum(shape_of(part)[dim] for part in op.inputs)))
        dims = _with_dim(dims, dim, UNSPLITTABLE)
    return Factors((dims,) * count, result, _passes_partials(count))


@rule(placed.ReshapeOp)
def reshape(op: placed.ReshapeOp) -> Factors:
    before, after = shape_of(op.input), shape_of(op.result)
    if not size_of(op.result):
        return Factors(((UNSPLITTABLE,) * len(before),), (UNSPLITTABLE,) * len(after))
    operand, result = _common_factors(before, after)
    return Factors((operand,), result, _passes_partials())


class _Walk:
    """A shape whose dimensions are used up from the most significant end, factor by factor."""

    def __init__(self, shape: Shape) -> None:
        self.left = list(shape)
        self.dims: list[Dim] = [()] * len(shape)
        self.position = 0
        self.used: Size = 1

    @property
    def size(self) -> Size:
        """What is left of the current dimension, or 0 at the end."""
        return self.left[self.position] if self.position < len(self.left) else 0

    def take(self, factor: Factor) -> None:
        self.dims[self.position] += (factor,)
        self.left[self.position] //= factor.size
        self.used *= factor.size
        self.position += self.size == 1


def _common_factors(before: Shape, after: Shape) -> tuple[Dims, Dims]:
    a, b = _Walk(before), _Walk(after)
    count = 0
    while a.size or b.size:
        name, common = f"f{count}", a.size if a.size == b.size else gcd(a.size, b.size)
        count += 1
        if a.used == b.used and a.size and b.size and (common != 1 or a.size == b.size):
            a.take(Factor(name, common))
            b.take(Factor(name, common))
        else:  # a size of 1 that only one side has, or sizes that share nothing: skip until the sides meet again
            behind = min((walk for walk in (a, b) if walk.size), key=lambda x: (estimate(x.used), estimate(x.size)))
            behind.take(whole(name, behind.size))
    return tuple(a.dims), tuple(b.dims)
