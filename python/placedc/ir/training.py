"""The attributes of a training step: its settings, and which part of the step each op belongs to."""

from typing import Literal, NamedTuple, cast

from mlir import ir
from mlir.dialects import func

from placedc.ir.access import is_view
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.rewrite import users
from placedc.ir.types import dtype_of, integer, integer_from, shape_of, size_of, string_from, tensor_type, where_of

Phase = Literal["forward", "backward", "update"]

_SCHEDULE, _MATMULS = "placed.schedule", "placed.matmuls"  # on a function
_PHASE, _STAGE = "placed.phase", "placed.phase_stage"
_BARRIER = "placed.barrier"
PINNED = "placed.pinned"  # on a view: it is stored
REGION = "placed.region"  # on the forward and backward ops of one call of a checkpointed module
# On a to_global: it gathers a parameter for each task that reads it, or scatters each microbatch's part of a gradient.
GATHERS, SCATTERS = "placed.gathers", "placed.scatters"
# ZeRO, for the search: what it must split on every mesh axis. On a to_global, and on a function as names of states.
SHARED_OUT = "placed.shared_out"


class Settings(NamedTuple):
    schedule: str
    matmuls: str | None = None  # the dtype to which their factors are rounded


class Part(NamedTuple):
    phase: Phase
    stage: int = 0

    def attributes(self) -> dict[str, ir.Attribute]:
        return {_PHASE: ir.StringAttr.get(self.phase), _STAGE: integer(self.stage)}


def set_settings(function: func.FuncOp, settings: Settings) -> None:
    for name, value in zip((_SCHEDULE, _MATMULS), settings, strict=True):
        if value is not None:
            function.attributes[name] = ir.StringAttr.get(value)


def settings_of(function: func.FuncOp) -> Settings | None:
    """None unless the function is a training step."""
    attributes = function.attributes
    if _SCHEDULE not in attributes:
        return None
    return Settings(
        string_from(attributes[_SCHEDULE]), string_from(attributes[_MATMULS]) if _MATMULS in attributes else None
    )


def set_part(op: ir.OpView, part: Part) -> None:
    for name, attribute in part.attributes().items():
        op.attributes[name] = attribute


def part_of(op: ir.OpView) -> Part | None:
    if _PHASE not in op.attributes:
        return None
    return Part(cast(Phase, string_from(op.attributes[_PHASE])), integer_from(op.attributes[_STAGE]))


def take_part(op: ir.OpView) -> Part | None:
    """Reads the op's part and removes it, so that equal ops can merge."""
    if part := part_of(op):
        del op.attributes[_PHASE], op.attributes[_STAGE]
    return part


def barrier(x: ir.Value, number: int) -> ir.Value:
    """A view of all of `x` that no pass sees through, so what is computed from it is computed anew.

    Barriers with different numbers never merge. A scalar needs none: keeping it costs nothing.
    """
    if not shape_of(x) or not size_of(x):
        return x
    view = placed.SliceOp(x.type, x, 0, 0, 1)
    view.attributes[_BARRIER] = integer(number)
    return view.result


def pin(x: ir.Value) -> None:
    """Has the op behind `x` store its result, and so run where it stands, not in the kernel of a later user."""
    while isinstance(op := producer(x), placed.ReshapeOp | placed.TransposeOp):
        x = op.input
    if op is None or not op.operands or is_view(op) or not size_of(x):
        return
    readers = users(x)
    with ir.InsertionPoint.after(op), op.location:
        vector = x if shape_of(x) else placed.ReshapeOp(tensor_type((1,), dtype_of(x), where_of(x)), x).result
        view = placed.SliceOp(vector.type, vector, 0, 0, 1)
        view.attributes[PINNED] = ir.UnitAttr.get()
        pinned = view.result if shape_of(x) else placed.ReshapeOp(x.type, view.result).result
    for reader, position in readers:
        reader.operands[position] = pinned
