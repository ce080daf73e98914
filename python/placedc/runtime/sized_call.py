"""A call of an entry whose sizes vary. Its memory is planned for the bounds, and each call uses the start of it."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from placedc.plan.call_sizes import sizes_of_call, sizes_text
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.plan.signature import SIZE_OUTPUT
from placedc.runtime.call import Call
from placedc.runtime.machine import Machine

Shapes = tuple[tuple[int, ...], ...]


class SizedCall(Call):
    def __init__(self, entry: Entry, machine: Machine, overlaps: bool = False) -> None:
        # What depends on data is moved at its bound, which may lie beyond the end of the caller's array.
        super().__init__(entry, machine, overlaps, may_borrow=not entry.has_data_sizes)
        ports = [*(buffers for _, buffers in self.inputs), *self.mutated.values(), *self._outputs]
        self._varying = [(buffers, buffers.declared) for buffers in ports if buffers.declared.extents]
        self._data_sizes = [buffers for buffers in self._outputs if buffers.name.startswith(SIZE_OUTPUT)]
        self._outputs = [buffers for buffers in self._outputs if buffers not in self._data_sizes]
        if self._data_sizes:
            self._prepared = []
        inputs, varying = [buffers.declared for _, buffers in self.inputs], [tensor for _, tensor in self._varying]

        @lru_cache(maxsize=1024)
        def sized(shapes: Shapes) -> tuple[dict[str, int], list[PlacedTensor]]:
            sizes = sizes_of_call(entry, inputs, shapes)
            return sizes, [tensor.sized(sizes) for tensor in varying]

        self._sized, self._sizes = sized, dict[str, int]()
        self._shapes: Shapes | None = None  # that the buffers are set for

    @property
    def description(self) -> str:
        return f"{self.entry.name} with {sizes_text(self._sizes)}"

    def accept(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        self._fit(self._signature.flatten(args, kwargs))
        return super().accept(args, kwargs)

    def feed(self, values: Sequence[Any], sharded: bool) -> None:
        self._fit(values)  # in a stream, another call has accepted them
        super().feed(values, sharded)

    def results(self, failure: str | None, given: Sequence[Any], values: Sequence[Any], sharded: bool) -> Any:
        if self._data_sizes:
            sizes = self._sizes | {x.name.removeprefix(SIZE_OUTPUT): int(x.read()) for x in self._data_sizes}
            self._resize([tensor.sized(sizes) for _, tensor in self._varying])
            for buffers in self._outputs:
                buffers.collect(values, sharded)
        return super().results(failure, given, values, sharded)

    def _fit(self, values: Sequence[Any]) -> None:
        arrays = (x if hasattr(x, "shape") else self.inputs[n][1].view(x) for n, x in enumerate(values))
        if (shapes := tuple(tuple(array.shape) for array in arrays)) != self._shapes:
            self._sizes, tensors = self._sized(shapes)
            self._resize(tensors)
            self.schedule.resize(self._sizes)
            self._shapes = shapes

    def _resize(self, tensors: Sequence[PlacedTensor]) -> None:
        self._shapes = None
        for (buffers, _), tensor in zip(self._varying, tensors, strict=True):
            buffers.resize(tensor)
