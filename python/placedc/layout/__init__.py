"""Where tensors live. The compiler and the runtime share this package, which needs NumPy only."""

from placedc.layout.layout import Layout, Shape
from placedc.layout.placement import Placement, Worker, placement
from placedc.layout.sbp import Broadcast, Partial, Sbp, Split, as_sbp, broadcast, partial_sum, sbp_text, split

__all__ = [
    "Broadcast",
    "Layout",
    "Partial",
    "Placement",
    "Sbp",
    "Shape",
    "Split",
    "Worker",
    "as_sbp",
    "broadcast",
    "partial_sum",
    "placement",
    "sbp_text",
    "split",
]
