"""Places the forward pass alone, exactly as `pc.compile` would, so that the rest of the step can follow it.

A backward op runs where its forward op does, and a gradient and its optimizer state take their parameter's layout.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func
from torch.fx import Node

from placedc.ir.attributes import ORIGIN
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import argument_ports, body_ops, functions
from placedc.ir.stages import Stage, stage_of
from placedc.ir.types import integer_from, layout_from, layout_of
from placedc.layout import Layout, Split
from placedc.passes.options import Options
from placedc.passes.place.assign_placements import assign_placements
from placedc.passes.place.cut_stages import cut_stages
from placedc.passes.place.refine_splits import refine_splits
from placedc.passes.shard.infer_sbp import infer_sbp


@dataclass(frozen=True)
class ForwardLayouts:
    stages: dict[Node, Stage]  # of each node of the exported programs that has one home
    layouts: dict[str, Layout]  # by key, of each weight where it is first used
    data_axes: set[int]  # the mesh axes on which the user split an input


def forward_layouts(module: ir.Module, origins: list[Node], options: Options) -> ForwardLayouts:
    cut_stages(module, options)
    numbers = {origin: stage for function in functions(module) for origin, stage in _stage_numbers(function).items()}
    sizes = _sizes(module)
    for step in (assign_placements, refine_splits, infer_sbp):
        step(module, options)
    found = ForwardLayouts({}, {}, set())
    for function in functions(module):
        _read(function, origins, numbers, found)
    # What each stage makes for itself, such as a mask, belongs to none.
    for origin in _sizes(module) - sizes:
        found.stages.pop(origins[origin], None)
    return found


def _sizes(module: ir.Module) -> Counter[int]:
    """The number of ops of each origin."""
    ops = (op for function in functions(module) for op in body_ops(function))
    return Counter(integer_from(op.attributes[ORIGIN]) for op in ops if ORIGIN in op.attributes)


def _stage_numbers(function: func.FuncOp) -> dict[int, int]:
    """By origin. An op that no stage claims joins the latest stage among its operands."""
    numbers: dict[ir.OpView | None, int] = {}
    for op in body_ops(function):
        claim = stage_of(op)
        numbers[op] = claim.number if claim else max((numbers.get(producer(x), 0) for x in op.operands), default=0)
    return {
        integer_from(op.attributes[ORIGIN]): number for op, number in numbers.items() if op and ORIGIN in op.attributes
    }


def _read(function: func.FuncOp, origins: list[Node], numbers: Mapping[int, int], found: ForwardLayouts) -> None:
    for port in argument_ports(function):
        if port.role == "input":
            found.data_axes.update(axis for axis, sbp in enumerate(port.sbp or ()) if isinstance(sbp, Split))
    for op in body_ops(function):
        for operand in op.operands:
            if isinstance(weight := producer(operand), placed.ParameterOp):
                found.layouts.setdefault(weight.key.value, layout_of(operand))
        if op.results and ORIGIN in op.attributes:
            # The gradients of all ranks' shards add up on the mesh.
            layout = layout_from(op.layout) if isinstance(op, placed.ToLocalOp) else layout_of(op.result)
            origin = integer_from(op.attributes[ORIGIN])
            found.stages[origins[origin]] = Stage(numbers[origin], layout.placement)
