"""What the user asked for by way of layout: by hand, from a search, or from a layout file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

from placedc import layout as layouts
from placedc.driver.arguments import MAX_MICROBATCHES, Where, pass_options
from placedc.errors import CompileError
from placedc.frontend.stages import StageOf
from placedc.layout.limits import MAX_RANKS
from placedc.passes.options import Options
from placedc.passes.shard.layout_overrides import Chosen
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.plan.layout_file import LayoutFile
from placedc.plan.paths import PathLike


@dataclass(frozen=True)
class Request:
    candidates: list[Options]  # several only if the meshes are the compiler's to choose
    sbp: Mapping[str, object]
    stage_of: StageOf

    def record(self, options: Options, chosen: Chosen) -> LayoutFile:
        return LayoutFile(
            placement=str(options.placement),
            stages=list(map(str, options.stages)),
            microbatches=options.microbatches,
            memory_limit=options.memory_limit or 0,
            stage_of={k: int(v) for k, v in self.stage_of.items()} if isinstance(self.stage_of, Mapping) else {},
            sbp={glob: layouts.sbp_text(layouts.as_sbp(sbp)) for glob, sbp in self.sbp.items()},
            tensors=chosen.tensors,
            ops=chosen.ops,
            hardware=options.hardware,
        )


def layout_request(
    placement: Where | None,
    sbp: Mapping[str, object] | str | None,
    auto: bool,
    stages: Sequence[Where] | None,
    stage_of: StageOf,
    microbatches: int,
    memory_limit: float | str | None,
    hardware: PathLike | None,
    layout: PathLike | None,
    ranks: int | None,
    cpu: str,
    precision: str | None,
    padding: str | None,
) -> Request:
    if not isinstance(padding, str | None):
        raise CompileError(f"`padding` must be the name of the input that marks it, such as 'mask', not {padding!r}")
    if not isinstance(auto, bool):
        raise CompileError(f"`auto` must be True or False, not {auto!r}")
    if isinstance(sbp, str) and sbp.strip().lower() == "auto":
        sbp, auto = None, True
    if not isinstance(sbp, Mapping | None):
        raise CompileError(f"`sbp` must map globs to SBPs, as in {{'*.weight': 'S(0)'}}, or be 'auto', not be {sbp!r}")
    figures, chosen = BUILT_IN, None
    by_hand = {"sbp": sbp, "stages": stages, "microbatches": microbatches != 1}
    if layout is not None:
        _refuse("layout", {**by_hand, "placement": placement, "auto": auto, "ranks": ranks is not None})
        file = LayoutFile.read(layout)
        placement, sbp, stages, microbatches = file.placement or None, file.sbp, file.stages or None, file.microbatches
        stage_of, figures = stage_of or file.stage_of or None, file.hardware
        memory_limit = (file.memory_limit or None) if memory_limit is None else memory_limit
        chosen = (file.tensors, file.ops) if file.tensors or file.ops else None
    device = "cpu"
    if ranks is not None:
        if isinstance(placement, str) and ":" not in placement:
            device, placement = placement, None
        _refuse("ranks", {**by_hand, "placement": placement, "stage_of": stage_of})
    options = replace(
        pass_options(placement, cpu, stages, microbatches, memory_limit, precision),
        search=auto or ranks is not None,
        chosen=chosen,
        padding=padding,
        hardware=figures if hardware is None else Hardware.read(hardware),
    )
    return Request([options] if ranks is None else list(_arrangements(options, device, ranks)), sbp or {}, stage_of)


def _refuse(option: str, others: Mapping[str, object]) -> None:
    for name, given in others.items():
        if given:
            raise CompileError(f"`{option}` decides the meshes and the layouts, so it cannot be given with `{name}`")


def _arrangements(options: Options, device: str, ranks: int) -> Iterator[Options]:
    """Equal stages of consecutive ranks, each a line or a grid, with few microbatches and with many."""
    if isinstance(ranks, bool) or not isinstance(ranks, Integral) or not 1 <= ranks <= MAX_RANKS:
        raise CompileError(f"`ranks` must be a whole number from 1 to {MAX_RANKS}, not {ranks!r}")
    everyone = layouts.placement(device, range(ranks))
    per_host = options.hardware.device(everyone.device).ranks_per_host
    for count in _divisors(ranks):
        size = ranks // count
        widths = [width for width in _divisors(size)[1:-1] if width == per_host or size <= width**2 <= per_host**2]
        for mesh in [(size,), *((size // width, width) for width in widths)]:
            stages = tuple(replace(everyone, mesh=mesh, ranks=everyone.ranks[i:][:size]) for i in range(0, ranks, size))
            for microbatches in dict.fromkeys(min(n, MAX_MICROBATCHES) for n in (count, 4 * count)):
                yield replace(options, placement=stages[0], stages=stages * (count > 1), microbatches=microbatches)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
