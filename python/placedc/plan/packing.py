"""How a matmul's weight is stored in panels, and how that is undone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from placedc.layout.limits import Count
from placedc.sizes import ceil_div


class Packing(NamedTuple):
    """The shard is seen as `view`, transposed by `order`, seen as a matrix of `columns`, and cut into panels.

    A panel is [rows, width], and the last is padded with zeros. For instructions that multiply pairs, `interleave`
    is 2, and the elements of each two rows alternate.
    """

    width: Count
    columns: int
    interleave: int
    view: tuple[int, ...]
    order: tuple[int, ...]

    @staticmethod
    def from_integers(values: Sequence[int]) -> "Packing":
        width, columns, interleave, *rest = values
        return Packing(width, columns, interleave, tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :]))

    def to_integers(self) -> list[int]:
        return [self.width, self.columns, self.interleave, *self.view, *self.order]

    @property
    def shape(self) -> tuple[int, ...]:
        """[panels, rows, width]"""
        return ceil_div(self.columns, self.width), math.prod(self.view) // self.columns, self.width

    @property
    def interleaved(self) -> tuple[int, ...]:
        """The same memory as [panels, groups of rows, width, row in the group]."""
        panels, rows, width = self.shape
        return panels, rows // self.interleave, width, self.interleave

    @property
    def transposed(self) -> tuple[int, ...]:
        return tuple(self.view[dim] for dim in self.order)

    @property
    def inverse_order(self) -> list[int]:
        return [self.order.index(dim) for dim in range(len(self.order))]

    def pack(self, shard: np.ndarray, panels: np.ndarray) -> None:
        """Fills `panels`, which must start out as zeros."""
        matrix = shard.reshape(self.view).transpose(self.order).reshape(-1, self.columns)
        for number, panel in enumerate(panels.reshape(self.interleaved).swapaxes(2, 3)):
            columns = matrix[:, number * self.width : (number + 1) * self.width]
            panel[..., : columns.shape[1]] = columns.reshape(len(panel), self.interleave, -1)

    def unpack(self, panels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        matrix = panels.reshape(self.interleaved).transpose(1, 3, 0, 2).reshape(self.shape[1], -1)[:, : self.columns]
        return matrix.reshape(self.transposed).transpose(self.inverse_order).reshape(shape)
