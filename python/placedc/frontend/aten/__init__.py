"""Lowerings of ATen ops, a file for each kind. An op that has none goes through PyTorch's own decomposition."""

from placedc.frontend.aten import (  # noqa: F401 (each fills in its part of the table)
    backward,
    convolution,
    creation,
    distances,
    embeddings,
    fake_quantization,
    grid_sampling,
    indexing,
    layouts,
    linear,
    loops,
    losses,
    nearest,
    normalization,
    pointwise,
    pooling,
    quantization,
    random,
    reductions,
    resampling,
    selections,
    sorting,
    strided,
    views,
)
from placedc.frontend.aten.table import lowered_ops, lowering_of

__all__ = ["lowered_ops", "lowering_of"]
