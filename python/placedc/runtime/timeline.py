"""When each thread ran each kernel, in one call."""

from typing import NamedTuple

import numpy as np

from placedc.plan.program import Run


class Event(NamedTuple):
    worker: int
    step: Run
    spans: np.ndarray  # the start and the end on each thread that took part, in nanoseconds

    @property
    def duration(self) -> int:
        """That of the slowest thread."""
        return int(np.ptp(self.spans, axis=1).max(initial=0))
