"""What a pass may need to know beyond the IR."""

from dataclasses import dataclass

from placedc.codegen.cpu.target import CpuTarget
from placedc.layout import Placement
from placedc.plan.encoding import Precision


@dataclass(frozen=True)
class Options:
    placement: Placement  # of whatever has no other
    cpu: CpuTarget
    stages: tuple[Placement, ...] = ()
    microbatches: int = 1
    memory_limit: int | None = None  # bytes for each rank
    precision: Precision | None = None
