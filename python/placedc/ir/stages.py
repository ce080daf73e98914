"""The attributes that say which stage and which microbatch an op belongs to."""

from typing import NamedTuple

from mlir import ir

from placedc.ir.attributes import MICROBATCH, STAGE, STAGE_PLACEMENT
from placedc.ir.types import integer, integer_from, placement_from, to_attribute
from placedc.layout import Placement


class Stage(NamedTuple):
    number: int
    placement: Placement


def stage_attributes(stage: Stage | None) -> dict[str, ir.Attribute]:
    return {} if stage is None else {STAGE: integer(stage.number), STAGE_PLACEMENT: to_attribute(stage.placement)}


def set_stage(op: ir.OpView, stage: Stage) -> None:
    for name, attribute in stage_attributes(stage).items():
        op.attributes[name] = attribute


def copy_stage(source: ir.OpView, target: ir.OpView) -> None:
    for name in (STAGE, STAGE_PLACEMENT) if has_stage(source) else ():
        target.attributes[name] = source.attributes[name]


def has_stage(op: ir.OpView) -> bool:
    return STAGE in op.attributes


def stage_of(op: ir.OpView) -> Stage | None:
    return (
        Stage(integer_from(op.attributes[STAGE]), placement_from(op.attributes[STAGE_PLACEMENT]))
        if has_stage(op)
        else None
    )


def take_stage(op: ir.OpView) -> Stage | None:
    """Reads the op's stage and removes it, so that equal ops can merge."""
    if stage := stage_of(op):
        del op.attributes[STAGE], op.attributes[STAGE_PLACEMENT]
    return stage


def set_microbatch(op: ir.OpView, number: int) -> None:
    op.attributes[MICROBATCH] = integer(number)


def microbatch_of(op: ir.OpView) -> int | None:
    return integer_from(op.attributes[MICROBATCH]) if MICROBATCH in op.attributes else None


def take_microbatch(op: ir.OpView) -> int | None:
    return integer_from(_take(op, MICROBATCH)) if MICROBATCH in op.attributes else None


def _take(op: ir.OpView, name: str) -> ir.Attribute:
    attribute = op.attributes[name]
    del op.attributes[name]
    return attribute
