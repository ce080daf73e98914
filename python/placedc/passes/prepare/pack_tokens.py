"""Compute only the tokens of a padded batch, given the input that marks its padding.

Before:  %h = matmul %x, %w : [b, t, c];  %a = attention %h, ..., %mask;  return %a
After:   set_size n = sum %mask;  %h = matmul (gather %x[%rows, %positions]), %w : [1, n, c]
         %a = attention %h, ... mask { eq %query_row, %key_row };  return (gather %a[%numbers]) : [b, t, c]

From a product or an attention on, values are hollow: their padded positions are not computed. An op that treats each
token alone runs on packed tensors. Any other op gets them unpacked, which is right only if the padding cannot reach its
result: because the program has made it a constant, multiplies it by zero or masks it. Otherwise it is refused.
"""

import math
from collections.abc import Sequence
from typing import NoReturn

from mlir import ir
from mlir.dialects import func

from placedc import dtypes
from placedc.errors import CompileError, suggestion
from placedc.formatting import tensor_text
from placedc.ir import build, source
from placedc.ir.build import defining_op, producer
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions, result_ports, terminator
from placedc.ir.loops import LOOP_OPS, ops_in_loops
from placedc.ir.masks import Masked, is_additive, mask_shape, mask_tensor
from placedc.ir.rewrite import before, copy_op, drop_dead_ops, marked
from placedc.ir.rules import factors_of, rule
from placedc.ir.shrink import shrunk_copy
from placedc.ir.types import dtype_of, shape_of, size_from, tensor_type
from placedc.layout import Placement, Split, broadcast
from placedc.passes.options import Options
from placedc.passes.prepare.padding.attention import packed_attention, suits_packing
from placedc.passes.prepare.padding.fillers import Assumption, Filler, Fillers, Peak
from placedc.passes.prepare.padding.tokens import Packing, Tokens
from placedc.sizes import is_static, span

type Places = list[Tokens | None]  # for each operand of an op, and then for its result


def pack_tokens(module: ir.Module, options: Options) -> None:
    for function in functions(module) if options.padding else ():
        _Packer(function, str(options.padding)).run(options.placement)
        drop_dead_ops(function)


class _Packer:
    """New ops stand beside the old ones, which tell what is known of each value, and are dead in the end."""

    def __init__(self, function: func.FuncOp, name: str) -> None:
        self.function, self.name, self.ops = function, name, body_ops(function)
        self.fillers, self.in_loops = Fillers(function), ops_in_loops(function)
        self.tokens: dict[ir.Value, list[Tokens]] = {}  # of every value that has them; twice for pairs of tokens
        self.hollow: dict[ir.Value, list[Tokens]] = {}  # those among them whose padding is not what PyTorch has
        self.packed: dict[tuple[ir.Value, Tokens], ir.Value] = {}
        self.dense: dict[ir.Value, ir.Value] = {}  # what stands for a value that is computed anew, but not packed
        self.slices: dict[object, Packing] = {}
        self.replaced: list[ir.OpView] = []  # that have no result, and so are never dead
        self.checked: set[Assumption | Peak] = set()

    def run(self, default: Placement) -> None:
        inputs = {port.name: (x, port) for x, port in arguments_of(self.function) if port.role == "input"}
        if self.name not in inputs:
            raise CompileError(f"`padding` must name an input, and not `{self.name}`.{suggestion(self.name, inputs)}")
        mask, asked = inputs[self.name]
        if len(shape := shape_of(mask)) != 2 or shape == (1, 1):
            found = tensor_text(shape, dtype_of(mask).name)
            raise CompileError(f"`padding` must name a [batch, positions] input, and `{self.name}` is {found}")
        # The SBP of a mask that arrives on a mesh of its own says nothing about the one that computes.
        sbp = asked.sbp if asked.placement in (None, default) else None
        shared = tuple(x if x == Split(0) else broadcast for x in sbp or ())
        self.start = self.function.entry_block.operations[0]
        with before(self.start):
            packing = Packing(mask, "tokens", shared if Split(0) in shared else None)
        orders = {shape[::-1]: Tokens.at(packing, 1, 0), shape: Tokens.at(packing, 0, 1)}
        self.tokens = {x: [orders[shape_of(x)[:2]]] for x, _ in inputs.values() if shape_of(x)[:2] in orders}
        for op in self.ops:
            with before(op), marked({name: op.attributes[name] for name in op.attributes if "placed." in name}):
                self._rewrite(op)
        end = terminator(self.function)
        for position, (port, value) in enumerate(zip(result_ports(self.function), end.operands, strict=True)):
            if not self._in(value) and not is_static(shape[1]) and shape_of(value)[:2] == shape:
                self.tokens[value] = [orders[shape]]  # as after a convolution. Static sizes could agree by chance
            with ir.InsertionPoint(end), value.location:
                end.operands[position] = self._zeroed(value) if port.role == "output" else self._exact(value, end)
        for op in self.replaced:
            op.operation.erase()

    def _rewrite(self, op: ir.OpView) -> None:
        if isinstance(op, Masked):
            self._attention(op)
        elif isinstance(op, placed.SliceOp | placed.GatherOp) and self._picks_positions(op):
            self._pick(op)
        else:
            self._compute(op)
        for value in op.results:  # in order, which keeps the recursion shallow
            for tokens in self.hollow.get(value, ()):
                self.fillers.of(value, tokens)

    def _compute(self, op: ir.OpView) -> None:
        found = [(x, tokens, _places(op, n, tokens)) for n, x in enumerate(op.operands) for tokens in self._in(x)]
        kept = _distinct([places[-1] for _, _, places in found])
        self.tokens.update(dict.fromkeys(op.results, kept))
        hollow = [(x, tokens, places) for x, tokens, places in found if tokens in self.hollow.get(x, ())]
        ways = {tuple(places) for _, _, places in hollow or found}
        places = list(next(iter(ways))) if len(ways) == 1 else []
        is_worth_it = hollow or (isinstance(op, placed.MatmulOp) and kept)
        if is_worth_it and _is_local(op, places) and (places[-1] or not op.results or self._adds_nothing(op, places)):
            self._copy_packed(op, places)
            self.hollow.update(dict.fromkeys(op.results, _distinct(places[-1:])))
        elif hollow or not self.dense.keys().isdisjoint(op.operands):
            operands = [self._dense(x) for x in op.operands]
            for position, tokens, places in self._dropped(op):
                is_harmless = self._adds_nothing(op, places)
                filler = Filler(0) if is_harmless else self._filler(op.operands[position], tokens, op)
                operands[position] = tokens.filled(operands[position], filler.number)
            self._replace(op, copy_op(op, operands), _distinct([places[-1] for _, _, places in hollow]))

    def _in(self, value: ir.Value) -> list[Tokens]:
        return self.tokens.get(value, [])

    def _dropped(self, op: ir.OpView) -> list[tuple[int, Tokens, Places]]:
        """The hollow axes of operands that the result lacks."""
        hollow = ((n, tokens) for n, x in enumerate(op.operands) for tokens in self.hollow.get(x, ()))
        return [(n, tokens, places) for n, tokens in hollow if not (places := _places(op, n, tokens))[-1]]

    def _adds_nothing(self, op: ir.OpView, places: Places) -> bool:
        """Whether the op sums over tokens, and the terms of padding are zeros."""
        is_sum = isinstance(op, placed.ReduceOp) and op.combiner.value == "sum"
        if is_sum or isinstance(op, placed.MatmulOp | placed.GroupedOuterOp):
            fillers = (self.fillers.of(x, place) for x, place in zip(op.operands[:2], places, strict=False) if place)
            if zeros := [filler for filler in fillers if filler and filler.number == 0]:
                self._check(min(zeros, key=lambda filler: len(filler.assumptions)))
                return True
        return False

    def _copy_packed(self, op: ir.OpView, places: Places) -> None:
        *sources, result = places
        operands = [self._packed(x, at) if at else self._dense(x) for x, at in zip(op.operands, sources, strict=True)]
        shapes = (result.packed_shape(shape_of(x)) if result else shape_of(x) for x in op.results)
        copy = shrunk_copy(op, operands, [tensor_type(shape, dtype_of(op.result)) for shape in shapes])
        if result:
            self.packed[op.result, result] = copy.result
        else:
            self._replace(op, copy, [])

    def _replace(self, op: ir.OpView, copy: ir.OpView, hollow: list[Tokens]) -> None:
        if op.results:
            self.dense[op.result], self.hollow[op.result] = copy.result, hollow
        else:
            self.replaced.append(op)

    def _attention(self, op: Masked) -> None:
        rows = [[x for x in self._in(value) if x == Tokens.at(x.packing, 0, 1)] for value in op.operands]
        tensors = list(op.operands)[: len(op.operands) - len(op.terms)]
        keys = next((x for value in (op.key, op.value) for x in self.hollow.get(value, ())), None)
        queries = next((x for value, own in zip(tensors, rows, strict=False) for x in own if value == op.query), None)
        if any(x not in own for value, own in zip(op.operands, rows, strict=True) for x in self.hollow.get(value, ())):
            self._refuse(op)
        if keys:
            self._check(closed := self.fillers.closes_padding(op, keys.packing) or self._refuse(op))
            if is_additive(op) and math.isfinite(closed.number):
                peaks = build.reduce("max", mask_tensor(op, span(0, mask_shape(op)[2]), mask_shape(op)), [3])
                self._require_peak(peaks, [Tokens.at(queries.packing, 0, 2)] if queries else [], closed.number)
        is_by_key = isinstance(op, placed.AttentionGradientOp) and op.of.value != "query"
        if isinstance(op, placed.AttentionGradientOp) and is_by_key and queries:
            filler = self.fillers.of(op.gradient, queries)
            self._check(filler if filler and filler.number == 0 else self._refuse(op))
        result = _distinct([keys if is_by_key else queries])
        self.tokens[op.result] = result
        if keys and keys == queries and suits_packing(op):
            self.packed[op.result, keys] = packed_attention(op, [self._packed(x, keys) for x in tensors], keys)
            self.hollow[op.result] = result
        elif any(x in self.dense or self.hollow.get(x) for x in op.operands):
            self._replace(op, copy_op(op, [self._zeroed(x, self.hollow) for x in op.operands]), result)

    def _picks_positions(self, op: placed.SliceOp | placed.GatherOp) -> bool:
        hollow = self.hollow.get(op.input, ())
        return any(not _places(op, 0, x)[-1] and not self.fillers.of(op.input, x) for x in hollow)

    def _pick(self, op: placed.SliceOp | placed.GatherOp) -> None:
        """A run of positions has the same run of the mask. Single ones, such as a class token, must not be padding."""
        tokens, *others = self.hollow[op.input]
        if others or op in self.in_loops:
            self._refuse(op)
        operands = [self._dense(op.input), *(self._exact(x, op) for x in list(op.operands)[1:])]
        if isinstance(op, placed.SliceOp) and shape_of(op.result)[op.dim.value] != 1:
            self.tokens[op.result] = [self._sliced(op, tokens)]
            self._replace(op, copy_op(op, operands), self.tokens[op.result])
            return
        are_real = [tokens.is_real(shape_of(op.input)), *operands[1:]]
        self._require(copy_op(op, are_real, [tensor_type(shape_of(op.result), dtypes.BOOL)]).result)
        self._replace(op, copy_op(op, operands), [])

    def _sliced(self, op: placed.SliceOp, tokens: Tokens) -> Tokens:
        if Split(op.dim.value) not in tokens.axes:
            self._refuse(op)
        dim, start, step = tokens.axes.index(Split(op.dim.value)), size_from(op.start), op.step.value
        picked = span(start, start + shape_of(op.result)[op.dim.value] * step, step)
        if (key := (tokens.packing, dim, picked)) not in self.slices:
            with before(self.start):
                mask = build.slice_(tokens.packing.mask, dim, picked)
                self.slices[key] = Packing(mask, f"tokens{len(self.slices) + 1}", tokens.packing.sbp)
        return Tokens(self.slices[key], tokens.axes)

    def _packed(self, value: ir.Value, tokens: Tokens) -> ir.Value:
        """What leads to a value that is not hollow is packed too, as far back as each token stands alone."""
        if (value, tokens) not in self.packed:
            op = None if value in self.dense or self.hollow.get(value) else producer(value)
            places = _places(op, len(op.operands), tokens) if op and not isinstance(op, Masked) else []
            if op and places and _is_local(op, places) and (any(places[:-1]) or isinstance(op, placed.BroadcastOp)):
                with op.location:
                    self._copy_packed(op, places)
            else:
                self.packed[value, tokens] = tokens.pack(self._dense(value))
        return self.packed[value, tokens]

    def _dense(self, value: ir.Value) -> ir.Value:
        """In its own shape, with anything at hollow positions."""
        if value in self.dense or not self.hollow.get(value):
            return self.dense.get(value, value)
        (tokens,) = self.hollow[value]
        return tokens.unpack(self.packed[value, tokens], shape_of(value))

    def _zeroed(self, value: ir.Value, axes: dict[ir.Value, list[Tokens]] | None = None) -> ir.Value:
        result = self._dense(value)
        is_unpacked = value not in self.dense and self.hollow.get(value)
        for tokens in () if is_unpacked else (axes or self.tokens).get(value, ()):
            result = tokens.filled(result, 0)
        return result

    def _exact(self, value: ir.Value, user: ir.OpView) -> ir.Value:
        result = self._dense(value)
        for tokens in self.hollow.get(value, ()):
            result = tokens.filled(
                result, self._filler(value, tokens, defining_op(value) if not user.results else user).number
            )
        return result

    def _filler(self, value: ir.Value, tokens: Tokens, user: ir.OpView) -> Filler:
        filler = self.fillers.of(value, tokens) or self._refuse(user)
        self._check(filler)
        return filler

    def _check(self, filler: Filler) -> None:
        for assumption in filler.assumptions - self.checked:
            value, shape = assumption.value, shape_of(assumption.value)
            with value.location:
                if isinstance(assumption, Peak):
                    self._require_peak(self._dense(value), self.hollow.get(value, []), assumption.masked)
                    continue
                if self.hollow.get(value):
                    self._refuse(defining_op(value))
                holds = build.elementwise(
                    "eq", self._dense(value), build.full(shape, assumption.number, dtype_of(value))
                )
                self._require(build.elementwise("or", assumption.tokens.is_real(shape), holds))
        self.checked |= filler.assumptions

    def _require_peak(self, peak: ir.Value, hollow: Sequence[Tokens], masked: float) -> None:
        for tokens in hollow:
            peak = tokens.filled(peak, 0)
        limit = build.full(shape_of(peak), -masked / 2, dtype_of(peak))
        is_too_large = build.elementwise("ge", build.elementwise("abs", peak), limit)  # a NaN is not
        self._require(build.elementwise("eq", is_too_large, build.full(shape_of(peak), 0, dtypes.BOOL)))

    def _require(self, condition: ir.Value) -> None:
        problem = f"this reads a position that `{self.name}` marks as padding, which the plan does not compute"
        build.check(condition, source.describe(source.current_location(), problem, is_for_plan=True))

    def _refuse(self, op: ir.OpView) -> NoReturn:
        raise source.SourceError(
            op.location,
            f"this reads the positions that `{self.name}` marks as padding, which `padding=` does not compute",
            f"Mask them first, as in (x * {self.name}[..., None]).sum(1), or compile without `padding`.",
        )


def _places(op: ir.OpView, position: int, tokens: Tokens) -> Places:
    """Where the tokens of one operand, or of the result, are in all of them."""
    if op not in rule or isinstance(op, LOOP_OPS):
        return [None] * (len(op.operands) + 1)
    factors = factors_of(op)
    everyone = (*factors.operands, factors.result)
    choices = tokens.choices(everyone[position])
    if choices and isinstance(op, placed.ConcatOp | placed.SliceOp):
        choices = None if any(axis.dim == op.dim.value for axis in tokens.present.values()) else choices
    return [tokens.in_dims(choices, dims) if choices else None for dims in everyone]


def _is_local(op: ir.OpView, places: Places) -> bool:
    """Whether each tensor of the op has both axes or neither."""
    if (known := next((n for n, place in enumerate(places) if place), None)) is None:
        return False
    factors, tokens = factors_of(op), places[known]
    everyone = (*factors.operands, factors.result)
    assert tokens
    chosen = {choice.factor for choice in (tokens.choices(everyone[known]) or {}).values()}
    return all(place or chosen.isdisjoint(sum(dims, ())) for place, dims in zip(places, everyone, strict=True))


def _distinct(places: Sequence[Tokens | None]) -> list[Tokens]:
    return list(dict.fromkeys(filter(None, places)))
