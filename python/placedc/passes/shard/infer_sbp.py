"""Give every value a layout, and note on each op the layouts that it needs.

Before:  %w = parameter {sbp = [S(1)]};  %y = matmul %x, %w;  %z = add %y, (broadcast %bias)
After:   %x is [B];  %w, %y and %z are [S(1)];  %bias is [S(0)]

Forwards, each op takes the signature that is cheapest to reach from its operands. Backwards, an op that is still
replicated is split if all its users would slice it the same way, and so is a weight or an input that was given no SBP.
What `search-sbp` chose overrules both.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache

from mlir import ir
from mlir.dialects import func

from placedc.errors import LayoutError
from placedc.ir.attributes import NEEDS
from placedc.ir.build import anchor_of, asked_sbp, producer
from placedc.ir.dialect import placed
from placedc.ir.factors import Factors, Signature, choices_near, exact_choice, layouts_of
from placedc.ir.functions import (
    arguments_of,
    body_ops,
    functions,
    result_ports,
    terminator,
    update_type,
)
from placedc.ir.loops import has_loops
from placedc.ir.rewrite import users
from placedc.ir.rules import before_broadcast, factors_of
from placedc.ir.source import SourceError
from placedc.ir.types import dtype_of, layout_from, placement_of, set_where, shape_of, to_attribute
from placedc.layout import Layout, Partial, Placement, Sbp, Shape, Split, broadcast
from placedc.layout.routes import moved_on_axis
from placedc.passes.options import Options
from placedc.passes.shard.context_parallel import ATTENTIONS, by_balance, resumed
from placedc.passes.shard.layout_overrides import Overrides

Settled = dict[tuple[str, Placement], Layout]  # weights and state, which all entries share
Slots = dict[tuple[str, int], Layout]  # by loop and slot


def infer_sbp(module: ir.Module, options: Options) -> None:
    settled: Settled = {}
    overrides = Overrides(module)
    for function in functions(module):
        slots = _Inference(function, settled, Overrides(module), {}).slot_layouts() if has_loops(function) else {}
        _Inference(function, settled, overrides, slots).run()
    overrides.finish()


class _Inference:
    def __init__(self, function: func.FuncOp, settled: Settled, overrides: Overrides, slots: Slots) -> None:
        self.slots = slots
        self.function, self.settled, self.overrides = function, settled, overrides
        self.layouts: dict[ir.Value, Layout] = {}
        self.given: set[ir.Value] = set()  # whose layout is not ours to choose
        self.needs: dict[ir.OpView, list[Layout]] = {}
        self.boxed: dict[ir.Value, frozenset[Layout]] = {}  # further layouts that earlier ops have paid for
        self.choices: dict[Hashable, list[Signature]] = {}  # by all that they follow from, which layers repeat
        self.signatures: dict[ir.OpView, tuple[Factors, list[Signature]]] = {}
        self.keys: dict[ir.Value, str] = {}
        self.resumed: dict[ir.Value, Layout] = {}  # what an attention's users take its result for

    def slot_layouts(self) -> Slots:
        """A loop's slot should start as an iteration leaves it, or else it is boxed in each."""
        self._sweep_forwards()
        nexts = (op for op in body_ops(self.function) if isinstance(op, placed.CarryNextOp))
        return {(op.loop.value, op.slot.value): self.layouts[op.input].combined() for op in nexts}

    def _sweep_forwards(self) -> None:
        for argument, port in arguments_of(self.function):
            self._start(argument, port.sbp, argument.location, port.name if port.role == "state" else None)
        for op in body_ops(self.function):
            self._forwards(op)

    def run(self) -> None:
        ops, arguments = body_ops(self.function), list(self.function.arguments)
        self._sweep_forwards()
        for op in reversed(ops):
            self._backwards(op)
        for argument in arguments:
            self._follow_users(argument)
        self.needs[terminator(self.function)] = list(self._returned())

        for value, key in self.keys.items():
            self.settled[key, self.layouts[value].placement] = self.layouts[value]
        for value, layout in self.layouts.items():
            set_where(value, layout)
        for op, layouts in self.needs.items():
            op.attributes[NEEDS] = ir.ArrayAttr.get([to_attribute(layout) for layout in layouts])
        update_type(self.function)

    def _start(self, value: ir.Value, sbp: Sequence[Sbp] | None, loc: ir.Location, key: str | None = None) -> None:
        """A value whose layout does not follow from any operand's."""
        placement = placement_of(value)
        layout = self.settled.get((key, placement)) if key else None
        if layout is None and (sbp := sbp or self.overrides.sbp(value)):
            try:
                layout = Layout.of(placement, list(sbp), shape_of(value))
            except LayoutError as error:
                raise SourceError(loc, str(error)) from None
        if layout:
            self.given.add(value)
        if key:
            self.keys[value] = key
        self.layouts[value] = layout or Layout.replicated(placement)

    def _forwards(self, op: ir.OpView) -> None:
        if isinstance(op, placed.ParameterOp):
            self._start(op.result, asked_sbp(op), op.location, op.key.value)
        elif isinstance(op, placed.FromLocalOp):
            self._start(op.result, layout_from(op.layout).sbp, op.location)
            self.needs[op] = [Layout.replicated(placement_of(shard)) for shard in op.shards]
        elif isinstance(op, placed.ToLocalOp):
            self._start(op.result, [broadcast], op.location)
            self.needs[op] = [layout_from(op.layout).combined()]  # insert-boxing makes the terms of a partial anew
        elif isinstance(op, placed.ToGlobalOp) and (asked_sbp(op) or placement_of(op.input) != placement_of(op.result)):
            self._start(op.result, asked_sbp(op), op.location)
            if op.result not in self.given:
                self.layouts[op.result] = _carried_over(
                    self.layouts[op.input], placement_of(op.result), shape_of(op.input)
                )
            self.needs[op] = [self.layouts[op.result]]
        elif isinstance(op, placed.CarryOp) and (slot := self.slots.get((op.loop.value, op.slot.value))):
            self._start(op.result, _carried_over(slot, placement_of(op.result), shape_of(op.result)).sbp, op.location)
            self.needs[op] = [self.layouts[op.result]]
        else:
            self._choose(op)
        for operand, layout in zip(op.operands, self.needs.get(op, []), strict=True):
            self.boxed[operand] = self.boxed.get(operand, frozenset()) | {layout}

    def _choose(self, op: ir.OpView) -> None:
        factors = factors_of(op)
        key = factors, tuple(op.results.types), tuple(map(self._situation, op.operands))
        if (chosen := self.choices.get(key)) is None:
            chosen = self.choices[key] = self._cheapest(op, factors)
        self._adopt(op, factors, self.overrides.signatures(op, factors, list(chosen)))
        if isinstance(op, ATTENTIONS):
            self.resumed[op.result] = resumed(op, self.layouts[op.result], list(map(self._apparent, op.operands)))

    def _apparent(self, value: ir.Value) -> Layout:
        return self.resumed.get(value) or self.layouts[value]

    def _situation(self, value: ir.Value) -> Hashable:
        """All that the cost of boxing the value depends on."""
        source = (op.dims, self._situation(op.input)) if isinstance(op := producer(value), placed.BroadcastOp) else None
        return value.type, self._apparent(value), self.boxed.get(value), source

    def _cheapest(self, op: ir.OpView, factors: Factors) -> list[Signature]:
        mesh = placement_of(anchor_of(op)).mesh
        chosen = [factors.replicated()] * len(mesh)
        for axis, ranks in enumerate(mesh):
            have = tuple(self._apparent(operand).sbp[axis] for operand in op.operands)
            balanced = by_balance(op, factors, have, ranks)
            options = [x for x in balanced or _candidates(factors, have) if self._allows(op, factors, chosen, axis, x)]
            if len(options) > 1 and not balanced:
                options.sort(key=lambda option: self._cost(op, option, axis, ranks))
            chosen[axis] = options[0] if options else factors.replicated()
        return chosen

    def _cost(self, op: ir.OpView, signature: Signature, axis: int, ranks: int) -> int:
        pairs = zip(op.operands, signature.operands, strict=True)
        return sum(self._boxing_cost(operand, sbp, axis, ranks) for operand, sbp in pairs)

    def _boxing_cost(self, value: ir.Value, wanted: Sbp, axis: int, ranks: int) -> int:
        have = self._apparent(value)
        if isinstance(op := producer(value), placed.BroadcastOp):  # insert-boxing boxes what is broadcast instead
            return self._boxing_cost(op.input, before_broadcast(op, wanted), axis, ranks)
        versions = [have, *(layout for layout in self.boxed.get(value, ()) if layout.placement == have.placement)]
        moved = min(moved_on_axis(shape_of(value), layout.sbp[axis], wanted, ranks) for layout in versions)
        return moved * dtype_of(value).itemsize

    def _allows(self, op: ir.OpView, factors: Factors, chosen: list[Signature], axis: int, option: Signature) -> bool:
        if len(chosen) == 1:
            return True
        trial = [*chosen[:axis], option, *chosen[axis + 1 :]]
        shapes = [shape_of(value) for value in (*op.operands, *op.results)]
        return factors.allows(placement_of(anchor_of(op)), trial, shapes)

    def _adopt(self, op: ir.OpView, factors: Factors, chosen: list[Signature]) -> None:
        *self.needs[op], result = layouts_of(placement_of(anchor_of(op)), chosen)
        self.signatures[op] = factors, chosen
        self.layouts.update(dict.fromkeys(op.results, result))

    def _backwards(self, op: ir.OpView) -> None:
        if op not in self.signatures:
            if self._follow_users(op.result) and isinstance(op, placed.ToGlobalOp):
                self.needs[op] = [self.layouts[op.result]]
        elif op.results and op not in self.overrides.overruled:
            factors, chosen = self.signatures[op]
            for axis, split in self._wishes(op.result):
                choice = exact_choice(factors.result, split)
                if choice and chosen[axis] == factors.replicated():
                    option = factors.splitting(choice)
                    if self._allows(op, factors, chosen, axis, option) and not self._was_gathered(op, axis):
                        chosen[axis] = option
                        self._adopt(op, factors, chosen)

    def _was_gathered(self, op: ir.OpView, axis: int) -> bool:
        """Whether later ops count on an operand being whole, so that splitting this op would add a boxing."""
        return any(self.layouts[x].sbp[axis] != broadcast and len(users(x)) > 1 for x in op.operands)

    def _follow_users(self, value: ir.Value) -> bool:
        """Splits a value that has no operands to go by. Says whether it was free to."""
        if value in self.given:
            return False
        for axis, split in self._wishes(value):
            trial = self.layouts[value].with_axis(axis, split)
            if self.layouts[value].sbp[axis] == broadcast and trial.fits(shape_of(value)):
                self.layouts[value] = trial
        return True

    def _wishes(self, value: ir.Value) -> Iterator[tuple[int, Split]]:
        """The axes on which every user needs the same split. The return is content with any layout."""
        wanted = [self.needs[op][position] for op, position in users(value) if op in self.needs]
        if wanted and all(layout.placement == self.layouts[value].placement for layout in wanted):
            for axis, sbp in enumerate(wanted[0].sbp):
                if isinstance(sbp, Split) and all(layout.sbp[axis] == sbp for layout in wanted):
                    yield axis, sbp

    def _returned(self) -> Iterator[Layout]:
        """What is written back keeps its layout. An output is a partial only if the user said so."""
        kept = {(port.role, port.name): self.layouts[x] for x, port in arguments_of(self.function)}
        for value, port in zip(terminator(self.function).operands, result_ports(self.function), strict=True):
            layout = self.layouts[value]
            if value not in self.given:
                layout = layout.combined()
            yield kept.get((port.role, port.name), layout)


@lru_cache(maxsize=4096)
def _candidates(factors: Factors, have: tuple[Sbp, ...]) -> tuple[Signature, ...]:
    """The signatures that the operands suggest. Of equally cheap ones the first is best."""
    splits = [
        factors.splitting(choice)
        for dims, sbp in zip(factors.operands, have, strict=True)
        if isinstance(sbp, Split)
        for choice in choices_near(dims, sbp)
    ]
    if staying := [option for option in splits if option.factor and option.factor.stays]:
        return (staying[0],)
    # A partial passes only if it is one already: making one of a bias would just put off the boxing.
    partials = [
        factors.passing(linear)
        for linear in factors.linear
        if all(have[position] == Partial(linear.combiner) for position in linear.operands)
    ]
    return (*dict.fromkeys(splits), factors.replicated(), *partials)


def _carried_over(layout: Layout, placement: Placement, shape: Shape) -> Layout:
    """A value keeps its splits on a new mesh, if they make sense there."""
    moved = Layout(placement, layout.combined().sbp)
    return moved if len(layout.sbp) == len(placement.mesh) and moved.fits(shape) else Layout.replicated(placement)
