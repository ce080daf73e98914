"""Give every value a placement.

Before:  %g = to_global %x {placement = #q};  %y = matmul %g, %w
After:   %x is on the default placement; %g, %w and %y are on #q

An op goes to the stage that claims it, or else where its operands are: it follows a `to_global` first, then the latest
stage, then the default. What depends on no input (weights, constants, random values) is made wherever it is used. In a
pipeline, so is what no stage claims and depends only on inputs, such as a mask. An argument that has a placement of
its own stays there, and is moved to the ops that read it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mlir import ir
from mlir.dialects import func

from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions, terminator, update_type
from placedc.ir.rewrite import before, copy_op, users
from placedc.ir.source import SourceError, source_of
from placedc.ir.stages import Stage, stage_of, take_stage
from placedc.ir.types import layout_from, placement_from, set_where, to_attribute, where_of
from placedc.layout import Placement
from placedc.passes.options import Options

Wishes = Callable[[ir.OpView, int], Placement | None]


class Home(NamedTuple):
    placement: Placement
    cause: ir.OpView | None = None  # the op that chose it, if a `to_global` or a `local_map` did
    stage: int = -1

    @property
    def is_shard(self) -> bool:
        return isinstance(self.cause, placed.ToLocalOp)


def assign_placements(module: ir.Module, options: Options) -> None:
    states: dict[str, Placement] = {}
    for function in functions(module):
        first_stages = _first_stages(function)
        _place_forwards(function, options.placement)
        wanted_by = _wishes(function, options.placement)
        _place_backwards(function, options.placement, wanted_by)
        order = {op: number for number, op in enumerate(body_ops(function))}
        for argument, port in arguments_of(function):
            if port.placement:
                set_where(argument, port.placement)
            elif where_of(argument) is None:
                uses = sorted(users(argument), key=lambda use: order.get(use[0], len(order)))
                wanted = list(filter(None, (wanted_by(*use) for use in uses))) or [options.placement]
                home = first_stages[argument] if first_stages.get(argument) in wanted else wanted[0]
                set_where(argument, states.setdefault(port.name, home) if port.role == "state" else home)
        _move_strays(function)
        update_type(function)


def _first_stages(function: func.FuncOp) -> dict[ir.Value, Placement]:
    """For each value, where the earliest stage that needs it is. Copies of a mask or a guard have no say in that."""
    first: dict[ir.Value, Stage] = {}
    for op in reversed(body_ops(function)):
        if stage := stage_of(op) or next((first[result] for result in op.results if result in first), None):
            for operand in op.operands:
                if operand not in first or stage.number <= first[operand].number:
                    first[operand] = stage
    return {value: stage.placement for value, stage in first.items()}


def _place_forwards(function: func.FuncOp, default: Placement) -> None:
    ports = arguments_of(function)
    from_inputs = {argument for argument, port in ports if port.role == "input"}
    claims = {op: take_stage(op) for op in body_ops(function)}
    homes = {} if any(claims.values()) else dict.fromkeys(from_inputs, Home(default))
    for op, stage in claims.items():
        known = [homes[operand] for operand in op.operands if operand in homes]
        if not from_inputs.isdisjoint(op.operands):
            from_inputs.update(op.results)
            if stage and not any(home.is_shard for home in known):
                known = [Home(stage.placement, stage=stage.number)]
        home = _requested(op, known, default) or _common(op, known)
        if home:
            homes.update(dict.fromkeys(op.results, home))
    for value, home in homes.items():
        set_where(value, home.placement)


def _requested(op: ir.OpView, known: list[Home], default: Placement) -> Home | None:
    if isinstance(op, placed.FromLocalOp):
        return Home(layout_from(op.layout).placement, op)
    if isinstance(op, placed.ToLocalOp):
        return Home(_alone(layout_from(op.layout).placement, op.rank.value), op)
    if not isinstance(op, placed.ToGlobalOp):
        return None
    if known and known[0].is_shard:
        raise SourceError(op.location, "pc.to_global was given a shard from inside pc.local_map")
    if op.placement is not None:
        return Home(placement_from(op.placement), op)
    home = known[0] if known else Home(default)
    return home if op.device is None else Home(replace(home.placement, device=op.device.value), op)


def _common(op: ir.OpView, known: list[Home]) -> Home | None:
    chosen = max(known, key=lambda home: (home.cause is not None, home.stage), default=None)
    for other in known:
        assert chosen
        if other.is_shard != chosen.is_shard:
            shard, whole = (other, chosen) if other.is_shard else (chosen, other)
            raise SourceError(
                op.location,
                f"this op mixes a global value on {whole.placement} with a shard on {shard.placement} "
                "from inside pc.local_map",
                "Pass the global value to the mapped function as an argument.",
            )
        if other.cause and chosen.cause and other.placement != chosen.placement:
            raise SourceError(
                op.location,
                f"this op has operands on different placements: {chosen.placement} and {other.placement}",
                f"They were set at {source_of(chosen.cause.location)} and {source_of(other.cause.location)}. "
                f'Move one: pc.to_global(value, "{chosen.placement}").',
            )
    return chosen


def _wishes(function: func.FuncOp, default: Placement) -> Wishes:
    """An SBP in the options is meant for the default mesh, also where the model moves what it makes of the weight."""
    annotated = {x for x, port in arguments_of(function) if port.sbp}
    for op in body_ops(function):
        if "sbp" in op.attributes or not annotated.isdisjoint(op.operands):
            annotated.update(op.results)

    def wanted_by(op: ir.OpView, position: int) -> Placement | None:
        stays = isinstance(op, placed.ToGlobalOp) and op.input in annotated
        return default if stays else _wanted_by(op, position)

    return wanted_by


def _place_backwards(function: func.FuncOp, default: Placement, wanted_by: Wishes) -> None:
    for op in reversed(body_ops(function)):
        if not op.results or where_of(op.result) is not None:
            continue
        uses: dict[Placement | None, list[tuple[ir.OpView, int]]] = defaultdict(list)
        for user, position in users(op.result):
            uses[wanted_by(user, position)].append((user, position))
        first, *others = list(filter(None, uses)) or [default]
        set_where(op.result, first)
        for placement in others:
            with before(op):
                copy = copy_op(op, list(op.operands)).result
            set_where(copy, placement)
            for user, position in uses[placement]:
                user.operands[position] = copy


def _wanted_by(op: ir.OpView, position: int) -> Placement | None:
    """Where an op would have an operand; None if it can take it anywhere."""
    if isinstance(op, placed.ToLocalOp | placed.FromLocalOp):
        mesh = layout_from(op.layout).placement
        return mesh if isinstance(op, placed.ToLocalOp) else _alone(mesh, mesh.ranks[position])
    where = where_of(op.result) if op.results else None
    assert where is None or isinstance(where, Placement)
    return where


def _move_strays(function: func.FuncOp) -> None:
    """Leaves `to_global` as the only op that is not where its operands are."""
    for op in [*body_ops(function), terminator(function)]:
        for position, operand in enumerate(op.operands):
            wanted = _wanted_by(op, position)
            if wanted and wanted != where_of(operand) and not isinstance(op, placed.ToGlobalOp):
                with before(op):
                    moved = placed.ToGlobalOp(operand.type, operand, placement=to_attribute(wanted)).result
                set_where(moved, wanted)
                op.operands[position] = moved


def _alone(mesh: Placement, rank: int) -> Placement:
    return Placement(mesh.device, (1,), (rank,))
