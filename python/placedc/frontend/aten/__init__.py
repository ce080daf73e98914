"""Lowerings of ATen ops, a file for each kind. An op that has none goes through PyTorch's own decomposition."""

from placedc.frontend.aten import creation, indexing, layouts, linear, normalization, pointwise, reductions, views
from placedc.frontend.aten.table import lowering_of

__all__ = [
    "creation",
    "indexing",
    "layouts",
    "linear",
    "lowering_of",
    "normalization",
    "pointwise",
    "reductions",
    "views",
]
