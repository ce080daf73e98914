"""The attributes that say which stage and which microbatch an op belongs to."""

from typing import NamedTuple

from mlir import ir

from placedc.ir.types import integer, placement_from, to_attribute
from placedc.layout import Placement

_STAGE, _PLACEMENT, _MICROBATCH = "placed.stage", "placed.placement", "placed.microbatch"


class Stage(NamedTuple):
    number: int
    placement: Placement


def set_stage(op: ir.OpView, stage: Stage) -> None:
    op.attributes[_STAGE], op.attributes[_PLACEMENT] = integer(stage.number), to_attribute(stage.placement)


def copy_stage(source: ir.OpView, target: ir.OpView) -> None:
    for name in (_STAGE, _PLACEMENT) if has_stage(source) else ():
        target.attributes[name] = source.attributes[name]


def has_stage(op: ir.OpView) -> bool:
    return _STAGE in op.attributes


def take_stage(op: ir.OpView) -> Stage | None:
    """Reads the op's stage and removes it, so that equal ops can merge."""
    if not has_stage(op):
        return None
    return Stage(_take(op, _STAGE).value, placement_from(_take(op, _PLACEMENT)))


def set_microbatch(op: ir.OpView, number: int) -> None:
    op.attributes[_MICROBATCH] = integer(number)


def take_microbatch(op: ir.OpView) -> int | None:
    return _take(op, _MICROBATCH).value if _MICROBATCH in op.attributes else None


def _take(op: ir.OpView, name: str) -> ir.Attribute:
    attribute = op.attributes[name]
    del op.attributes[name]
    return attribute
