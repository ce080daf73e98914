"""Cut the program into pipeline stages, if the user gave their placements but claimed no op for any.

Before:  %a = matmul %x, %v;  %b = matmul %a, %w                                      (two stages)
After:   %a = matmul %x, %v {placed.stage = 0};  %b = matmul %a, %w {placed.stage = 1}

Stages are runs of ops in program order. The cut makes the slowest stage fastest within the memory limit, and of such
cuts takes the one with the smallest peak memory. It keeps a norm, or a matmul and its bias, in one piece. The first
entry decides, and the others follow it.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects import func

from placedc.errors import CompileError
from placedc.formatting import size_text
from placedc.ir.dialect import placed
from placedc.ir.functions import arguments_of, body_ops, functions
from placedc.ir.memory import most_bytes
from placedc.ir.source import module_of
from placedc.ir.stages import Stage, has_stage, set_stage
from placedc.ir.types import sbp_from, shape_of
from placedc.layout import Placement, Split
from placedc.layout.placement import MAX_MESH_AXES
from placedc.passes.options import Options
from placedc.plan.hardware import Device
from placedc.search.cost import op_seconds

# The search is quadratic in the number of places at which it may cut.
MAX_PLACES = 768
_HEAVY = (placed.MatmulOp, placed.GroupedOuterOp, placed.AttentionOp, placed.ScanOp, placed.SortOp)


def cut_stages(module: ir.Module, options: Options) -> None:
    homes: dict[str, int] = {}  # of each weight or state that one stage alone uses
    for function in functions(module) if options.stages else ():
        if not any(map(has_stage, body_ops(function))):
            program = _Program(function, options)
            cut = _agreeing_cut(program, homes, len(options.stages)) or _best_cut(program, options)
            for weight, uses in program.uses.items():
                if len(stages := {bisect.bisect_right(cut, use) - 1 for use in uses}) == 1:
                    homes.setdefault(program.keys[weight], stages.pop())
            for number, (start, stop) in enumerate(itertools.pairwise(cut)):
                for op in program.ops[start:stop]:
                    set_stage(op, Stage(number, options.stages[number]))


class _Program:
    """The ops that depend on an input. The others are made wherever they are used."""

    def __init__(self, function: func.FuncOp, options: Options) -> None:
        ports = dict(arguments_of(function))
        # For a value that depends on no input: the weights and states that it is made from.
        sources = {value: frozenset([value]) for value, port in ports.items() if port.role == "state"}
        asked = {value: port.sbp or () for value, port in ports.items()}
        self.keys = {value: port.name for value, port in ports.items()}
        self.ops: list[ir.OpView] = []
        self.uses: dict[ir.Value, list[int]] = defaultdict(list)
        for op in body_ops(function):
            weights = frozenset().union(*(sources.get(operand, ()) for operand in op.operands))
            if isinstance(op, placed.ParameterOp):
                self.keys[op.result] = op.key.value
                sources[op.result], asked[op.result] = (
                    frozenset([op.result]),
                    () if op.sbp is None else sbp_from(op.sbp),
                )
            elif all(operand in sources for operand in op.operands):
                sources.update(dict.fromkeys(op.results, weights))
            else:
                for weight in weights:
                    self.uses[weight].append(len(self.ops))
                self.ops.append(op)
        self.split_axes = {
            value: [i for i, sbp in enumerate(axes) if isinstance(sbp, Split)] for value, axes in asked.items()
        }
        if options.is_automatic:  # the search can split whatever is left open, on every axis
            self.split_axes |= {value: list(range(MAX_MESH_AXES)) for value, axes in asked.items() if not axes}
        self.is_shared_out = any(self.split_axes.values())
        self.hardware = options.hardware
        self.seconds_before = {
            device: np.cumsum([0, *(_seconds(op, options.hardware.device(device), options) for op in self.ops)])
            for device in {placement.device for placement in options.stages}
        }
        self.crossing = self._crossing()
        self.seams = _seams(self.ops)
        inner = self.seams[1:-1] if len(self.seams) > len(options.stages) else np.arange(1, len(self.ops))
        spans = np.array_split(inner, min(MAX_PLACES, max(len(inner), 1)))
        narrowest = (int(span[self.crossing[span].argmin()]) for span in spans if len(span))
        self.places = np.array([0, *narrowest, len(self.ops)])

    def _crossing(self) -> np.ndarray:
        """The bytes that are made before each op and needed from it on."""
        last = {operand: time for time, op in enumerate(self.ops) for operand in op.operands}
        change = np.zeros(len(self.ops) + 2)
        for time, op in enumerate(self.ops):
            for result in op.results:
                change[time + 1] += most_bytes(result)
                change[last.get(result, time) + 1] -= most_bytes(result)
        return change.cumsum()[:-1]

    def times(self, placement: Placement) -> np.ndarray:
        """Of the stage from each place to each later one."""
        work, crossing = self.seconds_before[placement.device][self.places], self.crossing[self.places]
        moving = (crossing + crossing[:, None]) / self.hardware.device(placement.device).link.bandwidth
        return (work - work[:, None] + moving) / (len(placement.ranks) if self.is_shared_out else 1)

    def memory(self, placement: Placement, microbatches: int) -> np.ndarray:
        """Likewise, of each rank: the weights that the stage uses, and the most that is alive in it."""
        count = len(self.places)
        corners = np.zeros((count + 1, count + 1))
        for weight, uses in self.uses.items():
            ranks = math.prod(size for axis, size in enumerate(placement.mesh) if axis in self.split_axes[weight])
            spans = np.unique(np.searchsorted(self.places, uses, "right") - 1)
            # A stage pays at the first of the uses that it covers.
            for previous, span in itertools.pairwise([-1, *spans]):
                corners[previous + 1, span + 1] += most_bytes(weight) / ranks
                corners[span + 1, span + 1] -= most_bytes(weight) / ranks
        alive = np.maximum.reduceat(self.crossing, self.places) / microbatches
        repeated = np.tile(alive, (count, 1))
        from_each_start = np.triu(repeated)
        most_alive = np.maximum.accumulate(from_each_start, axis=1)
        return corners.cumsum(0).cumsum(1)[:count, :count] + most_alive


def _seams(ops: list[ir.OpView]) -> np.ndarray:
    """The positions, with both ends, that are not inside a small piece of the model: a leaf module, or else a line."""
    modules = {module_of(op.location) for op in ops}
    parents = {"", *(module[:end] for module in modules for end, letter in enumerate(module) if letter == ".")}

    def piece(op: ir.OpView) -> object:
        return op.location if (module := module_of(op.location)) in parents else module

    seams = [0]
    for run in (list(run) for _, run in itertools.groupby(ops, piece)):
        is_small = sum(isinstance(op, _HEAVY) for op in run) <= 1
        seams += [seams[-1] + len(run)] if is_small else range(seams[-1] + 1, seams[-1] + len(run) + 1)
    return np.array(seams)


def _seconds(op: ir.OpView, device: Device, options: Options) -> float:
    return op_seconds(op, [shape_of(value) for value in (*op.operands, *op.results)], device, options.microbatches)


def _agreeing_cut(program: _Program, homes: dict[str, int], count: int) -> list[int] | None:
    """The narrowest cut that leaves weights and state where earlier entries have them, if there is one."""
    bound = [(use, homes[key]) for x, uses in program.uses.items() if (key := program.keys[x]) in homes for use in uses]
    cut = [0]
    for number in range(1, count):
        first = max([cut[-1], *(use + 1 for use, stage in bound if stage < number)])
        last = min([len(program.ops), *(use for use, stage in bound if stage >= number)])
        if not bound or first > last:
            return None
        cut.append(min(range(first, last + 1), key=lambda x: (x not in program.seams, program.crossing[x])))
    return [*cut, len(program.ops)]


def _best_cut(program: _Program, options: Options) -> list[int]:
    """Where each stage starts, and where the last ends."""
    # A stage is left empty only if there are too few ops to go round.
    forwards = np.triu(np.ones((len(program.places),) * 2, bool), int(len(program.places) > len(options.stages)))
    times = [np.where(forwards, program.times(placement), np.inf) for placement in options.stages]
    memory = [
        np.where(forwards, program.memory(placement, options.microbatches), np.inf) for placement in options.stages
    ]
    limit = options.memory_limit or np.inf
    slowest, _ = _least_bottleneck([np.where(m <= limit, t, np.inf) for t, m in zip(times, memory, strict=True)])
    if slowest == np.inf:
        raise CompileError(
            f"no cut into {len(options.stages)} stages keeps each rank within the memory limit of {size_text(limit)}: "
            f"the best needs about {size_text(_least_bottleneck(memory)[0])}"
        )
    _, places = _least_bottleneck(
        [np.where(t <= slowest * (1 + 1e-9), m, np.inf) for t, m in zip(times, memory, strict=True)]
    )
    return [int(program.places[place]) for place in places]


def _least_bottleneck(costs: Sequence[np.ndarray]) -> tuple[float, list[int]]:
    """The path from the first place to the last, with one step through each table, whose dearest step is cheapest."""
    best = np.where(np.arange(len(costs[0])) == 0, 0, np.inf)
    starts = []
    for cost in costs:
        through = np.maximum(best[:, None], cost)
        starts.append(through.argmin(0))
        best = through.min(0)
    path = [len(best) - 1]
    for start in reversed(starts):
        path.append(int(start[path[-1]]))
    return float(best[-1]), path[::-1]
