"""The places in a program at which a layout is decided, what each may choose, and how long its value is held."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc.errors import LayoutError
from placedc.ir.access import is_view
from placedc.ir.attributes import ZERO_SPLIT, ZERO_STATES
from placedc.ir.build import asked_sbp, is_cast
from placedc.ir.dialect import placed
from placedc.ir.factors import Factors, Signature, each, exact_choice
from placedc.ir.functions import arguments_of, body_ops, functions, result_ports, terminator
from placedc.ir.rules import factors_of
from placedc.ir.source import SourceError, module_of
from placedc.ir.symbols import symbols_named_by
from placedc.ir.types import bytes_of, items_from, layout_from, placement_of, shape_of, string_from
from placedc.layout import Layout, Partial, Placement, Sbp, Shape, Split
from placedc.search.cost import is_free
from placedc.sizes import estimate

Splits = Mapping[ir.Value, Collection[Split]]
OWN, COMBINED = -1, -2  # as a use's position: the user's own layout, and that with no partials


class Use(NamedTuple):
    user: "Site"
    position: int
    broadcasts: tuple[placed.BroadcastOp, ...]  # between the value and its user. It is boxed ahead of them
    step: int


@dataclass(eq=False)
class Site:
    """An op or an argument."""

    op: ir.OpView | None
    value: ir.Value | None
    module: str
    placement: Placement
    shapes: tuple[Shape, ...]  # of the operands, then of the result
    step: int
    factors: Factors | None = None
    menu: tuple[Signature, ...] = ()  # what any one mesh axis may take
    fixed: tuple[Layout, ...] = ()  # if there is no choice
    key: str | None = None  # of a weight or a state, which has one layout in all entries
    is_shared_out: bool = False  # it is split on every mesh axis on which it can be
    operands: list["Site"] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    is_constant: bool = False  # computed at load
    is_stored: bool = True
    is_resident: bool = False  # held from call to call
    reads_until: int = 0  # the step of the last kernel that it is fused into
    held_until: int = 0

    def may_be(self, partial: Partial) -> bool:
        results = self.fixed[-1].sbp if self.fixed else (signature.result for signature in self.menu)
        return partial in results


def find_sites(module: ir.Module, splits: Splits) -> list[Site]:
    """In program order, entry after entry. `splits` has those worth trying for each value."""
    sites: list[Site] = []
    for function in functions(module):
        first = len(sites)
        _Finder(sites, splits).run(function)
        for site in reversed(sites[first:]):
            _find_lifetime(site)
    return sites


class _Finder:
    def __init__(self, sites: list[Site], splits: Splits) -> None:
        self.sites, self.splits = sites, splits
        self.origins: dict[ir.Value, tuple[Site, tuple[placed.BroadcastOp, ...]]] = {}

    def run(self, function: func.FuncOp) -> None:
        arguments, attributes = {}, function.attributes
        shared_out = set(map(string_from, items_from(attributes[ZERO_STATES]))) if ZERO_STATES in attributes else set()
        for argument, port in arguments_of(function):
            site = arguments[port.role, port.name] = self._free_standing(None, argument, port.sbp)
            site.is_resident, site.key = True, port.name if port.role == "state" else None
            site.is_shared_out = site.key in shared_out
        for op in body_ops(function):
            self._visit(op)
        for value, port in zip(terminator(function).operands, result_ports(function), strict=True):
            site, broadcasts = self.origins[value]
            home = arguments.get((port.role, port.name))
            site.uses.append(Use(home, OWN, broadcasts, site.step) if home else Use(site, COMBINED, (), site.step))
            if site.operands:  # an output has a buffer of its own, and a state is written in place
                site.is_resident, site.is_stored = not home, not home

    def _visit(self, op: ir.OpView) -> None:
        if isinstance(op, placed.BroadcastOp):
            site, broadcasts = self.origins[op.input]
            self.origins[op.result] = site, (op, *broadcasts)
            return
        operands = [self.origins[operand] for operand in op.operands]
        if isinstance(op, placed.ParameterOp) or is_move(op):
            site = self._free_standing(op, op.result, asked_sbp(op))
        else:
            site = self._add(op, op.result if op.results else None)
            if isinstance(op, placed.ToLocalOp):
                site.fixed = layout_from(op.layout), Layout.replicated(site.placement)
            elif isinstance(op, placed.FromLocalOp):
                site.fixed = *(Layout.replicated(placement_of(x)) for x in op.shards), layout_from(op.layout)
            else:
                site.factors = factors_of(op)
                site.menu = (*self._splits(site.factors, [*op.operands, *op.results]), *_passes(site.factors, operands))
        site.operands = [origin for origin, _ in operands]
        site.is_shared_out = ZERO_SPLIT in op.attributes
        site.is_constant = all(origin.is_constant for origin in site.operands) and not symbols_named_by(op)
        for position, (origin, broadcasts) in enumerate(operands):
            origin.uses.append(Use(site, position, broadcasts, site.step))
        if isinstance(op, placed.ParameterOp):
            site.is_resident, site.key = True, op.key.value

    def _add(self, op: ir.OpView | None, value: ir.Value | None) -> Site:
        operands = list(op.operands) if op else []
        anchor = operands[0] if value is None else value
        shapes = (*map(shape_of, operands), () if value is None else shape_of(value))
        site = Site(op, value, module_of((op or anchor).location), placement_of(anchor), shapes, len(self.sites))
        self.sites.append(site)
        if value is not None:
            self.origins[value] = site, ()
        return site

    def _free_standing(self, op: ir.OpView | None, value: ir.Value, asked: tuple[Sbp, ...] | None) -> Site:
        """A value whose layout does not follow from an operand's."""
        site = self._add(op, value)
        if asked:
            try:
                site.fixed = (Layout.of(site.placement, list(asked), shape_of(value)),) * len(site.shapes)
            except LayoutError as error:
                raise SourceError(value.location, str(error)) from None
        else:
            dims = each("d", shape_of(value))
            site.factors = Factors((dims,) * (len(site.shapes) - 1), dims)
            site.menu = self._splits(site.factors, [value] * len(site.shapes))
        return site

    def _splits(self, factors: Factors, values: list[ir.Value]) -> tuple[Signature, ...]:
        return _menu(factors, tuple(tuple(self.splits.get(value, ())) for value in values))


def is_move(op: ir.OpView) -> bool:
    """Whether the op is a `to_global` that has a say in its result's layout."""
    if not isinstance(op, placed.ToGlobalOp):
        return False
    return op.sbp is not None or placement_of(op.input) != placement_of(op.result)


@lru_cache(maxsize=4096)
def _menu(factors: Factors, splits: tuple[tuple[Split, ...], ...]) -> tuple[Signature, ...]:
    pairs = zip((*factors.operands, factors.result), splits, strict=False)
    choices = {choice for dims, found in pairs for split in found if (choice := exact_choice(dims, split))}
    useful = (choice for choice in choices if choice.factor.size not in (0, choice.outer * choice.unit))
    return factors.replicated(), *map(
        factors.splitting, sorted(useful, key=lambda x: (x.factor.name, *map(estimate, x[1:])))
    )


def _passes(factors: Factors, operands: list[tuple[Site, tuple[placed.BroadcastOp, ...]]]) -> Iterator[Signature]:
    """Making a partial of what cannot be one by itself would just put off a boxing."""
    for linear in factors.linear:
        needed = (operands[position] for position in linear.operands)
        if all(not broadcasts and site.may_be(Partial(linear.combiner)) for site, broadcasts in needed):
            yield factors.passing(linear)


def _find_lifetime(site: Site) -> None:
    """Follows `fuse` and `fold-constants` only where they are sure to save memory, so it errs towards too much."""
    ends = (use.user.reads_until if use.position >= 0 else use.step for use in site.uses)
    site.reads_until, site.held_until = site.step, max(ends, default=site.step)
    if site.op is None or site.is_resident:
        return
    if is_free(site.op) or _is_fused(site):
        site.is_stored, site.reads_until = False, site.held_until
    site.is_resident = site.is_stored and site.is_constant


def _is_fused(site: Site) -> bool:
    if not isinstance(site.op, placed.ElementwiseOp):
        return False
    if site.is_constant and is_cast(site.op) and bytes_of(site.op.result) > 2 * bytes_of(site.op.inputs[0]):
        return True
    users = {use.user for use in site.uses if use.position >= 0}
    if len(users) != 1 or any(use.broadcasts for use in site.uses):
        return False
    user = users.pop()
    while is_view(user.op) and len(user.uses) == 1 and user.uses[0].position >= 0 and not user.uses[0].broadcasts:
        user = user.uses[0].user
    return isinstance(user.op, placed.ElementwiseOp | placed.ReduceOp) and user.is_constant == site.is_constant
