"""The shards of one input, output or state, and how values get into and out of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from placedc import arrays
from placedc.dtypes import DType
from placedc.errors import InputError
from placedc.formatting import tensor_text
from placedc.layout import Shape
from placedc.layout.global_tensor import GlobalTensor
from placedc.layout.shards import join_shards, shard_index, take_shard
from placedc.plan.manifest import PlacedTensor
from placedc.runtime.memory import Cell

# From this size on, kernels use the caller's memory; below it, a copy is quicker than finding an array's address.
IN_PLACE_BYTES = 32 * 1024

Reserve = Callable[[int], np.ndarray]  # gives this many bytes of host memory


class Part(NamedTuple):
    rank: int
    region: tuple[Any, ...]  # in the whole array
    own: np.ndarray
    cell: Cell


class Port:
    """Ranks that only read can share a replica; ranks that write each have their own. `ranks` are this process's."""

    def __init__(self, tensor: PlacedTensor, is_written: bool, ranks: Sequence[int], reserve: Reserve) -> None:
        self.tensor, self.name, self.shape, self.dtype = tensor, tensor.name, tensor.shape, tensor.dtype
        self.layout = layout = tensor.layout
        self.cells: dict[int, Cell] = {}
        distinct: dict[object, Part] = {}
        self._all: list[Part] = []
        for rank in ranks:
            contents = layout.contents(self.shape, rank)
            if is_written or contents not in distinct:
                own = reserve(tensor.local_bytes(rank)).view(self.dtype).reshape(tensor.local_shape(rank))
                self._all.append(Part(rank, shard_index(layout, self.shape, rank), own, Cell(own)))
                distinct.setdefault(contents, self._all[-1])
            self.cells[rank] = self._all[-1].cell if is_written else distinct[contents].cell
        self._distinct = list(distinct.values())
        self._homes = [(part.cell, part.own, part.cell.pointer.value) for part in self._distinct]
        self._is_partial = layout.combiner is not None
        self.is_large = not self._is_partial and math.prod(self.shape) * self.dtype.itemsize >= IN_PLACE_BYTES
        # The common small case: the whole tensor is one buffer.
        self.only = self._distinct[0].own if len(self._distinct) == 1 else None

    def accept(self, value: object) -> np.ndarray | GlobalTensor:
        """The value as an array or a GlobalTensor, if it has this port's shape and dtype."""
        if type(value) is not np.ndarray:
            value = self._convert(value)
        assert isinstance(value, np.ndarray | GlobalTensor)
        if value.shape != self.shape or value.dtype != self.dtype:
            self.require_fit(value.shape, value.dtype)
        return value

    def require_fit(self, shape: Shape, dtype: DType) -> None:
        if shape != self.shape or (dtype != self.dtype and dtype.newbyteorder("=") != self.dtype):
            wanted, given = tensor_text(self.shape, self.dtype.name), tensor_text(shape, dtype.name)
            what = "shape" if shape != self.shape else "dtype"
            raise InputError(f"`{self.name}` has the wrong {what}: the plan was compiled for {wanted}, and got {given}")

    def _convert(self, value: object) -> np.ndarray | GlobalTensor:
        if isinstance(value, GlobalTensor):
            if value.layout == self.layout and (missing := set(self.cells) - set(value.local_ranks)):
                raise InputError(f"`{self.name}` lacks the shard of rank {min(missing)}")
            return value
        is_known = arrays.is_torch_tensor(value) or isinstance(value, np.ndarray | np.generic)
        if not is_known and not hasattr(value, "__dlpack__"):
            kinds = "a NumPy array, a torch tensor, a GlobalTensor or a DLPack array"
            raise InputError(f"`{self.name}` must be {kinds}, not a {type(value).__name__}")
        try:
            return arrays.as_array(value) if is_known else np.from_dlpack(value)  # type: ignore[arg-type]
        except (BufferError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"`{self.name}` cannot be read: {error}") from None

    def write(self, value: np.ndarray | GlobalTensor) -> None:
        """Copies an accepted value in."""
        if isinstance(value, GlobalTensor):
            if value.layout == self.layout:
                for part in self._all:
                    part.own[...] = value.to_local(part.rank)
                return
            value = value.numpy()
        for rank, index, own, _ in self._all:
            own[...] = take_shard(value, self.layout, rank) if self._is_partial else value[index]

    def borrow(self, whole: np.ndarray, fill: bool) -> None:
        """Until `release`, uses each part of `whole` in place if it is dense. `fill` copies the others in."""
        for _, index, own, cell in self._distinct:
            part = whole[index] if fill or isinstance(index[0], slice) else None
            if part is not None and part.flags.c_contiguous and part.flags.aligned and part.dtype.isnative:
                cell.point_at(part)
            elif fill:
                own[...] = part

    def release(self) -> None:
        for cell, own, address in self._homes:
            cell.array, cell.pointer.value = own, address

    def read(self, borrowed: np.ndarray | None = None) -> np.ndarray:
        """A new array with the whole value, or the array that was borrowed for it."""
        if borrowed is None and self.only is not None:
            return self.only.copy()
        if self._is_partial:
            return join_shards({rank: cell.array for rank, cell in self.cells.items()}, self.layout, self.shape)
        return self._assemble(borrowed)

    def _assemble(self, borrowed: np.ndarray | None) -> np.ndarray:
        """The whole array, with this process's parts in it."""
        whole = np.empty(self.shape, self.dtype) if borrowed is None else borrowed
        for _, index, own, cell in self._distinct:
            if cell.array is own:
                whole[index] = own
        return whole

    def read_shards(self) -> GlobalTensor:
        shards = {rank: cell.array.copy() for rank, cell in self.cells.items()}
        return GlobalTensor(shards, self.layout, self.shape, self.dtype)
