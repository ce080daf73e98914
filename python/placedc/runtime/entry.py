"""One entry point of a loaded plan: from the caller's values to a run of the schedule, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from placedc import arrays
from placedc.errors import InputError, PlanError
from placedc.formatting import tensor_text
from placedc.layout.global_tensor import GlobalTensor
from placedc.plan.manifest import Entry
from placedc.plan.signature import Signature
from placedc.runtime.direct import DirectCall, direct_call
from placedc.runtime.machine import Machine
from placedc.runtime.ports import Port
from placedc.runtime.schedule import Schedule
from placedc.runtime.timeline import Event

Value = np.ndarray | GlobalTensor


class LoadedEntry:
    def __init__(self, entry: Entry, machine: Machine, states: Mapping[str, Port], own_arenas: bool = False) -> None:
        self.name, self.signature = entry.name, Signature.from_json(entry.signature)
        arguments, results = (
            {(role, x.name): states[x.name] if role == "state" else machine.port(x, is_written) for role, x in tensors}
            for tensors, is_written in ((entry.arguments, False), (entry.results, True))
        )
        self.inputs = [arguments["input", name] for name in self.signature.input_names]
        self._outputs = [port for (role, _), port in results.items() if role == "output"]
        # Each input that the model mutates, by position, and the port of its new value.
        self._mutated = {n: results["input", x.name] for n, x in enumerate(self.inputs) if ("input", x.name) in results}
        self._large = [port for port in (*self.inputs, *self._outputs) if port.is_large]
        # A step that is cut short would leave the state half written.
        self._may_cancel = not any(role == "state" for role, _ in results)
        self._schedule = machine.link(entry, arguments, results, own_arenas)
        self.direct: DirectCall | None = None
        if isinstance(self._schedule, Schedule) and not self._mutated and not machine.world.has_peers:
            self.direct = direct_call(self.signature, self.inputs, self._outputs, self._schedule, self._may_cancel)

    def __str__(self) -> str:
        inputs = (f"{port.name}: {tensor_text(port.shape, port.dtype.name)}" for port in self.inputs)
        return f"{self.name}({', '.join(inputs)})"

    def accept(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Value]]:
        """The call's tensors as they were given, and as arrays. Raises InputError if they do not fit."""
        leaves = self.signature.flatten(args, kwargs)
        values = [port.accept(leaf) for port, leaf in zip(self.inputs, leaves)]  # noqa: B905
        if self._mutated:
            self._require_mutable(values)
        return leaves, values

    def misplaced(self, values: list[Value]) -> dict[int, GlobalTensor]:
        """By position, the GlobalTensors that are not in the layout in which the plan expects them."""
        pairs = enumerate(zip(self.inputs, values, strict=True))
        return {n: x for n, (port, x) in pairs if isinstance(x, GlobalTensor) and x.layout != port.layout}

    def call(self, leaves: list[Any], values: list[Value], sharded: bool) -> Any:
        if self._large:
            outputs = self._run_in_place(values, sharded)
        else:
            for port, value in zip(self.inputs, values):  # noqa: B905
                port.write(value)
            self._schedule.run(self._may_cancel)
            outputs = [port.read_shards() if sharded else port.read() for port in self._outputs]
        for position, port in self._mutated.items():
            overwrite(leaves[position], values[position], port.read())
        return self._returned(leaves, outputs, sharded)

    def _returned(self, leaves: list[Any], outputs: list[Any], sharded: bool) -> Any:
        for leaf in leaves:
            if type(leaf) is not np.ndarray and not sharded and arrays.is_torch_tensor(leaf):
                return self.signature.unflatten([arrays.numpy_to_torch(output) for output in outputs])
        return self.signature.unflatten(outputs)

    def record(self, leaves: list[Any], values: list[Value]) -> list[Event]:
        if not isinstance(self._schedule, Schedule):
            raise PlanError("only a plan whose workers are all cpus can be profiled: for GPUs, use Nsight Systems")
        with self._schedule.recording() as events:
            self.call(leaves, values, False)
        return events

    def _run_in_place(self, values: list[Value], sharded: bool) -> list[Any]:
        """Kernels read large inputs where they are, and write large outputs straight into the arrays that we return."""
        fresh = {x: arrays.empty(x.shape, x.dtype) for x in self._outputs if x.is_large and not sharded}
        self._release()  # Ctrl-C may have cut short the last call's own release
        try:
            for port, value in zip(self.inputs, values, strict=True):
                if port.is_large and isinstance(value, np.ndarray):
                    port.borrow(value, fill=True)
                else:
                    port.write(value)
            for port, whole in fresh.items():
                port.borrow(whole, fill=False)
            self._schedule.run(self._may_cancel)
            return [port.read_shards() if sharded else port.read(fresh.get(port)) for port in self._outputs]
        finally:
            self._release()

    def _release(self) -> None:
        for port in self._large:
            port.release()

    def _require_mutable(self, values: list[Value]) -> None:
        for position in self._mutated:
            name, value = self.inputs[position].name, values[position]
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                raise InputError(f"the model changes `{name}` in place, but it is read-only")
            for port, other in zip(self.inputs, values, strict=True):
                if port.name != name and self._overlap(value, other):
                    raise InputError(
                        f"the model changes `{name}` in place, so it cannot share memory with `{port.name}`"
                    )

    def _overlap(self, a: Value, b: Value) -> bool:
        return np.shares_memory(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a is b


def overwrite(given: Any, accepted: Value, new: np.ndarray) -> None:
    if arrays.is_torch_tensor(given):
        given.detach().copy_(arrays.numpy_to_torch(new))
    elif isinstance(given, GlobalTensor):
        given.copy_(new)
    else:
        np.asarray(accepted)[...] = new
