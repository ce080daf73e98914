"""The constant that a value has at all padded positions, where the program makes sure of one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.ir.access import is_view, view_chain
from placedc.ir.build import constant_value, producer
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops
from placedc.ir.interpreter import evaluate
from placedc.ir.masks import Masked, MaskStep, evaluate_mask, is_additive
from placedc.ir.rules import factors_of
from placedc.ir.types import dtype_of, shape_of
from placedc.passes.prepare.padding.tokens import Packing, Tokens

# A score to which this much is added has no weight after a softmax. Models use anything from it to minus infinity.
MASKED = -1e4


class Assumption(NamedTuple):
    """That a value holds `number` at all padded positions. Each call checks it."""

    value: ir.Value
    tokens: Tokens
    number: float


class Peak(NamedTuple):
    """That the greatest score of a softmax is small beside the mask. Otherwise padding may count like the rest."""

    value: ir.Value
    masked: float


class Filler(NamedTuple):
    number: float
    assumptions: frozenset[Assumption | Peak] = frozenset()


class Fillers:
    """Whatever the program would compute for padding is taken to be finite, so that a factor of zero removes it.

    Some fillers come from the data, as where labels mark the positions that a loss ignores. Those are assumed.
    """

    def __init__(self, function: func.FuncOp) -> None:
        self._known: dict[tuple[ir.Value, Tokens | None], Filler | None] = {}
        inputs = (x for x, port in arguments_of(function) if port.role == "input")
        self._from_inputs = set(inputs)  # what is computed from inputs, with no weight and no random value
        fixed: set[ir.Value] = set()
        for op in body_ops(function):
            if not isinstance(op, placed.ParameterOp) and all(
                x in fixed or x in self._from_inputs for x in op.operands
            ):
                (fixed if fixed.issuperset(op.operands) else self._from_inputs).update(op.results)

    def of(self, value: ir.Value, tokens: Tokens | None) -> Filler | None:
        """Without `tokens`, the constant that it has everywhere."""
        if (value, tokens) not in self._known:
            filler = self._derived(value, tokens)
            is_settled = filler and not (filler.assumptions and filler.number)
            self._known[value, tokens] = filler if is_settled else self._assumed(value, tokens) or filler
        return self._known[value, tokens]

    def closes_padding(self, op: Masked, packing: Packing) -> Filler | None:
        """Not None if no query of the attention sees a padded key."""
        keys = Tokens.at(packing, 0, 3)
        fits = [all(shape_of(x)[axis.dim] != 1 for axis in keys.present.values()) for x in op.terms]
        terms = [self.of(x, keys if has_keys else None) for x, has_keys in zip(op.terms, fits, strict=True)]
        mask = evaluate_mask(op, terms, _apply) if terms else None
        return mask if mask and (mask.number <= MASKED if is_additive(op) else mask.number == 0) else None

    def _derived(self, value: ir.Value, tokens: Tokens | None) -> Filler | None:
        if tokens and value == tokens.packing.mask and tokens == Tokens.at(tokens.packing, 0, 1):
            return Filler(0)
        if isinstance(op := producer(value), placed.ConstantOp):
            return _apply(op, [])
        if isinstance(op, placed.AttentionGradientOp) and tokens:
            if op.of.value != "query":
                return _zero_given(self.closes_padding(op, tokens.packing))
            return _zero_given(_if_zero(self.of(op.gradient, tokens)))
        if not (is_view(op) or isinstance(op, _FOLLOWED)):
            return None
        assert op is not None
        factors = factors_of(op)
        choices = tokens and tokens.choices(factors.result)
        places = [tokens.in_dims(choices, dims) if tokens and choices else None for dims in factors.operands]
        operands = [self.of(x, place) for x, place in zip(op.operands, places, strict=True)]
        if isinstance(op, placed.ElementwiseOp):
            is_open = op.inputs[0] in self._from_inputs and (operands[0] is None or operands[0].assumptions)
            if op.fn.value == "select" and tokens and is_open:
                return _common(operands[1:]) or self._selected(op.inputs[0], operands[1:], tokens)
            return _beside_peak(op, *operands) if op.fn.value in ("sub", "eq") else _apply(op, operands)
        if isinstance(op, placed.MatmulOp | placed.GatherOp):
            return _first(map(_if_zero, operands[: 2 if isinstance(op, placed.MatmulOp) else 1]))
        if isinstance(op, placed.ScatterOp):
            return _if_zero(_common(operands[:2]))
        is_sum = isinstance(op, placed.ReduceOp) and op.combiner.value in ("sum", "prod")
        return _if_zero(operands[0]) if is_sum else _common(operands)

    def _selected(self, condition: ir.Value, branches: Sequence[Filler | None], tokens: Tokens) -> Filler | None:
        """Where other inputs choose between a constant and something else, padding must get the constant."""
        options = [(x, is_true) for x, is_true in zip(branches, (True, False), strict=True) if x is not None]
        if not options:
            return None
        chosen, is_true = min(options, key=lambda option: (option[0].number > MASKED, option[0].number != 0))
        return Filler(chosen.number, chosen.assumptions | {Assumption(condition, tokens, is_true)})

    def _assumed(self, value: ir.Value, tokens: Tokens | None) -> Filler | None:
        """Another mask, or the zeros around the gradient of some positions, may well cover the padding."""
        op = producer(value)
        is_mask = dtype_of(value) == dtypes.BOOL and value in self._from_inputs
        parts = op.inputs if isinstance(op, placed.ConcatOp) else [op.input] if isinstance(op, placed.ScatterOp) else ()
        if tokens and (is_mask or any(self.of(part, None) == Filler(0) for part in parts)):
            return Filler(0, frozenset([Assumption(value, tokens, 0)]))
        return None


_FOLLOWED = (
    placed.ElementwiseOp,
    placed.ToGlobalOp,
    placed.ReduceOp,
    placed.MatmulOp,
    placed.GatherOp,
    placed.ScatterOp,
)


def _apply(op: MaskStep, operands: list[Filler | None]) -> Filler | None:
    """The filler of a constant, or of an elementwise op."""
    if isinstance(op, placed.ConstantOp):
        return Filler(constant_value(op))
    fn, known = op.fn.value, [x for x in operands if x is not None]
    if fn == "select":
        condition, *branches = operands
        chosen = condition and branches[not condition.number]
        return _first([_common(branches), condition and chosen and _together(chosen.number, [condition, chosen])])
    if (absorbing := _first(x for x in known if _absorbs(op, x.number, x is operands[0]))) and (
        len(known) < len(operands) or absorbing.number == 0
    ):
        return absorbing
    if len(known) < len(operands):
        return None
    with np.errstate(over="ignore"):
        numbers = [np.array(x.number).astype(dtype_of(value)) for x, value in zip(known, op.inputs, strict=True)]
    number = evaluate(op, numbers, ()).item()
    return None if math.isnan(number) else _together(number, known)


def _beside_peak(op: placed.ElementwiseOp, score: Filler | None, peak: Filler | None) -> Filler | None:
    """A softmax subtracts the greatest score, and an argmax compares with it."""
    if peak or not score or score.number > MASKED or not dtypes.is_float(dtype_of(op.inputs[0])):
        return _apply(op, [score, peak])
    assumptions = score.assumptions | {Peak(view_chain(op.inputs[1]).source, score.number)}
    return Filler(score.number if op.fn.value == "sub" else 0, assumptions)


def _absorbs(op: placed.ElementwiseOp, number: float, is_first: bool) -> bool:
    """Whether the op gives this operand, whatever the other is."""
    fn = op.fn.value
    if number == 0:
        return fn in ("mul", "and") or (fn == "div" and is_first)
    if dtype_of(op.result) == dtypes.BOOL:
        return fn == "or"
    return dtypes.is_float(dtype_of(op.result)) and number <= MASKED and fn == "add"


def _together(number: float, fillers: Sequence[Filler]) -> Filler:
    return Filler(number, frozenset().union(*(x.assumptions for x in fillers)))


def _common(fillers: Sequence[Filler | None]) -> Filler | None:
    known = [x for x in fillers if x is not None]
    is_common = len(known) == len(fillers) and len({x.number for x in known}) == 1
    return _together(known[0].number, known) if is_common else None


def _first(fillers: Iterable[Filler | None]) -> Filler | None:
    """The one that assumes the least."""
    return min(filter(None, fillers), key=lambda x: len(x.assumptions), default=None)


def _if_zero(filler: Filler | None) -> Filler | None:
    return filler if filler and filler.number == 0 else None


def _zero_given(filler: Filler | None) -> Filler | None:
    return filler and Filler(0, filler.assumptions)
