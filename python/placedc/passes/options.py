"""What a pass may need to know beyond the IR."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from placedc.layout import Placement
from placedc.plan.encoding import NarrowForm, Precision, rounds_activations
from placedc.plan.hardware import BUILT_IN, Hardware
from placedc.targets.cpu.target import CpuTarget


@dataclass(frozen=True)
class Options:
    placement: Placement  # of whatever has no other
    cpu: CpuTarget
    stages: tuple[Placement, ...] = ()
    microbatches: int = 1
    memory_limit: int | None = None  # bytes for each rank
    precision: Precision | None = None
    padding: str | None = None  # the name of the input whose zeros mark padding
    hardware: Hardware = BUILT_IN
    search: bool = False  # for the layouts that the user left open
    budget: int | None = None  # for the search's estimate of memory, where it is not the limit
    chosen: tuple[dict[str, str], dict[str, str]] | None = None  # of tensors and of ops, by an earlier search
    formats: Mapping[str, NarrowForm] = field(default_factory=dict)  # by key, of the weights that come narrow

    @property
    def rounds_activations(self) -> bool:
        return rounds_activations(self.precision, self.formats)

    @property
    def is_automatic(self) -> bool:
        return self.search or self.chosen is not None
