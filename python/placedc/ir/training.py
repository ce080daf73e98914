"""The attributes of a training step: its settings, and which task each op belongs to."""

from typing import Literal, NamedTuple, cast

from mlir import ir
from mlir.dialects import func

from placedc.ir.attributes import MATMUL_TYPE, SCHEDULE, TASK, TASK_STAGE
from placedc.ir.types import integer, integer_from, string_from

TaskKind = Literal["forward", "backward", "update"]


class Settings(NamedTuple):
    schedule: str
    matmuls: str | None = None  # the dtype to which their factors are rounded


class TaskMark(NamedTuple):
    kind: TaskKind
    stage: int = 0

    def attributes(self) -> dict[str, ir.Attribute]:
        return {TASK: ir.StringAttr.get(self.kind), TASK_STAGE: integer(self.stage)}


def set_settings(function: func.FuncOp, settings: Settings) -> None:
    for name, value in zip((SCHEDULE, MATMUL_TYPE), settings, strict=True):
        if value is not None:
            function.attributes[name] = ir.StringAttr.get(value)


def settings_of(function: func.FuncOp) -> Settings | None:
    """None unless the function is a training step."""
    attributes = function.attributes
    if SCHEDULE not in attributes:
        return None
    return Settings(
        string_from(attributes[SCHEDULE]), string_from(attributes[MATMUL_TYPE]) if MATMUL_TYPE in attributes else None
    )


def set_task_mark(op: ir.OpView, mark: TaskMark) -> None:
    for name, attribute in mark.attributes().items():
        op.attributes[name] = attribute


def task_mark_of(op: ir.OpView) -> TaskMark | None:
    if TASK not in op.attributes:
        return None
    return TaskMark(cast(TaskKind, string_from(op.attributes[TASK])), integer_from(op.attributes[TASK_STAGE]))


def take_task_mark(op: ir.OpView) -> TaskMark | None:
    """Reads the op's mark and removes it, so that equal ops can merge."""
    if mark := task_mark_of(op):
        del op.attributes[TASK], op.attributes[TASK_STAGE]
    return mark
