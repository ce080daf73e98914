"""Plays a program with settled layouts through under the cost model."""

from collections import defaultdict
from collections.abc import Iterator

from mlir import ir
from mlir.dialects import func

from placedc.formatting import tensor_text
from placedc.ir.build import producer
from placedc.ir.dialect import placed
from placedc.ir.functions import body_ops
from placedc.ir.source import kind_of, module_of, portable_source
from placedc.ir.types import dtype_of, layout_of, shape_of
from placedc.layout import Placement, Split, Worker, broadcast, sbp_text
from placedc.layout.routes import boxing_kind
from placedc.plan.hardware import Hardware
from placedc.plan.overview import ModuleCost, Overview, Replicated, Span, layer_of
from placedc.search.cost import boxing_seconds, is_free, largest_shard, op_seconds
from placedc.sizes import is_static


def simulate(function: func.FuncOp, hardware: Hardware) -> Overview:
    timeline, replicated = _Timeline(), list[Replicated]()
    modules: dict[tuple[str, Placement], list[tuple[float, ir.OpView]]] = defaultdict(list)
    folded: set[ir.Value] = set()
    gathered: dict[ir.Value, ir.Value] = {}  # for a gathered value and its views, the split one
    for op in (op for op in body_ops(function) if op.results):
        target, module, operands = layout_of(op.result), module_of(op.location), list(op.operands)
        seconds = 0.0
        if isinstance(op, placed.BoxingOp):
            source = layout_of(op.input)
            seconds = boxing_seconds(shape_of(op.input), dtype_of(op.input).itemsize, source, target, hardware)
            if seconds:
                timeline.exchange(source.placement, target.placement, seconds, boxing_kind(source, target))
            if source.placement == target.placement:
                gathered[op.result] = op.input
        elif is_free(op):
            gathered.update((op.result, gathered[x]) for x in operands if x in gathered)
        elif not folded.issuperset(operands):
            shapes = [largest_shard(shape_of(x), layout_of(x)) for x in (*operands, op.result)]
            packs = target.placement.device == "cpu" and operands[-1] not in folded
            seconds = op_seconds(op, shapes, hardware.device(target.placement.device), packs=packs)
            timeline.compute(target.placement, seconds, layer_of(module))
            modules[module, target.placement].append((seconds, op))
            replicated += _replicated(op, [gathered[x] for x in operands if x in gathered])
        if not seconds and folded.issuperset(operands) and is_static(*shape_of(op.result)):
            folded.add(op.result)
    parts = [_module_cost(module, placement, timed) for (module, placement), timed in modules.items()]
    return Overview(timeline.end, parts, replicated, timeline.spans)


def _module_cost(module: str, placement: Placement, timed: list[tuple[float, ir.OpView]]) -> ModuleCost:
    _, op = max(timed, key=lambda pair: pair[0])
    described = f"{kind_of(op)} of {' and '.join(f'[{sbp_text(layout_of(x).sbp)}]' for x in op.operands)}"
    return ModuleCost(module, str(placement), sbp_text(layout_of(op.result).sbp), described, sum(x for x, _ in timed))


def _replicated(op: ir.OpView, sources: list[ir.Value]) -> Iterator[Replicated]:
    for source in sources:
        before, layouts = layout_of(source), [layout_of(x) for x in (*op.operands, op.result)]
        axes = [axis for axis, sbp in enumerate(before.sbp) if isinstance(sbp, Split)]
        if any(before.placement.mesh[i] > 1 and all(x.sbp[i] == broadcast for x in layouts) for i in axes):
            tensor = tensor_text(shape_of(source), dtype_of(source).name)
            yield Replicated(
                kind_of(op), module_of(op.location), portable_source(op.location), tensor, sbp_text(before.sbp)
            )
            return


def boxing_reason(op: placed.BoxingOp, user: ir.OpView) -> str:
    """`user` is the first op to read its result."""
    source, target, maker = layout_of(op.input), layout_of(op.result), producer(op.input)
    while maker is not None and maker.operands and is_free(maker):
        maker = producer(maker.operands[0])
    made = "an argument" if maker is None else _described(maker)
    is_here = source.placement == target.placement
    have, need = (f"as {sbp_text(x.sbp)}" if is_here else f"on {x.placement}" for x in (source, target))
    taker = "it is returned" if isinstance(user, func.ReturnOp) else f"{_described(user)} needs it"
    return f"{made} gives it {have}, and {taker} {need}"


def _described(op: ir.OpView) -> str:
    module = module_of(op.location)
    return f"{kind_of(op)} in {module}" if module else kind_of(op)


class _Timeline:
    """Each worker runs its ops in program order. A sender does not wait for its receiver."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.end = 0.0
        self._clocks: dict[Worker, float] = defaultdict(float)
        self._latest: dict[Placement, int] = {}

    def compute(self, placement: Placement, seconds: float, label: str) -> None:
        self._add(placement, self._free_at(placement), seconds, False, label)

    def exchange(self, source: Placement, target: Placement, seconds: float, label: str) -> None:
        self._add(target, max(self._free_at(source), self._free_at(target)), seconds, True, label)

    def _free_at(self, placement: Placement) -> float:
        return max(map(self._clocks.__getitem__, placement.workers))

    def _add(self, placement: Placement, start: float, seconds: float, is_boxing: bool, label: str) -> None:
        self._clocks.update(dict.fromkeys(placement.workers, start + seconds))
        self.end = max(self.end, start + seconds)
        last = self.spans[self._latest[placement]] if placement in self._latest else None
        if last and (last.is_boxing, last.label) == (is_boxing, label) and start - last.start - last.seconds < 1e-9:
            self.spans[self._latest[placement]] = last._replace(seconds=last.seconds + seconds)
        else:
            self._latest[placement] = len(self.spans)
            self.spans.append(Span(str(placement), start, seconds, is_boxing, label))
