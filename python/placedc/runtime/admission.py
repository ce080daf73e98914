"""Which entry a call is for, and whether all processes mean to make the same call."""

from collections.abc import Mapping, Sequence
from typing import Any

from placedc.errors import InputError
from placedc.runtime.entry import LoadedEntry, Value
from placedc.runtime.world import World

Call = tuple[LoadedEntry, list[Any], list[Value]]  # with its tensors as they were given, and as accepted


def fitting_call(entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    if len(entries) == 1:
        return entries[0], *entries[0].accept(args, kwargs)
    fitting, refusals = [], []
    for entry in entries:
        try:
            fitting.append((entry, *entry.accept(args, kwargs)))
        except InputError as error:
            refusals.append(f"  {entry}: {error}")
    if not fitting:
        raise InputError("\n".join(["the arguments fit none of the plan's entries:", *refusals]))
    if len(fitting) > 1:
        names = " and ".join(entry.name for entry, _, _ in fitting)
        raise InputError(f"the arguments fit the entries {names}: choose one with run.entries[name]")
    return fitting[0]


def admit(
    world: World, entries: list[LoadedEntry], args: Sequence[Any], kwargs: Mapping[str, Any], purpose: str
) -> Call:
    """No process starts before all have accepted their arguments, and mean to make the same call."""
    entry, leaves, values = world.together(purpose, lambda: fitting_call(entries, args, kwargs), _describe)
    for position, tensor in entry.misplaced(values).items():
        values[position] = world.complete(tensor)
    return entry, leaves, values


def _describe(call: Call) -> str:
    entry, _, values = call
    layouts = (f"`{entry.inputs[n].name}` in {x.layout}" for n, x in entry.misplaced(values).items())
    return ", ".join([entry.name, *layouts])
