"""An entry of a plan, bound to memory. Every call is `accept`, `feed`, a run of `schedule`, and `results`."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy import ndarray  # `np.ndarray` is a slow look-up, since NumPy's module has a __getattr__

from placedc import arrays
from placedc.errors import InputError
from placedc.plan.manifest import Entry, PlacedTensor
from placedc.plan.program import Role
from placedc.plan.signature import Signature
from placedc.runtime.io_buffers import IoBuffers
from placedc.runtime.machine import Machine, Runnable


def new_call(entry: Entry, machine: Machine, overlaps: bool = False) -> "Call":
    if not any(tensor.extents for _, tensor in (*entry.arguments, *entry.results)) and not entry.has_data_sizes:
        return Call(entry, machine, overlaps)
    from placedc.runtime.sized_call import SizedCall

    return SizedCall(entry, machine, overlaps)


class Call:
    """One that `overlaps` others has an arena of its own, and copies its inputs: the caller may fill them again."""

    def __init__(self, entry: Entry, machine: Machine, overlaps: bool = False, may_borrow: bool = True) -> None:
        self.entry, self._world, self._signature = entry, machine.world, Signature.from_json(entry.signature)

        def buffers_for(role: Role, tensor: PlacedTensor, is_written: bool) -> IoBuffers:
            if role == "state":
                return machine.states[tensor.name]
            borrows = may_borrow and not overlaps and (role == "output" or not is_written)
            return machine.io_buffers(tensor, is_written, borrows)

        arguments = {(role, tensor.name): buffers_for(role, tensor, False) for role, tensor in entry.arguments}
        results = {(role, tensor.name): buffers_for(role, tensor, True) for role, tensor in entry.results}
        if entry.control:
            from placedc.runtime.loops import Blocks

            self.schedule: Runnable = Blocks(entry, machine, arguments, results)
        else:
            self.schedule = machine.link(entry.programs, arguments, results, overlaps)
        self.inputs = list(enumerate(arguments["input", name] for name in self._signature.input_names))
        self._outputs = [buffers for (role, _), buffers in results.items() if role == "output"]
        self._prepared = [buffers for buffers in self._outputs if buffers.is_prepared]
        # By position, the new value of each input that the model mutates.
        self.mutated = {n: results["input", x.name] for n, x in self.inputs if ("input", x.name) in results}
        # A step that is cut short would leave the state half written. But whatever interrupts a job ends it.
        self.may_cancel = bool(machine.world.job) or all(role != "state" for role, _ in results)
        self._shares_failures = bool(machine.world.job) and any(program.has_checks for program in entry.programs)
        self._flat_count, self._gives_one_tensor = self._signature.flat_count, self._signature.output.kind == "tensor"

    @property
    def description(self) -> str:
        """What all processes must agree on."""
        return self.entry.name

    def accept(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The call's tensors as they were given, and as values. These are one list if all are NumPy's arrays."""
        given = values = args if len(args) == self._flat_count and not kwargs else self._signature.flatten(args, kwargs)
        for position, buffers in self.inputs:
            value = given[position]
            if type(value) is not ndarray or value.shape != buffers.shape or value.dtype is not buffers.dtype:
                values = [each.accept(tensor) for (_, each), tensor in zip(self.inputs, given, strict=True)]
                break
        if self.mutated:
            self._require_mutable(values)
        return given, values

    def feed(self, values: Sequence[Any], sharded: bool) -> None:
        for position, buffers in self.inputs:
            if buffers.whole is None:
                buffers.write(values[position])
            else:
                buffers.whole[...] = values[position]
        for buffers in self._prepared:
            buffers.prepare(values, sharded)

    def results(self, failure: str | None, given: Sequence[Any], values: Sequence[Any], sharded: bool) -> Any:
        """`failure` is what the schedule gave."""
        if failure or self._shares_failures:
            self._world.share_failure(failure)
        outputs: list[Any] = []
        for buffers in self._outputs:  # a comprehension would cost a small call a tenth of its time
            if sharded:
                outputs.append(buffers.read_shards())
            else:
                outputs.append(buffers.read() if buffers.whole is None else buffers.whole.copy())
        if self.mutated:
            for position, changed in self.mutated.items():
                changed.copy_to(given[position], values[position])
        if given is not values and any(map(arrays.is_torch_tensor, given)):
            outputs = [arrays.numpy_to_torch(x) if type(x) is ndarray else x for x in outputs]
        return outputs[0] if self._gives_one_tensor else self._signature.unflatten(outputs)

    def _require_mutable(self, values: Sequence[Any]) -> None:
        for position, changed in self.mutated.items():
            if reason := changed.why_unwritable(value := values[position]):
                raise InputError(f"the model changes `{changed.name}` in place, but it is {reason}")
            for other, buffers in self.inputs:
                if other != position and changed.overlap(value, values[other]):
                    problem = f"so it cannot share memory with `{buffers.name}`"
                    raise InputError(f"the model changes `{changed.name}` in place, {problem}")
