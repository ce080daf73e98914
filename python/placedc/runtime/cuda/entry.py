"""An entry point of a plan that has a GPU. It takes the caller's arrays on the host or on a GPU."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from placedc import arrays
from placedc.errors import InputError, RankError
from placedc.plan.manifest import Entry
from placedc.runtime.cuda.dlpack import DeviceArray, can_make, empty_like, gpu_of
from placedc.runtime.cuda.machine import CudaMachine
from placedc.runtime.cuda.schedule import CudaSchedule
from placedc.runtime.entry import LoadedEntry, overwrite
from placedc.runtime.ports import Port


class CudaEntry(LoadedEntry):
    """A call returns when the GPUs are done, so the caller may use its arrays on any stream afterwards."""

    _schedule: CudaSchedule

    def __init__(self, entry: Entry, machine: CudaMachine, states: Mapping[str, Port]) -> None:
        super().__init__(entry, machine, states)
        self._devices, self._has_peers = machine.devices, machine.world.has_peers
        ports = (*self.inputs, *self._outputs, *self._mutated.values())
        self._mirrors = {port: machine.mirrors[port] for port in ports if port in machine.mirrors}

    def accept(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        leaves = self.signature.flatten(args, kwargs)
        values = [self._accept(port, leaf) for port, leaf in zip(self.inputs, leaves, strict=True)]
        self._require_mutable(values)
        return leaves, values

    def call(self, leaves: list[Any], values: list[Any], sharded: bool) -> Any:
        """An output that the plan leaves on a GPU stays on one, if the library of an argument there can make it."""
        given = [value for value in values if isinstance(value, DeviceArray)]
        fresh = {
            port: DeviceArray(empty_like(model.owner, port.shape, port.dtype), model.gpu)
            for port in self._outputs
            if not sharded and port in self._mirrors
            if (model := next((array for array in given if can_make(array.owner, port.dtype)), None))
        }
        changed = {port: values[n] for n, port in self._mutated.items() if isinstance(values[n], DeviceArray)}
        targets = fresh | changed
        direct = {port: array for port, array in targets.items() if self._is_direct(port, array)}
        if given and self._devices.are_several:  # only an array's own GPU has been told to wait for its owner
            self._devices.synchronize()
        self._run(values, direct, sharded)

        # Processes read together, so the order must not depend on where their arguments are.
        wanted = [*([] if sharded else self._outputs), *self._mutated.values()]
        wholes = {port: port.read() for port in wanted if port not in direct}
        for port in targets.keys() & wholes.keys():
            targets[port].write(wholes[port])
        for position, port in self._mutated.items():
            if port not in changed:
                overwrite(leaves[position], values[position], wholes[port])
        if sharded:
            return self.signature.unflatten([port.read_shards() for port in self._outputs])
        to_caller = arrays.numpy_to_torch if any(map(arrays.is_torch_tensor, leaves)) else np.asarray
        return self.signature.unflatten([fresh[x].owner if x in fresh else to_caller(wholes[x]) for x in self._outputs])

    def _is_direct(self, port: Port, array: DeviceArray) -> bool:
        """Whether a result reaches the array without going by the host, which is where processes gather it."""
        return not self._has_peers and port in self._mirrors and self._mirrors[port].fits(array)

    def _run(self, values: list[Any], direct: Mapping[Port, DeviceArray], sharded: bool) -> None:
        """Leaves each result in its array in `direct`, or else in its port."""
        self._release()  # Ctrl-C may have cut short the last call's own release
        try:
            for port, value in zip(self.inputs, values, strict=True):
                self._feed(port, value)
            for port in self._outputs:
                if port in direct:
                    self._mirrors[port].aim_at(direct[port])
            self._schedule.start()
            for port in filter(self._mirrors.__contains__, self._outputs):
                self._fetch(port, direct, sharded)
            self._schedule.finish()
            if self._mutated:  # only now, so that a call that fails leaves its arguments as they were
                for port in filter(self._mirrors.__contains__, self._mutated.values()):
                    self._fetch(port, direct, replicas=False)
                self._devices.synchronize()
        except BaseException:
            with suppress(RankError):  # the GPUs may be using memory that is about to go
                self._devices.abandon()
            raise
        finally:
            self._release()

    def _release(self) -> None:
        for mirror in self._mirrors.values():
            mirror.release()

    def _feed(self, port: Port, value: Any) -> None:
        mirror = self._mirrors.get(port)
        if isinstance(value, DeviceArray) and mirror and mirror.fits(value):
            mirror.take(value)
            return
        port.write(value.read() if isinstance(value, DeviceArray) else value)
        if mirror:
            mirror.upload()

    def _fetch(self, port: Port, direct: Mapping[Port, DeviceArray], replicas: bool) -> None:
        if port in direct:
            self._mirrors[port].give(direct[port])
        else:
            self._mirrors[port].download(replicas)

    def _accept(self, port: Port, leaf: Any) -> Any:
        if (ordinal := gpu_of(leaf)) is None:
            return port.accept(leaf)
        try:
            array = DeviceArray(leaf, self._devices.open(ordinal))
        except (BufferError, TypeError, RuntimeError) as error:
            raise InputError(f"`{port.name}` cannot be read: {error}") from None
        port.require_fit(array.shape, array.dtype)
        return array

    def _overlap(self, a: Any, b: Any) -> bool:
        if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return max(a.span.start, b.span.start) < min(a.span.stop, b.span.stop)
        return super()._overlap(a, b)
