"""Which entry a call is for, and whether all processes mean to make the same call."""

from collections.abc import Mapping, Sequence
from typing import Any

from placedc.errors import InputError
from placedc.formatting import tensor_text
from placedc.layout.global_tensor import GlobalTensor
from placedc.runtime.call import Call
from placedc.runtime.world import World

Accepted = tuple[Call, Sequence[Any], Sequence[Any]]  # with its tensors as they were given, and as values


def dispatch(
    world: World, purpose: str, calls: Sequence[Call], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Accepted:
    """No process starts before all have accepted their arguments."""
    return world.together(purpose, lambda: _choose(calls, args, kwargs), _describe)


def _choose(calls: Sequence[Call], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Accepted:
    fitting, refusals = [], []
    for call in calls:
        try:
            fitting.append((call, *call.accept(args, kwargs)))
        except InputError as error:
            if len(calls) == 1:
                raise
            tensors = (tensor for role, tensor in call.entry.arguments if role == "input")
            inputs = ", ".join(f"{x.name}: {tensor_text(x.sizes, x.dtype_name)}" for x in tensors)
            refusals.append(f"  {call.entry.name}({inputs}): {error}")
    if not fitting:
        raise InputError("\n".join(["the arguments fit none of the plan's entries:", *refusals]))
    fitting = [x for x in fitting if not x[0].entry.symbols] or fitting  # kernels for exactly these sizes are quicker
    if len(fitting) > 1:
        names = " and ".join(call.entry.name for call, _, _ in fitting)
        raise InputError(f"the arguments fit the entries {names}: choose one with run.entries[name]")
    return fitting[0]


def _describe(accepted: Accepted) -> str:
    """With the inputs whose shards processes must exchange: they are in another layout, or are written back."""
    call, _, values = accepted
    moving = [
        f"`{buffers.name}` in {x.layout}"
        for position, buffers in call.inputs
        if isinstance(x := values[position], GlobalTensor)
        if x.layout != buffers.layout or (x.job and position in call.mutated)
    ]
    return ", ".join([call.description, *moving])
